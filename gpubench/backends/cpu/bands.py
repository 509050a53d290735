"""Moves a band of an image's rows between its tensor and scratch memory, where each phase of a stride has a plane.

Element [high][wide][r][c][image] of the scratch memory is pixel (top + r * step_h + high, left + c * step_w + wide).
Stores are whole vectors and may spill past a run, so everything is written in rising order.
"""

from typing import Any

from numba import from_dtype, types

from gpubench.backends.cpu.simd import (
    FLOATS,
    LANES,
    advanced,
    evens,
    floats,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    where_greater,
    zipped,
)
from gpubench.backends.cpu.tasks import c_function, inline, jit, record_type

BAND = record_type("data mask size batch pitch plane height width step_h step_w top left halo")
_AHEAD = 512  # floats to prefetch
_TAIL = 2 * LANES  # floats of zeros, past a row of them, that end a plane


@inline
def _masked(band: Any, at: int) -> Any:
    value = load_some(floats(band.data), at, band.size - at)
    if band.mask:
        return where_greater(load_some(floats(band.mask), at, band.size - at), splat(0), value, splat(0))
    return value


@inline
def _clear(target: Any, begin: int, end: int) -> None:
    store(target, begin, splat(0))  # most gaps end here; LLVM makes the loop a call to memset
    for at in range(begin + LANES, end, LANES):
        store(target, at, splat(0))


@inline
def _copy_run(band: Any, source: int, count: int, target: Any) -> None:
    data, is_plain = floats(band.data), band.mask == 0 and source + count + LANES <= band.size
    if is_plain:
        for at in range(0, count, LANES):
            prefetch(data, source + at + _AHEAD)
            store(target, at, load(data, source + at))
    else:
        for at in range(0, count, LANES):
            store(target, at, _masked(band, source + at))


@inline
def _read_row(band: Any, source: int, count: int, target: Any) -> None:
    """Copies `count` pixels of one row, which lie a stride apart, to consecutive places."""
    if band.step_w == 1:
        _copy_run(band, source, count * band.batch, target)
    elif band.step_w == 2 and band.batch == 1:
        data, is_plain = floats(band.data), band.mask == 0 and source + 2 * (count + LANES) <= band.size
        for at in range(0, count if is_plain else 0, LANES):
            prefetch(data, source + 2 * at + _AHEAD)
            store(target, at, evens(load(data, source + 2 * at), load(data, source + 2 * at + LANES)))
        for at in range(0, 0 if is_plain else count, LANES):
            following = min(source + 2 * at + LANES, band.size)
            store(target, at, evens(_masked(band, source + 2 * at), _masked(band, following)))
    elif band.batch <= LANES and source + count * band.step_w * band.batch + LANES <= band.size:
        data, mask, batch, zero = floats(band.data), floats(band.mask), band.batch, splat(0)
        step, is_masked = band.step_w * batch, band.mask != 0
        for pixel in range(count):
            at = source + pixel * step
            prefetch(data, at + _AHEAD)
            value = load(data, at)
            store(target, pixel * batch, where_greater(load(mask, at), zero, value, zero) if is_masked else value)
    else:
        for pixel in range(count):
            _copy_run(band, source + pixel * band.step_w * band.batch, band.batch, advanced(target, pixel * band.batch))


@jit
def _read_plane(band: Any, channel: int, top: int, left: int, rows: int, target: Any) -> None:
    first = max(0, -(left // band.step_w))
    end = min(band.pitch // band.batch, (band.width - left + band.step_w - 1) // band.step_w)
    done = 0
    for row in range(rows if first < end else 0):
        h = top + row * band.step_h
        if 0 <= h < band.height:
            start = row * band.pitch + first * band.batch
            _clear(target, done, start)
            source = ((channel * band.height + h) * band.width + left + first * band.step_w) * band.batch
            _read_row(band, source, end - first, advanced(target, start))
            done = row * band.pitch + end * band.batch
    _clear(target, done, (rows + 1) * band.pitch + _TAIL)


@inline
def _split_row(source: Any, pairs: int, batch: int, even: Any, odd: Any) -> None:
    """Copies the first pixel of each pair to `even`, and the second to `odd`."""
    if batch == 1:
        for at in range(0, pairs, LANES):
            pixels = advanced(source, 2 * at)
            prefetch(pixels, _AHEAD)
            store(even, at, evens(load(pixels, 0), load(pixels, LANES)))
            store(odd, at, evens(load(pixels, 1), load(pixels, LANES + 1)))
        return
    for at in range(0, pairs * batch, batch):
        pixels, image = advanced(source, 2 * at), 0
        while image < batch:
            prefetch(pixels, 2 * image + _AHEAD)
            prefetch(pixels, 2 * image + LANES + _AHEAD)
            store(even, at + image, load(pixels, image))
            store(odd, at + image, load(pixels, batch + image))
            image += LANES


@jit
def _read_both_phases(band: Any, channel: int, top: int, rows: int, target: Any) -> None:
    """For a stride of two across: fills both planes in one pass over each row, which memory serves fastest."""
    pitch, batch, height, width, step_h, before = (
        band.pitch,
        band.batch,
        band.height,
        band.width,
        band.step_h,
        -band.left,
    )
    even, odd = advanced(target, before % 2 * band.plane), advanced(target, (before + 1) % 2 * band.plane)
    even_first, odd_first = before // 2 * batch, (before + 1) // 2 * batch
    pairs = min((width + 1) // 2, (pitch - even_first) // batch)
    even_end, odd_end = even_first + pairs * batch, min(odd_first + width // 2 * batch, pitch)
    data, even_done, odd_done = floats(band.data), 0, 0
    for row in range(rows):
        h, start = top + row * step_h, row * pitch
        if 0 <= h < height:
            _clear(even, even_done, start + even_first)
            _clear(odd, odd_done, start + odd_first)
            source = advanced(data, (channel * height + h) * width * batch)
            _split_row(source, pairs, batch, advanced(even, start + even_first), advanced(odd, start + odd_first))
            even_done, odd_done = start + even_end, start + odd_end
    _clear(even, even_done, (rows + 1) * pitch + _TAIL)
    _clear(odd, odd_done, (rows + 1) * pitch + _TAIL)


@c_function(from_dtype(BAND), *[types.int64] * 4, FLOATS)
def read_band(band: Any, channel: int, channels: int, row: int, rows: int, target: Any) -> None:
    """Copies a band and its halo to scratch memory, with zeros outside the image and where the mask is not positive."""
    is_halved = band.step_w == 2 and band.mask == 0 and 0 <= -band.left < 2 * (band.pitch // band.batch) - 1
    for own in range(channel, channel + channels):
        # Its loads reach a pixel and two vectors past the channel's end.
        has_room = ((own + 1) * band.height * band.width + 1) * band.batch + 2 * LANES <= band.size
        for high in range(band.step_h):
            top = band.top + row * band.step_h + high
            planes = advanced(target, ((own - channel) * band.step_h + high) * band.step_w * band.plane)
            if is_halved and has_room:
                _read_both_phases(band, own, top, rows + band.halo, planes)
                continue
            for wide in range(band.step_w):
                _read_plane(band, own, top, band.left + wide, rows + band.halo, advanced(planes, wide * band.plane))


@c_function(from_dtype(BAND), *[types.int64] * 3, FLOATS)
def write_band(band: Any, channel: int, row: int, rows: int, source: Any) -> None:
    length, first = band.width * band.batch, row * band.step_h
    out = advanced(floats(band.data), (channel * band.height + first) * length)
    count = min(rows * band.step_h, band.height - first)
    end, cell_row, high = count * length, 0, 0  # a store may spill only into this band
    for h in range(count):
        planes, start = advanced(source, high * band.step_w * band.plane + cell_row * band.pitch), h * length
        if band.step_w == 1:
            for at in range(0, length, LANES):
                prefetch(out, start + at + _AHEAD)
                store_some(out, start + at, load(planes, at), end - start - at)
        elif band.step_w == 2 and band.batch == 1:
            for at in range(0, length, 2 * LANES):
                low, upper = zipped(load(planes, at // 2), load(planes, band.plane + at // 2))
                store_some(out, start + at, low, end - start - at)
                store_some(out, start + at + LANES, upper, max(end - start - at - LANES, 0))
        elif band.step_w == 2 and band.batch <= LANES and start + length + 2 * LANES <= end:
            batch, second = band.batch, advanced(planes, band.plane)
            for cell in range((band.width + 1) // 2):
                prefetch(out, start + 2 * cell * batch + _AHEAD)
                store(out, start + 2 * cell * batch, load(planes, cell * batch))
                store(out, start + (2 * cell + 1) * batch, load(second, cell * batch))
        else:
            cell, wide = 0, 0
            for at in range(start, start + length, band.batch):
                for image in range(0, band.batch, LANES):
                    prefetch(out, at + image + _AHEAD)
                    store_some(out, at + image, load(planes, wide * band.plane + cell + image), end - at - image)
                cell, wide = (cell + band.batch, 0) if wide + 1 == band.step_w else (cell, wide + 1)
        cell_row, high = (cell_row + 1, 0) if high + 1 == band.step_h else (cell_row, high + 1)
