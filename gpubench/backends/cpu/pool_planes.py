"""Pools whose task is z whole channels: an average over the whole image, and a maximum's gradient at a small batch."""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu.elementary import first_lanes
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    int32s,
    integers,
    load,
    load_picks,
    load_some,
    picked,
    prefetch,
    splat,
    store_some,
    total,
    uint8s,
)
from gpubench.backends.cpu.tasks import CFunction, Stage, StagedKernel, inline, jit, record, record_type, task
from gpubench.backends.product import ceil_div
from gpubench.ops import AvgPool, Pool

# `plane` and `outputs` count one channel's elements. In such a plane of x, `corners` has where each output's window
# starts, padding included, and `shifts` each tap's distance from there. `turns` counts the lanes twice over.
_SETTINGS = record_type(
    "source target argmax wide_argmax channels task_channels batch plane outputs last_tap corners shifts turns"
)
_AHEAD = 1024  # floats to prefetch


@inline
def _own_channels(s: Any, number: int) -> tuple[int, int]:
    return number * s.task_channels, min((number + 1) * s.task_channels, s.channels)


@jit
def _routed(s: Any, number: int, argmax: Any) -> None:
    corners, shifts, dy = integers(s.corners), integers(s.shifts), floats(s.source)
    (first, end), plane, outputs, last_tap = _own_channels(s, number), s.plane, s.outputs, s.last_tap
    for channel in range(first, end):
        dx, start = advanced(floats(s.target), channel * plane), channel * outputs
        for at in range(plane):
            dx[at] = 0
        for output in range(outputs):
            at = corners[output] + shifts[min(max(argmax[start + output], 0), last_tap)]
            if 0 <= at < plane:  # as it is for any true argmax
                dx[at] += dy[start + output]


@task(_SETTINGS)
def _max_gradient(s: Any, number: int, thread: int) -> None:
    if s.wide_argmax:
        _routed(s, number, int32s(s.argmax))
    else:
        _routed(s, number, uint8s(s.argmax))


@task(_SETTINGS)
def _whole_forward_of_one(s: Any, number: int, thread: int) -> None:
    x, y, plane, (first, end) = floats(s.source), floats(s.target), s.plane, _own_channels(s, number)
    size, share, whole = s.channels * plane, np.float32(1 / plane), (plane - 1) // LANES * LANES
    for channel in range(first, end):
        last = channel * plane + whole
        summed = first_lanes(load_some(x, last, size - last), plane - whole, 0)
        for at in range(channel * plane, last, LANES):
            summed += load(x, at)
        y[channel] = total(summed) * share


@inline
def _turned(s: Any, value: Any, lanes: int) -> Any:
    return picked(value, load_picks(advanced(int32s(s.turns), lanes)))


@task(_SETTINGS)
def _whole_forward(s: Any, number: int, thread: int) -> None:
    """A step is as many whole pixels as a vector holds, or one. A vector's pixels are added together at the end."""
    x, y, batch, plane, (first, end) = floats(s.source), floats(s.target), s.batch, s.plane, _own_channels(s, number)
    size, share, step = s.channels * plane, np.float32(batch / plane), max(LANES // batch, 1) * batch
    steps, rest, odd_span = plane // step, plane % step, step
    while odd_span % (2 * batch) == 0:  # as far as the pixels can be folded by halves
        odd_span //= 2
    for channel in range(first, end):
        for image in range(0, batch, LANES):
            at, even, odd = channel * plane + image, splat(0), splat(0)
            stop = at + steps * step
            while at < stop:
                prefetch(x, at + _AHEAD)
                even, odd, at = odd, even + load_some(x, at, size - at), at + step
            summed = even + odd + (first_lanes(load_some(x, at, size - at), rest, 0) if rest else splat(0))
            span = step
            while span > odd_span:
                span //= 2
                summed += _turned(s, summed, span)
            folded = summed
            while span > batch:
                span -= batch
                folded += _turned(s, summed, span)
            store_some(y, channel * batch + image, folded * splat(share), (end - channel) * batch - image)


@task(_SETTINGS)
def _whole_gradient(s: Any, number: int, thread: int) -> None:
    """For a small batch. Stores spill into the next pixels, so they are made in rising order."""
    dy, dx, plane, (first, end) = floats(s.source), floats(s.target), s.plane, _own_channels(s, number)
    step, share = LANES if s.batch == 1 else s.batch, splat(s.batch / plane)
    for channel in range(first, end):
        value = splat(dy[channel]) if s.batch == 1 else load_some(dy, channel * s.batch, (end - channel) * s.batch)
        for at in range(channel * plane, (channel + 1) * plane, step):
            store_some(dx, at, value * share, end * plane - at)


class PoolPlanesKernel(StagedKernel):
    @property
    def op(self) -> Pool:
        assert isinstance(self.case.op, Pool)
        return self.case.op

    def space(self) -> dict[str, list[int]]:
        return {"z": [1, 4, 16, 64, 256]}

    def default_tile(self, given: Tile) -> Tile:
        most = max(self.op.input.channels // (4 * self.threads), 1)
        return {"z": max(z for z in self.space()["z"] if z <= most)} | given

    def functions(self) -> list[CFunction]:
        if not isinstance(self.op, AvgPool):
            return [_max_gradient]
        forward = _whole_forward_of_one if self.op.batch == 1 else _whole_forward
        return [forward if self.case.pass_ == "forward" else _whole_gradient]

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        (down, across), batch, (code,) = self.op.slides, self.op.batch, self.functions()
        rows, columns = (np.arange(slide.outputs) * slide.stride - slide.before for slide in (down, across))
        tables = {
            "corners": np.add.outer(np.add.outer(rows * across.size, columns) * batch, np.arange(batch)),
            "shifts": np.add.outer(np.arange(down.kernel) * across.size, np.arange(across.kernel)) * batch,
            "turns": np.arange(2 * LANES, dtype=np.int32) % LANES,
        }
        settings = record(
            _SETTINGS,
            **pool_settings(self.op, self.case.pass_, buffers),
            **tables,
            task_channels=tile["z"],
            plane=down.size * across.size * batch,
            outputs=tables["corners"].size,
            last_tap=tables["shifts"].size - 1,
        )
        return [self.stage(code(), settings, ceil_div(self.op.input.channels, tile["z"]), tables)]


def pool_settings(op: Pool, pass_: str, buffers: Buffers) -> dict[str, Any]:
    """The settings that this kernel shares with the one for large batches."""
    (source, target), argmax = ("x", "y") if pass_ == "forward" else ("dy", "dx"), buffers.get("argmax")
    return {
        "source": buffers[source],
        "target": buffers[target],
        "argmax": argmax,
        "wide_argmax": argmax is not None and argmax.itemsize > 1,
        "channels": op.input.channels,
        "batch": op.batch,
    }
