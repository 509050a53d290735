"""Any product (see backends/product.py), with its operands gathered through pointers.

A program owns block_rows by block_columns of the output over one split of the depth. Every extent and stride is a
constant, from which Triton works out the runs that it can copy as vectors.
"""

import triton
import triton.language as tl

from gpubench.backends.triton.sums import accumulated, finished


@triton.jit
def _digits(index: tl.tensor, wide: tl.tensor, AXIS: tl.constexpr, FLAT: tl.constexpr) -> tl.tuple:
    if FLAT or AXIS.high * AXIS.wide == 1:
        return index * 0, index * 0, index
    else:
        pixel = index // AXIS.inner
        return pixel // wide, pixel % wide, index % AXIS.inner


@triton.jit
def _place(digits: tl.tuple, VIEW: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """A move's rows and columns in the view's grid, and its offset."""
    h, w = digits[0] * STEP.h, digits[1] * STEP.w
    return h, w, h * VIEW.stride_h + w * VIEW.stride_w + digits[2] * STEP.inner


@triton.jit
def _start(problem: tl.tuple, index: tl.tensor, VIEW: tl.constexpr, AXIS: tl.constexpr, FLAT: tl.constexpr) -> tl.tuple:
    """The places of some indices at depth 0."""
    base, own = _place(problem, VIEW, VIEW.problem), _place(_digits(index, AXIS.wide, AXIS, FLAT), VIEW, VIEW.index)
    origin: tl.constexpr = VIEW.top * VIEW.stride_h + VIEW.left * VIEW.stride_w
    return own[0] + (base[0] + VIEW.top), own[1] + (base[1] + VIEW.left), own[2] + (base[2] + origin)


@triton.jit
def _load(
    data: tl.tensor, start: tl.tuple, exists: tl.tensor, k: tl.tensor, end: tl.tensor, wide: tl.tensor,
    SIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An operand's [index, depth] tile for the step that starts at depth k."""
    steps, valid = tl.arange(0, C.step), exists[:, None]
    if C.depth.inner % C.step == 0:  # the step lies within one tap
        h, w, offset = _place(_digits(k, wide, C.depth, SIDE.flat_depth), SIDE.view, SIDE.view.depth)
        offsets = (offset + steps * SIDE.view.depth.inner)[None, :]
    else:
        rows, columns, along = _place(_digits(k + steps, wide, C.depth, SIDE.flat_depth), SIDE.view, SIDE.view.depth)
        h, w, offsets = rows[None, :], columns[None, :], along[None, :]
        valid = valid & (k + steps < end)[None, :]
    if SIDE.bounded:
        h, w = start[0][:, None] + h, start[1][:, None] + w
        valid = valid & (h >= 0) & (h < SIDE.view.height) & (w >= 0) & (w < SIDE.view.width)
    return tl.load(data + (start[2][:, None] + offsets), valid, 0.0)


@triton.jit
def product(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, left_scale: tl.tensor, right_scale: tl.tensor, out: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that run together read the same columns.
    row_blocks: tl.constexpr = (C.rows.size + C.block_rows - 1) // C.block_rows
    column_blocks: tl.constexpr = (C.columns.size + C.block_columns - 1) // C.block_columns
    phases: tl.constexpr = C.problems.high * C.problems.wide
    number, split = tl.program_id(0), tl.program_id(1)
    phase, rest = number // row_blocks % phases, number // (row_blocks * phases)
    problem = phase // C.problems.wide, phase % C.problems.wide, rest // column_blocks
    rows = number % row_blocks * C.block_rows + tl.arange(0, C.block_rows)
    columns = rest % column_blocks * C.block_columns + tl.arange(0, C.block_columns)

    if C.phased:
        wide = (C.left.view.width - problem[1] + C.problems.wide - 1) // C.problems.wide
        depth = (C.left.view.height - problem[0] + C.problems.high - 1) // C.problems.high * wide * C.depth.inner
    else:
        wide, depth = C.depth.wide, C.depth.size
    left_start = _start(problem, rows, C.left.view, C.rows, C.left.flat_index)
    right_start = _start(problem, columns, C.right.view, C.columns, C.right.flat_index)
    total = tl.zeros((C.block_rows, C.block_columns), tl.float32)
    scale = tl.load(left_scale) * tl.load(right_scale) if C.scaled else 1.0
    begin = split * C.split_depth
    for step in range(tl.cdiv(tl.minimum(depth - begin, C.split_depth), C.step)):
        k = begin + step * C.step
        a = _load(left, left_start, rows < C.rows.size, k, depth, wide, C.left, C)
        b = _load(right, right_start, columns < C.columns.size, k, depth, wide, C.right, C)
        total = accumulated(total, a, tl.trans(b), scale, C)

    total = finished(total, scale, bias + problem[2] * C.rows.size, rows, split, C)
    h, w, offsets = _start(problem, columns, C.out.view, C.columns, C.out.flat_index)
    valid = columns < C.stored_columns
    if C.out.bounded:
        valid = valid & (h >= 0) & (h < C.out.view.height) & (w >= 0) & (w < C.out.view.width)
    down = _place(_digits(rows, C.rows.wide, C.rows, False), C.out.view, C.out.view.depth)[2] + split * C.out_size
    stored = total.to(out.dtype.element_ty)
    tl.store(out + (down[:, None] + offsets[None, :]), stored, (rows < C.rows.size)[:, None] & valid[None, :])
