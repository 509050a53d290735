"""A depthwise convolution's forward pass, in place: vectors run along a row's columns and images.

Nothing is copied, so the input and the output each stream through memory once, while the sums are made.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Kernel, Tile
from gpubench.backends.cpu.simd import LANES, REGISTERS, advanced, floats, integers, load_some, splat, store
from gpubench.backends.cpu.sliding_rows import ROW, Geometry, sliding_rows, sliding_rows_builds
from gpubench.backends.cpu.tasks import CFunction, Stage, StagedKernel, call, inline, record, record_type, task
from gpubench.backends.kernel import Build
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv

_AHEAD = 2048  # floats to prefetch, over all the planes that are read, or written, at once
# `channels` and `filters` are a group's. The loops take `block` filters at once.
_SETTINGS = record_type(
    "slide x w b y groups channels filters block high wide rows table task_rows x_plane row_step row_move y_row "
    "x_ahead y_ahead scratch scratch_bytes",
    "floor",
)


@inline
def _pack_weights(s: Any, first: int, target: Any) -> None:
    """Copies a block of filters as [row][channel][tap][filter]. Each store spills into the next one's place."""
    w, step = floats(s.w), s.groups * s.filters
    size = s.high * s.wide * s.channels * step
    for row in range(s.high):
        for channel in range(s.channels):
            for tap in range(s.wide):
                at = ((row * s.wide + tap) * s.channels + channel) * step + first
                store(target, 0, load_some(w, at, size - at))
                target = advanced(target, s.block)


@task(_SETTINGS)
def _convolve(s: Any, number: int, thread: int) -> None:
    """Its output rows are counted through all of the groups."""
    biases = floats(s.scratch + thread * s.scratch_bytes)
    weights, y_plane = advanced(biases, LANES), s.rows * s.y_row
    done, end = number * s.task_rows, min((number + 1) * s.task_rows, s.groups * s.rows)
    group, row = done // s.rows, done % s.rows
    while done < end:
        rows, x = min(s.rows - row, end - done), advanced(floats(s.x), group * s.channels * s.x_plane)
        source = rows, advanced(integers(s.table), ROW * row), x, s.x_plane, s.row_step, weights
        ahead = advanced(x, row * s.row_move + s.x_ahead), s.y_ahead
        for wanted in range(0, s.filters, s.block):
            first = group * s.filters + min(wanted, s.filters - s.block)  # the last block overlaps the one before
            _pack_weights(s, first, weights)
            store(biases, 0, load_some(floats(s.b), first, s.block) if s.b else splat(0))
            y = advanced(floats(s.y), first * y_plane + row * s.y_row)
            call(s.slide, (*source, y, y_plane, biases, s.floor, *ahead))
        done, group, row = done + rows, group + 1, 0


class SlidingKernel(StagedKernel):
    """y filters are in registers. A task writes about z thousand elements."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Conv) and case.pass_ == "forward"
        self.op = op = case.op
        self._channels, self._filters = op.input.channels // op.groups, op.filters // op.groups
        self._most_filters = min(self._filters, LANES, REGISTERS // 4)
        self._scratch_bytes = round_up(4 * LANES * (math.prod(op.kernel) * self._channels + 2), 4096)

    def space(self) -> dict[str, list[int]]:
        heights = [y for y in (8, 6, 4, 3, 2, 1) if y <= self._most_filters]
        heights.sort(key=lambda y: round_up(self._filters, y) * (1 + 0.5 / y))  # a short tile loads more
        return {"y": heights[:2], "z": [64, 16, 256]}

    def impossible(self, tile: Tile) -> str | None:
        return None if 1 <= tile["y"] <= self._most_filters else f"y must be from 1 to {self._most_filters}"

    def miniature(self) -> Kernel | None:
        """It keeps the rows and a group's channels, and so runs the same code."""
        small = super().miniature()
        if not isinstance(small, SlidingKernel):
            return None
        kept = {"width": self.op.input.width, "channels": small.op.groups * self._channels}
        op = small.op.model_copy(update={"input": small.op.input.model_copy(update=kept)}).with_batch(self.op.batch)
        return SlidingKernel(replace(self.case, op=op), self.device)

    def _geometry(self, tile: Tile) -> Geometry:
        return Geometry(self.op.slides[1], self.op.stride[0], self.op.batch, self._channels, tile["y"])

    def functions(self) -> list[CFunction]:
        return [_convolve]

    def builds(self, tile: Tile) -> list[Build]:
        return [*super().builds(tile), *sliding_rows_builds(self._geometry(tile))]

    def compile(self, tile: Tile) -> None:
        sliding_rows(self._geometry(tile))()

    def workspace_bytes(self, tile: Tile) -> int:
        return self.threads * self._scratch_bytes

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        op, (down, across) = self.op, self.op.slides
        x_row, y_row, rows = across.size * op.batch, across.outputs * op.batch, op.groups * down.outputs
        tops = np.arange(down.outputs) * down.stride - down.before
        firsts, ends = (np.clip(ceil_div(edge - tops, down.dilation), 0, down.kernel) for edge in (0, down.size))
        table = np.column_stack([firsts, ends, tops * x_row])
        task_rows = ceil_div(rows, round_up(ceil_div(buffers["y"].size, 1024 * tile["z"]), self.threads))
        ahead = _AHEAD // max(tile["y"], self._channels)
        settings = record(
            _SETTINGS,
            **{name: buffers.get(name) for name in "xwby"},
            slide=sliding_rows(self._geometry(tile))(),
            groups=op.groups,
            channels=self._channels,
            filters=self._filters,
            block=tile["y"],
            high=down.kernel,
            wide=across.kernel,
            rows=down.outputs,
            table=table,
            task_rows=task_rows,
            x_plane=down.size * x_row,
            row_step=down.dilation * x_row,
            row_move=down.stride * x_row,
            y_row=y_row,
            x_ahead=(down.reach - down.before) * x_row + ahead,
            y_ahead=ahead,
            scratch=buffers["workspace"],
            scratch_bytes=self._scratch_bytes,
            floor=0.0 if op.relu else -np.inf,
        )
        return [self.stage(_convolve(), settings, ceil_div(rows, task_rows), table)]
