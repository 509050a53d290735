"""Packs an operand whose neighbouring indices are near each other in memory, but not in long runs.

That is an image at a small or odd batch: a vector's lanes cross pixels and rows, and with a stride they skip some. The
lanes are covered by a few windows, each one vector of memory, and picked from those. Every tap shifts all of the
windows alike, so they are found once.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from gpubench.backends.cpu.packing import END_LIVE, FIRST_LIVE, OPERAND, PLACE, STRIP, inside, is_in_one_pixel
from gpubench.backends.cpu.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    address_of,
    advanced,
    floats,
    int32s,
    load,
    load_picks,
    picked,
    prefetch,
    splat,
    store,
    total,
    where_equal,
    where_greater,
)
from gpubench.backends.cpu.tasks import c_function, inline, jit

# A vector's entry, in integers: its windows' count (0 for one whose lanes are in order), their least and greatest
# offset and each one's offset; then, in 32 bits a lane, its place in its window, its window, its row and its column.
_COUNT, _LEAST, _MOST, _OFFSETS = 0, 1, 2, 4
_LANE_TABLES = _OFFSETS + LANES
_PICK, _WINDOW, _H, _W = (LANES * table for table in range(4))
ENTRY = _LANE_TABLES + 2 * LANES
FEW_CHANNELS = 8
_AHEAD = 8 * LANES  # floats to prefetch along a row
_STEPS = 8  # of depth that are packed together, and so how many streams of memory are read at once


@jit
def _find_windows(places: Any, lanes: int, entry: Any) -> None:
    tables = address_of(advanced(entry, _LANE_TABLES))
    count, start, is_in_order = 0, places[0], True
    entry[_LEAST] = entry[_MOST] = start
    if lanes == LANES and is_in_one_pixel(places, 0, LANES):
        entry[_COUNT], entry[_OFFSETS] = 0, start
        store(floats(tables), _H, splat(places[1]))
        store(floats(tables), _W, splat(places[2]))
        return
    for lane in range(LANES):
        place = advanced(places, PLACE * min(lane, lanes - 1))
        if count == 0 or not 0 <= place[0] - start < LANES:
            start = entry[_OFFSETS + count] = place[0]
            entry[_LEAST], entry[_MOST], count = min(entry[_LEAST], start), max(entry[_MOST], start), count + 1
        is_in_order &= lane >= lanes or place[0] == places[0] + lane
        int32s(tables)[_PICK + lane], floats(tables)[_WINDOW + lane] = place[0] - start, count - 1
        floats(tables)[_H + lane], floats(tables)[_W + lane] = place[1], place[2]
    entry[_COUNT] = 0 if is_in_order else count


@inline
def _read(data: Any, entry: Any, count: int, shift: int) -> Any:
    tables = address_of(advanced(entry, _LANE_TABLES))
    value = picked(load(data, entry[_OFFSETS] + shift), load_picks(int32s(tables)))
    for window in range(1, count):
        other = picked(load(data, entry[_OFFSETS + window] + shift), load_picks(int32s(tables)))
        value = where_equal(load(floats(tables), _WINDOW), splat(window), other, value)
    return value


@inline
def _within(at: Any, extent: int, then: Any) -> Any:
    return where_greater(at, splat(-1), where_greater(splat(extent), at, then, splat(0)), splat(0))


@inline
def _live(view: Any, entry: Any, h: int, w: int) -> Any:
    """1 in the lanes that a move of h rows and w columns leaves inside the grid, and 0 in the others."""
    tables = floats(address_of(advanced(entry, _LANE_TABLES)))
    return _within(load(tables, _H) + splat(h), view.height, _within(load(tables, _W) + splat(w), view.width, splat(1)))


@jit
def _pack_singly(operand: Any, places: Any, lanes: int, run: Any, target: Any, width: int) -> None:
    """Packs one vector element by element, because its windows reach outside the tensor."""
    h, w, offset, length = run
    is_run = lanes == LANES and is_in_one_pixel(places, 0, LANES)  # and so only its ends are tabulated
    for k in range(length):
        store(target, k * width, splat(0))
        for lane in range(lanes):
            own = 0 if is_run else lane
            source = places[PLACE * own] + lane - own + offset + k * operand.grid.depth.inner
            if inside(operand.grid, places, own, h, w) and (operand.mask == 0 or floats(operand.mask)[source] > 0):
                target[k * width + lane] = floats(operand.data)[source]


@inline
def _pack_vector(operand: Any, entry: Any, run: Any, target: Any, width: int) -> None:
    h, w, offset, length = run
    view, zero = operand.grid, splat(0)
    data, mask, step, count = floats(operand.data), floats(operand.mask), view.depth.inner, entry[_COUNT]
    live, first = _live(view, entry, h, w), entry[_OFFSETS] + offset
    if count == 0 and operand.mask == 0:
        for k in range(length):
            prefetch(data, first + (k + _STEPS) * step)
            store(target, k * width, where_greater(live, zero, load(data, first + k * step), zero))
        return
    for k in range(length):
        prefetch(data, first + (k + _STEPS) * step)
        value = _read(data, entry, count, offset + k * step) if count else load(data, first + k * step)
        if operand.mask:
            kept = _read(mask, entry, count, offset + k * step) if count else load(mask, first + k * step)
            value = where_greater(kept, zero, value, zero)
        store(target, k * width, where_greater(live, zero, value, zero))


@inline
def _run_at(view: Any, wide: int, inner: int, k: int, most: int) -> Any:
    """The steps of depth from k on that share a pixel, as (h, w, offset, length)."""
    pixel, within = k // inner, k % inner
    h, w = pixel // wide * view.depth.h, pixel % wide * view.depth.w
    return h, w, h * view.stride_h + w * view.stride_w + within * view.depth.inner, min(inner - within, most)


@inline
def _pack_run(operand: Any, places: Any, lanes: int, entry: Any, run: Any, target: Any, width: int) -> None:
    last = run[2] + (run[3] - 1) * operand.grid.depth.inner
    if entry[_LEAST] + run[2] >= 0 and entry[_MOST] + last + LANES <= operand.size:
        _pack_vector(operand, entry, run, target, width)
    else:
        _pack_singly(operand, places, lanes, run, target, width)


@inline
def _pack_interior(data: Any, entry: Any, offsets: Any, steps: int, target: Any, width: int) -> None:
    """Packs every step of one vector with no bounds tests, since no step takes it outside the grid."""
    count, first = entry[_COUNT], advanced(data, entry[_OFFSETS])
    if count == 2:  # a stride of two, with its tables in registers
        tables, second = address_of(advanced(entry, _LANE_TABLES)), advanced(data, entry[_OFFSETS + 1])
        picks, window = load_picks(int32s(tables)), load(floats(tables), _WINDOW)
        for k in range(steps):
            one, other = picked(load(first, offsets[k]), picks), picked(load(second, offsets[k]), picks)
            store(target, k * width, where_equal(window, splat(0), one, other))
        return
    for k in range(steps):
        prefetch(first, offsets[k] + _AHEAD)
        store(target, k * width, _read(data, entry, count, offsets[k]) if count else load(first, offsets[k]))


@inline
def _pack_edge(operand: Any, entry: Any, offsets: Any, moves: Any, steps: int, target: Any, width: int) -> None:
    """Packs every step of one vector whose windows stay inside the tensor, but whose lanes may leave the grid."""
    data, view, count = floats(operand.data), operand.grid, entry[_COUNT]
    tables = floats(address_of(advanced(entry, _LANE_TABLES)))
    for k in range(steps):
        value = _read(data, entry, count, offsets[k]) if count else load(data, entry[_OFFSETS] + offsets[k])
        h, w = load(tables, _H) + splat(moves[2 * k]), load(tables, _W) + splat(moves[2 * k + 1])
        store(target, k * width, _within(h, view.height, _within(w, view.width, value)))


@c_function(from_dtype(OPERAND), INTEGERS, *[types.int64] * 6, FLOATS, types.int64, INTEGERS)
def pack_windows(
    operand: Any, places: Any, count: int, width: int, wide: int, inner: int,
    start: int, steps: int, panel: Any, pitch: int, strips: Any,
) -> None:  # fmt: skip
    """As `packing.pack`, for a width of whole vectors.

    After its strips, `strips` has room for an ENTRY a vector and two integers a step.
    """
    view, vectors, each = operand.grid, (count + LANES - 1) // LANES, width // LANES
    for number in range((count + width - 1) // width):
        strips[STRIP * number + FIRST_LIVE], strips[STRIP * number + END_LIVE] = 0, steps
    entries = advanced(strips, STRIP * ((count + width - 1) // width))
    for number in range(vectors):
        lanes = min(LANES, count - number * LANES)
        _find_windows(advanced(places, PLACE * LANES * number), lanes, advanced(entries, ENTRY * number))
    k = np.int64(0)
    while k < steps and inner >= FEW_CHANNELS:
        run, strip, column = (
            _run_at(view, wide, inner, start + k, min(steps - k, _STEPS)),
            advanced(panel, k * width),
            0,
        )
        for number in range(vectors):
            own, entry = advanced(places, PLACE * LANES * number), advanced(entries, ENTRY * number)
            _pack_run(operand, own, min(LANES, count - number * LANES), entry, run, advanced(strip, column), width)
            strip, column = (advanced(strip, pitch), 0) if column + LANES == width else (strip, column + LANES)
        k += run[3]
    if k == steps:
        return

    # With few channels a pixel's run is too short to pay for its tests, so most vectors take all their steps at once.
    offsets, top, bottom, left, right = advanced(entries, ENTRY * vectors), 2**40, -(2**40), 2**40, -(2**40)
    moves = floats(address_of(advanced(offsets, steps)))  # each step's rows and columns
    while k < steps:
        h, w, offset, length = _run_at(view, wide, inner, start + k, steps - k)
        top, bottom, left, right = min(top, h), max(bottom, h), min(left, w), max(right, w)
        for within in range(length):
            offsets[k + within] = offset + within * view.depth.inner
            moves[2 * (k + within)], moves[2 * (k + within) + 1] = h, w
        k += length
    room = operand.size - LANES - bottom * view.stride_h - right * view.stride_w - (inner - 1) * view.depth.inner
    for number in range(vectors):
        entry, target = (
            advanced(entries, ENTRY * number),
            advanced(panel, number // each * pitch + number % each * LANES),
        )
        live = total(_live(view, entry, top, left) * _live(view, entry, bottom, right))
        if live == LANES and entry[_MOST] <= room and operand.mask == 0:
            _pack_interior(floats(operand.data), entry, offsets, steps, target, width)
            continue
        nearest = entry[_LEAST] + top * view.stride_h + left * view.stride_w
        if nearest >= 0 and entry[_MOST] <= room and operand.mask == 0:
            _pack_edge(operand, entry, offsets, moves, steps, target, width)
            continue
        own, k = advanced(places, PLACE * LANES * number), np.int64(0)
        while k < steps:
            run = _run_at(view, wide, inner, start + k, steps - k)
            _pack_run(operand, own, min(LANES, count - number * LANES), entry, run, advanced(target, k * width), width)
            k += run[3]
