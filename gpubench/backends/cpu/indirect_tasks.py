"""The indirect convolution's task, which has one patch of one group, and a part of its strips of filters.

It keeps the sums of all its strips, and transposes one chunk of the channels after another. A turn adds one chunk to
one strip. Meanwhile its tiles prefetch what will be copied next: weights, a share of the next chunk, and the output.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from gpubench.backends.cpu.patches import KIND, PATCH
from gpubench.backends.cpu.simd import (
    FLOATS,
    LANES,
    advanced,
    floats,
    int32s,
    integers,
    load,
    load_some,
    splat,
    store,
    store_some,
)
from gpubench.backends.cpu.tasks import c_function, call, inline, jit, record_at, record_type, task
from gpubench.backends.cpu.transposes import transpose_lines

# Byte offsets into a thread's scratch memory.
SCRATCH = record_type("x w bias sums stage ahead")
# `channels` and `filters` are a group's. `strips` has STRIP integers for each strip of filters.
SETTINGS = record_type(
    "read write x w b y x_size x_plane y_plane channels filters groups taps patches patch_count strips strip_count "
    "parts chunk sums_pitch most_ahead scratch scratch_bytes",
    "floor",
    at=SCRATCH,
)
# Its first filter, its floats, its tile's code, and the offsets and count of the cache lines of one channel's weights.
STRIP, _FIRST, _WIDTH, _TILE, _LINES, _LINE_COUNT = 5, 0, 1, 2, 3, 4
# Planes often lie a multiple of 4 KB apart, and so share a set of the first cache, which a transpose's lines overflow.
# So this many windows of one plane after another move through a stage.
STAGED = 8
_kind_at = record_at(KIND)


@c_function(from_dtype(SETTINGS), *[types.int64] * 3, FLOATS, FLOATS)
def read_patch(s: Any, kind_address: int, origin: int, channels: int, stage: Any, target: Any) -> None:
    """Transposes a chunk of the channels, which starts `origin` floats into x, to [position][channel]."""
    kind, x, size = _kind_at(kind_address), floats(s.x), s.x_size
    for first in range(0, channels, LANES):
        store(target, first, splat(0))
        for begin in range(0, kind.read_count, STAGED):
            reads, count = advanced(integers(kind.reads), begin), min(STAGED, kind.read_count - begin)
            for lane in range(min(LANES, channels - first)):
                plane = origin + (first + lane) * s.x_plane
                for window in range(count):
                    at = plane + reads[window]
                    store(stage, (window * LANES + lane) * LANES, load_some(x, at, size - at))
            for window in range(count):
                places = advanced(integers(kind.places), (begin + window) * LANES)
                transpose_lines(advanced(stage, window * LANES * LANES), None, LANES, advanced(target, first), places)


@c_function(from_dtype(SETTINGS), *[types.int64] * 4, FLOATS, FLOATS)
def write_patch(s: Any, kind_address: int, origin: int, filters: int, width: int, stage: Any, sums: Any) -> None:
    """Transposes a strip's sums, [position][width], into y from `origin` floats on."""
    kind = _kind_at(kind_address)
    for first in range(0, filters, LANES):
        for begin in range(0, kind.write_count, STAGED):
            writes, homes = advanced(integers(kind.writes), begin), advanced(integers(kind.homes), begin)
            count = min(STAGED, kind.write_count - begin)
            for window in range(count):
                square = advanced(stage, window * LANES * LANES)
                transpose_lines(advanced(sums, homes[window] * width + first), None, width, square, LANES)
            for lane in range(min(LANES, filters - first)):
                y = advanced(floats(s.y), origin + (first + lane) * s.y_plane)
                for window in range(count):
                    value = load(stage, (window * LANES + lane) * LANES)
                    store_some(y, writes[window], value, homes[window + 1] - homes[window])


@inline
def _pack_weights(s: Any, source: int, channels: int, filters: int, width: int, target: Any) -> None:
    w, taps, apart, step = advanced(floats(s.w), source), s.taps, s.channels, s.groups * s.filters
    for tap in range(taps):
        for channel in range(channels):
            row, at = advanced(w, (tap * apart + channel) * step), 0
            while at < width:
                store(target, at, load_some(row, at, filters - at))
                at += LANES
            target = advanced(target, width)


@jit
def _list(ahead: Any, count: int, most: int, address: int, planes: int, plane: int, table: int, entries: int) -> int:
    """Lengthens the list to prefetch by a table's offsets into each of some planes, as far as it has room."""
    for number in range(min(planes, (most - count) // max(entries, 1))):
        for entry in range(entries):
            ahead[count + entry] = address + 4 * (number * plane + integers(table)[entry])
        count += entries
    return count


@jit
def _own_share(s: Any, number: int) -> tuple[Any, int, int, int]:
    """A task's patch, its group, and the first and the end of its strips."""
    number, patch = number // s.patch_count, advanced(integers(s.patches), PATCH * (number % s.patch_count))
    part = number % s.parts
    return patch, number // s.parts, s.strip_count * part // s.parts, s.strip_count * (part + 1) // s.parts


@jit
def _list_inputs(s: Any, ahead: Any, number: int, start: int, turn: int, turns: int) -> int:
    """Lists the weights of the turn after this one, and this turn's share of the next chunk of x."""
    is_last, group = start + s.chunk >= s.channels, number // (s.patch_count * s.parts)
    patch, next_group, first_strip, _ = _own_share(s, number + is_last)
    following = 0 if is_last else start + s.chunk
    channels = min(s.chunk, s.channels - following) if next_group < s.groups else 0
    if turn + 1 < turns:
        index = s.strip_count * (number // s.patch_count % s.parts) // s.parts + turn + 1
        weights = start, min(s.chunk, s.channels - start), group, index
    else:
        weights = following, channels, next_group, first_strip
    strip, step = advanced(integers(s.strips), STRIP * weights[3]), s.groups * s.filters
    address = s.w + 4 * (weights[0] * step + weights[2] * s.filters + strip[_FIRST])
    count = _list(ahead, np.int64(0), s.most_ahead, address, weights[1], step, strip[_LINES], strip[_LINE_COUNT])
    first, end, kind = channels * turn // turns, channels * (turn + 1) // turns, _kind_at(patch[0])
    address = s.x + 4 * ((next_group * s.channels + following + first) * s.x_plane + patch[1])
    return _list(ahead, count, s.most_ahead, address, end - first, s.x_plane, kind.reads, kind.read_count)


@task(SETTINGS)
def convolve(s: Any, number: int, thread: int) -> None:
    scratch = s.scratch + thread * s.scratch_bytes
    x, w, bias = floats(scratch + s.at.x), floats(scratch + s.at.w), floats(scratch + s.at.bias)
    stage, ahead = floats(scratch + s.at.stage), integers(scratch + s.at.ahead)
    patch, group, first_strip, end_strip = _own_share(s, number)
    kind = _kind_at(patch[0])
    for start in range(0, s.channels, s.chunk):
        channels, is_last = min(s.chunk, s.channels - start), start + s.chunk >= s.channels
        call(s.read, (s, patch[0], (group * s.channels + start) * s.x_plane + patch[1], channels, stage, x))
        for turn in range(end_strip - first_strip):
            strip = advanced(integers(s.strips), STRIP * (first_strip + turn))
            first, width = group * s.filters + strip[_FIRST], strip[_WIDTH]
            filters, origin = min(width, s.filters - strip[_FIRST]), first * s.y_plane + patch[2]
            sums = advanced(floats(scratch + s.at.sums), turn * s.sums_pitch)
            for at in range(0, 0 if start else width, LANES):
                store(bias, at, load_some(floats(s.b), first + at, filters - at) if s.b else splat(0))
            _pack_weights(s, start * s.groups * s.filters + first, channels, filters, width, w)
            count = _list_inputs(s, ahead, number, start, turn, end_strip - first_strip)
            written = filters if is_last else 0
            count = _list(
                ahead, count, s.most_ahead, s.y + 4 * origin, written, s.y_plane, kind.writes, kind.write_count
            )
            pace = min(count // max(kind.tile_taps, 1) + 1, channels)
            finish = sums, floats(0) if start else bias, s.floor if is_last else np.float32(-np.inf)
            call(strip[_TILE], (kind.tiles, int32s(kind.table), x, channels, w, *finish, ahead, count, pace))
            call(s.write, (s, patch[0], origin, written, width, stage, sums))
