"""A mixture of experts on the CPU, whose weights are read in place.

The pairs of a token and an expert are sorted into groups of one expert and at most x tokens. A group's operand is
[depth][token], with the vectors across its tokens. One of at most `few` tokens would leave most lanes empty, so it is
[token][depth], with the vectors along the depth.

A task of the first product has one group and z of its units. A task of the second has z features, which it adds up
over all groups, so no two tasks write to the same part of y.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu import panels
from gpubench.backends.cpu.elementwise import value_and_slope
from gpubench.backends.cpu.simd import LANES, advanced, floats, int32s, integers, load, splat, store, total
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
from gpubench.backends.cpu.thin import LINES, dot_lines
from gpubench.backends.cpu.transposes import transpose_lines
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Moe, Vector
from gpubench.ops.activation import FUNCTIONS

_OWN = "packed_group offsets tokens gates others partial"  # a thread's areas
_SETTINGS = record_type(
    "pairs active experts features units projections function group_size few block block_depth unit_blocks threads "
    "multiply x choices shares w_up w_down b_up b_down y order ends groups hidden scratch scratch_bytes",
    at=record_type(_OWN),
)
_GROUP = 4  # integers in a group's entry: its expert, its start in the order, its size and its hidden values' start
_PITCH_GAP = 16  # floats after a thin operand's row, so that the rows fall in different sets of the cache
_TRIAL_FLOPS, _TRIAL_BYTES = 4e9, 3e8  # the bytes are more than a cache holds, as a whole model's experts are


@inline
def _width(s: Any, count: int) -> int:
    """Of a group's results, which are [row][token]."""
    return count if count <= s.few else (count + LANES - 1) // LANES * LANES


@inline
def _group(s: Any, number: int) -> tuple[int, Any, int, Any]:
    """A group's expert, its pairs, their count and its hidden values. The table starts with the number of groups."""
    entry = advanced(integers(s.groups), 1 + _GROUP * number)
    return entry[0], advanced(integers(s.order), entry[1]), entry[2], advanced(floats(s.hidden), entry[3])


@task(_SETTINGS)
def _sort(s: Any, number: int, thread: int) -> None:
    choices, ends, order, groups = int32s(s.choices), integers(s.ends), integers(s.order), integers(s.groups)
    for expert in range(s.experts):
        ends[expert] = 0
    for pair in range(s.pairs):
        ends[choices[pair]] += 1
    start, hidden, groups[0] = 0, 0, 0
    for expert in range(s.experts):
        end, ends[expert] = start + ends[expert], start
        for first in range(start, end, s.group_size):
            entry, count = advanced(groups, 1 + _GROUP * groups[0]), min(s.group_size, end - first)
            entry[0], entry[1], entry[2], entry[3] = expert, first, count, hidden
            hidden += (_width(s, count) * (s.units + _PITCH_GAP) + LANES - 1) // LANES * LANES
            groups[0] += 1
        start = end
    for pair in range(s.pairs):
        order[ends[choices[pair]]] = pair
        ends[choices[pair]] += 1
    for other in range(s.threads):
        integers(s.scratch + other * s.scratch_bytes + s.at.packed_group)[0] = -1


@jit
def _pack_tokens(s: Any, own: int, pairs: Any, count: int) -> None:
    """Spare lanes repeat the last token."""
    x, packed, offsets = floats(s.x), floats(own + s.at.tokens), integers(own + s.at.offsets)
    features, width = s.features, _width(s, count)
    for token in range(width):
        offsets[token] = pairs[min(token, count - 1)] // s.active * features
    if count <= s.few:
        for token in range(count):
            source, target = advanced(x, offsets[token]), advanced(packed, token * (features + _PITCH_GAP))
            for feature in range(features):
                target[feature] = source[feature]
        return
    whole = features // LANES * LANES
    for token in range(0, width, LANES):
        for feature in range(0, whole, LANES):
            target = advanced(packed, feature * width + token)
            transpose_lines(advanced(x, feature), None, advanced(offsets, token), target, width)
    for feature in range(whole, features):
        for token in range(width):
            packed[feature * width + token] = x[offsets[token] + feature]


@jit
def _dot_rows(w: Any, rows: int, depth: int, operand: Any, count: int, partial: Any, out: Any) -> None:
    whole, pitch = depth // LANES * LANES, depth + _PITCH_GAP
    for row in range(0, rows, LINES):
        lines = min(LINES, rows - row)
        for vector in range(count * LINES):
            store(partial, vector * LANES, splat(0))
        dot_lines(operand, count, pitch, advanced(w, row * depth), lines, depth, whole, partial)
        for line in range(lines):
            for token in range(count):
                value = total(load(partial, (token * LINES + line) * LANES))
                for k in range(whole, depth):
                    value += operand[token * pitch + k] * w[(row + line) * depth + k]
                out[(row + line) * count + token] = value


@jit
def _affine(s: Any, own: int, layer: Any, first: int, rows: int, operand: Any, count: int, out: Any) -> None:
    """Writes out[row][token] for some rows of all experts' weights. `layer` is the weights, the bias and the depth."""
    weights, bias, depth = layer
    w, width = advanced(floats(weights), first * depth), _width(s, count)
    if count <= s.few:
        _dot_rows(w, rows, depth, operand, count, floats(own + s.at.partial), out)
    else:
        for k in range(0, depth, s.block_depth):
            left, right = (advanced(w, k), depth, np.int64(1)), (advanced(operand, k * width), width)
            call(s.multiply, (rows, width, min(s.block_depth, depth - k), *left, *right, out, width, k))
    for row in range(rows if bias else 0):
        for token in range(width):
            out[row * width + token] += floats(bias)[first + row]


@task(_SETTINGS)
def _up(s: Any, number: int, thread: int) -> None:
    """There are tasks for the most groups that any choices can make."""
    group, unit = number // s.unit_blocks, number % s.unit_blocks * s.block
    if group >= integers(s.groups)[0]:
        return
    own, (expert, pairs, count, hidden) = s.scratch + thread * s.scratch_bytes, _group(s, group)
    if integers(own + s.at.packed_group)[0] != group:
        _pack_tokens(s, own, pairs, count)
        integers(own + s.at.packed_group)[0] = group
    tokens, gates, others = floats(own + s.at.tokens), floats(own + s.at.gates), floats(own + s.at.others)
    layer, first, rows = (s.w_up, s.b_up, s.features), expert * s.projections + unit, min(s.block, s.units - unit)
    is_gated, width = s.projections > s.units, _width(s, count)
    _affine(s, own, layer, first, rows, tokens, count, gates)
    if is_gated:
        _affine(s, own, layer, first + s.units, rows, tokens, count, others)
    target = gates if count <= s.few else advanced(hidden, unit * width)
    for at in range(0, rows * width, LANES):
        value, _ = value_and_slope(s.function, load(gates, at))
        store(target, at, value * load(others, at) if is_gated else value)
    for token in range(count if count <= s.few else 0):
        for row in range(rows):
            hidden[token * (s.units + _PITCH_GAP) + unit + row] = gates[row * count + token]


@task(_SETTINGS)
def _down(s: Any, number: int, thread: int) -> None:
    own, features, feature = s.scratch + thread * s.scratch_bytes, s.features, number * s.block
    rows, results, y = min(s.block, features - feature), floats(own + s.at.gates), advanced(floats(s.y), feature)
    for token in range(s.pairs // s.active):
        for row in range(rows):
            y[token * features + row] = 0
    for group in range(integers(s.groups)[0]):
        expert, pairs, count, hidden = _group(s, group)
        _affine(s, own, (s.w_down, s.b_down, s.units), expert * features + feature, rows, hidden, count, results)
        width = _width(s, count)
        for token in range(count):
            target, share = advanced(y, pairs[token] // s.active * features), floats(s.shares)[pairs[token]]
            for row in range(rows):
                target[row] += share * results[row * width + token]


class MoeKernel(CpuKernel):
    """The products take `depth` terms at a time."""

    buffer_layout = PYTORCH

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Moe)
        self._op = case.op

    def space(self) -> dict[str, list[int]]:
        blocks = {"z": [24, 48, 96, 192]}
        if self._op.rows <= 4:
            return {"x": [32], "few": [4], "depth": [2048]} | blocks
        return {"x": [32, 64, 96], "few": [4, 8, 12], "depth": [512, 1024, 2048]} | blocks

    def default_tile(self, given: Tile) -> Tile:
        space, most = self.space(), self._op.features / (4 * self.threads)  # so that every thread has several tasks
        wanted = {"x": 64, "few": 8, "depth": 2048, "z": min(96, most)}
        return {name: min(values, key=lambda one: abs(one - wanted[name])) for name, values in space.items()} | given

    def impossible(self, tile: Tile) -> str | None:
        return "x must be a multiple of 16, and over few" if tile["x"] % 16 or tile["few"] >= tile["x"] else None

    def trial_case(self) -> Case:
        """Fewer experts, with as many tokens each, rank tiles as all do."""
        op = self._op
        share = max(_TRIAL_FLOPS / self.case.flops, _TRIAL_BYTES / self.case.bytes)
        if share > 0.5:
            return self.case
        experts = max(round(share * op.experts), op.active)
        return self._resized(max(1, op.rows * experts // op.experts), op.features, experts=experts)

    def _resized(self, tokens: int, features: int, **fields: int) -> Case:
        changes = {"batch": tokens, "input": Vector(features=features)} | fields
        return replace(self.case, op=self._op.model_copy(update=changes))

    def miniature(self) -> Kernel | None:
        op = self._op
        if self.case.flops < _TRIAL_FLOPS and self.case.memory_bytes < _TRIAL_BYTES:
            return None
        sizes = {"experts": min(op.experts, 11), "active": min(op.active, 3), "units": min(op.units, 203)}
        return type(self)(self._resized(min(op.rows, 131), min(op.features, 531), **sizes), self.device)

    def functions(self) -> list[CFunction]:
        return [_up, _down, panels.multiply, _sort]

    def _most_groups(self, tile: Tile) -> int:
        op = self._op
        busy = min(op.experts, op.pairs)
        return busy + (op.pairs - busy) // tile["x"]

    def _own(self, tile: Tile) -> dict[str, int]:
        x, results = tile["x"], 4 * (tile["z"] * tile["x"] + LANES)
        sizes = 8, 8 * x, 4 * x * (self._op.features + _PITCH_GAP), results, results, 4 * x * LINES * LANES
        return areas(dict(zip(_OWN.split(), sizes, strict=True)))

    def _areas(self, tile: Tile) -> dict[str, int]:
        op, groups = self._op, self._most_groups(tile)
        hidden = (op.pairs + LANES * min(op.experts, op.pairs)) * round_up(op.units + _PITCH_GAP, LANES)
        tables = {"order": 8 * op.pairs, "ends": 8 * op.experts, "groups": 8 * (1 + _GROUP * groups)}
        return areas(tables | {"hidden": 4 * hidden, "scratch": self.threads * self._own(tile)["end"]})

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(tile)["end"]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, own = self._op, self._own(tile)
        unit_blocks = ceil_div(op.units, tile["z"])
        settings = record(
            _SETTINGS,
            **{name: buffers.get(name) for name in op.tensors()},
            **{name: buffers["workspace"][start:] for name, start in self._areas(tile).items()},
            **{name: getattr(op, name) for name in ("pairs", "active", "experts", "features", "units", "projections")},
            function=FUNCTIONS.index(op.function),
            group_size=tile["x"],
            few=tile["few"],
            block=tile["z"],
            block_depth=tile["depth"],
            unit_blocks=unit_blocks,
            threads=self.threads,
            multiply=panels.multiply(),
            scratch_bytes=own["end"],
            at=own,
        )
        tasks = (_sort, 1), (_up, self._most_groups(tile) * unit_blocks), (_down, ceil_div(op.features, tile["z"]))
        return launcher([self.stage(code(), settings, count) for code, count in tasks])


KERNELS = {"moe": MoeKernel}
