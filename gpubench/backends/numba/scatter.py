"""The gradient of w, [feature][column], for the features present and no others; dy and y are [column][row].

A thread owns one column of block_rows rows. One launch clears what the next adds to.
"""

from typing import Any

from gpubench.backends.cuda.sparse import SparseConstants
from gpubench.backends.numba.language import FLOATS, atomic_add, cuda, f32, u32
from gpubench.backends.numba.sparse import MATRIX, make_corner, make_nonzeros


def build(c: SparseConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    rows, columns, _, csr, _, has_bias, relu, _, block_rows, _, _, clears = c
    corner, nonzeros = make_corner(c), make_nonzeros(c)

    def scatter(starts: Any, indices: Any, values: Any, lengths: Any, dy: Any, y: Any, dw: Any, db: Any) -> None:
        top, left = corner()
        row, column, total = top, u32(left + cuda.threadIdx.x), f32(0)
        if column >= u32(columns):
            return
        while row < min(u32(top + block_rows), u32(rows)):
            at = u32(column * rows + row)
            slope = f32(0) if clears or (relu and not y[at] > f32(0)) else dy[at]
            total += slope
            j, end = nonzeros(row, starts, lengths)
            while j < end:
                target = u32(indices[j] * columns + column)
                if clears:
                    dw[target] = f32(0)
                else:
                    atomic_add(dw, target, values[j] * slope if csr else slope)
                j = u32(j + 1)
            row = u32(row + 1)
        if has_bias and not clears:
            atomic_add(db, column, total)
        if has_bias and clears and top == u32(0):
            db[column] = f32(0)

    return scatter, (*MATRIX, *[FLOATS] * 4)
