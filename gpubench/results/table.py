"""The one reader of results: a table with a row for each run and case, and for each measured step.

Besides the fields of a case and of its run, a row has:

    source, number  which of the sources it is from; its run's place in time among all of them
    header          its run, without the cases
    history         the device and label whose history the run belongs to
    work            equal for rows that compute the same thing, whatever their layers are called
    job             what joins it to its history: its work, or a step's suite, on one backend and kernel
    step            which of the run's steps it is part of, where dtypes or batches are swept; else empty
    in_step         it is no aside, and no bucket, density or swept size of a layer
    weight          how often it counts in that step's sum
    too_low         some of its work escaped the clock
    disturbed       its device was shared, or its samples are too far apart to say much
    usable          it has a time, which is neither
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from gpubench.files import digest
from gpubench.results.format import JOINT, CaseResult, Check, Remeasurement, Run, StepResult
from gpubench.results.roofline import is_too_low
from gpubench.results.skimming import each_run, parsed
from gpubench.results.store import Source
from gpubench.samples import NOISY, WILD, scatter
from gpubench.suite.model import weight_of

STEP = "step"  # the op and the pass of a measured step's row
Row = dict[str, Any]

# What a case has in common with itself on other nights. Each combination is kept once, however many rows have it.
_STEADY = [
    "layer", "op", "pass_", "dtype", "batch", "backend", "kernel", "constant", "status", "reason", "shape", "timing",
    "tile", "tile_source", "flops", "useful_flops", "bytes", "is_product", "repeat", "variant_of", "sweep",
    "batch_share", "tokens", "density", "weight_bytes", "cache_bytes", "usage", "tile_fill", "flags", "notes",
]  # fmt: skip
_CHECKED = ["bound", "exact", "inexact", "metrics"]
_steady, _checked, _UNCHECKED = attrgetter(*_STEADY), attrgetter(*_CHECKED), Check(error=None, bound=math.nan)
_NUMBERS = ["kind", "median_ms", "spread", "uncertainty", "samples", "gain", "energy_j", "error", "too_low", "count"]
_identity = msgspec.msgpack.Encoder(enc_hook=repr).encode
_OBJECTS = ["step", "contents", "conditions", "examination", "again"]


def step_names(layers: Sequence[str], dtypes: Sequence[str], batches: Sequence[int]) -> Callable[[str, int], str]:
    """From a dtype and a batch to their step's name. Cases are of several steps where a layer has several of either."""
    by_dtype, by_batch = (len(set(zip(layers, values, strict=True))) > len(set(layers)) for values in (dtypes, batches))
    return lru_cache(lambda dtype, batch: ", ".join([dtype] * by_dtype + [f"batch {batch}"] * by_batch))


def _counts(cases: Sequence[CaseResult]) -> list[int]:
    """Each case's layer's repeats, but none for a gradient pass that a joint coefficient pass includes."""
    backward = attrgetter("layer", "batch", "dtype", "backend", "kernel")
    whole = {backward(case) for case in cases if JOINT in case.flags and case.pass_ == "coefficient"}
    return [0 if whole and case.pass_ == "gradient" and backward(case) in whole else case.repeat for case in cases]


def _as_case(step: StepResult, suite: str) -> CaseResult:
    names = "backend", "dtype", "batch", "status", "reason", "timing", "median_ms", "samples_ms", "again", "flags"
    place: Row = {"layer": "whole", "op": STEP, "pass_": STEP, "shape": {"suite": suite, "batch": step.batch}}
    return CaseResult(**place, tile=step.launches or None, repeat=0, **{name: getattr(step, name) for name in names})


def _kind(case: CaseResult) -> Row:
    # A kernel that prepares inputs once does less in a launch, so its times are not those of one that does not.
    kernel = f"{case.kernel} (constant {', '.join(sorted(case.constant))})" if case.constant else case.kernel
    fields = dict(zip(_STEADY + _CHECKED, _steady(case) + _checked(case.check or _UNCHECKED), strict=True))
    timing, metrics = fields.pop("timing"), fields.pop("metrics")
    return fields | {
        "pass": fields.pop("pass_"),
        "method": timing and timing.method,
        "flush": timing and timing.flush,
        "in_step": weight_of(case.repeat, case.variant_of) > 0,
        "work": case.work,
        "job": json.dumps([case.work, case.backend, kernel]),
        "implementation": case.backend if case.kernel == "builtin" else f"{case.backend}/{case.kernel}",
        **{name: metrics.get(name, math.nan) for name in ("loss", "perplexity", "edit_distance")},
        **({} if case.check else {"exact": None, "inexact": None}),
    }


class _Reader:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[int, CaseResult]] = {}
        self.kinds: list[Row] = []

    def _kind_of(self, case: CaseResult) -> tuple[int, CaseResult]:
        """The number of its kind, and the first case that was of it."""
        identity = _identity((_steady(case), _checked(case.check or _UNCHECKED)))
        if identity not in self._known:
            whole = parsed(case)
            self._known[identity] = len(self.kinds), whole
            self.kinds.append(_kind(whole))
        return self._known[identity]

    def rows(self, run: Run) -> tuple[Row, np.ndarray, np.ndarray]:
        """The run's facts; and the `_NUMBERS` and the `_OBJECTS` of each case, and then of each step."""
        step_of = step_names(*([*map(attrgetter(name), run.cases)] for name in ("layer", "dtype", "batch")))
        cases = [*run.cases, *(_as_case(step, run.suite.name) for step in run.steps)]
        numbers, objects, in_steps = list[Any](), list[Any](), dict[tuple[str, str, str], tuple[str, int]]()
        for case, count in zip(cases, _counts(cases), strict=True):
            (kind, like), step, contents = self._kind_of(case), step_of(case.dtype, case.batch), None
            ms = (case.median_ms if case.status == "ok" else None) or math.nan
            if case.op == STEP:
                contents = _contents([held for (name, _, _), held in in_steps.items() if name == step])
            elif run.steps and self.kinds[kind]["in_step"]:
                in_steps[step, case.layer, case.pass_] = self.kinds[kind]["work"], case.repeat
            too_low = is_too_low(like, case.flags, ms, run.ceilings) if case.flags else False
            gain, error = case.baseline and case.baseline.gain, case.check and case.check.error
            spread, uncertainty = scatter(case.samples_ms)
            numbers += kind, ms, spread, uncertainty, len(case.samples_ms), gain, case.energy_j, error, too_low, count
            again = _again(case.again, like, run) if case.again else ()
            objects += step, contents, case.conditions, case.examination, again
        return _facts(run), np.array(numbers, float), np.fromiter(objects, object, len(objects))


def _again(again: list[Remeasurement], case: CaseResult, run: Run) -> list[tuple[Remeasurement, bool]]:
    """A case's further measurements, each with whether it is too low."""
    return [(one, is_too_low(case, one.flags, one.median_ms or 0, run.ceilings)) for one in again]


def _contents(held: list[tuple[str, int]]) -> str:
    """A step's work is that of its cases, so that steps are alike whatever their suites are called, and only then."""
    repeats = Counter[str]()
    for work, repeat in held:
        repeats[work] += repeat
    return f"{STEP} {digest(repeats)}"


def _facts(run: Run) -> Row:
    header = msgspec.structs.replace(run, cases=[], steps=[])
    header.path, device, label = run.path, run.device, run.machine.label
    names = {"suite": run.suite.name, "device": device.name, "device_kind": device.kind, "machine": run.machine.name}
    state = {"complete": run.complete, "commit": run.software.get("commit"), "file": run.path}
    history = {"history": f"{device.name} ({label})" if label else device.name, "card": device.uuid or device.label}
    return {"run": run.id, "started": run.started, "header": header} | names | state | history


def read_table(*sources: Source, skipped: Callable[[str], object] = print) -> pd.DataFrame:
    """The rows of runs, files and folders, from the oldest run on. Copies of one run in a source count once."""
    reader, found = _Reader(), dict[Any, Any]()
    for index, source in enumerate(sources):
        for facts, *rows in each_run(source, reader.rows, skipped):
            facts["source"] = index
            found[tuple(facts[name] for name in ("started", "run", "source", "history", "machine", "card"))] = (
                facts,
                *rows,
            )
    parts = [found.pop(identity) for identity in sorted(found, key=lambda identity: identity[:3])]
    if not reader.kinds:
        return pd.DataFrame()
    facts_of_runs, numbers, objects = zip(*parts, strict=True)
    own = pd.DataFrame(np.concatenate(numbers).reshape(-1, len(_NUMBERS)), columns=_NUMBERS, copy=False)
    own["number"] = np.repeat(np.arange(len(parts)), [len(one) // len(_NUMBERS) for one in numbers])
    others = pd.DataFrame(
        np.concatenate(objects).reshape(-1, len(_OBJECTS)), columns=_OBJECTS, dtype=object, copy=False
    )
    runs, kinds = _frame(list(facts_of_runs)), _frame(reader.kinds)
    runs["started"] = pd.to_datetime(runs["started"], utc=True)
    kinds = kinds.assign(**{flag: [flag in flags for flags in kinds["flags"]] for flag in ("shared", "noisy", JOINT)})
    taken = kinds.take(own.pop("kind").to_numpy(int)), runs.take(own["number"].to_numpy())
    table = pd.concat([*(part.reset_index(drop=True) for part in taken), own, others], axis=1)
    return _judged(table.astype({"samples": int, "count": int, "too_low": bool}))


def _frame(rows: list[Row]) -> pd.DataFrame:
    """Text stays as Python's own strings, which the rows then share."""
    frame = pd.DataFrame(rows, dtype=object)
    kinds = {name: set(map(type, frame[name])) for name in frame}
    plain = {name: found.pop() for name, found in kinds.items() if found in ({int}, {float}, {bool})}
    figures = [name for name in ("batch_share", "tokens", "density", "tile_fill", "bound") if name in frame]
    return frame.astype(plain | dict.fromkeys(figures, float))


def _judged(table: pd.DataFrame) -> pd.DataFrame:
    """Adds each row's weight, and what its flags and samples make of its time."""
    limit = table["device_kind"].map(NOISY).astype(float)
    is_wild, is_flagged = table["spread"] > WILD * limit, table.pop("noisy")
    unflagged = is_wild & ~is_flagged  # by an earlier version
    table["flags"] = table["flags"].mask(unflagged, table.loc[unflagged, "flags"].map(lambda flags: [*flags, "noisy"]))
    # Milder noise is weighed by the interval that it widens, as long as the samples show it.
    table["disturbed"] = table.pop("shared") | is_wild | (is_flagged & ~(table["uncertainty"] > limit))
    table["usable"] = table["median_ms"].notna() & ~table["too_low"] & ~table["disturbed"]
    table["weight"] = table["count"].where(table["in_step"], 0)
    table["is_step"] = (contents := table.pop("contents")).notna()
    table["work"] = table["work"].mask(table["is_step"], contents)
    return table


def rows_in(table: pd.DataFrame) -> list[Row]:
    columns = list(table.columns)
    return [
        dict(zip(columns, values, strict=True))
        for values in zip(*(table[name].tolist() for name in columns), strict=True)
    ]


def header_of(table: pd.DataFrame) -> Run:
    """The latest of the rows' runs, without its cases."""
    header: Run = table["header"].iloc[int(table["number"].to_numpy().argmax())]
    return header
