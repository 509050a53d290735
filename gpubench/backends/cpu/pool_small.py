"""Pooling on the CPU at a batch that would not fill a vector. The lanes hold channels in place of images."""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu import depthwise
from gpubench.backends.cpu.channel_lanes import (
    WALKING,
    ChannelLanesKernel,
    own_band,
    own_scratch,
    read_lanes,
    write_lanes,
    write_lanes_to,
)
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    int32s,
    integers,
    load,
    splat,
    store,
    uint8s,
    where_greater,
)
from gpubench.backends.cpu.tasks import CFunction, Stage, call, inline, record, record_type, task
from gpubench.backends.grouped import Walk
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Pool

_SETTINGS = record_type("read write argmax wide_argmax", walking=WALKING)


@inline
def _better(value: Any, tap: Any, best: Any, where: Any) -> tuple[Any, Any]:
    return where_greater(value, best, value, best), where_greater(value, best, tap, where)


@task(_SETTINGS)
def _maxima(s: Any, number: int, thread: int) -> None:
    walking = s.walking
    (channel, band), (source, written, taps, lines) = own_band(walking, number), own_scratch(walking, thread)
    call(s.read, (walking.source, channel, band, np.float32(-np.inf), source, lines))
    origins, count = integers(walking.origins), integers(walking.firsts)[1]
    for first in range(0, count, 4):
        last, tap = count - 1, splat(0)  # positions past the last repeat it
        at = origins[first], origins[min(first + 1, last)], origins[min(first + 2, last)], origins[min(first + 3, last)]
        a, b = (load(source, at[0]), tap), (load(source, at[1]), tap)
        c, d = (load(source, at[2]), tap), (load(source, at[3]), tap)
        for later in range(1, integers(walking.starts)[1]):
            x, tap = advanced(source, integers(walking.shifts)[later]), tap + splat(1)
            a, b = _better(load(x, at[0]), tap, *a), _better(load(x, at[1]), tap, *b)
            c, d = _better(load(x, at[2]), tap, *c), _better(load(x, at[3]), tap, *d)
        found = a, b, c, d
        for position in range(4):
            store(written, min(first + position, last) * LANES, found[position][0])
            store(taps, min(first + position, last) * LANES, found[position][1])
    call(s.write, (walking.target, channel, band, written, lines))
    if s.wide_argmax:
        write_lanes_to(int32s(s.argmax), walking.target, channel, band, taps, lines)
    else:
        write_lanes_to(uint8s(s.argmax), walking.target, channel, band, taps, lines)


class _SmallPoolKernel(ChannelLanesKernel):
    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Pool)
        self.op, self.channels = case.op, case.op.input.channels
        self.down, self.across = (Walk.of(slide, case.pass_ == "gradient") for slide in case.op.slides)


class SmallMaxKernel(_SmallPoolKernel):
    """The forward pass."""

    def functions(self) -> list[CFunction]:
        return [_maxima, read_lanes, write_lanes]

    def extra_vectors(self, tile: Tile) -> int:
        return self.written_vectors(tile)

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        walking = self.walking(tile, buffers, (buffers["x"], None, None), (buffers["y"], None, None))
        argmax = {"argmax": buffers["argmax"], "wide_argmax": buffers["argmax"].itemsize > 1}
        settings = record(_SETTINGS, read=read_lanes(), write=write_lanes(), walking=walking, **argmax)
        return [self.stage(_maxima(), settings, self.tasks(tile), walking)]


class SmallMeanKernel(_SmallPoolKernel):
    def functions(self) -> list[CFunction]:
        return [read_lanes, depthwise.convolve, write_lanes]

    def _shares(self) -> np.ndarray:
        """For each output, one over the inputs in its window."""
        extents = []
        for slide in self.op.slides:
            starts = np.arange(slide.outputs) * slide.stride - slide.before
            extents.append(np.minimum(starts + slide.kernel, slide.size) - np.maximum(starts, 0))
        return np.repeat(1 / np.outer(*extents), self.op.batch).astype(np.float32)

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        if self.case.pass_ == "forward":
            walking = self.walking(tile, buffers, (buffers["x"], None, None), (buffers["y"], None, self._shares()))
        else:
            walking = self.walking(tile, buffers, (buffers["dy"], None, self._shares()), (buffers["dx"], None, None))
        return [self.stage(depthwise.convolve(), depthwise.settings(walking), self.tasks(tile), walking)]
