"""Converts between PyTorch's layouts and the batch-last one. It happens outside any timing."""

import numpy as np

from gpubench.ops import Tensor
from gpubench.threads import spans, thread_map

_BLOCK = 1 << 17  # elements that are transposed at once, which stay in the L2 cache
_BLOCK_SIDE = 128


def batch_last_shape(tensor: Tensor) -> tuple[int, ...]:
    if tensor.role == "sequence":
        return (tensor.shape[2], *tensor.shape[:2])
    if tensor.role == "weight":
        return (*tensor.shape[2:], tensor.shape[1], tensor.shape[0])
    return (*tensor.shape[1:], tensor.shape[0]) if tensor.batched else tensor.shape


def to_batch_last(tensor: Tensor, values: np.ndarray, target: np.ndarray) -> None:
    """Writes into a contiguous array of the batch-last shape, converting to its dtype."""
    if tensor.role == "weight":
        values = np.moveaxis(values, 1, -1)
    elif tensor.role == "sequence":
        values = values.reshape(-1, values.shape[2])
    elif not tensor.batched:
        target[...] = values
        return
    _transpose(values.reshape(len(values), -1), target.reshape(-1, len(values)))


def from_batch_last(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    if tensor.role == "sequence":
        return _transposed(values.reshape(len(values), -1)).reshape(tensor.shape)
    if tensor.role != "weight" and not tensor.batched:
        return values
    rotated = _transposed(values.reshape(-1, values.shape[-1])).reshape(values.shape[-1], *values.shape[:-1])
    return np.ascontiguousarray(np.moveaxis(rotated, -1, 1)) if tensor.role == "weight" else rotated


def _transposed(matrix: np.ndarray) -> np.ndarray:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    _transpose(matrix, result)
    return result


def _transpose(matrix: np.ndarray, result: np.ndarray) -> None:
    """In blocks that fit the cache, which is several times faster than NumPy's own on large arrays."""
    source, target = (matrix, result) if matrix.shape[0] >= matrix.shape[1] else (matrix.T, result.T)
    step = _BLOCK // min(source.shape[1], _BLOCK_SIDE)

    def copy(block: slice) -> None:
        for start in range(block.start, block.stop, step):
            rows = slice(start, start + step)
            for columns in spans(source.shape[1], _BLOCK_SIDE):
                target[columns, rows] = source[rows, columns].T

    thread_map(copy, spans(len(source), step * max(1, 16 * _BLOCK_SIDE // max(source.shape[1], _BLOCK_SIDE))))
