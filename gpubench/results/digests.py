"""Result files reduced to their medians, for reading thousands at once.

Samples and trials are most of a file. msgspec skips them without building them, which keeps ten years of nightly runs
to seconds.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpubench.errors import InputError
from gpubench.results.format import FAILED, FORMAT, CaseResult, Run, kernel_key, work_key
from gpubench.results.store import read_run, result_files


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


@dataclass(frozen=True)
class Visit:
    """A run, without its cases."""

    id: str
    started: datetime
    suite: str
    kind: str
    software: dict[str, Any]


@dataclass(frozen=True)
class Digest:
    visit: Visit
    card: Card
    times: dict[Key, tuple[str, float, dict[str, int] | None]]  # each passing case's layer, median and tile
    counts: dict[Key, int]  # how often a case is part of the step, where that is not once
    failed: int
    complete: bool
    flags: frozenset[str]
    origin: str = ""  # the file's name
    units: int = 0  # threads or SMs


class _Named(msgspec.Struct):
    name: str
    label: str | None = None
    kind: str = ""
    uuid: str | None = None
    index: int = 0
    units: int | None = None


class _Timing(msgspec.Struct, frozen=True, gc=False):
    method: str
    flush: bool


class _Case(msgspec.Struct, gc=False, rename={"pass_": "pass"}):
    layer: str
    op: str
    pass_: str
    dtype: str
    backend: str
    status: str
    shape: msgspec.Raw
    kernel: str = "builtin"
    constant: tuple[str, ...] = ()
    timing: _Timing | None = None
    tile: msgspec.Raw = msgspec.Raw(b"null")
    median_ms: float | None = None
    repeat: int = 1
    variant_of: str | None = None
    flags: tuple[str, ...] = ()


class _Run(msgspec.Struct):
    format: int
    started: str
    suite: _Named
    machine: _Named
    device: _Named
    cases: list[_Case]
    complete: bool = True
    id: str = ""
    software: dict[str, Any] = {}


_DECODER = msgspec.json.Decoder(_Run)
_tile_of = lru_cache(4096)(msgspec.json.Decoder(dict[str, int] | None).decode)


@lru_cache(2**17)
def _key_of(op: str, shape: bytes, pass_: str, dtype: str, backend: str, kernel: str, timing: _Timing | None) -> Key:
    mode = (timing.method, timing.flush) if timing else (None, None)
    return Key(work_key(op, json.loads(shape), pass_, dtype), backend, kernel, *mode)


def _digest(run: _Run, origin: str) -> Digest:
    if run.format != FORMAT:
        raise ValueError
    started, device = datetime.fromisoformat(run.started), run.device
    times, counts = dict[Key, tuple[str, float, Any]](), dict[Key, int]()
    for c in run.cases:
        if c.status == "ok" and c.median_ms and 0 < c.median_ms < math.inf:
            key, count = (
                _key_of(c.op, bytes(c.shape), c.pass_, c.dtype, c.backend, kernel_key(c.kernel, c.constant), c.timing),
                0 if c.variant_of else c.repeat,
            )
            if key in times:  # of equal layers, the first gives the name
                counts[key] = counts.get(key, 1) + count
                continue
            times[key] = c.layer, c.median_ms, _tile_of(bytes(c.tile))
            if count != 1:
                counts[key] = count
    visit = Visit(
        run.id, started if started.tzinfo else started.replace(tzinfo=UTC), run.suite.name, device.kind, run.software
    )
    label = f"cuda:{device.index}" if device.kind == "cuda" else device.kind
    card = Card(Station(device.name, run.machine.label), run.machine.name, device.uuid, label)
    failed, flags = sum(c.status in FAILED for c in run.cases), frozenset(flag for c in run.cases for flag in c.flags)
    return Digest(visit, card, times, counts, failed, run.complete, flags, origin, device.units or 0)


def digest_of(run: Run) -> Digest:
    return _digest(_DECODER.decode(run.model_dump_json(by_alias=True)), Path(run.path).stem if run.path else run.id)


def _read(path: Path) -> Digest:
    try:
        return _digest(_DECODER.decode(path.read_bytes()), path.stem)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        # The thorough reader either says what is wrong, or copes, as with a file that an editor saved as UTF-16.
        return digest_of(read_run(path))


def read_digests(source: Path, skipped: Callable[[str], object]) -> Iterator[Digest]:
    """A file that is named must be sound. One found in a folder is reported to `skipped` if it is not."""
    if not source.is_dir():
        yield _read(source)
        return
    for path in result_files(source):
        try:
            yield _read(path)
        except InputError as error:
            skipped(f"skipped {error}")
