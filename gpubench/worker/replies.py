"""What the worker answers."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.kernel import Origin
from gpubench.backends.tiles import TileTable
from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import Conditions
from gpubench.errors import GpubenchError
from gpubench.measure.timing import Reading
from gpubench.ops import Case
from gpubench.results.format import Baseline, Check, Examination, Timing, Usage


@dataclass(frozen=True)
class Hello:
    device: DeviceInfo
    versions: dict[str, dict[str, Any]]  # by backend: the software that its times depend on
    kernels: dict[tuple[str, str, str], list[str]]  # by backend, op and pass
    reserves: tuple[str, ...] = ()  # backends that are loaded only if the others lack a case. They have `versions`
    gpus: int = 0  # that are visible, if the device is one of them

    @cached_property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(backend for backend, _, _ in self.kernels))

    @property
    def software(self) -> dict[str, Any]:
        return {name: version for versions in self.versions.values() for name, version in versions.items()}

    def using(self, backends: set[str]) -> "Hello":
        """Without the versions of the reserves that are not among these."""
        idle = set(self.reserves) - backends
        return replace(self, versions={name: found for name, found in self.versions.items() if name not in idle})


@dataclass(frozen=True)
class Plan:
    """What a kernel makes of a case, and of the tiles that were suggested for it."""

    start: Tile
    start_source: str  # default, suite or file
    default: Tile
    space: dict[str, list[int]]
    trial_case: Case  # the case itself, or the slice of it on which tiles are screened
    narrowed: tuple[str, ...] = ()  # the parameters whose values the suite lists
    notes: tuple[str, ...] = ()
    fingerprint: str = ""
    origin: Origin = Origin.OWN
    constant: tuple[str, ...] = ()  # the inputs that the kernel prepares once
    follows: str | None = None  # the backend whose kernel has the same tiles and compiles faster


@dataclass(frozen=True)
class Candidates:
    """The tiles worth a trial, cheapest first."""

    tiles: TileTable
    costs: np.ndarray


@dataclass(frozen=True)
class PackedBuild:
    """A `Build` as bytes, which the command passes on to a compiler without importing what it needs."""

    key: str
    pickled: bytes = field(repr=False)


@dataclass(frozen=True)
class Passed:
    check: Check | None = None
    usage: Usage | None = None


@dataclass(frozen=True, kw_only=True)
class Measured(Passed):
    timing: Timing
    median_ms: float
    samples_ms: list[float]
    flags: list[str] = field(default_factory=list)
    conditions: Conditions | None = None
    baseline: Baseline | None = None  # the rival that was timed beside it
    energy_j: float | None = None
    tile_fill: float | None = None
    examination: Examination | None = None
    own_buffers: bool = False  # of a step whose layers did not read each other's outputs


@dataclass(frozen=True)
class Failed:
    status: Literal["wrong", "crashed", "timeout"]
    reason: str
    check: Check | None = None
    usage: Usage | None = None
    conditions: Conditions | None = None
    examination: Examination | None = None


@dataclass(frozen=True)
class Skipped:
    reason: str
    too_large: bool = False


@dataclass(frozen=True)
class RankSample:
    reading: Reading
    fault: str | None  # of its output


@dataclass(frozen=True)
class RankWatch:
    conditions: Conditions  # of its device, since the case was loaded
    busy_s: float  # the CPU time of its process so far


# Every message from the worker is one of the following. The last three end a request.


@dataclass(frozen=True)
class Warned:
    message: str


@dataclass(frozen=True)
class ReferenceWork:
    """The worker has begun or ended a reference, whose time does not count against a kernel's deadline."""

    has_begun: bool


@dataclass(frozen=True)
class Answered:
    reply: Any


@dataclass(frozen=True)
class Refused:
    error: GpubenchError


@dataclass(frozen=True)
class Raised:
    reason: str


Message = Warned | ReferenceWork | Answered | Refused | Raised
