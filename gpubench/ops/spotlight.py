"""Data in which a long sum has only a few terms that matter, so that one too few or too many shows in 16 bits.

Each of a tensor's sums gets other terms. Where the sums are too few to cover every position, several sets take turns.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from gpubench.ops.hard import Arrays, HardData
from gpubench.ops.op import Tensor

MOST_TURNS = 256
_MOST_EDGES = 64


@lru_cache(maxsize=4)
def by_risk(length: int) -> np.ndarray:
    """Every position once: the ends, then the edges of likely tiles in turn with scattered ones, then the rest."""
    widths = [2**power for power in reversed(range(3, max(length - 1, 1).bit_length()))]
    cuts = [*((length - 1) // width * width for width in widths), *widths]  # where a tail begins, and a first tile ends
    edges = np.array([cut + side for cut in dict.fromkeys(cuts) for side in (0, -1)][:_MOST_EDGES], np.int64)
    scattered = np.random.default_rng(length).permutation(length)
    early = np.stack([edges, np.resize(scattered, len(edges))], 1).reshape(-1)
    first = np.array(list(dict.fromkeys([0, length - 1, *early.tolist()])))
    return np.concatenate([first, scattered[~np.isin(scattered, first)]])


def solid(noise: np.ndarray, limit: float = 1.0) -> np.ndarray:
    """Values from 0.8 to 1 with the signs of noise within a limit, so that no term is small by chance."""
    return np.asarray(np.copysign(np.float32(0.8), noise) + noise * np.float32(0.2 / limit))


@dataclass(frozen=True)
class Spotlight:
    """Picks `count` terms of each sum that runs over some `axes` of an array."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    count: int
    start: int = 0  # no position before this one is picked

    @classmethod
    def on(cls, tensor: Tensor, axes: Sequence[str], count: int, start: int = 0) -> "Spotlight":
        return cls(tensor.shape, tuple(place for place, axis in enumerate(tensor.axes) if axis in axes), count, start)

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def _sums(self) -> int:
        return math.prod(self.shape) // self.length

    def positions(self, turn: int) -> np.ndarray:
        """[sum, pick]."""
        order = by_risk(self.length - self.start)
        picks = np.arange(self._sums * self.count).reshape(self.count, self._sums).T  # neighbours go to different sums
        return self.start + order[(turn * picks.size + picks) % len(order)]

    def mask(self, turn: int) -> np.ndarray:
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        picked = np.zeros((self._sums, self.length), bool)
        np.put_along_axis(picked, self.positions(turn), True, 1)
        order = [*others, *self.axes]
        return picked.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def lit(self, noise: np.ndarray, turn: int, limit: float = 1.0) -> np.ndarray:
        """Solid values where it picks, and zeros elsewhere."""
        values = np.zeros(self.shape, np.float32)
        mask = self.mask(turn)
        values[mask] = solid(noise.reshape(self.shape)[mask], limit)
        return values.reshape(noise.shape)

    def in_turns(self, name: str, change: Callable[[int, Arrays], Arrays]) -> list[HardData]:
        """As many sets as it takes to pick every position."""
        turns = min(math.ceil((self.length - self.start) / (self._sums * self.count)), MOST_TURNS)
        return [HardData(name, partial(change, turn), is_coarse=True, turn=turn) for turn in range(turns)]


def few_terms(name: str, tensor: Tensor, axes: Sequence[str], count: int = 4) -> list[HardData]:
    """The named tensor is zero but for a few elements of each sum over these axes."""
    light = Spotlight.on(tensor, axes, count)
    return light.in_turns(
        f"few non-zero {name}", lambda turn, inputs: {name: light.lit(inputs[name], turn, tensor.limit)}
    )
