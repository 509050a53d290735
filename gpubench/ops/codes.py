"""Number formats of 8 bits or fewer, whose tensors the host keeps as the very bytes that a device does."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

_AT_ONCE = 1 << 15
_NIBBLES = {
    "int4": np.arange(-8.0, 8.0),
    "e2m1": np.outer([1.0, -1.0], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).reshape(-1),
}


@dataclass(frozen=True)
class Code:
    """What each byte of a tensor stands for. Of two values in a byte, the first is in the low four bits."""

    name: str
    largest: float

    @property
    def per_byte(self) -> int:
        return 2 if self.name in _NIBBLES else 1

    @property
    def storage(self) -> np.dtype:
        """The dtype that a kernel's buffer has."""
        if self.name != "e4m3":
            return np.dtype(np.int8 if self.name == "int8" else np.uint8)
        import ml_dtypes  # which takes a second

        return np.dtype(ml_dtypes.float8_e4m3fn)

    @cached_property
    def values(self) -> np.ndarray:
        """That of each bit pattern."""
        if self.name in _NIBBLES:
            return _NIBBLES[self.name]
        if self.name == "e8m0":
            return np.append(2.0 ** np.arange(-127, 128), np.nan)
        return np.arange(256, dtype=np.uint8).view(self.storage).astype(np.float64)

    @cached_property
    def _of_bytes(self) -> np.ndarray:
        """[byte, value]."""
        values = self.values
        return np.stack([np.tile(values, 16), np.repeat(values, 16)], 1) if self.per_byte == 2 else values[:, None]

    @cached_property
    def _nearest(self) -> np.ndarray:
        """The pattern for each upper half of a float32. No point half-way between two values needs more bits."""
        patterns = np.flatnonzero(np.isfinite(self.values))
        levels, first = np.unique(self.values[patterns], return_index=True)
        halves = (np.arange(2**16, dtype=np.uint32) << 16 | 2**15).view(np.float32)
        middles = ((levels[:-1] + levels[1:]) / 2).astype(np.float32)
        return np.asarray(patterns[first].astype(np.uint8)[np.searchsorted(middles, halves)])

    def decode(self, stored: np.ndarray, dtype: DTypeLike = np.float32, absolute: bool = False) -> np.ndarray:
        """The values of some bytes, along their last axis."""
        table = (np.abs(self._of_bytes) if absolute else self._of_bytes).astype(dtype)
        return _looked_up(table, stored.view(np.uint8)).reshape(*stored.shape[:-1], -1)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The bytes that hold the nearest values to these."""
        upper_halves = np.ascontiguousarray(values, "<f4").view("<u2")[..., 1::2]
        codes = _looked_up(self._nearest, upper_halves)
        return np.asarray(codes[..., ::2] | codes[..., 1::2] << 4 if self.per_byte == 2 else codes)


def _looked_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """table[indices], a part at a time, since NumPy first widens each index to eight bytes."""
    flat, found = indices.reshape(-1), np.empty((indices.size, *table.shape[1:]), table.dtype)
    for first in range(0, len(flat), _AT_ONCE):
        np.take(table, flat[first : first + _AT_ONCE], 0, found[first : first + _AT_ONCE], "clip")
    return found.reshape(*indices.shape, *table.shape[1:])


INT4, INT8, E2M1 = Code("int4", 8), Code("int8", 128), Code("e2m1", 6)
E4M3, E8M0 = Code("e4m3", 448), Code("e8m0", 2.0**127)
