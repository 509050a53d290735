"""Adds up the splits of a product in a fixed order, then applies its epilogue.

A thread owns `vector` neighbouring elements. `parts` is [splits][rows][pitch], and a row of `row_length` elements
shares a bias. With no splits it zeroes `out`.
"""

from typing import Any

from gpubench.backends.cuda.reduce import ReduceConstants
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, quotient, remainder, u32


def build(c: ReduceConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    vector, has_bias, relu, copy = c.vector, c.bias, c.relu, copier(c.vector)

    def reduce(parts: Any, bias: Any, out: Any, size: int, splits: int, row_length: int, pitch: int) -> None:
        at = u32((cuda.blockIdx.x * threads + cuda.threadIdx.x) * vector)
        if at >= size:
            return
        sums = cuda.local.array(vector, f32, alignment=16)
        part = cuda.local.array(vector, f32, alignment=16)
        for i in range(vector):
            sums[i] = f32(0)
        first, each = quotient(at, row_length) * pitch + remainder(at, row_length), quotient(size, row_length) * pitch
        for split in range(splits):
            copy(part, 0, parts, split * each + first)
            for i in range(vector):
                sums[i] += part[i]
        for i in range(vector):
            if has_bias:
                sums[i] += bias[quotient(at, row_length)]
            if relu & (sums[i] < f32(0)):
                sums[i] = f32(0)
        copy(out, at, sums, 0)

    return reduce, (FLOATS, FLOATS, FLOATS, u32, u32, u32, u32)
