"""A product of plain matrices, moved by tensor descriptors (TMA).

The programs are persistent: each takes every so-manyth block, so one block's stores overlap the next one's loads. The
blocks go down a group of rows before they go across, so those under way share their operands in the L2 cache.
"""

import triton
import triton.language as tl

from gpubench.backends.triton.sums import accumulated, finished


@triton.jit
def _describe(
    data: tl.tensor, COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HIGH: tl.constexpr,
    WIDE: tl.constexpr, FLIPPED: tl.constexpr,
) -> tl.tensor_descriptor:  # fmt: skip
    """COUNT matrices, each stored transposed if FLIPPED, and moved in blocks of HIGH by WIDE."""
    if FLIPPED:
        return tl.make_tensor_descriptor(data, [COUNT, COLUMNS, ROWS], [ROWS * COLUMNS, ROWS, 1], [1, WIDE, HIGH])
    else:
        return tl.make_tensor_descriptor(data, [COUNT, ROWS, COLUMNS], [ROWS * COLUMNS, COLUMNS, 1], [1, HIGH, WIDE])


@triton.jit
def _load(
    matrices: tl.tensor_descriptor, number: tl.tensor, row: tl.tensor, column: tl.tensor, FLIPPED: tl.constexpr
) -> tl.tensor:
    if FLIPPED:
        block = matrices.load([number, column, row])
        return tl.trans(block.reshape(block.shape[1], block.shape[2]))
    else:
        block = matrices.load([number, row, column])
        return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _corner(number: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A block's matrix of the output, first row and first column."""
    down: tl.constexpr = (C.rows.size + C.block_rows - 1) // C.block_rows
    across: tl.constexpr = (C.columns.size + C.block_columns - 1) // C.block_columns
    within = number % (down * across)
    first, own = within // (C.group * across) * C.group, within % (C.group * across)
    height = tl.minimum(down - first, C.group)
    return number // (down * across), (first + own % height) * C.block_rows, own // height * C.block_columns


@triton.jit
def matrices(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, left_scale: tl.tensor, right_scale: tl.tensor, out: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    count: tl.constexpr = C.problems.size
    flip_left: tl.constexpr = not C.left.along_depth
    flip_out: tl.constexpr = C.out.along_depth
    a = _describe(left, count, C.rows.size, C.depth.size, C.block_rows, C.step, flip_left)
    b = _describe(right, count, C.depth.size, C.columns.size, C.step, C.block_columns, C.right.along_depth)
    c = _describe(out, count * C.splits, C.rows.size, C.columns.size, C.block_rows, C.block_columns, flip_out)
    scale = tl.load(left_scale) * tl.load(right_scale) if C.scaled else 1.0
    # The epilogue counts for itself, or the pipeline would have to carry the loop's count through its stages.
    stored = tl.program_id(0)
    for number in tl.range(tl.program_id(0), C.blocks, C.programs, flatten=True):
        matrix, row, column = _corner(number, C)
        total = tl.zeros((C.block_rows, C.block_columns), tl.float32)
        for step in range(C.split_depth // C.step):
            k, problem = matrix // count * C.split_depth + step * C.step, matrix % count
            operands = _load(a, problem, row, k, flip_left), _load(b, problem, k, column, C.right.along_depth)
            total = accumulated(total, operands[0], operands[1], scale, C)
        matrix, row, column = _corner(stored, C)
        stored += C.programs
        rows = row + tl.arange(0, C.block_rows)
        block = finished(total, scale, bias + matrix % count * C.rows.size, rows, matrix // count, C).to(
            out.dtype.element_ty
        )
        if not C.stores_blocks:
            columns = column + tl.arange(0, C.block_columns)
            at = rows[:, None] * C.out.view.depth.inner + columns[None, :] * C.out.view.index.inner
            valid = (rows < C.rows.size)[:, None] & (columns < C.columns.size)[None, :]
            tl.store(out + (matrix * (C.rows.size * C.columns.size) + at), block, valid)
        elif flip_out:
            c.store([matrix, column, row], tl.trans(block).reshape(1, C.block_columns, C.block_rows))
        else:
            c.store([matrix, row, column], block.reshape(1, C.block_rows, C.block_columns))
