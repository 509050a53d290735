"""Copies a block of an operand into strips that the register tile reads straight through.

A strip is [depth][width]: `width` consecutive indices of the operand, with padding and masked elements as zeros.
Stores are whole vectors and may spill past a step of depth, so each strip is filled in rising depth and ends in slack.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from gpubench.backends.cpu.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    advanced,
    floats,
    load,
    prefetch,
    splat,
    store,
    where_greater,
)
from gpubench.backends.cpu.tasks import c_function, jit, record_type
from gpubench.backends.cpu.transposes import load_transposed, transpose_lines

AXIS = record_type("high wide inner")
_STEP = record_type("h w inner")
_VIEW = record_type("height width stride_h stride_w top left", problem=_STEP, index=_STEP, depth=_STEP)
OPERAND = record_type("data mask size", grid=_VIEW)  # numba keeps the name "view" for itself

SLACK = 16  # floats after each strip
# A table of places has these integers for each index, and a table of strips these for each strip.
PLACE, _OFFSET, _H, _W = 3, 0, 1, 2
STRIP, FIRST_LIVE, END_LIVE, _SOURCE = 4, 0, 1, 2
_CONTIGUOUS = 3
_ZEROS, _SCATTERED = -1, -2
# Channels often lie a multiple of 4 KB apart, and so share a set of the cache. Sixteen of them would evict each other
# between two loads of four floats, so with that many lanes a transpose reads each line whole.
_TAKES_LINES = LANES == 16
_AHEAD = 4  # steps of depth to prefetch


@jit
def locate(view: Any, problem: Any, axis: Any, step: Any, first: int, count: int, places: Any, width: int) -> None:
    """Tabulates where `count` indices of an axis lie, from `first` on.

    Of each strip of `width` that lies within one pixel, only the first and the last are entered.
    """
    high, wide, group = problem
    top, left = view.top + high * view.problem.h, view.left + wide * view.problem.w
    pixel, inner = first // axis.inner, first % axis.inner
    row, column, index, strip_end = pixel // axis.wide, pixel % axis.wide, 0, 0
    while index < count:
        h, w = top + row * step.h, left + column * step.w
        offset = h * view.stride_h + w * view.stride_w + group * view.problem.inner + inner * step.inner
        places[PLACE * index + _OFFSET], places[PLACE * index + _H], places[PLACE * index + _W] = offset, h, w
        advance = 1
        if index == strip_end:
            strip_end += width
            advance = width - 1 if width > 1 and inner + width <= axis.inner and strip_end <= count else 1
        index, inner = index + advance, inner + advance
        if inner == axis.inner:
            inner, column = 0, column + 1
            if column == axis.wide:
                column, row = 0, row + 1


@jit
def is_in_one_pixel(places: Any, first: int, width: int) -> bool:
    """Whether a strip's first and last index show it to be a run of one pixel's elements."""
    start, end = advanced(places, PLACE * first), advanced(places, PLACE * (first + width - 1))
    return bool((end[_OFFSET] == start[_OFFSET] + width - 1) & (end[_H] == start[_H]) & (end[_W] == start[_W]))


@jit
def inside(view: Any, places: Any, index: int, h: int, w: int) -> bool:
    h, w = h + places[PLACE * index + _H], w + places[PLACE * index + _W]
    return bool((h >= 0) & (h < view.height) & (w >= 0) & (w < view.width))


@jit
def _is_contiguous(places: Any, first: int, width: int, count: int) -> bool:
    """Whether a whole strip is consecutive in memory and within one row of the grid."""
    if first + width > count:
        return False
    if is_in_one_pixel(places, first, width):
        return True
    start = advanced(places, PLACE * first)
    for lane in range(1, width):
        if start[PLACE * lane + _OFFSET] != start[_OFFSET] + lane or start[PLACE * lane + _H] != start[_H]:
            return False
    return True


@jit
def _mark_live(strip: Any, first: int, end: int) -> None:
    strip[FIRST_LIVE], strip[END_LIVE] = min(strip[FIRST_LIVE], first), end


@jit
def _gather(operand: Any, places: Any, lanes: int, width: int, run: Any, target: Any) -> bool:
    """Packs a run of one strip element by element. Returns whether any of it lay inside the grid."""
    h, w, offset, length = run
    data, mask, step, live = floats(operand.data), floats(operand.mask), operand.grid.depth.inner, False
    for lane in range(width):
        if lane < lanes and inside(operand.grid, places, lane, h, w):
            live, source = True, places[PLACE * lane + _OFFSET] + offset
            for k in range(length):
                keep = operand.mask == 0 or mask[source + k * step] > 0
                target[k * width + lane] = data[source + k * step] if keep else np.float32(0)
        else:
            for k in range(length):
                target[k * width + lane] = 0
    return live


@jit
def _transpose(operand: Any, places: Any, lanes: int, width: int, run: Any, target: Any, offsets: Any) -> bool:
    """Packs a run of one strip whose depth is contiguous. Its length is a multiple of four."""
    h, w, offset, length = run
    data, mask, zero, live = floats(operand.data), floats(operand.mask), splat(0), False
    # Last vector first: what it spills into the next step is overwritten by the others.
    for first in range((width - 1) // LANES * LANES, -1, -LANES):
        present, donor = 0, -1
        for lane in range(LANES):
            offsets[lane] = -1
            if first + lane < lanes and inside(operand.grid, places, first + lane, h, w):
                present, donor = present + 1, places[PLACE * (first + lane) + _OFFSET] + offset
                offsets[lane] = donor
        if present == 0:
            for k in range(length):
                store(target, k * width + first, zero)
            continue
        live, absent = True, 0
        for lane in range(LANES):
            if offsets[lane] < 0:
                offsets[lane] = donor
                absent |= (first + lane < lanes) << lane
        whole = length // LANES * LANES if _TAKES_LINES else 0
        for k in range(0, whole, LANES):
            lines = advanced(target, k * width + first)
            if operand.mask:
                transpose_lines(advanced(data, k), advanced(mask, k), offsets, lines, width)
            else:
                transpose_lines(advanced(data, k), None, offsets, lines, width)
        for k in range(whole, length, 4):
            a, b, c, d = load_transposed(data, offsets, k)
            if operand.mask:
                ma, mb, mc, md = load_transposed(mask, offsets, k)
                a, b = where_greater(ma, zero, a, zero), where_greater(mb, zero, b, zero)
                c, d = where_greater(mc, zero, c, zero), where_greater(md, zero, d, zero)
            at = k * width + first
            store(target, at, a)
            store(target, at + width, b)
            store(target, at + 2 * width, c)
            store(target, at + 3 * width, d)
        for lane in range(LANES):
            if absent >> lane & 1:
                for k in range(length):
                    target[k * width + first + lane] = 0
    return live


@jit
def _copy(operand: Any, strips: Any, total: int, width: int, length: int, panel: Any, pitch: int) -> None:
    """Packs a run of every strip that is contiguous or all padding, reading each step of depth straight through."""
    data, mask, step, zero = floats(operand.data), floats(operand.mask), operand.grid.depth.inner, splat(0)
    for k in range(length):
        for number in range(total):
            source, target = strips[STRIP * number + _SOURCE], number * pitch + k * width
            if source >= 0:
                source += k * step
                prefetch(data, source + _AHEAD * step)
                if operand.mask:
                    prefetch(mask, source + _AHEAD * step)
                lane = 0
                while lane < width:
                    value = load(data, source + lane)
                    if operand.mask:
                        value = where_greater(load(mask, source + lane), zero, value, zero)
                    store(panel, target + lane, value)
                    lane += LANES
            elif source == _ZEROS:
                for lane in range(0, width, LANES):
                    store(panel, target + lane, zero)


@c_function(from_dtype(OPERAND), INTEGERS, *[types.int64] * 6, FLOATS, types.int64, INTEGERS)
def pack(
    operand: Any,
    places: Any,
    count: int,
    width: int,
    wide: int,
    inner: int,
    start: int,
    steps: int,
    panel: Any,
    pitch: int,
    strips: Any,
) -> None:
    """Packs `count` tabulated indices over a range of depth, and notes each strip's range that is not all padding.

    `wide` and `inner` are the depth axis's extents. `strips` has LANES integers to spare at its end. The core calls
    this by its address, so that it compiles once, and beside the core rather than within it.
    """
    view, total = operand.grid, (count + width - 1) // width
    for number in range(total):
        strip = advanced(strips, STRIP * number)
        strip[FIRST_LIVE], strip[END_LIVE] = steps, 0
        strip[_CONTIGUOUS] = _is_contiguous(places, number * width, width, count)
    k = 0
    while k < steps:
        # A run is the steps of depth that share a pixel, and so are inside the grid or outside it together.
        pixel, within = (start + k) // inner, (start + k) % inner
        h, w = pixel // wide * view.depth.h, pixel % wide * view.depth.w
        offset = h * view.stride_h + w * view.stride_w + within * view.depth.inner
        length = min(inner - within, steps - k)
        transposing = view.depth.inner == 1 and length >= 4
        if transposing:
            length -= length % 4
        run = (h, w, offset, length)
        for number in range(total):
            strip, first = advanced(strips, STRIP * number), advanced(places, PLACE * number * width)
            lanes, target = min(width, count - number * width), advanced(panel, number * pitch + k * width)
            strip[_SOURCE] = _SCATTERED
            if strip[_CONTIGUOUS] and not transposing:
                source = first[_OFFSET] + offset
                if inside(view, first, 0, h, w) and inside(view, first, width - 1, h, w):
                    if source + (length - 1) * view.depth.inner + (width + LANES - 1) // LANES * LANES <= operand.size:
                        strip[_SOURCE] = source
                elif first[_W] == first[PLACE * (width - 1) + _W]:
                    strip[_SOURCE] = _ZEROS
            if transposing:
                live = _transpose(operand, first, lanes, width, run, target, advanced(strips, STRIP * total))
            elif strip[_SOURCE] == _SCATTERED:
                live = _gather(operand, first, lanes, width, run, target)
            else:
                live = strip[_SOURCE] != _ZEROS
            if live:
                _mark_live(strip, k, k + length)
        if not transposing:
            _copy(operand, strips, total, width, length, advanced(panel, k * width), pitch)
        k += length
