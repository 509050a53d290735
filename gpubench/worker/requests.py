"""What the worker can be asked. A request's base class gives the type of its reply."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np

from gpubench.backends import Tile
from gpubench.devices import DeviceInfo
from gpubench.measure.stopping import FINAL, Stopping
from gpubench.ops import Case
from gpubench.plugin.version import Version
from gpubench.results.format import Trial
from gpubench.worker.replies import (
    Candidates,
    Failed,
    Hello,
    Measured,
    PackedBuild,
    Passed,
    Plan,
    RankSample,
    RankWatch,
    Skipped,
)

Reply = TypeVar("Reply")
# Among the backends of `Open`: those that are the device's own.
OWN_BACKENDS = "*"
DEFAULT_TIMEOUT_S = 900.0


@dataclass(frozen=True)
class Job:
    """A case on one kernel. Each request names its job, so a fresh worker can take up where a dead one left off."""

    case: Case
    backend: str
    kernel: str = "builtin"
    label: str = field(default="", compare=False)  # for progress and profilers


@dataclass(frozen=True)
class Sampling:
    """How a winner is measured."""

    samples: int | None = None  # by default, until the median settles
    energy: bool = False
    seconds: float = 20.0  # of a sustained product

    def stopping(self, device_kind: str) -> Stopping:
        return Stopping(self.samples, self.samples) if self.samples else FINAL[device_kind]


class Request(Generic[Reply]):
    # A short --timeout is meant for one kernel, not for loading libraries or compiling.
    is_setup: ClassVar[bool] = False

    @property
    def expected_s(self) -> float:
        """What its launches are known to take, which a deadline allows for."""
        return 0.0


@dataclass(frozen=True)
class ListDevices(Request[list[DeviceInfo]]):
    is_setup = True
    gpus: bool


@dataclass(frozen=True)
class Open(Request[Hello]):
    """Opens the device and loads the kernels. Every new worker is sent this first."""

    is_setup = True
    device: str
    backends: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    flush: bool = True
    true_outputs: bool = False  # a backward pass reads its layer's real output, as a dump needs
    version: Version | None = None  # of the plugins, to load in their place
    timeout_s: float = DEFAULT_TIMEOUT_S  # of a case, to which it holds any workers that it starts itself


@dataclass(frozen=True)
class MeasureCeilings(Request[dict[str, float]]):
    is_setup = True
    names: tuple[str, ...]


@dataclass(frozen=True)
class MeasureFloors(Request[dict[str, float]]):
    """The time of an empty launch, for each way of timing."""

    is_setup = True


@dataclass(frozen=True)
class ListRunnable(Request[list[Job]]):
    is_setup = True
    jobs: tuple[Job, ...]


@dataclass(frozen=True)
class MakePlan(Request[Plan | Skipped]):
    is_setup = True
    job: Job
    suggested: Tile = field(default_factory=dict)  # by the suite
    ranges: dict[str, list[int]] = field(default_factory=dict)  # the suite's search
    reused: Tile | None = None  # from an earlier result


@dataclass(frozen=True)
class ListCandidates(Request[Candidates]):
    is_setup = True
    job: Job
    plan: Plan


@dataclass(frozen=True)
class ListBuilds(Request[list[list[PackedBuild]]]):
    """For each tile, what another process could compile for it that is not yet in the cache."""

    is_setup = True
    job: Job
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class RunBuild(Request[None]):
    """Needs no `Open`, and no device."""

    is_setup = True
    build: PackedBuild


@dataclass(frozen=True)
class Compile(Request[None]):
    """Compiles tiles on the worker's own threads, for a kernel that has no builds."""

    job: Job
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class TryTile(Request[Trial]):
    """A short timing, then the real-valued check of what the last launch left."""

    job: Job
    tile: Tile


@dataclass(frozen=True)
class Race(Request[list[float]]):
    """The tiles' median times, interleaved."""

    job: Job
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class Verify(Request[Passed | Failed | Skipped]):
    job: Job
    tile: Tile
    dump: Path | None = None


@dataclass(frozen=True)
class Confirm(Request[Measured | Failed | Skipped]):
    """Every check at full size, around a fresh measurement that is interleaved with the rival's if there is one."""

    job: Job
    tile: Tile
    rival: Tile | None = None
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class BeginChain(Request[None]):
    images: np.ndarray | None


@dataclass(frozen=True)
class VerifyLink(Request[Passed | Failed | Skipped]):
    """Verifies a case on what its neighbours' kernels gave, and keeps what it gives for them."""

    is_setup = True
    job: Job
    tile: Tile
    place: int
    dump: Path | None


@dataclass(frozen=True)
class Winner:
    """A job as it passed on its own."""

    job: Job
    tile: Tile = field(hash=False)
    inexact: bool  # it was held to the wider bounds
    median_ms: float


@dataclass(frozen=True)
class TimeStep(Request[Measured | Failed | Skipped]):
    """Times jobs as one launch, and then checks what that launch left."""

    is_setup = True
    order: tuple[Winner, ...]  # once for each launch
    places: tuple[int, ...] | None  # if the layers are a chain: the place in it of each launch's layer
    sampling: Sampling

    @property
    def step_s(self) -> float:
        return sum(one.median_ms for one in self.order) / 1e3

    @property
    def expected_s(self) -> float:
        return self.step_s * (self.sampling.samples or 1)


@dataclass(frozen=True)
class TimeModule(Request[Measured | Failed | Skipped]):
    """Runs the user's code that builds a PyTorch module, and times that."""

    is_setup = True
    case: Case  # any of its layers'
    source: str
    trains: bool
    sampling: Sampling


# What a worker asks of those that it has started for the ranks of a collective.


@dataclass(frozen=True)
class JoinRanks(Request[Skipped | None]):
    is_setup = True
    job: Job
    rank: int
    meeting: str  # the file at which the ranks find each other


@dataclass(frozen=True)
class LoadRank(Request[Skipped | None]):
    job: Job


@dataclass(frozen=True)
class SampleRank(Request[RankSample]):
    """One launch with all the other ranks, timed and checked."""

    delay_ms: float
    flush: bool


@dataclass(frozen=True)
class WatchRank(Request[RankWatch]):
    pass
