"""The one interface through which a kernel is tuned, checked and timed."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gpubench.backends.layouts import BATCH_LAST, PYTORCH, Layout
from gpubench.backends.tiles import Tile, TileTable
from gpubench.devices import DeviceInfo, Replay
from gpubench.files import PACKAGE
from gpubench.ops import Case, Tensor
from gpubench.sources import source_digest, with_imports

PLAIN_WEIGHTS = "plain"  # as a format
# Device arrays by tensor name, with "workspace" as bytes. The runner owns them.
Buffers = Mapping[str, Any]
# From work that takes a stream to its replay, or to None if it cannot be recorded.
Recorder = Callable[[Callable[[Any], object]], Replay | None]


@dataclass(frozen=True)
class Launch:
    """Calling it queues the whole pass on a stream, without allocating or synchronising."""

    run: Callable[[Any], object]
    # Completes the outputs before a check, outside the timing: copies a library's own arrays, or decodes a best path.
    collect: Callable[[], None] | None = None
    capturable: bool = True
    # The main GPU kernel's threads, registers, shared_bytes, local_bytes and occupancy.
    usage: dict[str, Any] | None = None
    # Redoes what a library needs outside the timing when the inputs have changed, such as a copy in its own layout.
    refresh: Callable[[], None] | None = None
    # Records work as a graph in the device's place, for a library that allocates as it runs and so has to know.
    # The work may hold other backends' launches too.
    record: Recorder | None = None
    # Lets go of the outputs that a library allocated in the last run, so that the next launch can reuse their memory.
    discard: Callable[[], None] | None = None

    def __call__(self, stream: Any) -> None:
        self.run(stream)


@dataclass(frozen=True)
class Build:
    """Compiling that any process can do without a device, since it leaves its code in the cache on disk."""

    key: str
    function: Callable[..., object]  # at a module's top level, so that it can be pickled
    arguments: tuple[Any, ...]

    def run(self) -> None:
        self.function(*self.arguments)


class Declined(Exception):
    """Raised by `bind` when it finds only then that the kernel cannot run its case, which is skipped."""


class Rounding(Enum):
    """How a kernel rounds. `measure.standard` says what each is held to."""

    ONCE = auto()  # it works in float32, and rounds each output as it stores it
    SUMS = auto()  # in 16 bits it may round partial sums and other intermediate results too, as libraries do
    INEXACT = auto()  # its algorithm rounds more by design, as Winograd's does


class Origin(Enum):
    """Whose a kernel is, which decides how its settings are chosen and how long it is examined."""

    OWN = auto()  # gpubench's. Its tiles are searched, and its speed depends only on what its fingerprint covers
    PLUGIN = auto()  # its tiles are searched, and nothing is known of it
    VENDOR = auto()  # a vendor's. Its few forms are different algorithms, and all are tried, even untuned


class Kernel(ABC):
    """An implementation of one case on one device."""

    name: ClassVar[str] = "builtin"
    dtypes: ClassVar[tuple[str, ...]] = ("float32",)
    # Of the quantised weights that it can read. A plugin that lists any gets plain ones only if it lists those too.
    weight_formats: ClassVar[tuple[str, ...]] = ()
    origin: ClassVar[Origin] = Origin.PLUGIN
    extras: ClassVar[tuple[str, ...]] = ()  # the op's optional fields that it implements, such as attention's `page`
    # Short ways to give its `buffer_layout` and its `rounding`.
    batch_last: ClassVar[bool] = False
    rounds_sums: ClassVar[bool] = False
    inexact: ClassVar[bool] = False
    # A library picks its algorithm, and has inexact ones for this op. Its exact check shows which it has picked.
    may_be_inexact: ClassVar[bool] = False
    # Whether the tiles and ranges in a suite file describe this kernel.
    follows_suite: ClassVar[bool] = False
    # Inputs that it may prepare once, in `bind`, as weights are packed for inference. They are part of its key.
    constant: ClassVar[tuple[str, ...]] = ()
    # A backward pass that reads the forward pass's inputs, and works out the rest again, as autograd does.
    recomputes_forward: ClassVar[bool] = False
    # A backend whose kernel has the same tiles and compiles faster. This kernel tries the tiles that won there.
    follows: ClassVar[str | None] = None

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        self.case = case
        self.device = device
        # For compiling that has to happen in `bind`: the time spent inside it does not count towards a hang.
        self.off_the_clock: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def buffer_layout(self) -> Layout:
        return BATCH_LAST if self.batch_last else PYTORCH

    @property
    def rounding(self) -> Rounding:
        if self.inexact:
            return Rounding.INEXACT
        return Rounding.SUMS if self.rounds_sums and self.case.precision.output.roundoff else Rounding.ONCE

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The case's, unless the kernel keeps a state of its own between passes."""
        return self.case.inputs

    @property
    def outputs(self) -> dict[str, Tensor]:
        return self.case.outputs

    def extra_roundings(self) -> float:
        """For a vendor's algorithm that is known to lose precision: the float32 rounding errors that it adds."""
        return 0.0

    def notes(self) -> list[str]:
        """What the report should say of how it works, such as what stands in for a kernel that a library lacks."""
        return []

    def flags(self) -> list[str]:
        """What a reader of its time should know."""
        return []

    @property
    def reads_its_formats(self) -> bool:
        """Whether the case's dtype and weights are among its own. If not, ask it only why it is `unsupported`."""
        return self.case.dtype in self.dtypes and self._reads_the_weights

    @property
    def _reads_the_weights(self) -> bool:
        only_those_listed = self.weight_formats and self.origin is Origin.PLUGIN
        listed = self.weight_formats if only_those_listed else (PLAIN_WEIGHTS, *self.weight_formats)
        return (self.case.op.weight_format or PLAIN_WEIGHTS) in listed

    def unsupported(self) -> str | None:
        """Why this kernel cannot run its case, if it cannot."""
        case, weights = self.case, self.case.op.weight_format
        if not self._reads_the_weights:
            if self.origin is Origin.PLUGIN:
                return f"this kernel does not list {weights or PLAIN_WEIGHTS} among its weight_formats"
            others = "triton and --backend torch have" if self.device.kind == "cuda" else "torch has"
            return f"this backend has no kernel for {weights} weights; --backend {others} one"
        if weights and case.precision.scaled:
            return f"with {weights} weights the dtype is that of the activations, which {case.dtype} cannot be"
        if lacking := self.lacks():
            return lacking
        if case.precision.scaled and not case.scales:
            return f"{case.dtype} is defined only for dense and matmul, with no sparse operand"
        if case.dtype not in self.dtypes:
            others = "; --backend triton and --backend torch have it" if case.precision.scaled else ""
            return f"{case.dtype} is not implemented by this backend's kernel, only {', '.join(self.dtypes)}{others}"
        if case.precision.scaled and self.device.kind == "cuda" and self.device.sm < 89:
            return f"{case.dtype} needs sm_89 or later; this GPU is {self.device.architecture}"
        return None

    def lacks(self) -> str | None:
        """Which of the op's `extras` it does not implement, as a reason not to run."""
        if not (missing := " or ".join(name for name in self.case.op.extras if name not in self.extras)):
            return None
        if self.origin is Origin.PLUGIN:
            return f"this kernel does not list {missing} among its extras"
        return f"this backend has no kernel for {self.case.op.name} with {missing}"

    def space(self) -> dict[str, list[int]]:
        """The values that the tuner may give each tile parameter."""
        return {}

    def default_tile(self, given: Tile) -> Tile:
        """A good tile for the case that keeps the given parameters."""
        return {name: values[0] for name, values in self.space().items()} | given

    def impossible(self, tile: Tile) -> str | None:
        """Why a tile cannot run, where that is known without compiling it."""
        return None

    def cost(self, tile: Tile) -> float:
        """A rough guess at a possible tile's time, in any unit. Tiles far dearer than the cheapest are not tried."""
        return 1.0

    def costs(self, tiles: TileTable) -> np.ndarray:
        """Each tile's cost, or infinity where it is impossible. A kernel with a large space does this as arrays."""
        return np.array([math.inf if self.impossible(tile) else self.cost(tile) for tile in tiles], float)

    def cheapest(self, space: dict[str, list[int]]) -> Tile:
        """The possible tile of least cost in a space, or its first if none is possible."""
        tiles = TileTable.of(space)
        return tiles.tile(int(np.argmin(self.costs(tiles))))

    def tile_fill(self, tile: Tile) -> float | None:
        """The share of its tiles' area that is output, and not padding, where that is known."""
        return None

    def trial_case(self) -> Case:
        """The slice of the case on which tiles may be screened."""
        return self.case

    def miniature(self) -> "Kernel | None":
        """This kernel on a small case of the same kind, if its own launches are too dear to check on hard data."""
        return None

    def workspace_bytes(self, tile: Tile) -> int:
        return 0

    def hidden_bytes(self) -> int:
        """Memory that a library allocates for itself."""
        return 0

    def compile(self, tile: Tile) -> None:  # noqa: B027
        """Does the slow part of `bind` ahead of it. Called from several threads at once."""

    def builds(self, tile: Tile) -> list[Build]:
        """What `compile` would find missing from the cache on disk, for other processes to compile ahead of it."""
        return []

    @abstractmethod
    def bind(self, tile: Tile, buffers: Buffers) -> Launch: ...

    def release(self) -> None:  # noqa: B027
        """Called once the case's launches and buffers are gone, to free what a library still holds for it."""

    def sources(self) -> tuple[Path, ...]:
        """The files and folders whose editing makes earlier trials stale."""
        files = {Path(inspect.getfile(kind)) for kind in type(self).__mro__ if issubclass(kind, Kernel)}
        own = {file.parent for file in files if file.is_relative_to(PACKAGE)}
        return tuple(sorted(own | with_imports(file for file in files if not file.is_relative_to(PACKAGE))))

    def fingerprint(self) -> str:
        return source_digest(*self.sources())
