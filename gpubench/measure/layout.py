"""Converts between PyTorch's layouts and a kernel's. It happens outside any timing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpubench.backends.layouts import Layout
from gpubench.measure.repeats import fill_cyclically, rows_of
from gpubench.ops import Tensor
from gpubench.threads import spans, thread_map

_PIECE_BYTES = 1 << 27  # of a tensor, that the host holds at once on its way to a GPU
_TASK = 1 << 20  # elements that a thread converts at once
_BLOCK_SIDE = 256  # a square of this side is transposed at once, and stays in the L2 cache
_CACHE_LINE_BYTES = 64

# A span of a buffer's elements, and what writes them into a flat array.
Piece = tuple[slice, Callable[[np.ndarray], None]]


def pieces(tensor: Tensor, values: np.ndarray, layout: Layout, dtype: np.dtype) -> Iterator[Piece]:
    """Lays out values given in PyTorch's layout, a piece at a time. If they have too few rows, those repeat."""
    order = layout.order(tensor)
    if values.size < tensor.size:
        period = laid_out(replace(tensor, shape=values.shape), values, layout, dtype)
        source, write = rows_of(period, layout.shape(tensor)), fill_cyclically
    elif _moves_nothing(order):
        source, write = values.reshape(-1, 1), _copy
    else:
        source, write = _as_matrix(values.reshape(tensor.shape), order), _transpose

    def written(rows: slice, target: np.ndarray) -> None:
        write(source[rows], target.reshape(-1, width))

    width = tensor.size // len(source)
    for rows in spans(len(source), max(1, _PIECE_BYTES // (width * dtype.itemsize))):
        yield slice(rows.start * width, rows.stop * width), partial(written, rows)


def laid_out(tensor: Tensor, values: np.ndarray, layout: Layout, dtype: np.dtype) -> np.ndarray:
    result = np.empty(tensor.size, dtype)
    for span, write in pieces(tensor, values, layout, dtype):
        write(result[span])
    return result.reshape(layout.shape(tensor))


def in_pytorchs_layout(tensor: Tensor, stored: np.ndarray, layout: Layout, dtype: np.dtype) -> np.ndarray:
    order = layout.order(tensor)
    if _moves_nothing(order):
        return stored.astype(dtype, copy=False)
    source = _as_matrix(stored, tuple(np.argsort(order).tolist()))
    result = np.empty(source.shape, dtype)
    _transpose(source, result)
    return result.reshape(tensor.shape)


def _moves_nothing(order: tuple[int, ...]) -> bool:
    return list(order) == sorted(order)


def _as_matrix(values: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """The values with their axes in this order, as a matrix whose columns are contiguous.

    Its rows run up to the axis that was first. So where the order only rotates the axes, nothing is copied.
    """
    cut = order.index(0) or len(order) - 1
    rows = math.prod(values.shape[axis] for axis in order[:cut])
    return values.transpose(*order[cut:], *order[:cut]).reshape(-1, rows).T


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
