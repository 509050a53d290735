"""The CPU's innermost loop, emitted as LLVM vector IR.

It owns `rows` rows by `vectors` vectors of the output in registers. For each step of depth it reads `rows` floats of
the packed left strip and `vectors` vectors of the packed right strip. The left strip is [depth][row], or if it is
`in_rows`, [row][ROW_PITCH].
"""

from functools import cache, partial
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import (
    FLOATS,
    INT64,
    INTEGERS,
    LANES,
    VECTOR,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_splat,
    emit_store,
    keep_vectors_whole,
)
from gpubench.backends.kernel import Build

MOST_ROW_DEPTH = 512
ROW_PITCH = MOST_ROW_DEPTH + 16  # so that the rows fall in different sets of the cache
_UNROLL = 4
_AHEAD = 4  # tiles of the output to prefetch: a shallow tile ends before its own has arrived
_LINE = 16  # floats in a cache line
# depth, left, right, out, each row's offset in out, each row's bias, whether to add to out, the least value to store
_SIGNATURE = types.void(types.int64, FLOATS, FLOATS, FLOATS, INTEGERS, FLOATS, types.int64, types.float32)


def _emit(builder: Any, vectors: int, rows: int, in_rows: bool, arguments: Any) -> None:
    depth, left, right, out, row_offsets, bias, accumulate, floor = arguments
    width, (row_step, depth_step) = vectors * LANES, (ROW_PITCH, 1) if in_rows else (1, rows)
    sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(vectors)] for _ in range(rows)]

    def element(pointer: Any, index: int) -> Any:
        return builder.load(builder.gep(pointer, [INT64(index)]))

    def multiply(first: Any, last: Any, unroll: int) -> None:
        with cgutils.for_range_slice(builder, first, last, INT64(unroll)) as (k, _):
            a = builder.gep(left, [builder.mul(k, INT64(depth_step))])
            b = builder.gep(right, [builder.mul(k, INT64(width))])
            for step in range(unroll):
                columns = [emit_load(builder, b, INT64(step * width + v * LANES)) for v in range(vectors)]
                for row, row_sums in enumerate(sums):
                    factor = emit_splat(builder, element(a, step * depth_step + row * row_step))
                    for column, total in zip(columns, row_sums, strict=True):
                        builder.store(emit_math(builder, "fmuladd", factor, column, builder.load(total)), total)

    for row in range(rows):
        for column in range(0, width, _LINE):
            emit_prefetch(builder, out, builder.add(element(row_offsets, row), INT64(column)))
            emit_prefetch(builder, out, builder.add(element(row_offsets, row), INT64(column + _AHEAD * width)))
    whole = builder.and_(depth, INT64(-_UNROLL))
    multiply(INT64(0), whole, _UNROLL)
    multiply(whole, depth, 1)

    def finish(add_to_out: bool) -> None:
        least = emit_splat(builder, floor)
        for row, row_sums in enumerate(sums):
            target, shift = builder.gep(out, [element(row_offsets, row)]), emit_splat(builder, element(bias, row))
            for v, total in enumerate(row_sums):
                value = builder.fadd(builder.load(total), shift)
                if add_to_out:
                    value = builder.fadd(value, emit_load(builder, target, INT64(v * LANES)))
                value = builder.select(builder.fcmp_ordered(">", least, value), least, value)
                emit_store(builder, target, INT64(v * LANES), value)

    with builder.if_else(builder.icmp_signed("!=", accumulate, INT64(0))) as (adding, replacing):
        with adding:
            finish(True)
        with replacing:
            finish(False)


@intrinsic(prefer_literal=True)
def _body(typing: Any, vectors: Any, rows: Any, in_rows: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        shape = vectors.literal_value, rows.literal_value, in_rows.literal_value
        _emit(builder, *shape, cgutils.unpack_tuple(builder, args[3]))

    return types.void(vectors, rows, in_rows, arguments), emit


@cache
def register_tile(vectors: int, rows: int, in_rows: bool = False) -> Compiled:
    """The loop as a C function. Calling the result compiles it, and gives its address."""

    def tile(depth: int, left: Any, right: Any, out: Any, offsets: Any, bias: Any, add: int, floor: float) -> None:
        _body(vectors, rows, in_rows, (depth, left, right, out, offsets, bias, add, floor))

    # Each has its own file in the cache, so processes never share one.
    tile.__qualname__ = f"tile_{vectors}x{rows}{'_in_rows' * in_rows}"
    return Compiled(tile, partial(numba.cfunc, _SIGNATURE))


def _compile(vectors: int, rows: int, in_rows: bool) -> None:
    register_tile(vectors, rows, in_rows)()


def register_tile_builds(vectors: int, rows: int, in_rows: bool) -> list[Build]:
    return register_tile(vectors, rows, in_rows).builds(_compile, vectors, rows, in_rows)
