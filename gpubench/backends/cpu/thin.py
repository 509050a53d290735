"""A product with at most 16 rows or columns on the CPU. Its wide operand is read once, in place.

A task has a problem and z indices of the wide side. It keeps their sums in scratch memory, and runs its vectors along
whichever axis of the wide operand is contiguous. The thin operand is first packed as [problem][index][depth].
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu import panels
from gpubench.backends.cpu.simd import (
    INT64,
    LANES,
    VECTOR,
    advanced,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_store,
    floats,
    keep_vectors_whole,
    load,
    splat,
    store,
    total,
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
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.thin import as_thin
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv, Dense, Vector

_STRIDES = record_type("problem index depth")
_SETTINGS = record_type(
    "multiply few many depth pitch block blocks block_depth thin mask wide out bias packed scratch scratch_bytes",
    "floor",
    thin_at=_STRIDES,
    wide_at=_STRIDES,
    out_at=_STRIDES,
)
LINES = 3  # of the wide operand that are read together along the depth
_STREAMS = 8  # steps of depth that are read together across it


@task(_SETTINGS)
def _pack_thin(s: Any, number: int, thread: int) -> None:
    first = number // s.few * s.thin_at.problem + number % s.few * s.thin_at.index
    packed, thin, mask = advanced(floats(s.packed), number * s.pitch), floats(s.thin), floats(s.mask)
    for k in range(s.depth):
        at = first + k * s.thin_at.depth
        packed[k] = thin[at] if s.mask == 0 or mask[at] > 0 else np.float32(0)


@intrinsic(prefer_literal=True)
def _dots(typing: Any, rows: Any, pointers: Any, counts: Any) -> Any:
    """Adds `rows` by LINES dot products, a vector of partial sums each, and prefetches the next LINES lines."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        thin, out, *lines = cgutils.unpack_tuple(builder, args[1])
        depth, pitch, ahead = cgutils.unpack_tuple(builder, args[2])
        places = [INT64(number * LANES) for number in range(rows.literal_value * LINES)]
        sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in places]
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(LANES)) as (k, _):
            vectors = [emit_load(builder, line, k) for line in lines]
            for line in lines:
                emit_prefetch(builder, line, builder.add(k, ahead), locality=2)
            for row in range(rows.literal_value):
                factor = emit_load(builder, thin, builder.add(k, builder.mul(pitch, INT64(row))))
                for vector, own in zip(vectors, sums[row * LINES :], strict=False):
                    builder.store(emit_math(builder, "fmuladd", factor, vector, builder.load(own)), own)
        for at, own in zip(places, sums, strict=True):
            emit_store(builder, out, at, builder.fadd(emit_load(builder, out, at), builder.load(own)))

    return types.void(rows, pointers, counts), emit


@inline
def _write(s: Any, problem: int, row: int, index: int, value: Any) -> None:
    value += floats(s.bias)[index] if s.bias else np.float32(0)
    at = problem * s.out_at.problem + row * s.out_at.depth + index * s.out_at.index
    floats(s.out)[at] = s.floor if value < s.floor else value


@jit
def dot_lines(thin: Any, few: int, pitch: int, wide: Any, lines: int, step: int, steps: int, sums: Any) -> None:
    """Adds whole vectors of terms to sums[row][LINES][LANES], for `few` rows of `thin` and up to LINES of `wide`."""
    second, third, row = advanced(wide, min(1, lines - 1) * step), advanced(wide, (lines - 1) * step), 0
    while row < few:
        at = advanced(thin, row * pitch), advanced(sums, row * LINES * LANES), wide, second, third
        counts = steps, pitch, LINES * step
        if few - row >= 4:
            _dots(4, at, counts)
            row += 4
        elif few - row >= 2:
            _dots(2, at, counts)
            row += 2
        else:
            _dots(1, at, counts)
            row += 1


@task(_SETTINGS)
def _along_depth(s: Any, number: int, thread: int) -> None:
    problem, first = number // s.blocks, number % s.blocks * s.block
    count, whole = min(s.block, s.many - first), s.depth // LANES * LANES
    thin, sums = advanced(floats(s.packed), problem * s.few * s.pitch), floats(s.scratch + thread * s.scratch_bytes)
    wide = advanced(floats(s.wide), problem * s.wide_at.problem + first * s.wide_at.index)
    for vector in range((count + LINES) * s.few):
        store(sums, vector * LANES, splat(0))
    for start in range(0, whole, s.block_depth):
        for line in range(0, count, LINES):
            own, steps = advanced(sums, line * s.few * LANES), min(s.block_depth, whole - start)
            lines = advanced(wide, line * s.wide_at.index + start), min(LINES, count - line), s.wide_at.index
            dot_lines(advanced(thin, start), s.few, s.pitch, *lines, steps, own)
    for line in range(count):
        for row in range(s.few):
            value = total(load(sums, ((line // LINES * s.few + row) * LINES + line % LINES) * LANES))
            for k in range(whole, s.depth):
                value += thin[row * s.pitch + k] * wide[line * s.wide_at.index + k]
            _write(s, problem, row, first + line, value)


@task(_SETTINGS)
def _across_depth(s: Any, number: int, thread: int) -> None:
    problem, first = number // s.blocks, number % s.blocks * s.block
    count = min(s.block, s.many - first)
    whole, pitch, one = count // LANES * LANES, s.block + 3 * LANES, np.int64(1)
    thin, sums = advanced(floats(s.packed), problem * s.few * s.pitch), floats(s.scratch + thread * s.scratch_bytes)
    wide = advanced(floats(s.wide), problem * s.wide_at.problem + first)
    for start in range(0, s.depth, _STREAMS):
        steps, left = min(_STREAMS, s.depth - start), (advanced(thin, start), s.pitch, one)
        lines, out = advanced(wide, start * s.wide_at.depth), (pitch, np.int64(start > 0))
        call(s.multiply, (s.few, whole, steps, *left, lines, s.wide_at.depth, sums, *out))
        if whole < count:  # a last vector that ends with the block, and so overlaps the one before
            last = advanced(lines, count - LANES), s.wide_at.depth, advanced(sums, whole)
            call(s.multiply, (s.few, np.int64(LANES), steps, *left, *last, *out))
    for row in range(s.few):
        for index in range(count):
            at = index if index < whole else whole + LANES - count + index
            _write(s, problem, row, first + index, sums[row * pitch + at])


def as_dense(case: Case) -> Case:
    """A 1x1 convolution of one pixel, as in squeeze-and-excitation, is a dense layer on the same buffers."""
    op = case.op
    if not (isinstance(op, Conv) and op.groups == 1):
        return case
    if {*op.kernel, op.input.height, op.input.width, op.output.height, op.output.width} != {1} or any(
        map(any, op.padding)
    ):
        return case
    source = Vector(features=op.input.channels)
    return replace(case, op=Dense(input=source, batch=op.batch, units=op.filters, bias=op.bias, relu=op.relu))


class ThinKernel(CpuKernel):
    """A task has z indices of the wide side. Where that is contiguous along the depth, it takes `depth` at a time."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        shape = as_thin(as_dense(case))
        assert shape is not None
        self.shape = shape
        self._pitch = round_up(shape.depth, 16) + 16  # so that the rows fall in different sets of the cache

    def space(self) -> dict[str, list[int]]:
        if self.shape.along_depth:
            return {"z": [12, 24, 48, 96, 192], "depth": [512, 1024, 2048, 4096, 16384]}
        return {"z": [128, 256, 512, 1024, 2048, 4096]}

    def default_tile(self, given: Tile) -> Tile:
        shape, space = self.shape, self.space()
        if shape.along_depth:
            return {"z": 48, "depth": 4096} | given
        # Long runs of memory, as far as every thread still has a task and the sums stay in the first cache.
        most = min(shape.many * shape.problems / self.threads, 8192 / shape.few)
        return {"z": min(space["z"], key=lambda z: abs(np.log(z / most)))} | given

    def impossible(self, tile: Tile) -> str | None:
        name = "depth" if self.shape.along_depth else "z"
        return f"{name} must be a multiple of {LANES} floats" if tile[name] % LANES else None

    def functions(self) -> list[CFunction]:
        return [_along_depth, _pack_thin] if self.shape.along_depth else [panels.multiply, _across_depth, _pack_thin]

    def trial_case(self) -> Case:
        """The whole case, since a slice might fit a cache that the case does not."""
        return self.case

    def _scratch_bytes(self, tile: Tile) -> int:
        each = (tile["z"] + LINES) * LANES if self.shape.along_depth else tile["z"] + 3 * LANES
        return int(round_up(4 * self.shape.few * each, 4096))

    def _areas(self, tile: Tile) -> dict[str, int]:
        packed = 4 * self.shape.problems * self.shape.few * self._pitch
        return areas({"scratch": self.threads * self._scratch_bytes(tile), "packed": packed})

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(tile)["end"]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        shape, blocks = self.shape, ceil_div(self.shape.many, tile["z"])
        settings = record(
            _SETTINGS,
            **{name: buffers.get(getattr(shape, name) or "") for name in ("thin", "mask", "wide", "out", "bias")},
            **{name: buffers["workspace"][start:] for name, start in self._areas(tile).items()},
            multiply=None if shape.along_depth else panels.multiply(),
            few=shape.few,
            many=shape.many,
            depth=shape.depth,
            pitch=self._pitch,
            block=tile["z"],
            blocks=blocks,
            block_depth=tile.get("depth"),
            scratch_bytes=self._scratch_bytes(tile),
            floor=0.0 if shape.relu else -np.inf,
            thin_at=shape.thin_strides,
            wide_at=shape.wide_strides,
            out_at=shape.out_strides,
        )
        code = (_along_depth if shape.along_depth else _across_depth)()
        packing = self.stage(_pack_thin(), settings, shape.problems * shape.few)
        return launcher([packing, self.stage(code, settings, shape.problems * blocks)])
