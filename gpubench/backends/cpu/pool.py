"""Pooling on the CPU.

A task owns z rows of the tensor being written, counted through all channels. Each pixel of it gathers from the
pixels that it depends on, a vector of images at a time, and no element is read back. Where the batch is no whole
number of vectors, its last vector overlaps the one before.
"""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.pool_planes import PoolPlanesKernel, pool_settings
from gpubench.backends.cpu.pool_small import SmallMaxKernel, SmallMeanKernel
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
from gpubench.devices import DeviceInfo
from gpubench.ops import AvgPool, Case, Pool

_MOST_TAPS = 2**24  # as they are numbered in float32
_PREFETCHED = 1024  # floats of a row, at most
_AHEAD = 256  # floats of the gradient to prefetch
_BUNDLED = 256  # floats that a pixel has in a bundle of channels
_SLIDE = record_type("size outputs kernel stride before")
_SETTINGS = record_type(
    "source target argmax wide_argmax channels batch task_rows bundle scratch scratch_bytes terms",
    down=_SLIDE,
    across=_SLIDE,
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
def _share(s: Any, p: int, q: int) -> Any:
    """Each input's weight in an output's average."""
    (top, bottom), (left, right) = _window(s.down, p), _window(s.across, q)
    return np.float32(1) / np.float32((bottom - top) * (right - left))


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
    if batch > image:  # the last one or two vectors, of which the second may overlap the first
        start, low, high = min(image, batch - LANES), splat(0), splat(0)
        for term in range(count):
            weight = splat(weights[term])
            low += weight * load(source, offsets[term] + start)
            high += weight * load(source, offsets[term] + batch - LANES)
        store(target, start, low)
        store(target, batch - LANES, high)


@jit
def _maximum(source: Any, offsets: Any, taps: Any, count: int, target: Any, argmax: Any, batch: int) -> None:
    for start in range(0, batch, LANES):
        image = min(start, batch - LANES)
        best, where = load(source, offsets[0] + image), splat(taps[0])
        for term in range(1, count):
            value = load(source, offsets[term] + image)
            where = where_greater(value, best, splat(taps[term]), where)
            best = where_greater(value, best, value, best)
        store(target, image, best)
        store(argmax, image, where)


@jit
def _route(source: Any, offsets: Any, taps: Any, count: int, target: Any, argmax: Any, batch: int) -> None:
    zero = splat(0)
    for start in range(0, batch, LANES):
        image, total = min(start, batch - LANES), zero
        for term in range(count):
            at = offsets[term] + image
            total += where_equal(load(argmax, at), splat(taps[term]), load(source, at), zero)
        store(target, image, total)


@jit
def _tables(s: Any, thread: int) -> tuple[Any, Any]:
    """Room for the listed terms: each one's offset, and its tap (for a maximum) or weight (for an average)."""
    scratch = s.scratch + thread * s.scratch_bytes
    return integers(scratch), floats(scratch + 8 * s.terms)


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
            count, share = 0, _share(s, p, q)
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


@jit
def _list_row(s: Any, h: int, offsets: Any, values: Any, ends: Any) -> None:
    """Lists the terms of every pixel in a row of the gradient, and where each pixel's end."""
    (first_p, end_p), count = _readers(s.down, h), 0
    for w in range(s.across.size):
        first_q, end_q = _readers(s.across, w)
        for p in range(first_p, end_p):
            for q in range(first_q, end_q):
                offsets[count] = (p * s.across.outputs + q) * s.batch
                values[count] = np.float32(_tap(s, p, q, h, w)) if s.argmax else _share(s, p, q)
                count += 1
        ends[w] = count


@task(_SETTINGS)
def _gradient(s: Any, number: int, thread: int) -> None:
    """Its rows are counted through bundles of channels, which share the list of a row's terms."""
    (offsets, values), ends = _tables(s, thread), int32s(s.scratch + thread * s.scratch_bytes + 12 * s.terms)
    batch, plane = s.batch, s.down.outputs * s.across.outputs * s.batch
    rows = (s.channels + s.bundle - 1) // s.bundle * s.down.size
    for row in range(number * s.task_rows, min((number + 1) * s.task_rows, rows)):
        first, h = row // s.down.size * s.bundle, row % s.down.size
        _list_row(s, h, offsets, values, ends)
        for channel in range(first, min(first + s.bundle, s.channels)):
            dy, begin = advanced(floats(s.source), channel * plane), 0
            dx = advanced(floats(s.target), (channel * s.down.size + h) * s.across.size * batch)
            for w in range(s.across.size):
                terms = advanced(offsets, begin), advanced(values, begin), ends[w] - begin, advanced(dx, w * batch)
                prefetch(dx, w * batch + _AHEAD)
                if not s.argmax:
                    _weighted_sum(dy, *terms, batch)
                elif s.wide_argmax:
                    _route(dy, *terms, advanced(int32s(s.argmax), channel * plane), batch)
                else:
                    _route(dy, *terms, advanced(uint8s(s.argmax), channel * plane), batch)
                begin = ends[w]


class PoolKernel(CpuKernel):
    @property
    def op(self) -> Pool:
        assert isinstance(self.case.op, Pool)
        return self.case.op

    @property
    def _listed_terms(self) -> int:
        """The forward pass lists one pixel's terms at a time, and the gradient a whole row's."""
        return self.op.terms(self.case.pass_) * (1 if self.case.pass_ == "forward" else self.op.input.width)

    @property
    def _scratch_bytes(self) -> int:
        return round_up(12 * self._listed_terms + 4 * self.op.input.width, 256)

    def unsupported(self) -> str | None:
        if self.op.terms("forward") > _MOST_TAPS:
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
        (code,) = self.functions()
        sizes = {"scratch_bytes": self._scratch_bytes, "terms": self._listed_terms}
        is_forward = self.case.pass_ == "forward"
        bundle = 1 if is_forward else ceil_div(_BUNDLED, self.op.batch)
        shared = pool_settings(self.op, self.case.pass_, buffers) | {"scratch": buffers["workspace"]}
        down, across = ((s.size, s.outputs, s.kernel, s.stride, s.before) for s in self.op.slides)
        settings = record(_SETTINGS, **shared, **sizes, down=down, across=across, task_rows=tile["z"], bundle=bundle)
        channels, height = buffers["y" if is_forward else "dx"].shape[:2]
        return launcher([self.stage(code(), settings, ceil_div(ceil_div(channels, bundle) * height, tile["z"]))])


def _kernel(case: Case, device: DeviceInfo) -> CpuKernel:
    op, is_forward = case.op, case.pass_ == "forward"
    assert isinstance(op, Pool)
    is_small = op.batch < LANES and op.terms("forward") <= _MOST_TAPS
    is_whole = all(slide.outputs == 1 and slide.kernel - slide.before >= slide.size for slide in op.slides)
    if isinstance(op, AvgPool) and is_whole and (is_small or is_forward):
        return PoolPlanesKernel(case, device)
    if not is_small:
        return PoolKernel(case, device)
    if isinstance(op, AvgPool):
        return SmallMeanKernel(case, device)
    return (SmallMaxKernel if is_forward else PoolPlanesKernel)(case, device)


KERNELS = dict.fromkeys(("max_pool", "avg_pool"), _kernel)
