"""Converts between PyTorch's layouts and a kernel's. It happens outside any timing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpubench.measure.repeats import fill_cyclically, rows_of
from gpubench.ops import Tensor
from gpubench.threads import spans, thread_map

_PIECE_BYTES = 1 << 27  # of a tensor, that the host holds at once on its way to a GPU
_TASK = 1 << 20  # elements that a thread converts at once
_BLOCK_SIDE = 256  # a square of this side is transposed at once, and stays in the L2 cache
_CACHE_LINE_BYTES = 64

# A span of a buffer's elements, and what writes them into a flat array.
Piece = tuple[slice, Callable[[np.ndarray], None]]


def batch_last_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.role == "sequence":
        return (tensor.shape[2], *tensor.shape[:2])
    if tensor.role == "weight":
        return (*tensor.shape[2:], tensor.shape[1], tensor.shape[0])
    return (*tensor.shape[1:], tensor.shape[0]) if tensor.batched else tensor.shape


def shape_of(tensor: Tensor, batch_last: bool) -> tuple[int, ...]:
    return batch_last_shape(tensor) if batch_last else tensor.shape


def pieces(tensor: Tensor, values: np.ndarray, batch_last: bool, dtype: np.dtype) -> Iterator[Piece]:
    """Lays out values given in PyTorch's layout, a piece at a time. If they have too few rows, those repeat."""
    if values.size < tensor.size:
        period = laid_out(replace(tensor, shape=values.shape), values, batch_last, dtype)
        source, write = rows_of(period, shape_of(tensor, batch_last)), fill_cyclically
    elif batch_last and (tensor.batched or tensor.role in ("weight", "sequence")):
        source, write = _as_matrix(tensor, values.reshape(tensor.shape)).T, _transpose
    else:
        source, write = values.reshape(-1, 1), _copy

    def written(rows: slice, target: np.ndarray) -> None:
        write(source[rows], target.reshape(-1, width))

    width = tensor.size // len(source)
    for rows in spans(len(source), max(1, _PIECE_BYTES // (width * dtype.itemsize))):
        yield slice(rows.start * width, rows.stop * width), partial(written, rows)


def laid_out(tensor: Tensor, values: np.ndarray, batch_last: bool, dtype: np.dtype) -> np.ndarray:
    result = np.empty(tensor.size, dtype)
    for span, write in pieces(tensor, values, batch_last, dtype):
        write(result[span])
    return result.reshape(shape_of(tensor, batch_last))


def from_batch_last(tensor: Tensor, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if tensor.role not in ("weight", "sequence") and not tensor.batched:
        return values.astype(dtype, copy=False)
    matrix = values.reshape(len(values), -1) if tensor.role == "sequence" else values.reshape(-1, values.shape[-1])
    rotated = np.empty(matrix.shape[::-1], dtype)
    _transpose(matrix.T, rotated)
    if tensor.role == "weight":
        return np.ascontiguousarray(np.moveaxis(rotated.reshape(-1, *values.shape[:-1]), -1, 1))
    return rotated.reshape(tensor.shape)


def _as_matrix(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """The matrix whose transpose is the batch-last layout."""
    if tensor.role == "sequence":
        return values.reshape(-1, values.shape[2])
    return (np.moveaxis(values, 1, -1) if tensor.role == "weight" else values).reshape(len(values), -1)


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    thread_map(lambda span: np.copyto(target[span], source[span], "unsafe"), spans(len(source), _TASK))


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Copies an array whose columns are contiguous into one whose rows are.

    Each block passes through a buffer with an odd pitch. A pitch of a power of two, which most tensors have, puts a
    whole row in one set of the cache, and is five times slower.
    """
    area = _BLOCK_SIDE**2
    width = min(source.shape[1], area // min(len(source), _BLOCK_SIDE))
    height = min(len(source), area // width)
    blocks = [(rows, columns) for rows in spans(len(source), height) for columns in spans(source.shape[1], width)]
    line = _CACHE_LINE_BYTES // target.itemsize
    pitch = (math.ceil(height / line) | 1) * line if height > line else height

    def copy(some: slice) -> None:
        buffer = np.empty((width, pitch), target.dtype).T
        for block in blocks[some]:
            part = source[block]
            staged = buffer[: len(part), : part.shape[1]]
            staged[...] = part
            target[block] = staged

    thread_map(copy, spans(len(blocks), _TASK // area))
