"""The one reader of results: a table with a row for each run and case, and for each measured step.

Besides the fields of a case and of its run, a row has:

    source, number  which of the sources it is from; its run's place in time among all of them
    header          its run, without the cases
    history         the device and label whose history the run belongs to
    work            equal for rows that compute the same thing, whatever their layers are called
    job             what joins it to its history: its work, or a step's suite, on one backend and kernel
    step            which of the run's steps it is part of, where dtypes or batches are swept; else empty
    is_collective   it ran on several ranks, so a step's launch is without it
    in_step         it is no aside, and no bucket, density or swept size of a layer
    weight          how often it counts in that step's sum
    count           the same, for rows outside the step too
    too_low         some of its work escaped the clock; a step's too if that of one of its cases did
    honest_ms       its median, unless that is too low
    disturbed       its device was shared, or its samples are too far apart to say much
    usable          it has a time, which is neither
"""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from gpubench.files import digest
from gpubench.results.format import BEST, JOINT, CaseResult, Check, Remeasurement, Run, StepResult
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
    "step_name", "ranks", "message_bytes", "bus_bytes",
]  # fmt: skip
_CHECKED = ["bound", "exact", "inexact", "metrics"]
_steady, _checked, _UNCHECKED = attrgetter(*_STEADY), attrgetter(*_CHECKED), Check(error=None, bound=math.nan)
# What it has of its own.
_NUMBERS = ["kind", "median_ms", "spread", "uncertainty", "samples", "gain", "energy_j", "error", "too_low", "count"]
_OBJECTS = ["step", "contents", "conditions", "examination", "again"]
_identity = msgspec.msgpack.Encoder(enc_hook=repr).encode


def step_names(
    layers: Sequence[str], dtypes: Sequence[str], batches: Sequence[int], is_published: bool
) -> Callable[[str, int], str]:
    """From a dtype and a batch to their step's name. Cases are of several steps where a layer has several of either.

    A published table is no model, so its dtypes are apart whatever its rows are called.
    """
    by_dtype, by_batch = (len(set(zip(layers, values, strict=True))) > len(set(layers)) for values in (dtypes, batches))
    by_dtype |= is_published and len(set(dtypes)) > 1

    @cache
    def name(dtype: str, batch: int) -> str:
        return ", ".join(filter(None, [dtype if by_dtype else "", f"batch {batch}" if by_batch else ""]))

    return name


def _counts(cases: Sequence[CaseResult]) -> list[int]:
    """Each case's layer's repeats, but none for a gradient pass that a joint coefficient pass includes."""
    backward = attrgetter("layer", "batch", "dtype", "backend", "kernel")
    whole = {backward(case) for case in cases if JOINT in case.flags and case.pass_ == "coefficient"}
    return [0 if whole and case.pass_ == "gradient" and backward(case) in whole else case.repeat for case in cases]


def _as_case(step: StepResult, suite: str) -> CaseResult:
    names = "backend", "dtype", "batch", "status", "reason", "timing", "median_ms", "samples_ms", "again", "flags"
    place: Row = {"layer": "whole", "op": STEP, "pass_": STEP, "shape": {"suite": suite, "batch": step.batch}}
    if step.step_name:
        place["layer"] = place["step_name"] = place["shape"]["step"] = step.step_name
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
        "is_collective": case.ranks > 1,
        "work": case.work,
        "job": json.dumps([case.work, case.backend, kernel]),
        "implementation": case.backend if case.kernel == "builtin" else f"{case.backend}/{case.kernel}",
        **{name: metrics.get(name, math.nan) for name in ("loss", "perplexity", "edit_distance")},
        **({} if case.check else {"exact": None, "inexact": None}),
    }


class _RunRows(NamedTuple):
    facts: Row
    numbers: np.ndarray  # with the columns `_NUMBERS`
    objects: np.ndarray  # with `_OBJECTS`


class _Reader:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[int, CaseResult]] = {}
        # By its place in a run, the last case's fields and kind. Comparing with them is quicker than looking one up.
        self._last: dict[int, tuple[object, tuple[int, CaseResult]]] = {}
        self.kinds: list[Row] = []

    def _kind_of(self, case: CaseResult, place: int) -> tuple[int, CaseResult]:
        """The number of its kind, and the first case that was of it."""
        fields = _steady(case), _checked(case.check or _UNCHECKED)
        if (last := self._last.get(place)) and last[0] == fields:
            return last[1]
        identity = _identity(fields)
        if identity not in self._known:
            whole = parsed(case)
            self._known[identity] = len(self.kinds), whole
            self.kinds.append(_kind(whole))
        self._last[place] = fields, self._known[identity]
        return self._known[identity]

    def rows(self, run: Run) -> _RunRows:
        """A row for each case, and then for each step."""
        layers, dtypes, batches = ([*map(attrgetter(name), run.cases)] for name in ("layer", "dtype", "batch"))
        step_of = step_names(layers, dtypes, batches, bool(run.imported))
        cases = [*run.cases, *(_as_case(step, run.suite.name) for step in run.steps)]
        found = list(map(self._kind_of, cases, itertools.count()))
        kinds, likes = [kind for kind, _ in found], [like for _, like in found]
        steps = [case.step_name or step_of(case.dtype, case.batch) for case in cases]
        times = [(case.median_ms if case.status == "ok" else None) or math.nan for case in cases]
        scatters = [scatter(case.samples_ms) for case in cases]
        numbers = {
            "kind": kinds,
            "median_ms": times,
            "spread": [spread for spread, _ in scatters],
            "uncertainty": [uncertainty for _, uncertainty in scatters],
            "samples": [len(case.samples_ms) for case in cases],
            "gain": [case.baseline.gain if case.baseline else math.nan for case in cases],
            "energy_j": [case.energy_j for case in cases],
            "error": [case.check.error if case.check else math.nan for case in cases],
            "too_low": [
                is_too_low(like, case.flags, ms, run.ceilings) if case.flags else False
                for case, like, ms in zip(cases, likes, times, strict=True)
            ],
            "count": _counts(cases),
        }
        objects: dict[str, Sequence[object]] = {
            "step": steps,
            "contents": [*[None] * len(run.cases), *self._held_by_steps(run, kinds, steps)],
            "conditions": [case.conditions for case in cases],
            "examination": [case.examination for case in cases],
            "again": [
                _again(one.again, like, run) if one.again else () for one, like in zip(cases, likes, strict=True)
            ],
        }
        flat = itertools.chain.from_iterable(objects[name] for name in _OBJECTS)
        return _RunRows(
            _facts(run),
            np.array([numbers[name] for name in _NUMBERS], float).T,
            np.fromiter(flat, object).reshape(len(_OBJECTS), len(cases)).T,
        )

    def _held_by_steps(self, run: Run, kinds: list[int], steps: list[str]) -> list[str]:
        """The contents of each measured step. `kinds` and `steps` are those of the run's rows."""
        if not run.steps:
            return []
        parts: dict[str, dict[tuple[str, str], tuple[str, int]]] = defaultdict(dict)  # each step's work and repeats
        for case, kind, step in zip(run.cases, kinds, steps, strict=False):
            if self.kinds[kind]["in_step"]:
                parts[step][case.layer, case.pass_] = self.kinds[kind]["work"], case.repeat
        return [_contents(parts[step].values()) for step in steps[len(run.cases) :]]


def _again(again: list[Remeasurement], case: CaseResult, run: Run) -> list[tuple[Remeasurement, bool]]:
    """A case's further measurements, each with whether it is too low."""
    return [(one, is_too_low(case, one.flags, one.median_ms or 0, run.ceilings)) for one in again]


def _contents(held: Iterable[tuple[str, int]]) -> str:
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
    reader, found = _Reader(), dict[tuple[Any, ...], _RunRows]()
    identity = itemgetter("started", "run", "source", "history", "machine", "card")
    for index, source in enumerate(sources):
        for one in each_run(source, reader.rows, skipped):
            one.facts["source"] = index
            found[identity(one.facts)] = one
    if not reader.kinds:
        return pd.DataFrame()
    in_time = [found[key] for key in sorted(found, key=lambda key: key[:3])]
    return _judged(_joined(in_time, _frame(reader.kinds)))


def _joined(each: list[_RunRows], kinds: pd.DataFrame) -> pd.DataFrame:
    """Sets each row's kind and run beside what it has of its own."""
    numbers = pd.DataFrame(np.concatenate([one.numbers for one in each]), columns=_NUMBERS, copy=False)
    numbers["number"] = np.repeat(np.arange(len(each)), [len(one.numbers) for one in each])
    objects = pd.DataFrame(np.concatenate([one.objects for one in each]), columns=_OBJECTS, dtype=object, copy=False)
    runs = _frame([one.facts for one in each])
    runs["started"] = pd.to_datetime(runs["started"], utc=True)
    for flag in ("shared", "noisy", "throttled", JOINT):
        kinds[flag] = [flag in flags for flags in kinds["flags"]]
    taken = kinds.take(numbers.pop("kind").to_numpy(int)), runs.take(numbers["number"].to_numpy())
    table = pd.concat([*(part.reset_index(drop=True) for part in taken), numbers, objects], axis=1)
    return table.astype({"samples": int, "count": int, "too_low": bool})


def _frame(rows: list[Row]) -> pd.DataFrame:
    """Text stays as Python's own strings, which the rows then share."""
    frame = pd.DataFrame(rows, dtype=object)
    kinds = {name: set(map(type, frame[name])) for name in frame}
    plain = {name: found.pop() for name, found in kinds.items() if found in ({int}, {float}, {bool})}
    figures = [name for name in ("batch_share", "tokens", "density", "tile_fill", "bound") if name in frame]
    return frame.astype(plain | dict.fromkeys(figures, float))


def _steps_that_escape(table: pd.DataFrame) -> list[int]:
    """The measured steps that ran a case whose work escapes the clock, which their own timing need not have seen."""
    place = ["number", "step", "implementation"]
    cases = table.loc[table["in_step"] & table["median_ms"].notna(), [*place, "work", "too_low"]]
    is_unavoidable = cases.groupby(["number", "work"])["too_low"].transform("all")
    escaping = pd.concat([cases[cases["too_low"]], cases[is_unavoidable].assign(implementation=BEST)])
    return list(table.loc[table["is_step"], place].reset_index().merge(escaping, on=place)["index"].unique())


def _judged(table: pd.DataFrame) -> pd.DataFrame:
    """Adds each row's weight, and what its flags and samples make of its time."""
    table["weight"] = table["count"].where(table["in_step"], 0)
    table["is_step"] = (contents := table.pop("contents")).notna()
    table["work"] = table["work"].mask(table["is_step"], contents)
    if table["too_low"].any() and table["is_step"].any():
        table.loc[_steps_that_escape(table), "too_low"] = True
    limit = table["device_kind"].map(NOISY).astype(float)
    is_wild, is_flagged = table["spread"] > WILD * limit, table.pop("noisy")
    unflagged = is_wild & ~is_flagged  # by an earlier version
    table["flags"] = table["flags"].mask(unflagged, table.loc[unflagged, "flags"].map(lambda flags: [*flags, "noisy"]))
    # Milder noise is weighed by the interval that it widens, as long as the samples show it.
    table["disturbed"] = table.pop("shared") | is_wild | (is_flagged & ~(table["uncertainty"] > limit))
    table["honest_ms"] = table["median_ms"].mask(table["too_low"])
    table["usable"] = table["honest_ms"].notna() & ~table["disturbed"]
    return table


def rows_in(table: pd.DataFrame) -> list[Row]:
    names = list(table.columns)
    return [dict(zip(names, values, strict=True)) for values in table.to_numpy(object).tolist()]


def header_of(table: pd.DataFrame) -> Run:
    """The latest of the rows' runs, without its cases."""
    header: Run = table["header"].iloc[int(table["number"].to_numpy().argmax())]
    return header
