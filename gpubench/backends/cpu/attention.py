"""Fused attention with an online softmax. Vectors run across x query rows, which meet y keys at a time.

A row is one step of one head. The heads that share keys take turns along the rows, so they share each read of them.
With the queries across the lanes, the softmax needs no sum across a vector, and k and v are never copied.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu import panels
from gpubench.backends.cpu.elementary import exp, larger
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    fma,
    load,
    load_some,
    splat,
    store,
    store_some,
    total,
    where_greater,
)
from gpubench.backends.cpu.tasks import (
    CFunction,
    CpuKernel,
    areas,
    call,
    inline,
    jit,
    launcher,
    record,
    record_type,
    task,
)
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Attention, Case, Sequences

_AREAS = "queries arriving results scores slopes peaks sums firsts ends query_rows arriving_rows dk dv"
_SETTINGS = record_type(
    "steps keys size padded group before after block_rows block_keys blocks multiply scratch scratch_bytes "
    "q k v y lse dy dq dk dv",
    "scale",
    at=record_type(_AREAS),
)
_HIDDEN = -1e30  # the score of a key that a row does not see
_TRIAL_FLOPS = 2e9


@inline
def _row_at(s: Any, head: int, row: int) -> int:
    """Its place among all of the steps of all heads. `head` counts the keys' heads through the batch."""
    return int((head * s.group + row % s.group) * s.steps + row // s.group)


@jit
def _gather(s: Any, head: int, first: int, count: int, source: Any, scale: float, across: Any, down: Any) -> None:
    """Copies rows as [feature][row], with zeros up to a whole vector, and for a backward pass as they are too."""
    size, pitch = s.size, s.block_rows
    for row in range(count):
        values = advanced(source, _row_at(s, head, first + row) * size)
        for feature in range(size):
            across[feature * pitch + row] = values[feature] * np.float32(scale)
        for feature in range(s.padded if s.dy else 0):
            down[row * s.padded + feature] = values[feature] * np.float32(scale) if feature < size else 0
    for row in range(count, (count + LANES - 1) // LANES * LANES):
        for feature in range(size):
            across[feature * pitch + row] = 0


@jit
def _scatter(s: Any, head: int, first: int, count: int, across: Any, scales: Any, target: Any) -> None:
    size, pitch = s.size, s.block_rows
    for row in range(count):
        values, scale = advanced(target, _row_at(s, head, first + row) * size), scales[row]
        for feature in range(size):
            values[feature] = across[feature * pitch + row] * scale


@inline
def _seen(s: Any, row: int) -> tuple[int, int]:
    """A row's first key, and the one after its last."""
    position = row // s.group + s.keys - s.steps
    return max(position - s.before, 0), min(position + s.after + 1, s.keys)


@jit
def _score(s: Any, own: int, head: int, first: int, count: int, key: int, keys: int) -> None:
    """Writes a block's scores as [key][row], with _HIDDEN for the keys that a row does not see."""
    scores, pitch, width = floats(own + s.at.scores), s.block_rows, (count + LANES - 1) // LANES * LANES
    k = advanced(floats(s.k), (head * s.keys + key) * s.size)
    call(s.multiply, (keys, width, s.size, k, s.size, 1, floats(own + s.at.queries), pitch, scores, pitch, 0))
    if _seen(s, first + count - 1)[0] <= key and key + keys <= _seen(s, first)[1]:
        return
    firsts, ends = floats(own + s.at.firsts), floats(own + s.at.ends)
    for row in range(width):
        begin, end = _seen(s, first + min(row, count - 1))
        firsts[row], ends[row] = min(max(begin - key, 0), keys), min(max(end - key, 0), keys)
    for at in range(0, width, LANES):
        for index in range(keys):
            kept = where_greater(load(ends, at), splat(index), load(scores, index * pitch + at), splat(_HIDDEN))
            store(scores, index * pitch + at, where_greater(load(firsts, at), splat(index), splat(_HIDDEN), kept))


@task(_SETTINGS)
def _forward(s: Any, number: int, thread: int) -> None:
    own, pitch, size = s.scratch + thread * s.scratch_bytes, s.block_rows, s.size
    # The last rows of a causal head see the most keys, so they start first.
    head, first = number // s.blocks, (s.blocks - 1 - number % s.blocks) * pitch
    count, results, scores = (
        min(pitch, s.steps * s.group - first),
        floats(own + s.at.results),
        floats(own + s.at.scores),
    )
    width, peaks, sums = (count + LANES - 1) // LANES * LANES, floats(own + s.at.peaks), floats(own + s.at.sums)
    _gather(s, head, first, count, floats(s.q), s.scale, floats(own + s.at.queries), results)
    for at in range(0, width, LANES):
        store(peaks, at, splat(_HIDDEN / 2))
        store(sums, at, splat(0))
    begin, end = _seen(s, first)[0], _seen(s, first + count - 1)[1]
    for key in range(begin, end, s.block_keys):
        keys = min(s.block_keys, end - key)
        _score(s, own, head, first, count, key, keys)
        for at in range(0, width, LANES):
            highest, added = load(peaks, at), splat(0)
            for index in range(at, keys * pitch, pitch):
                highest = larger(load(scores, index), highest)
            for index in range(at, keys * pitch, pitch):
                shares = exp(load(scores, index) - highest)
                store(scores, index, shares)
                added += shares
            shrink = exp(load(peaks, at) - highest)
            store(peaks, at, highest)
            store(sums, at, fma(load(sums, at), shrink, added))
            for index in range(at, size * pitch if key > begin else 0, pitch):
                store(results, index, load(results, index) * shrink)
        v = advanced(floats(s.v), (head * s.keys + key) * size)
        call(s.multiply, (size, width, keys, v, 1, size, scores, pitch, results, pitch, key - begin))
    for row in range(count):
        floats(s.lse)[_row_at(s, head, first + row)] = peaks[row] + math.log(sums[row])
        sums[row] = 1 / sums[row]
    _scatter(s, head, first, count, results, sums, floats(s.y))


@jit
def _rows_gradient(s: Any, own: int, head: int, first: int) -> None:
    """Writes these rows' dq, and adds their shares of dk and dv."""
    pitch, size, padded, count = s.block_rows, s.size, s.padded, min(s.block_rows, s.steps * s.group - first)
    results, scores, slopes = floats(own + s.at.results), floats(own + s.at.scores), floats(own + s.at.slopes)
    query_rows, arriving_rows = floats(own + s.at.query_rows), floats(own + s.at.arriving_rows)
    width, lse, means = (count + LANES - 1) // LANES * LANES, floats(own + s.at.peaks), floats(own + s.at.sums)
    _gather(s, head, first, count, floats(s.q), s.scale, floats(own + s.at.queries), query_rows)
    _gather(s, head, first, count, floats(s.dy), 1.0, floats(own + s.at.arriving), arriving_rows)
    for row in range(width):
        place = _row_at(s, head, first + min(row, count - 1))
        lse[row], means[row] = (
            floats(s.lse)[place],
            _dot(advanced(floats(s.dy), place * size), advanced(floats(s.y), place * size), size),
        )
    begin, end = _seen(s, first)[0], _seen(s, first + count - 1)[1]
    for key in range(begin, end, s.block_keys):
        keys, start = min(s.block_keys, end - key), (head * s.keys + key) * size
        _score(s, own, head, first, count, key, keys)
        v, arriving = advanced(floats(s.v), start), floats(own + s.at.arriving)
        call(s.multiply, (keys, width, size, v, size, 1, arriving, pitch, slopes, pitch, 0))
        for at in range(0, width, LANES):
            for index in range(at, keys * pitch, pitch):
                shares = exp(load(scores, index) - load(lse, at))
                store(scores, index, shares)
                store(slopes, index, shares * (load(slopes, index) - load(means, at)))
        k = advanced(floats(s.k), start)
        dk, dv = advanced(floats(own + s.at.dk), key * padded), advanced(floats(own + s.at.dv), key * padded)
        call(s.multiply, (size, width, keys, k, 1, size, slopes, pitch, results, pitch, key - begin))
        call(s.multiply, (keys, padded, count, slopes, pitch, 1, query_rows, padded, dk, padded, 1))
        call(s.multiply, (keys, padded, count, scores, pitch, 1, arriving_rows, padded, dv, padded, 1))
    for row in range(count):
        means[row] = s.scale
    _scatter(s, head, first, count, results, means, floats(s.dq))


@inline
def _dot(first: Any, second: Any, count: int) -> float:
    sums = splat(0)
    for at in range(0, count, LANES):
        sums = fma(load_some(first, at, count - at), load_some(second, at, count - at), sums)
    return float(total(sums))


@task(_SETTINGS)
def _gradient(s: Any, head: int, thread: int) -> None:
    """A task has all rows of one head of keys, so nothing else adds to its dk and dv."""
    own, size, padded = s.scratch + thread * s.scratch_bytes, s.size, s.padded
    dk, dv = floats(own + s.at.dk), floats(own + s.at.dv)
    for at in range(0, s.keys * padded, LANES):
        store(dk, at, splat(0))
        store(dv, at, splat(0))
    for block in range(s.blocks):
        _rows_gradient(s, own, head, block * s.block_rows)
    for key in range(s.keys):
        for at in range(0, size, LANES):
            store_some(floats(s.dk), (head * s.keys + key) * size + at, load(dk, key * padded + at), size - at)
            store_some(floats(s.dv), (head * s.keys + key) * size + at, load(dv, key * padded + at), size - at)


class AttentionKernel(CpuKernel):
    buffer_layout = PYTORCH

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Attention)
        self._op, self._code = case.op, _forward if case.pass_ == "forward" else _gradient

    def space(self) -> dict[str, list[int]]:
        rows = round_up(self._op.steps * self._op.group, 16)
        return {
            "x": [x for x in (16, 32, 48, 64, 96, 128, 192) if x < 2 * rows],
            "y": [y for y in (48, 72, 96, 144, 192, 288) if y < max(2 * self._op.key_count, 49)],
        }

    def default_tile(self, given: Tile) -> Tile:
        wanted = {"x": 64, "y": 96}
        return {
            name: max(one for one in values if one <= wanted[name]) for name, values in self.space().items()
        } | given

    def impossible(self, tile: Tile) -> str | None:
        return "x must be a multiple of 16" if tile["x"] % 16 else None

    def trial_case(self) -> Case:
        """Heads are independent, so a few of them rank tiles as all do."""
        op = self._op
        heads = max(2 * self.device.units, math.ceil(_TRIAL_FLOPS / self.case.flops * op.batch * op.key_heads))
        return self.case if 2 * heads > op.batch * op.key_heads else self._resized(heads, op.steps, op.key_count)

    def miniature(self) -> Kernel | None:
        op = self._op
        steps = min(op.steps, 301)
        small = self._resized(2, steps, min(op.key_count, steps + 210), op.window and min(op.window, 150))
        return type(self)(small, self.device) if 4 * small.flops < self.case.flops else None

    def _resized(self, key_heads: int, steps: int, keys: int, window: int | None = None) -> Case:
        op, heads = self._op, key_heads * self._op.group
        fields = {"batch": 1, "heads": heads, "kv_heads": key_heads, "keys": keys, "window": window or op.window}
        source = Sequences(steps=steps, features=heads * op.head_size)
        return replace(self.case, op=op.model_copy(update=fields | {"input": source}))

    def functions(self) -> list[CFunction]:
        return [self._code, panels.multiply]

    def _scratch(self, tile: Tile) -> dict[str, int]:
        rows, padded = tile["x"], round_up(self._op.head_size, LANES)
        sizes = dict.fromkeys(_AREAS.split(), rows * padded) | dict.fromkeys(("scores", "slopes"), rows * tile["y"])
        sizes |= dict.fromkeys(("dk", "dv"), self._op.key_count * padded * (self.case.pass_ != "forward"))
        return areas({name: 4 * size for name, size in sizes.items()})

    def workspace_bytes(self, tile: Tile) -> int:
        return self.threads * self._scratch(tile)["end"]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, scratch = self._op, self._scratch(tile)
        blocks, heads = ceil_div(op.steps * op.group, tile["x"]), op.batch * op.key_heads
        settings = record(
            _SETTINGS,
            **{name: buffers.get(name) for name in op.tensors()},
            steps=op.steps,
            keys=op.key_count,
            size=op.head_size,
            padded=round_up(op.head_size, LANES),
            group=op.group,
            before=op.reach[0],
            after=op.reach[1],
            block_rows=tile["x"],
            block_keys=tile["y"],
            blocks=blocks,
            multiply=panels.multiply(),
            scratch=buffers["workspace"],
            scratch_bytes=scratch["end"],
            scale=op.head_size**-0.5,
            at=tuple(scratch[name] for name in _AREAS.split()),
        )
        return launcher([self.stage(self._code(), settings, heads * blocks if self._code is _forward else heads)])


KERNELS = {"attention": AttentionKernel}
