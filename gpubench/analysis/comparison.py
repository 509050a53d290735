"""Sets the sides' cases and measured steps beside the base's."""

import math
import warnings

import pandas as pd

from gpubench.analysis.sides import pooled, read_timed, with_sides
from gpubench.analysis.verdict import Evidence, verdict
from gpubench.errors import InputError
from gpubench.results.format import BEST, FAILED, JOINT
from gpubench.results.frames import with_rates
from gpubench.results.steps import best_rows, fastest
from gpubench.results.store import Source
from gpubench.results.table import Row, rows_in

THRESHOLD = 0.03
TOO_FEW = "compare needs two or more results, or a folder with results from two or more devices"
COMPARED = ("faster", "slower", "same", "unclear")
_LAUNCH_ALONE = "this row is the launch alone, without the step's collectives"
_OF_THE_CASE = ("layer", "op", "pass", "dtype", "batch", "backend", "kernel", "shape", "sweep", "step")
_OF_EACH_SIDE = ("backend", "tile", "roofline", "energy_j", "flags", "algbw_gb_s", "busbw_gb_s")


def compare(base: Source, *others: Source, best: bool = False, threshold: float = THRESHOLD) -> pd.DataFrame:
    """Compares result files, folders or runs with the first. `speedup` is the base's time over the other's."""
    if (table := read_timed([base, *others], warnings.warn)).empty:
        raise InputError(TOO_FEW)
    sides = pooled(with_sides(table))
    return compared(sides, best or needs_best(sides), threshold)


def needs_best(sides: pd.DataFrame) -> bool:
    """Two models are each at their best on other backends, and a CPU and a GPU have none in common but the vendor's."""
    models = sides["device"].where(sides["device_kind"] == "cuda", sides["device_kind"])
    having = sides[~sides["is_step"]].groupby("implementation")["side"].nunique()
    return models.nunique() > 1 or not (having == sides["side"].nunique()).any()


def at_their_best(sides: pd.DataFrame) -> pd.DataFrame:
    """A time that stands in for a faster but disturbed one need not be the side's best, so it takes on that doubt."""
    best, case = best_rows(sides, "side"), ["side", "layer", "work"]
    disturbed = sides[sides["disturbed"] & ~sides["too_low"] & ~sides[JOINT] & ~sides["is_step"]]
    if disturbed.empty:
        return best
    rivals = best[case].join(fastest(disturbed, case).set_index(case)[["median_ms", "flags"]], on=case)
    stands_in = rivals["median_ms"] < best["median_ms"]
    return best.assign(disturbed=best["disturbed"] | stands_in, flags=best["flags"].mask(stands_in, rivals["flags"]))


def evidence_of(base: Row, other: Row) -> Evidence:
    """From the samples of two rows, or of two sums."""
    ratio, margin = other["median_ms"] / base["median_ms"], math.hypot(base["uncertainty"], other["uncertainty"])
    return Evidence(ratio, margin, base["disturbed"] or other["disturbed"], other["too_low"], base["too_low"])


def unlike(base: Row, other: Row) -> str | None:
    """Why two times have no ratio, if they have none."""
    if base[JOINT] != other[JOINT]:
        return "unlike work: PyTorch runs both backward passes of this layer at once"
    if base["device_kind"] == other["device_kind"] and {base["flush"], other["flush"]} == {True, False}:
        return "unlike timing: one flushed the L2 cache and the other did not"
    if base["is_step"] and {base["method"], other["method"]} == {"graph", "launch"}:
        return "unlike timing: one step was a graph, and the other was launched from the host"
    return None


def compared(sides: pd.DataFrame, best: bool, threshold: float) -> pd.DataFrame:
    """A row for each case and each side but the base. With `best` a side is at its fastest, else like meets like."""
    if len(names := list(sides["side"].unique())) < 2:
        raise InputError(TOO_FEW)
    rows = with_rates(at_their_best(sides) if best else sides)
    kernels = "" if best else rows["job"].mask(rows["is_step"], rows["backend"])
    rows["identity"] = rows["work"] + kernels
    found = {(row["side"], row["identity"]): row for row in rows_in(fastest(rows, ["side", "identity"]))}
    dtypes = set(zip(*(rows.loc[rows["median_ms"].notna(), name] for name in ("side", "dtype")), strict=True))
    # The base's layers are the step. Equal layers are one case, counted for each.
    slots = rows[(rows["side"] == names[0]) | ~rows["identity"].duplicated()]
    pairs, communicating = [], set(rows.loc[rows["is_collective"] & rows["in_step"], "step"])
    for number, slot in enumerate(rows_in(slots.drop_duplicates(["layer", "identity"]))):
        facts = {name: slot[name] for name in _OF_THE_CASE} | {"case": number, "repeat": slot["weight"]}
        facts |= {"backend": BEST, "kernel": "builtin"} if best else {}
        # A card that lacks a dtype does not take it out of the others' comparison.
        having = [name for name in names if (name, slot["dtype"]) in dtypes]
        base, *others = names[names.index(having[0]) if len(having) > 1 else 0 :]
        each = {name: found.get((name, slot["identity"])) for name in (base, *others)}
        own = [facts | _pair(base, other, each[base], each[other], threshold) for other in others]
        if slot["is_step"] and slot["step"] in communicating:
            own = [pair | {"note": pair["note"] or _LAUNCH_ALONE} for pair in own]
        is_shared = all(pair["verdict"] in COMPARED for pair in own if pair["other"] in having)
        pairs += [pair | {"shared": is_shared and pair["verdict"] in COMPARED} for pair in own]
    return pd.DataFrame(pairs)


def _pair(base_name: str, name: str, base: Row | None, other: Row | None, threshold: float) -> Row:
    row: Row = {"base": base_name, "other": name} | dict.fromkeys(("speedup", "low", "high", "ratio"), math.nan)
    row |= {"note": "", "judged": False, "doubted": False, "other_status": other and other["status"]}
    for prefix, one in (("base", base), ("other", other)):
        row[f"{prefix}_ms"] = one["median_ms"] if one else math.nan
        row |= {f"{prefix}_{column}": one and one[column] for column in _OF_EACH_SIDE}
    if untimed := next((one for one in (base, other) if one and math.isnan(one["median_ms"])), None):
        note = f"{untimed['status']} on {untimed['side']}: {untimed['reason'] or 'it has no time'}"
        return row | {"verdict": "failed" if untimed["status"] in FAILED else "unmatched", "note": note}
    if not (base and other):
        alike = " with the same cases" if any(one and one["is_step"] for one in (base, other)) else ""
        return row | {"verdict": "unmatched", "note": f"not run on {name if base else base_name}{alike}"}
    return row | _judgement(base, other, threshold)


def _judgement(base: Row, other: Row, threshold: float) -> Row:
    if why := unlike(base, other):
        return {"verdict": "unlike", "note": why}
    evidence = evidence_of(base, other)
    outcome = verdict(evidence, threshold)
    if outcome == "unclear" and (escaped := [one["side"] for one in (other, base) if one["too_low"]]):
        return {"verdict": outcome, "note": f"work escaped the clock on {escaped[0]}, so there is no ratio"}
    methods = f"by {base['method']} against {other['method']}, which differ by microseconds a kernel"
    return {
        "verdict": outcome,
        "note": f"unlike timing: {methods}" if {base["method"], other["method"]} == {"graph", "launch"} else "",
        "judged": outcome != "unclear" or not (evidence.is_spoilt or evidence.is_blind),
        "doubted": evidence.disturbed,
        "ratio": evidence.ratio,
        "speedup": 1 / evidence.ratio,
        "low": 1 / evidence.high,
        "high": 1 / evidence.low,
    }
