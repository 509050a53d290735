"""The indirect convolution's innermost loops, emitted as LLVM vector IR.

A tile owns `positions` output positions by `vectors` vectors of filters in registers. For each tap, a table says where
each position's channels lie, and the tile runs along them and along the packed weights, [tap][channel][filter].

The arithmetic leaves the memory idle, so the loop also prefetches a list of addresses, a few in each tap.
"""

from functools import cache, partial
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import (
    FLOAT,
    FLOATS,
    INT64,
    INTEGERS,
    LANES,
    VECTOR,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_rolled_loop,
    emit_splat,
    emit_store,
    keep_vectors_whole,
)
from gpubench.backends.kernel import Build

# tiles, their table, x, its channels, w, the sums, each filter's bias or null to add to the sums, the least value to
# store, the addresses to prefetch, their count, the most of them in one tap
_SIGNATURE = types.void(
    types.int64, types.CPointer(types.int32), FLOATS, types.int64, FLOATS, FLOATS, FLOATS, types.float32,
    INTEGERS, types.int64, types.int64,
)  # fmt: skip


def _emit(builder: Any, vectors: int, positions: int, arguments: Any) -> None:
    tiles, table, x, channels, w, out, bias, floor, ahead, ahead_count, pace = arguments
    width, lanes = INT64(vectors * LANES), [INT64(v * LANES) for v in range(vectors)]
    sums = [[cgutils.alloca_once(builder, VECTOR) for _ in lanes] for _ in range(positions)]
    cursor, fetched = cgutils.alloca_once_value(builder, table), cgutils.alloca_once_value(builder, INT64(0))

    def next_entry() -> Any:
        entry = builder.load(cursor)
        builder.store(builder.gep(entry, [INT64(1)]), cursor)
        return builder.sext(builder.load(entry), INT64)

    def multiply(weights: Any, sources: list[Any], channel: Any) -> None:
        row = builder.gep(weights, [builder.mul(channel, width)])
        factors = [emit_load(builder, row, lane) for lane in lanes]
        for source, own in zip(sources, sums, strict=True):
            value = emit_splat(builder, builder.load(builder.gep(source, [channel])))
            for factor, total in zip(factors, own, strict=True):
                builder.store(emit_math(builder, "fmuladd", value, factor, builder.load(total)), total)

    def add_tap() -> None:
        weights = builder.gep(w, [builder.mul(next_entry(), builder.mul(channels, width))])
        sources = [builder.gep(x, [next_entry()]) for _ in sums]
        done = builder.load(fetched)
        left = builder.sub(ahead_count, done)
        count = builder.select(builder.icmp_signed("<", left, pace), left, pace)
        builder.store(builder.add(done, count), fetched)
        with emit_rolled_loop(builder, INT64(0), count) as channel:
            address = builder.load(builder.gep(ahead, [builder.add(done, channel)]))
            emit_prefetch(builder, builder.inttoptr(address, FLOAT.as_pointer()), INT64(0), locality=2)
            multiply(weights, sources, channel)
        with emit_rolled_loop(builder, count, channels) as channel:
            multiply(weights, sources, channel)

    with cgutils.for_range(builder, tiles):
        for own in sums:
            for total in own:
                builder.store(VECTOR(None), total)
        with cgutils.for_range(builder, next_entry()):
            add_tap()
        least = emit_splat(builder, floor)
        for own in sums:
            home = builder.gep(out, [builder.mul(next_entry(), width)])
            addend = builder.select(cgutils.is_null(builder, bias), home, bias)
            for lane, total in zip(lanes, own, strict=True):
                value = builder.fadd(builder.load(total), emit_load(builder, addend, lane))
                emit_store(builder, home, lane, builder.select(builder.fcmp_ordered(">", least, value), least, value))


@intrinsic(prefer_literal=True)
def _body(typing: Any, vectors: Any, positions: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        _emit(builder, vectors.literal_value, positions.literal_value, cgutils.unpack_tuple(builder, args[2]))

    return types.void(vectors, positions, arguments), emit


@cache
def indirect_tile(vectors: int, positions: int) -> Compiled:
    """The loops as a C function. Calling the result compiles it, and gives its address."""

    def tile(
        tiles: int, table: Any, x: Any, channels: int, w: Any, out: Any, bias: Any, floor: float,
        ahead: Any, ahead_count: int, pace: int,
    ) -> None:  # fmt: skip
        _body(vectors, positions, (tiles, table, x, channels, w, out, bias, floor, ahead, ahead_count, pace))

    tile.__qualname__ = f"tile_{vectors}x{positions}"  # so that each has its own file in the cache
    return Compiled(tile, partial(numba.cfunc, _SIGNATURE))


def _compile(vectors: int, positions: int) -> None:
    indirect_tile(vectors, positions)()


def indirect_tile_builds(vectors: int, positions: int) -> list[Build]:
    return indirect_tile(vectors, positions).builds(_compile, vectors, positions)
