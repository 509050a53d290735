"""The CPU's innermost loop, emitted as LLVM vector IR.

It owns `rows` rows by `vectors` vectors of the output in registers. For each step of depth it reads `rows` floats of
the packed left strip and `vectors` vectors of the packed right strip.
"""

from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    VECTOR,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from gpubench.backends.kernel import Build

_UNROLL = 4
_LINE = 16  # floats in a cache line
_INT64 = ir.IntType(64)
# depth, left, right, out, each row's offset in out, each row's bias, whether to add to out, the least value to store
_SIGNATURE = types.void(types.int64, FLOATS, FLOATS, FLOATS, INTEGERS, FLOATS, types.int64, types.float32)


def _emit(builder: Any, vectors: int, rows: int, arguments: Any) -> None:
    depth, left, right, out, row_offsets, bias, accumulate, floor = arguments
    width = vectors * LANES
    sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(vectors)] for _ in range(rows)]

    def element(pointer: Any, index: int) -> Any:
        return builder.load(builder.gep(pointer, [_INT64(index)]))

    def multiply(first: Any, last: Any, unroll: int) -> None:
        with cgutils.for_range_slice(builder, first, last, _INT64(unroll)) as (k, _):
            a = builder.gep(left, [builder.mul(k, _INT64(rows))])
            b = builder.gep(right, [builder.mul(k, _INT64(width))])
            for step in range(unroll):
                columns = [emit_load(builder, b, _INT64(step * width + v * LANES)) for v in range(vectors)]
                for row, row_sums in enumerate(sums):
                    factor = emit_splat(builder, element(a, step * rows + row))
                    for column, total in zip(columns, row_sums, strict=True):
                        builder.store(emit_math(builder, "fmuladd", factor, column, builder.load(total)), total)

    for row in range(rows):
        for column in range(0, width, _LINE):
            emit_prefetch(builder, out, builder.add(element(row_offsets, row), _INT64(column)))
    whole = builder.and_(depth, _INT64(-_UNROLL))
    multiply(_INT64(0), whole, _UNROLL)
    multiply(whole, depth, 1)

    def finish(add_to_out: bool) -> None:
        least = emit_splat(builder, floor)
        for row, row_sums in enumerate(sums):
            target, shift = builder.gep(out, [element(row_offsets, row)]), emit_splat(builder, element(bias, row))
            for v, total in enumerate(row_sums):
                value = builder.fadd(builder.load(total), shift)
                if add_to_out:
                    value = builder.fadd(value, emit_load(builder, target, _INT64(v * LANES)))
                value = builder.select(builder.fcmp_ordered(">", least, value), least, value)
                emit_store(builder, target, _INT64(v * LANES), value)

    with builder.if_else(builder.icmp_signed("!=", accumulate, _INT64(0))) as (adding, replacing):
        with adding:
            finish(True)
        with replacing:
            finish(False)


@intrinsic(prefer_literal=True)
def _body(typing: Any, vectors: Any, rows: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        # Intel's tuning would otherwise split 512-bit vectors in two.
        set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
        _emit(builder, vectors.literal_value, rows.literal_value, cgutils.unpack_tuple(builder, args[2]))

    return types.void(vectors, rows, arguments), emit


@cache
def register_tile(vectors: int, rows: int) -> Compiled:
    """The loop as a C function. Calling the result compiles it, and gives its address."""

    def tile(depth: int, left: Any, right: Any, out: Any, offsets: Any, bias: Any, add: int, floor: float) -> None:
        _body(vectors, rows, (depth, left, right, out, offsets, bias, add, floor))

    tile.__qualname__ = f"tile_{vectors}x{rows}"  # each has its own file in the cache, so processes never share one
    return Compiled(tile, partial(numba.cfunc, _SIGNATURE))


def _compile(vectors: int, rows: int) -> None:
    register_tile(vectors, rows)()


def register_tile_builds(vectors: int, rows: int) -> list[Build]:
    return register_tile(vectors, rows).builds(_compile, vectors, rows)
