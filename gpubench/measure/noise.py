"""Seeded values that depend only on a tensor's name, size and format, so that every pass of a layer sees the same."""

import zlib

import numpy as np

from gpubench.ops import Case, DType, Tensor, is_built_in
from gpubench.threads import spans, thread_map

_FRESH = 1 << 18  # random values that are drawn for a tensor
_BLOCK = 131071  # a prime, so that no stride of a tensor lines up with it
_BLOCKS_A_TASK = 16
_SCALE_OCTAVES = 3  # over which scales are spread, so that a neighbour's is a wrong one
_LARGE = 1 << 24  # elements


def is_kept_as_stored(case: Case, tensor: Tensor) -> bool:
    """Whether large weights stay in their 16 bits on the host too. A plugin's op always gets float32 or float64."""
    is_weights = tensor.role in ("weight", "matrix") and tensor.size >= _LARGE
    return is_weights and case.itemsize(tensor) == 2 and is_built_in(type(case.op))


def noise(name: str, tensor: Tensor, dtype: DType, largest_integer: int = 0, as_stored: bool = False) -> np.ndarray:
    """Uniform within the tensor's limit, or non-zero integers up to `largest_integer` either way.

    A large tensor's blocks are copied from random places in one ring of noise, ten times faster than drawing them.
    The ring holds each value with both signs, so that long sums still cancel. It is float32, or if `as_stored`
    in the dtype's own format. A tensor with a code gets the bytes of the nearest values.
    """
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    per_byte = tensor.code.per_byte if tensor.code else 1
    drawn = generator.random(min(tensor.size, _FRESH) * per_byte, np.float32) - np.float32(0.5)
    if largest_integer:
        drawn = np.floor(drawn * np.float32(2 * largest_integer))
        drawn += drawn >= 0
    elif tensor.is_scale:
        drawn = dtype.round(np.exp2(_SCALE_OCTAVES * (drawn - np.float32(0.5))) * np.float32(tensor.limit))
    else:
        # The odd factor fills every bit of the mantissa, so that a kernel which drops some shows it.
        drawn = dtype.round(drawn * np.float32(2 * 0.9973 * tensor.limit))
    ring = np.concatenate([drawn, -drawn, drawn[: _BLOCK * per_byte]]) if tensor.size > _FRESH else drawn
    if tensor.source == "rectified":
        ring = np.maximum(ring, 0)
    if tensor.is_scale:
        ring = np.abs(ring)
    if tensor.code:
        ring = tensor.code.encode(ring)
    elif as_stored:
        ring = ring.astype(dtype.storage)
    if tensor.size <= _FRESH:
        return ring.reshape(tensor.shape)
    values, blocks = np.empty(tensor.size, ring.dtype), spans(tensor.size, _BLOCK)
    starts = generator.integers(2 * _FRESH, size=len(blocks))

    def fill(numbers: slice) -> None:
        for block, start in zip(blocks[numbers], starts[numbers], strict=True):
            values[block] = ring[start : start + block.stop - block.start]

    thread_map(fill, spans(len(blocks), _BLOCKS_A_TASK))
    return values.reshape(tensor.shape)
