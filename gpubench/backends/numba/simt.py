"""The float32 product.

A block owns block_rows by block_columns of the output over one split of the depth; a thread owns worker_rows by
worker_columns of that in registers, in pieces of up to four that interleave with its neighbours'. Operands are staged
in shared memory twice over: while one step is multiplied, the next is on its way through registers.
"""

from typing import Any

from gpubench.backends.cuda.product import ProductConstants
from gpubench.backends.numba.addressing import make_block, make_inside, make_place, make_start
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, inline, quotient, remainder, u32
from gpubench.backends.numba.staging import make_stager


def _piece(owned: int) -> int:
    return min(owned & -owned, 4)


def _make_multiply(c: ProductConstants, left_pitch: int, right_pitch: int) -> Any:
    rows, columns, step = c.worker_rows, c.worker_columns, c.step
    row_piece, column_piece = _piece(rows), _piece(columns)
    row_pieces, column_pieces = rows // row_piece, columns // column_piece
    row_gap, column_gap = c.block_rows // row_pieces, c.block_columns // column_pieces
    copy_rows, copy_columns = copier(row_piece), copier(column_piece)

    @inline
    def accumulate(results: Any, left_tiles: Any, left_at: int, right_tiles: Any, right_at: int) -> None:
        a = cuda.local.array(rows, f32, alignment=16)
        b = cuda.local.array(columns, f32, alignment=16)
        for piece in range(row_pieces):
            copy_rows(a, piece * row_piece, left_tiles, left_at + piece * row_gap)
        for piece in range(column_pieces):
            copy_columns(b, piece * column_piece, right_tiles, right_at + piece * column_gap)
        for i in range(rows):
            for j in range(columns):
                results[i * columns + j] = cuda.fma(a[i], b[j], results[i * columns + j])

    @inline
    def multiply(results: Any, left_tiles: Any, left_at: int, right_tiles: Any, right_at: int) -> None:
        # numba has no unroll pragma. Two steps a turn give the scheduler loads to overlap with arithmetic.
        for pair in range(step // 2):
            left, right = u32(left_at + 2 * pair * left_pitch), u32(right_at + 2 * pair * right_pitch)
            accumulate(results, left_tiles, left, right_tiles, right)
            accumulate(results, left_tiles, u32(left + left_pitch), right_tiles, u32(right + right_pitch))

    return multiply


def _make_write(c: ProductConstants) -> Any:
    """The epilogue: bias, ReLU and the store."""
    rows, columns, total_rows, total_columns = c.worker_rows, c.worker_columns, c.rows.size, c.columns.size
    row_piece, column_piece = _piece(rows), _piece(columns)
    row_gap, column_gap = c.block_rows // (rows // row_piece), c.block_columns // (columns // column_piece)
    groups = c.problems.inner
    vector, has_bias, relu, out_size = min(column_piece, c.out_access.vector), c.bias, c.relu, c.out_size
    whole_rows, whole_columns = total_rows % c.block_rows == 0, total_columns % c.block_columns == 0
    start, inside = make_start(c.out, c.problems, c.columns), make_inside(c.out, c.out_access)
    by_row, copy, vectors = make_place(c.out, c.out.depth, c.rows), copier(vector), columns // vector

    @inline
    def write(results: Any, out: Any, bias: Any, problem: int, first_row: int, first_column: int) -> None:
        offsets = cuda.local.array(vectors, u32)
        valid = cuda.local.array(vectors, u32)
        for v in range(vectors):
            column = u32(
                first_column + quotient(v * vector, column_piece) * column_gap + remainder(v * vector, column_piece)
            )
            at = start(problem, column)
            offsets[v] = at[2] + cuda.blockIdx.y * out_size
            valid[v] = (whole_columns | (column < u32(total_columns))) & inside(at)
        for i in range(rows):
            row = u32(first_row + quotient(i, row_piece) * row_gap + remainder(i, row_piece))
            if whole_rows | (row < u32(total_rows)):
                offset = by_row((u32(0), u32(0), u32(0)), row, False)[2]
                for j in range(columns):
                    value = results[i * columns + j]
                    if has_bias:
                        value += bias[u32(remainder(problem, groups) * total_rows + row)]
                    results[i * columns + j] = f32(0) if relu & (value < f32(0)) else value
                for v in range(vectors):
                    if valid[v]:
                        copy(out, offsets[v] + offset, results, i * columns + v * vector)

    return write


def build(c: ProductConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    left_places, left_count, left_pitch, left_prepare, left_fetch, left_stash, _ = make_stager(c, threads, True)
    right_places, right_count, right_pitch, right_prepare, right_fetch, right_stash, write_sums = make_stager(
        c, threads, False
    )
    block, multiply, write = make_block(c), _make_multiply(c, left_pitch, right_pitch), _make_write(c)
    step, owned, has_sums = c.step, c.worker_rows * c.worker_columns, c.sums
    left_size, right_size = step * left_pitch, step * right_pitch
    both_left, both_right = 2 * left_size, 2 * right_size
    row_piece, column_piece, groups, total_columns = (
        _piece(c.worker_rows),
        _piece(c.worker_columns),
        c.problems.inner,
        c.columns.size,
    )
    threads_across = c.block_columns // c.worker_columns
    # A warp of four threads by eight reads at most 128 distinct bytes of either tile: one wavefront each.
    squarish = threads_across % 8 == 0 and (c.block_rows // c.worker_rows) % 4 == 0
    warps_across = max(threads_across // 8, 1)

    def simt(left: Any, right: Any, mask: Any, bias: Any, out: Any, sums: Any, split_depth: int) -> None:
        left_tiles = cuda.shared.array(both_left, f32, alignment=16)
        right_tiles = cuda.shared.array(both_right, f32, alignment=16)
        left_at = cuda.local.array(left_places, u32)
        right_at = cuda.local.array(right_places, u32)
        left_values = cuda.local.array(left_count, f32, alignment=16)
        right_values = cuda.local.array(right_count, f32, alignment=16)
        unused = cuda.local.array(left_count, f32, alignment=16)  # the left operand has no mask and no sums
        masks = cuda.local.array(right_count, f32, alignment=16)
        totals = cuda.local.array(right_count, f32, alignment=16)
        results = cuda.local.array(owned, f32, alignment=16)

        problem, row, column, k, end, narrow = block(split_depth)
        left_prepare(left_at, unused, problem, row)
        right_prepare(right_at, totals, problem, column)
        down, across = quotient(cuda.threadIdx.x, threads_across), remainder(cuda.threadIdx.x, threads_across)
        if squarish:
            warp, lane = quotient(cuda.threadIdx.x, 32), remainder(cuda.threadIdx.x, 32)
            down = u32(quotient(warp, warps_across) * 4 + quotient(lane, 8))
            across = u32(remainder(warp, warps_across) * 8 + remainder(lane, 8))
        own_row, own_column = u32(down * row_piece), u32(across * column_piece)
        for i in range(owned):
            results[i] = f32(0)

        if k < end:
            left_fetch(left_at, left_values, unused, left, mask, k, end, narrow)
            right_fetch(right_at, right_values, masks, right, mask, k, end, narrow)
        side = u32(0)
        while k < end:
            # One barrier a step is enough: whoever still reads is in the other pair of tiles.
            left_stash(left_values, unused, unused, left_tiles, u32(side * left_size))
            right_stash(right_values, masks, totals, right_tiles, u32(side * right_size))
            cuda.syncthreads()
            k = u32(k + step)
            if k < end:
                left_fetch(left_at, left_values, unused, left, mask, k, end, narrow)
                right_fetch(right_at, right_values, masks, right, mask, k, end, narrow)
            multiply(
                results, left_tiles, u32(side * left_size + own_row), right_tiles, u32(side * right_size + own_column)
            )
            side = u32(side ^ 1)

        write(results, out, bias, problem, u32(row + own_row), u32(column + own_column))
        if has_sums & (row == u32(0)):
            write_sums(totals, right_tiles, sums, u32((cuda.blockIdx.y * groups + problem) * total_columns), column)

    return simt, (*[FLOATS] * 6, u32)
