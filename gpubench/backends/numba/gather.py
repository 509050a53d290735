"""Sparse rows times dense w, [feature][column].

A thread owns `vector` columns of one row, and reads along w's rows with its neighbours. A transposed output goes
through shared memory, so that it too is written in whole sectors.
"""

from typing import Any

from gpubench.backends.cuda.sparse import SparseConstants
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, quotient, remainder, u32
from gpubench.backends.numba.sparse import MATRIX, make_corner, make_nonzeros


def build(c: SparseConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    rows, columns, _, csr, transposed, has_bias, relu, vector, block_rows, lanes, _, _ = c
    corner, nonzeros, copy, pitch = make_corner(c), make_nonzeros(c), copier(vector), lanes * vector + 1
    shared = block_rows * pitch if transposed else 1

    def gather(starts: Any, indices: Any, values: Any, lengths: Any, w: Any, bias: Any, y: Any) -> None:
        tile = cuda.shared.array(shared, f32)
        sums, part = cuda.local.array(vector, f32, alignment=16), cuda.local.array(vector, f32, alignment=16)
        (top, left), thread = corner(), u32(cuda.threadIdx.x)
        down, across = quotient(thread, lanes), u32(remainder(thread, lanes) * vector)
        row, column = u32(top + down), u32(left + across)
        for v in range(vector):
            sums[v] = f32(0)
        if (row < u32(rows)) & (column < u32(columns)):
            if has_bias:
                copy(sums, 0, bias, column)
            j, end = nonzeros(row, starts, lengths)
            while j < end:
                copy(part, 0, w, indices[j] * columns + column)
                for v in range(vector):
                    sums[v] = cuda.fma(values[j] if csr else f32(1), part[v], sums[v])
                j = u32(j + 1)
            if not transposed:
                copy(y, row * columns + column, sums, 0)
        if transposed:
            for v in range(vector):
                tile[u32(down * pitch + across + v)] = f32(0) if relu & (sums[v] < f32(0)) else sums[v]
            cuda.syncthreads()
            for v in range(vector):
                i, k = remainder(thread, block_rows), u32(quotient(thread, block_rows) + v * lanes)
                if (u32(top + i) < u32(rows)) & (u32(left + k) < u32(columns)):
                    y[u32((left + k) * rows + top + i)] = tile[u32(i * pitch + k)]

    return gather, (*MATRIX, FLOATS, FLOATS, FLOATS)
