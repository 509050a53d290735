"""The sliding convolution's loops over some output rows, emitted as LLVM vector IR for one geometry of a row.

A row is [column][image]. A tile owns some of its vectors, for a few filters, in registers. Every offset along the row
is a constant, so a lone filter's taps share the vectors that they load, and what lies in the padding is masked or left
out. The weights are [row][channel][tap][filter].
"""

import bisect
import itertools
from dataclasses import astuple, dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import (
    FLOATS,
    INT64,
    INTEGERS,
    LANES,
    REGISTERS,
    VECTOR,
    emit_load,
    emit_masked,
    emit_outer_product,
    emit_prefetch,
    emit_rolled_loop,
    emit_shuffle,
    emit_splat,
    emit_store,
    keep_vectors_whole,
)
from gpubench.backends.kernel import Build
from gpubench.backends.product import ceil_div
from gpubench.ops.window import Slide

# For each output row: the first of the window's rows inside the image, the end of those, and the offset of its top.
ROW = 3
_MOST_SUMS, _MOST_VECTORS = REGISTERS * 3 // 4, 8
_LINE = 16  # floats in a cache line
# rows, their table, x, the step between its channels, the step between a window's rows, w, y, the step between
# its filters, their biases, the least value to store, where in x to start prefetching, how far ahead in y to prefetch
_SIGNATURE = types.void(
    types.int64, INTEGERS, FLOATS, *[types.int64] * 2, FLOATS, FLOATS, types.int64, FLOATS, types.float32, FLOATS,
    types.int64,
)  # fmt: skip


class Geometry(NamedTuple):
    """What the code is specialised to."""

    across: Slide
    stride_down: int
    batch: int
    channels: int  # of a group
    filters: int  # in registers


_GEOMETRIES: dict[str, Geometry] = {}  # by name, since only a literal can be passed through numba's typing


class _Read(NamedTuple):
    """The vector that one tap reads."""

    offsets: tuple[int, ...]  # each lane's, which rise
    live: tuple[int, ...]  # those that are neither in the padding nor past the output row's end


@dataclass(frozen=True)
class _Tile:
    """Its offsets count from its first output's pixel, so that neighbours clear of the padding are equal."""

    reads: tuple[tuple[_Read, ...], ...]  # [vector][tap]
    lengths: tuple[int, ...]  # of each vector, inside the row


def _tiles(geometry: Geometry, pitch: int) -> list[_Tile]:
    """For vectors that lie `pitch` apart in the output. Their sizes differ by at most one."""
    across, _, batch, _, filters = geometry
    length = across.outputs * batch
    starts = np.arange(0, length, pitch)
    count = ceil_div(len(starts), min(_MOST_SUMS // filters, _MOST_VECTORS))

    def read(start: int, tap: int, origin: int) -> _Read:
        outputs = start + np.arange(LANES)
        columns = outputs // batch * across.stride + tap * across.dilation - across.before
        offsets = columns * batch + outputs % batch - origin * across.stride
        is_live = (outputs < length) & (columns >= 0) & (columns < across.size)
        return _Read(tuple(offsets.tolist()), tuple(offsets[is_live].tolist()))

    def tile(own: list[int]) -> _Tile:
        reads = tuple(tuple(read(start, tap, own[0]) for tap in range(across.kernel)) for start in own)
        return _Tile(reads, tuple(min(LANES, length - start) for start in own))

    return [tile(own.tolist()) for own in np.array_split(starts, count)]


def _mask(is_live: list[bool]) -> Any:
    return ir.VectorType(ir.IntType(1), LANES)([*map(int, is_live)])


def _emit_read(builder: Any, x: Any, read: _Read) -> Any:
    """Touches nothing before the first live lane's offset or after the last's, and so the other lanes are zeros."""
    offsets, live = read

    def part(start: int) -> Any:
        is_inside = [live[0] <= start + lane <= live[-1] for lane in range(LANES)]
        if all(is_inside):
            return emit_load(builder, x, INT64(start))
        return emit_masked(builder, x, INT64(start), _mask(is_inside))

    # With a stride the lanes lie apart, and are picked from as many vectors as it takes. The picks are the same at the
    # edges, since each pattern takes a register.
    value, done = VECTOR(None), 0
    while done < LANES:
        start = min(offsets[done], offsets[-1] - LANES + 1)
        end = bisect.bisect_left(offsets, start + LANES)
        picks = [LANES + offsets[lane] - start if done <= lane < end else lane for lane in range(LANES)]
        value, done = emit_shuffle(builder, value, part(start), picks), end
    return value


def _moved(builder: Any, pointer: Any, index: Any, step: Any) -> Any:
    return builder.gep(pointer, [builder.mul(index, INT64(step) if isinstance(step, int) else step)])


def _emit_broadcast(builder: Any, pointer: Any, offset: int) -> Any:
    return emit_splat(builder, builder.load(builder.gep(pointer, [INT64(offset)])))


def _emit_terms(builder: Any, tile: _Tile, x: Any, w: Any, sums: list[list[Any]]) -> None:
    """Adds one row of one channel to the sums, which are [filter][vector]."""
    for tap, reads in enumerate(zip(*tile.reads, strict=True)):
        live = [vector for vector, read in enumerate(reads) if read.live]
        weights = [partial(_emit_broadcast, builder, w, tap * len(sums) + own) for own in range(len(sums))]
        inputs = [partial(_emit_read, builder, x, reads[vector]) for vector in live]
        emit_outer_product(builder, weights, inputs, [[own[vector] for vector in live] for own in sums])
        if len(sums) > 1:  # no instruction, but it stops LLVM from keeping inputs for later taps, and spilling sums
            builder.fence("seq_cst", "singlethread")


def _emit_stores(builder: Any, tile: _Tile, pitch: int, y: Any, sums: list[Any], least: Any) -> None:
    for vector, (total, length) in enumerate(zip(sums, tile.lengths, strict=True)):
        value = builder.load(total)
        value = builder.select(builder.fcmp_ordered(">", least, value), least, value)
        if length == LANES:
            emit_store(builder, y, INT64(vector * pitch), value)
        else:
            emit_masked(builder, y, INT64(vector * pitch), _mask([lane < length for lane in range(LANES)]), value)


def _emit(builder: Any, geometry: Geometry, arguments: Any) -> None:
    rows, table, x, x_plane, row_step, w, y, y_plane, biases, floor, x_ahead, y_ahead = arguments
    across, stride_down, batch, _, filters = geometry
    channels = INT64(geometry.channels)
    # A batch of whole vectors has a loop of its own, so that a tile's vectors are neighbouring pixels.
    pitch, spread = LANES if batch % LANES else batch, stride_down * across.stride
    moved, loop, zero = partial(_moved, builder), partial(emit_rolled_loop, builder), INT64(0)

    def prefetch(row: Any, passed: Any, floats: int) -> None:
        """The tile's share of what lies ahead, once `passed` floats of its row are written."""
        with loop(zero, channels) as channel:
            later = moved(
                moved(moved(x_ahead, row, stride_down * across.size * batch), channel, x_plane), passed, spread
            )
            for at in range(0, floats * spread, _LINE):
                emit_prefetch(builder, later, INT64(at))
        later = builder.gep(moved(y, row, across.outputs * batch), [builder.add(passed, y_ahead)])
        for own, at in itertools.product(range(filters), range(0, floats, _LINE)):
            emit_prefetch(builder, moved(later, y_plane, own), INT64(at))

    def convolve(tile: _Tile, row: Any, start: Any, images: Any) -> None:
        entry = moved(table, row, ROW)
        first_row, end_row, offset = (builder.load(builder.gep(entry, [INT64(at)])) for at in range(ROW))
        source = moved(moved(builder.gep(x, [offset]), start, across.stride), images, LANES)
        sums = [[cgutils.alloca_once(builder, VECTOR) for _ in tile.lengths] for _ in range(filters)]
        for own in range(filters):
            for total in sums[own]:
                builder.store(_emit_broadcast(builder, biases, own), total)
        with loop(first_row, end_row) as high, loop(zero, channels) as channel:
            weights = moved(w, builder.add(builder.mul(high, channels), channel), across.kernel * filters)
            _emit_terms(builder, tile, moved(moved(source, high, row_step), channel, x_plane), weights, sums)
        target = moved(builder.gep(moved(y, row, across.outputs * batch), [start]), images, LANES)
        for own in range(filters):
            _emit_stores(builder, tile, pitch, moved(target, y_plane, own), sums[own], emit_splat(builder, floor))

    with loop(zero, rows) as row:
        done = 0
        for tile, equals in itertools.groupby(_tiles(geometry, pitch)):
            count, vectors = len([*equals]), len(tile.lengths)
            with loop(zero, INT64(count)) as number, loop(zero, INT64(pitch // LANES)) as images:
                start = builder.add(INT64(done), builder.mul(number, INT64(vectors * pitch)))
                prefetch(row, builder.add(start, builder.mul(images, INT64(vectors * LANES))), vectors * LANES)
                convolve(tile, row, start, images)
            done += count * vectors * pitch


@cache
def sliding_rows(geometry: Geometry) -> Compiled:
    """The loops as a C function. Calling the result compiles it, and gives its address."""
    name = "_".join(str(int(number)) for number in (*astuple(geometry.across), *geometry[1:]))
    _GEOMETRIES[name] = geometry

    def slide(
        rows: int, table: Any, x: Any, x_plane: int, row_step: int, w: Any, y: Any, y_plane: int,
        biases: Any, floor: float, x_ahead: Any, y_ahead: int,
    ) -> None:  # fmt: skip
        _body(name, (rows, table, x, x_plane, row_step, w, y, y_plane, biases, floor, x_ahead, y_ahead))

    slide.__qualname__ = f"slide_{name}"  # so that each has its own file in the cache
    return Compiled(slide, partial(numba.cfunc, _SIGNATURE))


@intrinsic(prefer_literal=True)
def _body(typing: Any, name: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        _emit(builder, _GEOMETRIES[name.literal_value], cgutils.unpack_tuple(builder, args[1]))

    return types.void(name, arguments), emit


def _compile(geometry: Geometry) -> None:
    sliding_rows(geometry)()


def sliding_rows_builds(geometry: Geometry) -> list[Build]:
    return sliding_rows(geometry).builds(_compile, geometry)
