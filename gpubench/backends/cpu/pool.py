"""Pooling on the CPU.

A task owns z rows of the tensor being written, counted through all channels. Each pixel of it gathers from the
pixels that it depends on, a vector of images at a time, so every element is written once and never read back.
"""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    int32s,
    integers,
    load,
    prefetch,
    splat,
    store,
    uint8s,
    where_equal,
    where_greater,
)
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, jit, launcher, record, record_type, task
from gpubench.backends.product import ceil_div, round_up
from gpubench.ops import Pool

_PREFETCHED = 1024  # floats of a row, at most
_SLIDE = record_type("size outputs kernel stride before")
_SETTINGS = record_type(
    "source target argmax wide_argmax channels batch task_rows scratch scratch_bytes taps", down=_SLIDE, across=_SLIDE
)


@jit
def _window(slide: Any, output: int) -> tuple[int, int]:
    """The inputs that an output reads."""
    start = output * slide.stride - slide.before
    return max(start, 0), min(start + slide.kernel, slide.size)


@jit
def _readers(slide: Any, pixel: int) -> tuple[int, int]:
    """The outputs that read an input."""
    padded = pixel + slide.before
    return max(padded - slide.kernel + slide.stride, 0) // slide.stride, min(padded // slide.stride + 1, slide.outputs)


@jit
def _tap(s: Any, p: int, q: int, h: int, w: int) -> int:
    return (h - p * s.down.stride + s.down.before) * s.across.kernel + w - q * s.across.stride + s.across.before


@jit
def _weighted_sum(source: Any, offsets: Any, weights: Any, count: int, target: Any, batch: int) -> None:
    image = 0
    while image + 2 * LANES <= batch:
        low = high = splat(0)
        for term in range(count):
            weight = splat(weights[term])
            low += weight * load(source, offsets[term] + image)
            high += weight * load(source, offsets[term] + image + LANES)
        store(target, image, low)
        store(target, image + LANES, high)
        image += 2 * LANES
    for rest in range(image, batch):
        total = np.float32(0)
        for term in range(count):
            total += weights[term] * source[offsets[term] + rest]
        target[rest] = total


@jit
def _maximum(source: Any, offsets: Any, taps: Any, count: int, target: Any, argmax: Any, batch: int) -> None:
    whole = batch - batch % LANES
    for image in range(0, whole, LANES):
        best, where = load(source, offsets[0] + image), splat(taps[0])
        for term in range(1, count):
            value = load(source, offsets[term] + image)
            where = where_greater(value, best, splat(taps[term]), where)
            best = where_greater(value, best, value, best)
        store(target, image, best)
        store(argmax, image, where)
    for image in range(whole, batch):
        winner = 0
        for term in range(1, count):
            winner = term if source[offsets[term] + image] > source[offsets[winner] + image] else winner
        target[image], argmax[image] = source[offsets[winner] + image], int(taps[winner])


@jit
def _route(source: Any, offsets: Any, taps: Any, count: int, target: Any, argmax: Any, batch: int) -> None:
    whole, zero = batch - batch % LANES, splat(0)
    for image in range(0, whole, LANES):
        total = zero
        for term in range(count):
            at = offsets[term] + image
            total += where_equal(load(argmax, at), splat(taps[term]), load(source, at), zero)
        store(target, image, total)
    for image in range(whole, batch):
        rest = np.float32(0)
        for term in range(count):
            at = offsets[term] + image
            rest += source[at] if argmax[at] == taps[term] else np.float32(0)
        target[image] = rest


@jit
def _tables(s: Any, thread: int) -> tuple[Any, Any]:
    """Room for one pixel's terms: each one's offset, and its tap (for a maximum) or weight (for an average)."""
    scratch = s.scratch + thread * s.scratch_bytes
    return integers(scratch), floats(scratch + 8 * s.taps)


@task(_SETTINGS)
def _forward(s: Any, number: int, thread: int) -> None:
    x, (offsets, values) = floats(s.source), _tables(s, thread)
    for row in range(number * s.task_rows, min((number + 1) * s.task_rows, s.channels * s.down.outputs)):
        channel, p = row // s.down.outputs, row % s.down.outputs
        top, bottom = _window(s.down, p)
        for q in range(s.across.outputs):
            left, right = _window(s.across, q)
            # A window's many short streams defeat the hardware's prefetcher.
            for h in range(max(top, bottom - s.down.stride), bottom):
                ahead = ((channel * s.down.size + h) * s.across.size + right + s.across.stride) * s.batch
                for line in range(0, min(s.across.stride * s.batch, _PREFETCHED), 16):
                    prefetch(x, ahead + line)
            count, share = 0, np.float32(1) / np.float32((bottom - top) * (right - left))
            for h in range(top, bottom):
                for w in range(left, right):
                    offsets[count] = ((channel * s.down.size + h) * s.across.size + w) * s.batch
                    values[count] = np.float32(_tap(s, p, q, h, w)) if s.argmax else share
                    count += 1
            at = (row * s.across.outputs + q) * s.batch
            y = advanced(floats(s.target), at)
            if not s.argmax:
                _weighted_sum(x, offsets, values, count, y, s.batch)
            elif s.wide_argmax:
                _maximum(x, offsets, values, count, y, advanced(int32s(s.argmax), at), s.batch)
            else:
                _maximum(x, offsets, values, count, y, advanced(uint8s(s.argmax), at), s.batch)


@task(_SETTINGS)
def _gradient(s: Any, number: int, thread: int) -> None:
    dy, (offsets, values) = floats(s.source), _tables(s, thread)
    for row in range(number * s.task_rows, min((number + 1) * s.task_rows, s.channels * s.down.size)):
        channel, h = row // s.down.size, row % s.down.size
        first_p, end_p = _readers(s.down, h)
        for w in range(s.across.size):
            first_q, end_q = _readers(s.across, w)
            count = 0
            for p in range(first_p, end_p):
                top, bottom = _window(s.down, p)
                for q in range(first_q, end_q):
                    left, right = _window(s.across, q)
                    share = np.float32(1) / np.float32((bottom - top) * (right - left))
                    offsets[count] = ((channel * s.down.outputs + p) * s.across.outputs + q) * s.batch
                    values[count] = np.float32(_tap(s, p, q, h, w)) if s.argmax else share
                    count += 1
            dx = advanced(floats(s.target), (row * s.across.size + w) * s.batch)
            if not s.argmax:
                _weighted_sum(dy, offsets, values, count, dx, s.batch)
            elif s.wide_argmax:
                _route(dy, offsets, values, count, dx, int32s(s.argmax), s.batch)
            else:
                _route(dy, offsets, values, count, dx, uint8s(s.argmax), s.batch)


class PoolKernel(CpuKernel):
    @property
    def op(self) -> Pool:
        assert isinstance(self.case.op, Pool)
        return self.case.op

    @property
    def _scratch_bytes(self) -> int:
        return round_up(12 * self.op.terms(self.case.pass_), 256)

    def unsupported(self) -> str | None:
        if self.op.terms("forward") > 2**24:
            return "a window may have at most 2^24 taps"
        return super().unsupported()

    def space(self) -> dict[str, list[int]]:
        return {"z": [4, 16, 64]}

    def default_tile(self, given: Tile) -> Tile:
        return {"z": 16} | given

    def functions(self) -> list[CFunction]:
        return [_forward if self.case.pass_ == "forward" else _gradient]

    def workspace_bytes(self, tile: Tile) -> int:
        return self.threads * self._scratch_bytes

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        (code,), (source, target) = self.functions(), ("x", "y") if self.case.pass_ == "forward" else ("dy", "dx")
        down, across = ((s.size, s.outputs, s.kernel, s.stride, s.before) for s in self.op.slides)
        argmax = buffers.get("argmax")
        settings = record(
            _SETTINGS,
            source=buffers[source],
            target=buffers[target],
            argmax=argmax,
            wide_argmax=argmax is not None and argmax.itemsize > 1,
            channels=self.op.input.channels,
            batch=self.op.batch,
            task_rows=tile["z"],
            scratch=buffers["workspace"],
            scratch_bytes=self._scratch_bytes,
            taps=self.op.terms(self.case.pass_),
            down=down,
            across=across,
        )
        channels, height = buffers[target].shape[:2]
        return launcher([self.stage(code(), settings, ceil_div(channels * height, tile["z"]))])


KERNELS = dict.fromkeys(("max_pool", "avg_pool"), PoolKernel)
