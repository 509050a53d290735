"""Pooling on the CPU at a batch that would not fill a vector: here vectors run along a row's pixels and images.

A task has z channels. A window is taken down the rows first, at every pixel, and then across, at the outputs. An
average over the whole image needs none of this, and has tasks of its own.
"""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    evens,
    floats,
    int32s,
    integers,
    lane_numbers,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    total,
    uint8s,
    where_greater,
)
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, inline, jit, launcher, record, record_type, task
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import AvgPool, Case, Pool

SLIDE = record_type("size outputs kernel stride before")
# `places` has where each output of a row starts in a padded row, and `shares` one over its window's width.
# `shifts` has each tap's distance from its window's first. A thread has four padded rows, `pitch` floats apart.
_SETTINGS = record_type(
    "source target argmax wide_argmax channels task_channels batch scratch pitch places shares shifts",
    down=SLIDE,
    across=SLIDE,
)
_ROWS = 4
_AHEAD = 1024  # floats to prefetch


@jit
def window(slide: Any, output: int) -> tuple[int, int]:
    """The inputs that an output reads."""
    start = output * slide.stride - slide.before
    return max(start, 0), min(start + slide.kernel, slide.size)


@inline
def _own_channels(s: Any, number: int) -> tuple[int, int]:
    return number * s.task_channels, min((number + 1) * s.task_channels, s.channels)


@inline
def _row(s: Any, thread: int, number: int) -> Any:
    return advanced(floats(s.scratch), (_ROWS * thread + number) * s.pitch)


@inline
def _fill(target: Any, begin: int, end: int, value: Any) -> None:
    for at in range(begin, end, LANES):
        store(target, at, value)


@inline
def _walk_across(s: Any) -> tuple[int, bool]:
    """How many outputs of a row one vector makes, and whether their inputs are every other element."""
    is_halved = s.across.stride == 2 and s.batch == 1
    return LANES if s.across.stride == 1 or is_halved else s.batch, is_halved


@inline
def _inputs(row: Any, at: int, is_halved: bool) -> Any:
    return evens(load(row, at), load(row, at + LANES)) if is_halved else load(row, at)


@jit
def _maxima_down(x: Any, rows: int, length: int, room: int, top_tap: int, width: int, bests: Any, taps: Any) -> None:
    """The maxima down some rows, and each one's tap. x has `room` floats."""
    first, step = splat(top_tap), splat(width)
    for at in range(0, length, LANES):
        best, where, tap, source = load_some(x, at, room - at), first, first, at
        for _ in range(1, rows):
            source, tap = source + length, tap + step
            value = load_some(x, source, room - source)
            best, where = where_greater(value, best, value, best), where_greater(value, best, tap, where)
        store(bests, at, best)
        store(taps, at, where)
    store(bests, length, splat(-np.inf))  # over what the last vector took from the next row


@jit
def _maxima_across(s: Any, columns: Any, column_taps: Any, bests: Any, taps: Any) -> None:
    (step, is_halved), places, batch, width = _walk_across(s), integers(s.places), s.batch, s.across.kernel
    for output in range(0, s.across.outputs * batch, step):
        at, w = places[output], splat(0)
        best, where = _inputs(columns, at, is_halved), _inputs(column_taps, at, is_halved)
        for _ in range(1, width):
            at, w = at + batch, w + splat(1)
            value, tap = _inputs(columns, at, is_halved), _inputs(column_taps, at, is_halved) + w
            best, where = where_greater(value, best, value, best), where_greater(value, best, tap, where)
        store(bests, output, best)
        store(taps, output, where)


@jit
def _maxima(s: Any, number: int, thread: int, argmax: Any) -> None:
    columns, column_taps, bests, taps = _row(s, thread, 0), _row(s, thread, 1), _row(s, thread, 2), _row(s, thread, 3)
    length, left, outputs = s.across.size * s.batch, s.across.before * s.batch, s.across.outputs * s.batch
    y, size, width = floats(s.target), s.channels * s.down.size * length, s.across.kernel
    unpadded = advanced(columns, left), advanced(column_taps, left)
    _fill(columns, 0, s.pitch, splat(-np.inf))
    first, end = _own_channels(s, number)
    for channel in range(first, end):
        for p in range(s.down.outputs):
            top, bottom = window(s.down, p)
            source, top_tap = (channel * s.down.size + top) * length, (top - p * s.down.stride + s.down.before) * width
            _maxima_down(
                advanced(floats(s.source), source), bottom - top, length, size - source, top_tap, width, *unpadded
            )
            _maxima_across(s, columns, column_taps, bests, taps)
            start = (channel * s.down.outputs + p) * outputs
            for output in range(outputs):
                y[start + output] = bests[output]
            for output in range(outputs):
                argmax[start + output] = np.int32(taps[output])


@jit
def _routed(s: Any, number: int, argmax: Any) -> None:
    places, shifts, last_tap = integers(s.places), integers(s.shifts), s.down.kernel * s.across.kernel - 1
    length, outputs, dy = s.across.size * s.batch, s.across.outputs * s.batch, floats(s.source)
    plane = s.down.size * length
    first, end = _own_channels(s, number)
    for channel in range(first, end):
        dx = advanced(floats(s.target), channel * plane)
        for at in range(plane):
            dx[at] = 0
        for p in range(s.down.outputs):
            corner = (p * s.down.stride - s.down.before) * length - s.across.before * s.batch
            start = (channel * s.down.outputs + p) * outputs
            for output in range(outputs):
                at = corner + places[output] + shifts[min(max(argmax[start + output], 0), last_tap)]
                if 0 <= at < plane:  # as it is for any true argmax
                    dx[at] += dy[start + output]


@task(_SETTINGS)
def _max_forward(s: Any, number: int, thread: int) -> None:
    if s.wide_argmax:
        _maxima(s, number, thread, int32s(s.argmax))
    else:
        _maxima(s, number, thread, uint8s(s.argmax))


@task(_SETTINGS)
def _max_gradient(s: Any, number: int, thread: int) -> None:
    if s.wide_argmax:
        _routed(s, number, int32s(s.argmax))
    else:
        _routed(s, number, uint8s(s.argmax))


@task(_SETTINGS)
def _mean_forward(s: Any, number: int, thread: int) -> None:
    x, y, places, shares = floats(s.source), floats(s.target), integers(s.places), floats(s.shares)
    length, left, outputs = s.across.size * s.batch, s.across.before * s.batch, s.across.outputs * s.batch
    (step, is_halved), batch, width = _walk_across(s), s.batch, s.across.kernel
    size, columns, (first, end) = s.channels * s.down.size * length, _row(s, thread, 0), _own_channels(s, number)
    _fill(columns, 0, s.pitch, splat(0))
    for channel in range(first, end):
        for p in range(s.down.outputs):
            top, bottom = window(s.down, p)
            for h in range(top, bottom):
                source = (channel * s.down.size + h) * length
                for at in range(0, length, LANES):
                    prefetch(x, source + at + _AHEAD)
                    value = load_some(x, source + at, size - source - at)
                    store(columns, left + at, value if h == top else value + load(columns, left + at))
            store(columns, left + length, splat(0))
            start, share = (channel * s.down.outputs + p) * outputs, splat(1 / (bottom - top))
            room = end * s.down.outputs * outputs - start  # a store may spill only into this task's later outputs
            for output in range(0, outputs, step):
                summed = _inputs(columns, places[output], is_halved)
                for w in range(1, width):
                    summed += _inputs(columns, places[output] + w * batch, is_halved)
                store_some(y, start + output, summed * share * load(shares, output), room - output)


@inline
def _sum_across(s: Any, row: Any, at: int) -> Any:
    summed = load(row, at)
    for w in range(1, s.across.kernel):
        summed += load(row, at + w * s.batch)
    return summed


@task(_SETTINGS)
def _mean_gradient(s: Any, number: int, thread: int) -> None:
    dy, places, shares, spread = floats(s.source), integers(s.places), floats(s.shares), _row(s, thread, 0)
    length, left, outputs = s.across.size * s.batch, s.across.before * s.batch, s.across.outputs * s.batch
    plane, last = s.down.size * length, (s.across.kernel - 1) * s.batch
    _fill(spread, 0, s.pitch, splat(0))
    first, end = _own_channels(s, number)
    for channel in range(first, end):
        dx = advanced(floats(s.target), channel * plane)
        for at in range(plane):
            dx[at] = 0
        for p in range(s.down.outputs):
            top, bottom = window(s.down, p)
            start = (channel * s.down.outputs + p) * outputs
            for output in range(outputs):  # at its window's last pixel, which the sums across then reach back from
                spread[last + places[output]] = dy[start + output] * shares[output]
            for at in range(0, length, LANES):
                value = _sum_across(s, spread, left + at) * splat(1 / (bottom - top))
                value = where_greater(splat(length - at), lane_numbers(), value, splat(0))
                for place in range(top * length + at, bottom * length, length):
                    store_some(dx, place, load_some(dx, place, plane - place) + value, plane - place)


@task(_SETTINGS)
def _whole_forward(s: Any, number: int, thread: int) -> None:
    x, y, pixels = floats(s.source), floats(s.target), s.down.size * s.across.size
    plane, (first, end) = pixels * s.batch, _own_channels(s, number)
    size, share = s.channels * plane, np.float32(1 / pixels)
    for channel in range(first, end):
        summed, start, stop = splat(0), channel * plane, (channel + 1) * plane
        if s.batch == 1:
            last = start + (plane - 1) // LANES * LANES
            for at in range(start, last, LANES):
                summed += load(x, at)
            summed += where_greater(splat(stop - last), lane_numbers(), load_some(x, last, size - last), splat(0))
            y[channel] = total(summed) * share
            continue
        at = start
        while at + s.batch < stop:  # two pixels at a time. Lanes past the batch are never kept
            summed += load_some(x, at, size - at) + load_some(x, at + s.batch, size - at - s.batch)
            at += 2 * s.batch
        if at < stop:
            summed += load_some(x, at, size - at)
        store_some(y, channel * s.batch, summed * splat(share), (end - channel) * s.batch)


@task(_SETTINGS)
def _whole_gradient(s: Any, number: int, thread: int) -> None:
    """Stores spill into the next pixels, so they are made in rising order."""
    dy, dx, pixels = floats(s.source), floats(s.target), s.down.size * s.across.size
    plane, (first, end) = pixels * s.batch, _own_channels(s, number)
    step, share = LANES if s.batch == 1 else s.batch, splat(1 / pixels)
    for channel in range(first, end):
        value = splat(dy[channel]) if s.batch == 1 else load_some(dy, channel * s.batch, (end - channel) * s.batch)
        for at in range(channel * plane, (channel + 1) * plane, step):
            store_some(dx, at, value * share, end * plane - at)


class PoolRowsKernel(CpuKernel):
    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Pool)
        self.op, across = case.op, case.op.slides[1]
        padded = max(across.before + across.size, across.outputs * across.stride) + across.kernel
        self._pitch = int(round_up(padded * self.op.batch + 2 * LANES, 16))

    def space(self) -> dict[str, list[int]]:
        return {"z": [1, 4, 16, 64, 256]}

    def default_tile(self, given: Tile) -> Tile:
        most = max(self.op.input.channels // (4 * self.threads), 1)
        return {"z": max(z for z in self.space()["z"] if z <= most)} | given

    def functions(self) -> list[CFunction]:
        is_whole = all(one.outputs == 1 and one.kernel - one.before >= one.size for one in self.op.slides)
        means = (_whole_forward, _whole_gradient) if is_whole else (_mean_forward, _mean_gradient)
        forward, gradient = means if isinstance(self.op, AvgPool) else (_max_forward, _max_gradient)
        return [forward if self.case.pass_ == "forward" else gradient]

    def workspace_bytes(self, tile: Tile) -> int:
        return 4 * self.threads * _ROWS * self._pitch

    def _tables(self) -> dict[str, np.ndarray]:
        (down, across), batch = self.op.slides, self.op.batch
        starts = np.arange(across.outputs) * across.stride
        widths = np.minimum(starts - across.before + across.kernel, across.size) - np.maximum(starts - across.before, 0)
        return {
            "places": np.add.outer(starts * batch, np.arange(batch)),
            "shares": np.pad(np.repeat(1 / widths, batch), (0, LANES)).astype(np.float32),
            "shifts": np.add.outer(np.arange(down.kernel) * across.size, np.arange(across.kernel)) * batch,
        }

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        (code,), tables, channels = self.functions(), self._tables(), self.op.input.channels
        sizes = {"task_channels": tile["z"], "pitch": self._pitch}
        settings = record(_SETTINGS, **pool_settings(self.case, buffers), **sizes, **tables)
        return launcher([self.stage(code(), settings, ceil_div(channels, tile["z"]))], tables)


def pool_settings(case: Case, buffers: Buffers) -> dict[str, Any]:
    """The settings that both of the CPU's pool kernels take."""
    op, argmax = case.op, buffers.get("argmax")
    assert isinstance(op, Pool)
    source, target = ("x", "y") if case.pass_ == "forward" else ("dy", "dx")
    down, across = ((s.size, s.outputs, s.kernel, s.stride, s.before) for s in op.slides)
    return {
        "source": buffers[source],
        "target": buffers[target],
        "argmax": argmax,
        "wide_argmax": argmax is not None and argmax.itemsize > 1,
        "channels": op.input.channels,
        "batch": op.batch,
        "scratch": buffers["workspace"],
        "down": down,
        "across": across,
    }
