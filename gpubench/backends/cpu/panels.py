"""A small product whose left operand is read in place, with any strides: out[row, :] += left[row, k] * right[k, :]."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.simd import (
    FLOATS,
    INT64,
    LANES,
    REGISTERS,
    VECTOR,
    advanced,
    emit_load,
    emit_math,
    emit_splat,
    emit_store,
    keep_vectors_whole,
)
from gpubench.backends.cpu.tasks import c_function

TALL = 6 if REGISTERS == 16 else 12  # rows of two vectors that the registers hold


@intrinsic(prefer_literal=True)
def _in_registers(typing: Any, vectors: Any, rows: Any, pointers: Any, counts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        left, right, out = cgutils.unpack_tuple(builder, args[2])
        depth, row_step, depth_step, right_pitch, out_pitch, adds = cgutils.unpack_tuple(builder, args[3])
        across, down = range(vectors.literal_value), range(rows.literal_value)
        sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in across] for _ in down]
        with cgutils.for_range(builder, depth) as loop:
            a, b = (
                builder.gep(p, [builder.mul(loop.index, step)])
                for p, step in ((left, depth_step), (right, right_pitch))
            )
            columns = [emit_load(builder, b, INT64(v * LANES)) for v in across]
            for row in down:
                factor = emit_splat(builder, builder.load(builder.gep(a, [builder.mul(row_step, INT64(row))])))
                for column, total in zip(columns, sums[row], strict=True):
                    builder.store(emit_math(builder, "fmuladd", factor, column, builder.load(total)), total)
        with builder.if_else(builder.icmp_signed("!=", adds, INT64(0))) as branches:
            for branch, is_added in zip(branches, (True, False), strict=True):
                with branch:
                    for row in down:
                        target = builder.gep(out, [builder.mul(out_pitch, INT64(row))])
                        for v in across:
                            value, at = builder.load(sums[row][v]), INT64(v * LANES)
                            value = builder.fadd(value, emit_load(builder, target, at)) if is_added else value
                            emit_store(builder, target, at, value)

    return types.void(vectors, rows, pointers, counts), emit


@c_function(*[types.int64] * 3, FLOATS, types.int64, types.int64, FLOATS, types.int64, FLOATS, types.int64, types.int64)
def multiply(
    rows: int, columns: int, depth: int, left: Any, row_step: int, depth_step: int,
    right: Any, right_pitch: int, out: Any, out_pitch: int, adds: int,
) -> None:  # fmt: skip
    """Writes left times right to `out`, or with `adds` adds it there. `columns` is a multiple of LANES."""
    counts = depth, row_step, depth_step, right_pitch, out_pitch, adds
    # Few rows need more vectors, to have enough sums under way at once.
    wide = columns // (4 * LANES) * 4 * LANES if rows < 4 else 0
    for column in range(0, wide, 4 * LANES):
        for row in range(0, rows, 2):
            at = advanced(left, row * row_step), advanced(right, column), advanced(out, row * out_pitch + column)
            if rows - row > 1:
                _in_registers(4, 2, at, counts)
            else:
                _in_registers(4, 1, at, counts)
    for column in range(wide, columns, 2 * LANES):
        row, is_wide = 0, columns - column > LANES
        while row < rows:
            at = advanced(left, row * row_step), advanced(right, column), advanced(out, row * out_pitch + column)
            # Two tiles of four are faster than a tall one and two single rows.
            if is_wide and rows - row >= TALL and rows - row != TALL + 2:
                _in_registers(2, TALL, at, counts)
                row += TALL
            elif is_wide and rows - row >= 4:
                _in_registers(2, 4, at, counts)
                row += 4
            elif is_wide and rows - row >= 2:
                _in_registers(2, 2, at, counts)
                row += 2
            elif is_wide:
                _in_registers(2, 1, at, counts)
                row += 1
            elif rows - row >= 8:
                _in_registers(1, 8, at, counts)
                row += 8
            else:
                _in_registers(1, 1, at, counts)
                row += 1
