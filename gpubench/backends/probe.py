"""A kernel that brings its own memory and its own check, as the measurements of a device's health do."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from gpubench.backends.kernel import Buffers, Kernel, Launch, Origin, Tile
from gpubench.devices import Device
from gpubench.ops import PRECISIONS

# A product's rows of x repeat after so many, and those of w after so many, so that the host can work out every result.
PERIODS = 61, 67
# Each bit is tried both ways: a word's pattern is a hash of its place, exclusive-or one of these.
PATTERN_KEYS = 0x00000000, 0xFFFFFFFF, 0x55555555, 0xAAAAAAAA


@dataclass(frozen=True)
class Rig:
    launch: Launch
    # What is wrong with the launches so far, if anything. It is called outside the timing, before each sample and last.
    fault: Callable[[], str | None] = lambda: None
    figures: dict[str, float] = field(default_factory=dict)  # what else it found, such as each peer's GB/s


class ProbeKernel(Kernel):
    origin = Origin.OWN
    dtypes: ClassVar[tuple[str, ...]] = tuple(PRECISIONS)
    # Its figure depends on links that a machine's GPUs share, so no other GPU's probe may run meanwhile.
    needs_the_machine: ClassVar[bool] = False

    @abstractmethod
    def rig(self, device: Device) -> AbstractContextManager[Rig]:
        """Allocates the probe's memory, and gives its launch and its check.

        Raises Declined if it does not apply here.
        """

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        raise TypeError("a probe takes no buffers")


class EmptyLaunchProbe(ProbeKernel):
    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        yield Rig(Launch(device.nothing, capturable=False))


def periodic_product(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One period of the rows of x and of w, from -1 to 1, and the exact x w^T of those."""
    generator = np.random.default_rng(0)
    x, w = (generator.integers(-1, 2, (period, side)).astype(np.float32) for period in PERIODS)
    return x, w, x @ w.T


def corruption(count: int, what: str, first: str) -> str | None:
    return (
        f"silent corruption: {count:,} of {what} {'was' if count == 1 else 'were'} wrong, the first {first}"
        if count
        else None
    )
