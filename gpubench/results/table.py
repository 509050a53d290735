"""The one reader of many results: a table with a row for each run and case, and for each whole step.

Samples and trials are most of a file. msgspec skips them without building them, which keeps ten years of nightly runs
to seconds. What it does read is picked from the result format's own fields.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pandas as pd
from pydantic import BaseModel

from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import Conditions
from gpubench.errors import InputError
from gpubench.results.format import (
    FORMAT,
    CaseResult,
    Machine,
    Run,
    StepResult,
    SuiteRecord,
    Timing,
    kernel_key,
    work_key,
)
from gpubench.results.store import Source, read_run, result_files
from gpubench.results.weights import step_weights
from gpubench.suite.model import LeftOut

STEP = "step"  # the op and the pass of a whole step's row
STEP_LAYER = "whole"

_work_of = lru_cache(2**12)(json.loads)


class Key(NamedTuple):
    """What makes two times comparable. A layer's name is no part of it."""

    work: str
    backend: str
    kernel: str
    method: str | None
    flush: bool | None

    @classmethod
    def of(cls, case: CaseResult) -> "Key":
        timing = (case.timing.method, case.timing.flush) if case.timing else (None, None)
        return cls(case.work, case.backend, case.kernel_key, *timing)

    @property
    def job(self) -> tuple[str, str, str]:
        """What ran, however it was timed."""
        return self.work, self.backend, self.kernel

    @property
    def is_step(self) -> bool:
        return self.work.startswith(f'["{STEP}",')

    @property
    def columns(self) -> dict[str, Any]:
        op, shape, pass_, dtype = _work_of(self.work)
        batch = shape.get("batch") if isinstance(shape, dict) else None
        names = {"backend": self.backend, "kernel": self.kernel, "flush": self.flush}
        return {"op": op, "pass": pass_, "dtype": dtype, "batch": batch} | names


class Station(NamedTuple):
    """Whose history a run belongs to. Not the host's name, which changes nightly on CI runners."""

    device: str
    label: str | None

    @classmethod
    def of(cls, run: Run) -> "Station":
        return cls(run.device.name, run.machine.label)

    def __str__(self) -> str:
        return f"{self.device} ({self.label})" if self.label else self.device


class Card(NamedTuple):
    """One piece of hardware."""

    station: Station
    host: str
    uuid: str | None
    label: str  # as --device takes it

    @classmethod
    def of(cls, run: Run) -> "Card":
        return cls(Station.of(run), run.machine.name, run.device.uuid, run.device.label)


@dataclass(frozen=True, eq=False)
class RunFacts:
    """A run without its cases. Its rows share one of these."""

    id: str
    started: datetime
    suite: str
    station: Station
    host: str
    device: DeviceInfo
    software: dict[str, Any]
    complete: bool
    has_every_layer: bool  # of its suite: it is complete, and --layer did not narrow it
    path: str | None
    left_out: LeftOut | None = None

    @property
    def origin(self) -> str:
        """The file's name."""
        return Path(self.path).stem if self.path else self.id

    @property
    def card(self) -> Card:
        return Card(self.station, self.host, self.device.uuid, self.device.label)

    @property
    def setup(self) -> dict[str, Any]:
        """What may explain a change of time."""
        units = {"SMs" if self.device.kind == "cuda" else "threads": self.device.units}
        return units | {"architecture": self.device.architecture} | self.software


class Details(NamedTuple):
    """What only a comparison of devices reads of a case."""

    flops: int
    energy_j: float | None
    conditions: Any  # clock_mhz, power_w, temperature_c and throttle_reasons, or None


class Row(NamedTuple):
    run: RunFacts
    layer: str
    key: Key
    status: str
    reason: str | None
    median_ms: float  # NaN unless it is ok and has a time
    tile: dict[str, int] | None
    flags: tuple[str, ...]
    weight: int  # how often it counts in the step; 0 for a whole step
    details: Details | None = None


def _view(model: type[BaseModel], names: str, **kinds: Any) -> Any:
    """A struct of some of a model's fields, with their names in the file and their defaults."""
    fields = {name: model.model_fields[name] for name in [*names.split(), *kinds]}
    members = [
        (
            name,
            kinds.get(name, field.annotation),
            *([] if field.is_required() else [field.get_default(call_default_factory=True)]),
        )
        for name, field in fields.items()
    ]
    rename = {name: field.alias for name, field in fields.items() if field.alias}
    return msgspec.defstruct(model.__name__, members, kw_only=True, rename=rename, gc=False)  # type: ignore[arg-type]


_MEASURED = {"timing": _view(Timing, "method flush") | None, "median_ms": float | None}
_CASE = "layer op pass_ dtype batch backend kernel constant status reason repeat variant_of flags"
_CONDITIONS = _view(Conditions, "clock_mhz power_w temperature_c throttle_reasons")


@cache
def _decoder(in_detail: bool) -> Any:
    details = {"flops": int, "energy_j": float | None, "conditions": _CONDITIONS | None} if in_detail else {}
    case = _view(CaseResult, _CASE, shape=msgspec.Raw, tile=msgspec.Raw, **_MEASURED, **details)
    return msgspec.json.Decoder(
        _view(
            Run,
            "format id complete software settings",
            started=str,
            suite=_view(SuiteRecord, "name", left_out=dict[str, Any] | None),
            machine=_view(Machine, "name label"),
            device=dict[str, Any],
            steps=list[_view(StepResult, "backend dtype batch status reason flags", **_MEASURED)],  # type: ignore[misc]
            cases=list[case],  # type: ignore[valid-type]
        )
    )


_tile_of = lru_cache(4096)(msgspec.json.Decoder(dict[str, int] | None).decode)


@lru_cache(2**17)
def _key_of(op: str, shape: bytes, pass_: str, dtype: str, *rest: Any) -> Key:
    return Key(work_key(op, json.loads(shape), pass_, dtype), *rest)


def _row(run: RunFacts, one: Any, layer: str, what: tuple[str, bytes, str], kernel: str, tile: Any, weight: int) -> Row:
    timing = (one.timing.method, one.timing.flush) if one.timing else (None, None)
    ms = one.median_ms if one.status == "ok" and one.median_ms and 0 < one.median_ms < math.inf else math.nan
    key = _key_of(*what, one.dtype, one.backend, kernel, *timing)
    details = Details(one.flops, one.energy_j, one.conditions) if "flops" in one.__struct_fields__ else None
    return Row(run, layer, key, one.status, one.reason, ms, tile, tuple(one.flags), weight, details)


def _facts(file: Any, path: str | None) -> RunFacts:
    started, device = datetime.fromisoformat(file.started), DeviceInfo.model_validate(file.device)
    return RunFacts(
        id=file.id,
        started=started if started.tzinfo else started.replace(tzinfo=UTC),
        suite=file.suite.name,
        station=Station(device.name, file.machine.label),
        host=file.machine.name,
        device=device,
        software=file.software,
        complete=file.complete,
        has_every_layer=file.complete and not file.settings.get("layers"),
        path=path,
        left_out=file.suite.left_out and LeftOut.model_validate(file.suite.left_out),
    )


def _rows(content: bytes | str, path: str | None, in_detail: bool) -> list[Row]:
    file = _decoder(in_detail).decode(content)
    if file.format != FORMAT:
        raise ValueError
    run, rows = _facts(file, path), []
    for case, weight in zip(file.cases, step_weights(file.cases), strict=True):
        what, tile = (case.op, bytes(case.shape), case.pass_), case.tile and _tile_of(bytes(case.tile))
        rows.append(_row(run, case, case.layer, what, kernel_key(case.kernel, case.constant), tile, weight))
    for step in file.steps:
        shape = json.dumps({"suite": run.suite, "batch": step.batch}).encode()
        rows.append(_row(run, step, STEP_LAYER, (STEP, shape, STEP), "builtin", None, 0))
    return rows


def rows_of(source: Source, in_detail: bool = False) -> list[Row]:
    """One run's cases in their order, and then its steps."""
    if isinstance(source, Run):
        return _rows(source.model_dump_json(by_alias=True), source.path, in_detail)
    try:
        return _rows(Path(source).read_bytes(), str(source), in_detail)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        # Reading it whole either says what is wrong, or copes, as with a file that an editor saved as UTF-16.
        return rows_of(read_run(source), in_detail)


def _runs(source: Source, skipped: Callable[[str], object], in_detail: bool) -> Iterator[list[Row]]:
    if isinstance(source, Run) or not Path(source).is_dir():
        yield rows_of(source, in_detail)
        return
    for path in result_files(Path(source)):
        try:
            yield rows_of(path, in_detail)
        except InputError as error:
            skipped(f"skipped {error}")


def read_table(source: Source, skipped: Callable[[str], object] = print, in_detail: bool = False) -> pd.DataFrame:
    """A `Row` for each case of a run, a file or a folder, from the oldest run on. Copies of one run count once.

    A file that is named must be sound. One found in a folder is reported to `skipped` if it is not.
    """
    runs = {
        (rows[0].run.started, rows[0].run.id, rows[0].run.card): rows
        for rows in _runs(source, skipped, in_detail)
        if rows
    }
    in_order = (runs.pop(identity) for identity in sorted(runs, key=lambda identity: identity[:2]))
    table = pd.DataFrame([row for rows in in_order for row in rows], columns=list(Row._fields), dtype=object)
    return table.astype({"median_ms": float, "weight": int})


def rows_in(table: pd.DataFrame) -> Iterator[Row]:
    return map(Row._make, zip(*(table[name].tolist() for name in Row._fields), strict=True))


def runs_in(table: pd.DataFrame) -> list[list[Row]]:
    """Each run's rows."""
    return [list(rows) for _, rows in groupby(rows_in(table), key=lambda row: row.run)]
