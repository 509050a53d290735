"""Sets runs side by side, case by case."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

from gpubench.analysis.choice import About, chosen
from gpubench.analysis.sides import Reading, Side, load_sides
from gpubench.errors import InputError
from gpubench.results import FAILED
from gpubench.results.store import Source
from gpubench.results.weights import JOINT
from gpubench.suite import Selection

THRESHOLD = 0.03
COMPARED = ("faster", "slower", "same", "unclear")

Name = TypeVar("Name")


@dataclass(frozen=True)
class Comparison:
    sides: list[Side]  # the base first
    best: bool  # each side's fastest kernel for a case, rather than like kernel with like
    frame: pd.DataFrame  # a row for each case and each side but the base


def compare(base: Source, *others: Source, best: bool = False, threshold: float = THRESHOLD) -> pd.DataFrame:
    """Compares result files, folders or runs with the first. `speedup` is the base's time over the other's."""
    return compare_sides(load_sides([base, *others], warnings.warn), best, threshold).frame


def compare_sides(
    sides: Sequence[Side], best: bool, threshold: float, selection: Selection | None = None
) -> Comparison:
    if len(sides) < 2:
        raise InputError("compare needs two or more results, or a folder with results from two or more devices")
    readings = chosen([side.readings() for side in sides], _about, selection or Selection())
    kernels = [{(reading.case.backend, reading.case.kernel_key) for reading in side} for side in readings]
    # Two models are each at their best on other backends, and a CPU and a GPU have none in common but the vendor's.
    models = {(device.kind, device.kind == "cuda" and device.name) for device in (side.latest.device for side in sides)}
    best = best or not set.intersection(*kernels) or len(models) > 1
    dtypes = [{reading.case.dtype for reading in side if reading.median_ms} for side in readings]
    tables = [_fastest(side, lambda reading: _identity(reading, best)) for side in readings]
    # The base's layers are the step. Equal layers are one case, counted for each.
    slots = _fastest(readings[0], lambda reading: (reading.case.layer, _identity(reading, best)))
    named = {identity for _, identity in slots}
    for table in tables[1:]:
        slots |= {(one.case.layer, identity): one for identity, one in table.items() if identity not in named}
        named |= set(table)
    rows = []
    for number, ((layer, identity), slot) in enumerate(slots.items()):
        case = slot.case
        found = [table.get(identity) for table in tables]
        facts = {
            "layer": layer,
            "op": case.op,
            "pass": case.pass_,
            "dtype": case.dtype,
            "batch": case.batch,
            "case": number,
            "repeat": slot.weight,
        }
        facts |= {"backend": "best", "kernel": "builtin"} if best else {"backend": case.backend, "kernel": case.kernel}
        # A card that lacks a dtype does not take it out of the others' comparison.
        having = [index for index, has in enumerate(dtypes) if case.dtype in has]
        first = having[0] if len(having) > 1 else 0
        pairs = [
            facts
            | {"base": sides[first].name, "other": side.name}
            | _pair(found[first], reading, sides[first], side, threshold)
            for side, reading in zip(sides[first + 1 :], found[first + 1 :], strict=True)
        ]
        shared = all(pair["verdict"] in COMPARED for index, pair in enumerate(pairs, first + 1) if index in having)
        more = {
            "work": case.work,
            "shape": case.shape,
            "flops": case.flops,
            "sweep": case.sweep,
            "variant_of": case.variant_of,
        }
        rows += [
            pair | {"shared": shared and pair["verdict"] in COMPARED, "layer_repeat": case.repeat} | more
            for pair in pairs
        ]
    if not rows:
        raise InputError("these results have no cases")
    return Comparison(list(sides), best, pd.DataFrame(rows))


def _about(reading: Reading) -> About:
    case = reading.case
    return About(case.layer, case.pass_, case.dtype, case.work)


def _identity(reading: Reading, best: bool) -> tuple[str, ...]:
    case = reading.case
    return (case.work,) if best else (case.work, case.backend, case.kernel_key)


def _rank(reading: Reading) -> tuple[bool, bool, float]:
    return not reading.median_ms, JOINT in reading.case.flags, reading.median_ms or 0


def _fastest(readings: list[Reading], name_of: Callable[[Reading], Name]) -> dict[Name, Reading]:
    table: dict[Name, Reading] = {}
    for reading in readings:
        if _rank(reading) < _rank(table.setdefault(name_of(reading), reading)):
            table[name_of(reading)] = reading
    return table


def _pair(base: Reading | None, other: Reading | None, base_side: Side, side: Side, threshold: float) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(("speedup", "low", "high", "ratio"), math.nan) | {"note": ""}
    row["other_failed"] = other is not None and other.case.status in FAILED
    for prefix, reading in (("base", base), ("other", other)):
        case = reading.case if reading else None
        row |= {
            f"{prefix}_ms": reading.median_ms if reading and reading.median_ms else math.nan,
            f"{prefix}_backend": case and case.backend,
            f"{prefix}_tile": case and case.tile,
            f"{prefix}_roofline": reading and reading.roofline,
            f"{prefix}_energy_j": case and case.energy_j,
        }
    for reading, owner in ((base, base_side), (other, side)):
        if reading and not reading.median_ms:
            verdict = "unmatched" if reading.case.status == "skipped" else "failed"
            return row | {"verdict": verdict, "note": f"{reading.case.status} on {owner.name}: {reading.case.reason}"}
    if not (base and other and base.median_ms and other.median_ms):
        return row | {"verdict": "unmatched", "note": f"not run on {(side if base else base_side).name}"}
    first, second = base.case.timing, other.case.timing
    if JOINT in {*base.case.flags} ^ {*other.case.flags}:
        return row | {
            "verdict": "unlike",
            "note": "unlike work: PyTorch runs both backward passes of this layer at once",
        }
    if first and second and base_side.latest.device.kind == side.latest.device.kind:
        if first.flush != second.flush:
            return row | {"verdict": "unlike", "note": "unlike timing: one flushed the L2 cache and the other did not"}
        if first.method != second.method:
            row["note"] = (
                f"unlike timing: by {first.method} against {second.method}, which differ by microseconds a kernel"
            )
    speedup, margin = base.median_ms / other.median_ms, math.hypot(base.uncertainty, other.uncertainty)
    # A published time comes with no interval, so only the other side's can be asked to exclude no change.
    known = [one.uncertainty for one, owner in ((base, base_side), (other, side)) if not owner.latest.imported]
    size = abs(math.log(speedup))
    if size <= math.log1p(threshold):
        verdict = "same"
    elif size > math.hypot(*known):
        verdict = "faster" if speedup > 1 else "slower"
    else:
        verdict = "unclear"
    interval = {"low": speedup * math.exp(-min(margin, 50)), "high": speedup * math.exp(min(margin, 50))}
    return row | interval | {"speedup": speedup, "ratio": 1 / speedup, "verdict": verdict}
