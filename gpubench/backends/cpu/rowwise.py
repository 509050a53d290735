"""Norms and softmax. A task has whole rows that share a statistic, and its vectors run along each.

A row is read two or three times, but only the first from memory unless it is larger than the cache.
"""

import math
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.elementary import exp, first_lanes, larger
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    fma,
    load,
    load_some,
    peak,
    splat,
    store_some,
    total,
    where_greater,
)
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, Stage, inline, jit, launcher, record, record_type, task
from gpubench.backends.layouts import BATCH_LAST, PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.backends.rows import Segments, segments
from gpubench.devices import DeviceInfo
from gpubench.ops import BatchNorm, Case, GroupNorm, Norm, Softmax

_TENSORS = "x residual sum w b y dy dx dw db mean rstd running_mean running_variance"
# A row is `group` segments of `length`. Where there are `channels`, a segment has one weight; else each element has.
_SETTINGS = record_type(f"rows block group length channels relu {_TENSORS}", "eps")
_CHUNK = 2048  # elements whose sums are taken in float32, while they are in the L1 cache


@inline
def _sum(x: Any, count: int, shift: float, squared: bool) -> float:
    """The sum of x - shift over `count` elements, or with `squared` of its square."""
    by, whole = splat(shift), count - count % (4 * LANES)
    a = b = c = d = splat(0)
    for at in range(0, whole, 4 * LANES):
        p, q, r, t = (
            load(x, at) - by,
            load(x, at + LANES) - by,
            load(x, at + 2 * LANES) - by,
            load(x, at + 3 * LANES) - by,
        )
        a, b, c, d = (
            (fma(p, p, a), fma(q, q, b), fma(r, r, c), fma(t, t, d)) if squared else (a + p, b + q, c + r, d + t)
        )
    for at in range(whole, count, LANES):
        p = first_lanes(load_some(x, at, count - at) - by, count - at, 0)
        a = fma(p, p, a) if squared else a + p
    return float(total(a + b + (c + d)))


@jit
def _statistics(s: Any, row: int, x: Any, count: int) -> tuple[float, float]:
    """A row's mean and rstd, which a forward pass measures, a chunk at a time, and saves."""
    if s.running_mean:
        return floats(s.running_mean)[row], 1 / math.sqrt(np.float64(floats(s.running_variance)[row]) + s.eps)
    if s.dy:
        return floats(s.mean)[row] if s.mean else 0.0, floats(s.rstd)[row]
    mean = squares = 0.0
    for done in range(0, count, _CHUNK):
        chunk, size = advanced(x, done), min(_CHUNK, count - done)
        own = float(np.float32(_sum(chunk, size, 0, False) / size if s.mean else 0))
        squares += _sum(chunk, size, own, True) + (own - mean) ** 2 * done * size / (done + size)
        mean += (own - mean) * size / (done + size)
    floats(s.rstd)[row] = rstd = 1 / math.sqrt(squares / count + s.eps)
    if s.mean:
        floats(s.mean)[row] = mean
    return mean, rstd


@task(_SETTINGS)
def _normalise_rows(s: Any, number: int, thread: int) -> None:
    length, w, b, has_bias = s.length, floats(s.w), floats(s.b), s.b != 0
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        x, y = advanced(floats(s.x), row * length), advanced(floats(s.y), row * length)
        if s.residual:
            residual, sums = advanced(floats(s.residual), row * length), advanced(floats(s.sum), row * length)
            for at in range(0, length, LANES):
                store_some(sums, at, load_some(x, at, length - at) + load_some(residual, at, length - at), length - at)
            x = sums
        mean, rstd = _statistics(s, row, x, length)
        for at in range(0, length, LANES):
            left = length - at
            value = (load_some(x, at, left) - splat(mean)) * splat(rstd) * load_some(w, at, left)
            store_some(y, at, value + load_some(b, at, left) if has_bias else value, left)


@task(_SETTINGS)
def _rows_gradient(s: Any, number: int, thread: int) -> None:
    """Writes dx for a block of rows, and this task's shares of dw and db."""
    length, w, has_bias = s.length, floats(s.w), s.db != 0
    dw, db = advanced(floats(s.dw), number * length), advanced(floats(s.db), number * length)
    for at in range(0, length, LANES):
        store_some(dw, at, splat(0), length - at)
        store_some(db if has_bias else dw, at, splat(0), length - at)
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        x, dy = advanced(floats(s.x), row * length), advanced(floats(s.dy), row * length)
        mean, rstd = _statistics(s, row, x, length)
        plain = aligned = splat(0)
        for at in range(0, length, LANES):
            left = length - at
            normalised, arriving = (load_some(x, at, left) - splat(mean)) * splat(rstd), load_some(dy, at, left)
            weighted = arriving * load_some(w, at, left)
            plain, aligned = plain + weighted, fma(weighted, normalised, aligned)
            store_some(dw, at, fma(arriving, normalised, load_some(dw, at, left)), left)
            if has_bias:
                store_some(db, at, arriving + load_some(db, at, left), left)
        offset, slope = splat(total(plain) / length if s.mean else 0), splat(total(aligned) * rstd / length)
        dx = advanced(floats(s.dx), row * length)
        for at in range(0, length, LANES):
            left = length - at
            weighted = load_some(dy, at, left) * load_some(w, at, left)
            store_some(
                dx, at, (weighted - fma(load_some(x, at, left) - splat(mean), slope, offset)) * splat(rstd), left
            )


@task(_SETTINGS)
def _normalise_segments(s: Any, number: int, thread: int) -> None:
    length, x, y, floor = s.length, floats(s.x), floats(s.y), splat(0 if s.relu else -np.inf)
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        mean, rstd = _statistics(s, row, advanced(x, row * s.group * length), s.group * length)
        for segment in range(row * s.group, (row + 1) * s.group):
            channel, end = segment % s.channels, (segment + 1) * length
            scale, bias = splat(rstd * floats(s.w)[channel]), splat(floats(s.b)[channel])
            for at in range(segment * length, end, LANES):
                store_some(y, at, larger(floor, fma(load_some(x, at, end - at) - splat(mean), scale, bias)), end - at)


@inline
def _arriving(dy: Any, y: Any, relu: bool, at: int, left: int) -> Any:
    values = load_some(dy, at, left)
    return where_greater(load_some(y, at, left), splat(0), values, splat(0)) if relu else values


@task(_SETTINGS)
def _segments_gradient(s: Any, number: int, thread: int) -> None:
    """Writes dx for a block of rows, and each segment's share of dw and db."""
    length, relu, x, y, dy, dx = s.length, s.relu != 0, floats(s.x), floats(s.y), floats(s.dy), floats(s.dx)
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        mean, rstd = _statistics(s, row, x, 0)
        offset = slope = 0.0
        for segment in range(row * s.group, (row + 1) * s.group):
            db, dw, end = 0.0, 0.0, (segment + 1) * length
            for start in range(segment * length, end, _CHUNK):
                plain = aligned = splat(0)
                for at in range(start, min(start + _CHUNK, end), LANES):
                    arriving = _arriving(dy, y, relu, at, end - at)
                    plain, aligned = plain + arriving, fma(arriving, load_some(x, at, end - at) - splat(mean), aligned)
                db, dw = db + total(plain), dw + total(aligned) * rstd
            floats(s.db)[segment], floats(s.dw)[segment] = db, dw
            share = 0 if s.running_mean else floats(s.w)[segment % s.channels] * rstd / (s.group * length)
            offset, slope = offset + db * share, slope + dw * share * rstd
        for segment in range(row * s.group, (row + 1) * s.group):
            scale, end = splat(floats(s.w)[segment % s.channels] * rstd), (segment + 1) * length
            for at in range(segment * length, end, LANES):
                common = fma(load_some(x, at, end - at) - splat(mean), splat(slope), splat(offset))
                store_some(dx, at, _arriving(dy, y, relu, at, end - at) * scale - common, end - at)


@task(_SETTINGS)
def _sum_rows(s: Any, number: int, thread: int) -> None:
    result = 0.0
    for done in range(0, s.length, _CHUNK):
        result += _sum(advanced(floats(s.dy), number * s.length + done), min(_CHUNK, s.length - done), 0, False)
    floats(s.db)[number] = result


@task(_SETTINGS)
def _softmax(s: Any, number: int, thread: int) -> None:
    length = s.length
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        x, y = advanced(floats(s.x), row * length), advanced(floats(s.y), row * length)
        highest, sums = splat(-np.inf), splat(0)
        for at in range(0, length, LANES):
            highest = larger(first_lanes(load_some(x, at, length - at), length - at, -np.inf), highest)
        highest = splat(peak(highest))
        for at in range(0, length, LANES):
            shares = first_lanes(exp(load_some(x, at, length - at) - highest), length - at, 0)
            store_some(y, at, shares, length - at)
            sums += shares
        scale = splat(1 / total(sums))
        for at in range(0, length, LANES):
            store_some(y, at, load_some(y, at, length - at) * scale, length - at)


@task(_SETTINGS)
def _softmax_gradient(s: Any, number: int, thread: int) -> None:
    y, dy, dx = floats(s.y), floats(s.dy), floats(s.dx)
    for row in range(number * s.block, min((number + 1) * s.block, s.rows)):
        end, sums = (row + 1) * s.length, splat(0)
        for at in range(row * s.length, end, LANES):
            sums = fma(load_some(y, at, end - at), load_some(dy, at, end - at), sums)
        mean = splat(total(sums))
        for at in range(row * s.length, end, LANES):
            store_some(dx, at, load_some(y, at, end - at) * (load_some(dy, at, end - at) - mean), end - at)


def _settings(shape: Segments, block: int, **given: Any) -> np.ndarray:
    sizes = {"rows": shape.number // shape.group, "block": block} | shape._asdict()
    return record(_SETTINGS, **dict.fromkeys(_SETTINGS.names or ()) | sizes | given)


def sums_stage(kernel: CpuKernel, shape: Segments, values: np.ndarray, sums: np.ndarray) -> Stage:
    return kernel.stage(_sum_rows(), _settings(shape, 1, dy=values, db=sums), shape.number)


class RowwiseKernel(CpuKernel):
    """The rows are cut into `tasks` tasks a thread."""

    buffer_layout = PYTORCH
    extras = ("residual",)

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        op = case.op
        assert isinstance(op, Norm | Softmax)
        if isinstance(op, BatchNorm | GroupNorm):
            self._shape, codes = segments(op), (_normalise_segments, _segments_gradient)
        else:
            self._shape = Segments(op.elements // op.features, op.features, 0, 1)
            codes = (_softmax, _softmax_gradient) if isinstance(op, Softmax) else (_normalise_rows, _rows_gradient)
        self._code, self._rows = codes[case.pass_ != "forward"], self._shape.number // self._shape.group
        self._summed: list[str] = [name for name in ("dw", "db") if name in case.outputs]

    def space(self) -> dict[str, list[int]]:
        return {"tasks": [4, 1, 16]}

    def functions(self) -> list[CFunction]:
        return [self._code, *[core.sum_splits] * bool(self._summed)]

    def _block(self, tile: Tile) -> int:
        return int(ceil_div(self._rows, tile["tasks"] * self.threads))

    def _shares(self, tile: Tile) -> int:
        """The elements of dw's shares, and of db's."""
        return int(
            self._shape.number if self._shape.channels else ceil_div(self._rows, self._block(tile)) * self._shape.length
        )

    def workspace_bytes(self, tile: Tile) -> int:
        return 4 * len(self._summed) * self._shares(tile)

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, block, count = self.case.op, self._block(tile), self._shares(tile)
        shares = {name: buffers["workspace"][4 * at * count :] for at, name in enumerate(self._summed)}
        own = {"eps": op.eps, "relu": op.has_relu} if isinstance(op, Norm) else {}
        settings = _settings(self._shape, block, **own, **{**buffers, **shares})
        stages = [self.stage(self._code(), settings, ceil_div(self._rows, block))]
        for name, parts in shares.items():
            stages.append(self.stage(*core.summing(parts, buffers[name], count // buffers[name].size)))
        return launcher(stages)


class BatchNormKernel(RowwiseKernel):
    buffer_layout = BATCH_LAST


KERNELS = dict.fromkeys(("layer_norm", "rms_norm", "group_norm", "softmax"), RowwiseKernel) | {
    "batch_norm": BatchNormKernel
}
