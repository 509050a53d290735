"""Depthwise convolutions with a channel in each lane. An average pool is one whose weights are 1."""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.channel_lanes import (
    WALKING,
    ChannelLanesKernel,
    own_band,
    own_scratch,
    read_lanes,
    write_lanes,
)
from gpubench.backends.cpu.elementary import larger
from gpubench.backends.cpu.simd import LANES, advanced, floats, fma, integers, load, load_some, splat, store, store_some
from gpubench.backends.cpu.tasks import CFunction, Stage, areas, call, inline, jit, record, record_type, task
from gpubench.backends.grouped import Grouped
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_SETTINGS = record_type("read write w b", "floor", walking=WALKING)
_POSITIONS_AT_ONCE, _TAPS_AT_ONCE = 8, 9


@jit
def _weighted_sums(walking: Any, phase: int, source: Any, weights: Any, bias: Any, floor: Any, out: Any) -> None:
    shifts, begin, end = integers(walking.shifts), integers(walking.starts)[phase], integers(walking.starts)[phase + 1]
    first, last = integers(walking.firsts)[phase], integers(walking.firsts)[phase + 1]
    while first + _POSITIONS_AT_ONCE <= last:
        at, homes = advanced(integers(walking.origins), first), advanced(integers(walking.homes), first)
        a = b = c = d = e = f = g = h = bias
        for tap in range(begin, end):
            x, weight = advanced(source, shifts[tap]), load(weights, tap * LANES)
            a, b = fma(load(x, at[0]), weight, a), fma(load(x, at[1]), weight, b)
            c, d = fma(load(x, at[2]), weight, c), fma(load(x, at[3]), weight, d)
            e, f = fma(load(x, at[4]), weight, e), fma(load(x, at[5]), weight, f)
            g, h = fma(load(x, at[6]), weight, g), fma(load(x, at[7]), weight, h)
        sums = (a, b, c, d, e, f, g, h)
        for position in range(_POSITIONS_AT_ONCE):
            store(out, homes[position], larger(floor, sums[position]))
        first += _POSITIONS_AT_ONCE
    for position in range(first, last):
        x, even, odd = advanced(source, integers(walking.origins)[position]), bias, splat(0)
        for tap in range(begin, end):
            even, odd = odd, fma(load(x, shifts[tap]), load(weights, tap * LANES), even)
        store(out, integers(walking.homes)[position], larger(floor, even + odd))


@task(_SETTINGS)
def convolve(s: Any, number: int, thread: int) -> None:
    walking, channels = s.walking, s.walking.source.channels
    (channel, band), (source, written, weights, lines) = own_band(walking, number), own_scratch(walking, thread)
    for tap in range(integers(walking.starts)[walking.phases]):
        at = integers(walking.taps)[tap] * channels + channel
        store(weights, tap * LANES, load_some(floats(s.w), at, channels - channel) if s.w else splat(1))
    bias = load_some(floats(s.b), channel, channels - channel) if s.b else splat(0)
    call(s.read, (walking.source, channel, band, np.float32(0), source, lines))
    for phase in range(walking.phases):
        _weighted_sums(walking, phase, source, weights, bias, splat(s.floor), written)
    call(s.write, (walking.target, channel, band, written, lines))


@inline
def _correlate(origins: Any, count: int, source: Any, shifts: Any, last: int, dy: Any) -> Any:
    """The sums for nine taps. Those past `last` repeat it."""
    a = b = c = d = e = f = g = h = i = splat(0)
    for position in range(count):
        x, factor = advanced(source, origins[position]), load(dy, position * LANES)
        a, b = fma(load(x, shifts[0]), factor, a), fma(load(x, shifts[min(1, last)]), factor, b)
        c, d = fma(load(x, shifts[min(2, last)]), factor, c), fma(load(x, shifts[min(3, last)]), factor, d)
        e, f = fma(load(x, shifts[min(4, last)]), factor, e), fma(load(x, shifts[min(5, last)]), factor, f)
        g, h = fma(load(x, shifts[min(6, last)]), factor, g), fma(load(x, shifts[min(7, last)]), factor, h)
        i = fma(load(x, shifts[min(8, last)]), factor, i)
    return a, b, c, d, e, f, g, h, i


@task(_SETTINGS)
def _weight_gradient(s: Any, number: int, thread: int) -> None:
    """Each band has its own part of `w` and `b` to write."""
    walking, side = s.walking, s.walking.target
    (channel, band), (source, dy, _, lines) = own_band(walking, number), own_scratch(walking, thread)
    call(s.read, (walking.source, channel, band, np.float32(0), source, lines))
    call(s.read, (side, channel, band, np.float32(0), dy, lines))
    taps, count = integers(walking.starts)[1], min(side.rows, side.height - band * side.step) * side.length
    dw, lanes = advanced(floats(s.w), band * taps * side.channels + channel), side.channels - channel
    for first in range(0, taps, _TAPS_AT_ONCE):
        shifts = advanced(integers(walking.shifts), first)
        sums = _correlate(integers(walking.origins), count, source, shifts, taps - 1 - first, dy)
        for tap in range(min(_TAPS_AT_ONCE, taps - first)):
            store_some(dw, (first + tap) * side.channels, sums[tap], lanes)
    if s.b:
        even = odd = splat(0)
        for position in range(count):
            even, odd = odd, even + load(dy, position * LANES)
        store_some(floats(s.b), band * side.channels + channel, even + odd, lanes)


def settings(walking: dict[str, Any], w: Any = None, b: Any = None, floor: float = -np.inf) -> np.ndarray:
    return record(_SETTINGS, read=read_lanes(), write=write_lanes(), w=w, b=b, floor=floor, walking=walking)


class DepthwiseKernel(ChannelLanesKernel):
    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        shape = Grouped.of(case)
        self.op, self.down, self.across, self.channels = shape.op, shape.down, shape.across, shape.op.groups
        self._sums_weights = case.pass_ == "coefficient"

    def functions(self) -> list[CFunction]:
        return [read_lanes, _weight_gradient if self._sums_weights else convolve, write_lanes]

    def _areas(self, tile: Tile) -> dict[str, int]:
        bands = self.bands(tile)
        parts = {name: 4 * bands * tensor.size for name, tensor in self.case.outputs.items()}
        return areas({"scratch": super().workspace_bytes(tile)} | (parts if self._sums_weights and bands > 1 else {}))

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(tile)["end"]

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        pass_, starts = self.case.pass_, self._areas(tile)
        parts = {name: buffers["workspace"][starts[name] :] for name in self.case.outputs if name in starts}
        read, written = {"forward": ("x", "y"), "coefficient": ("x", "dy"), "gradient": ("dy", "dx")}[pass_]
        sides = ((buffers[name], buffers.get("y") if name == "dy" else None, None) for name in (read, written))
        walking = self.walking(tile, buffers, *sides)
        if self._sums_weights:
            dw, db = (parts.get(name, buffers.get(name)) for name in ("dw", "db"))
            code, own = _weight_gradient, settings(walking, dw, db)
        elif pass_ == "forward":
            code, own = convolve, settings(walking, buffers["w"], buffers.get("b"), 0 if self.op.relu else -np.inf)
        else:
            code, own = convolve, settings(walking, buffers["w"])
        sums = [self.stage(*core.summing(part, buffers[name], self.bands(tile))) for name, part in parts.items()]
        return [self.stage(code(), own, self.tasks(tile), walking), *sums]
