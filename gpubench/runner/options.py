"""The keywords of `run` and `verify`, and the small groups in which the runner reads them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpubench.backends import BACKENDS
from gpubench.devices import parse_device
from gpubench.errors import InputError, suggest
from gpubench.suite import Selection, Suite
from gpubench.tuning.effort import DEFAULT_TRIALS, PROFILES, Effort
from gpubench.worker.requests import DEFAULT_TIMEOUT_S, Sampling

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Labels:
    """What a result is marked with, and where it goes."""

    machine: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    out: Path | None = None
    force: bool = False


@dataclass(frozen=True)
class Checking:
    """What `verify` does besides checking each case's starting tile."""

    dump: Path | None = None
    all_tiles: bool = False
    most_tiles: int | None = None


@dataclass(frozen=True)
class Options:
    """The keywords of `run` and `verify`. Each is the command-line option of that name."""

    device: str = "auto"
    backends: Sequence[str] = ()
    vendor_only: bool = False
    kernels: Sequence[str] = ()
    plugins: Sequence[Place] = ()
    layers: Sequence[str] = ()
    passes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    batches: Sequence[int] = ()
    tune: bool = True
    trials: int | None = None
    budget: float | None = None
    samples: int | None = None
    retune: bool = False
    tiles_from: Place | None = None
    flush: bool = True
    energy: bool = False
    timeout: float = DEFAULT_TIMEOUT_S
    seed: int = 0
    machine: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    out: Place | None = None
    force: bool = False
    dump: Place | None = None
    all_tiles: bool = False
    chain: bool = False
    images: Place | None = None
    step: bool | None = None  # by default, if the suite is a model
    seconds: float = Sampling.seconds

    def __post_init__(self) -> None:
        for name in ("backends", "kernels", "plugins", "layers", "passes", "dtypes", "batches"):
            value = getattr(self, name) or ()
            object.__setattr__(self, name, (value,) if isinstance(value, str | int | os.PathLike) else tuple(value))
        kind, _ = parse_device(self.device)
        for backend in self.backends:
            if backend not in BACKENDS:
                raise InputError(f"--backend: unknown backend '{backend}'; {suggest(backend, BACKENDS)}")
            if kind != "auto" and kind not in BACKENDS[backend]:
                raise InputError(f"--backend {backend} does not run on --device {self.device}")
        if len({BACKENDS[name] for name in self.backends if len(BACKENDS[name]) == 1}) > 1:
            raise InputError("--backend: a run uses one device, so cpu cannot join a GPU backend; run them apart")
        for name, least in (
            ("trials", 1),
            ("samples", 1),
            ("budget", 0),
            ("timeout", 0.001),
            ("seed", 0),
            ("seconds", 0),
        ):
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise InputError(f"--{name}: must be a finite number, at least {least}; got {value}")
        if self.all_tiles and self.chains:
            raise InputError("--all-tiles cannot be combined with --chain or --images, which run one tile a case")
        if self.retune and not self.tunes:
            raise InputError("--retune contradicts --no-tune and --tiles-from")

    @property
    def selection(self) -> Selection:
        return Selection(self.layers, self.passes, self.dtypes, self.batches)

    @property
    def labels(self) -> Labels:
        return Labels(self.machine, dict(self.tags), Path(self.out) if self.out else None, self.force)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.samples, self.energy, self.seconds)

    @property
    def checking(self) -> Checking:
        return Checking(Path(self.dump) if self.dump else None, self.all_tiles, self.trials)

    def effort(self, device_kind: str, suite_trials: int | None) -> Effort:
        trials = self.trials or suite_trials or DEFAULT_TRIALS
        return Effort(PROFILES[device_kind], self.tunes, trials, self.budget, self.seed, self.retune)

    def measures_step(self, suite: Suite) -> bool:
        return suite.is_model and not self.layers if self.step is None else self.step

    @property
    def chains(self) -> bool:
        return self.chain or self.images is not None

    @property
    def tunes(self) -> bool:
        return self.tune and self.tiles_from is None

    @property
    def wanted_device(self) -> str:
        """`auto` follows the backends, where they run on one kind of device only."""
        implied = [BACKENDS[name][0] for name in self.backends if len(BACKENDS[name]) == 1]
        return implied[0] if implied and parse_device(self.device)[0] == "auto" else self.device
