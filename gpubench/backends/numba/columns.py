"""Sums [rows][columns] down its columns, in a fixed order. A block owns a few columns of one of two arrays."""

from typing import Any

from gpubench.backends.cuda.rowwise import ColumnConstants
from gpubench.backends.numba.language import FLOATS, cuda, f32, quotient, remainder, u32


def build(c: ColumnConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    across, slices = c.columns, threads // c.columns

    def columns(first: Any, second: Any, first_sums: Any, second_sums: Any, rows: int, width: int) -> None:
        sums, thread, total = cuda.shared.array(threads, f32), u32(cuda.threadIdx.x), f32(0)
        column = u32(cuda.blockIdx.x * across + remainder(thread, across))
        parts, out = (second, second_sums) if cuda.blockIdx.y else (first, first_sums)
        for row in range(quotient(thread, across), rows if column < width else u32(0), u32(slices)):
            total += parts[u32(row * width + column)]
        sums[thread] = total
        cuda.syncthreads()
        if (thread < u32(across)) & (column < width):
            for other in range(1, slices):
                total += sums[u32(other * across + thread)]
            out[column] = total

    return columns, (FLOATS, FLOATS, FLOATS, FLOATS, u32, u32)
