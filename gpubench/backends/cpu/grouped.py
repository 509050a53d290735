"""Depthwise and small-group convolutions on the CPU.

A task has some groups, and a band of cell rows at a time. It copies the band into scratch memory, padded with zeros and
with a plane for each phase of the stride. There every tap is one shift of the whole plane, so the sums run in whole
vectors across pixels, images and rows, whatever the batch.
"""

from itertools import product
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.bands import BAND, read_band, write_band
from gpubench.backends.cpu.simd import LANES, advanced, floats, fma, integers, load, splat, store, total, where_greater
from gpubench.backends.cpu.tasks import (
    CFunction,
    CpuKernel,
    Stage,
    areas,
    call,
    inline,
    jit,
    launcher,
    record,
    record_type,
    task,
)
from gpubench.backends.grouped import Grouped
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_SETTINGS = record_type(
    "read write groups task_groups band_rows cell_rows splits split_rows sources targets phases pitch plane "
    "starts shifts weight_at group_step target_step w bias dw db dw_size db_size scratch scratch_bytes written sums",
    "floor",
    source=BAND,
    target=BAND,
)
_AT_ONCE = 8 * LANES  # floats that the loops over a plane take at once


@inline
def _rectified(value: Any, floor: Any) -> Any:
    return where_greater(floor, value, floor, value)


@jit
def _apply_taps(s: Any, source: Any, w: Any, phase: int, bias: Any, out: Any, count: int) -> None:
    shifts, weight_at, floor = integers(s.shifts), integers(s.weight_at), splat(s.floor)
    begin, end = integers(s.starts)[phase], integers(s.starts)[phase + 1]
    for at in range(0, count, _AT_ONCE):
        a = b = c = d = e = f = g = h = bias
        for tap in range(begin, end):
            x, weight = advanced(source, at + shifts[tap]), splat(w[weight_at[tap]])
            a, b = fma(load(x, 0), weight, a), fma(load(x, LANES), weight, b)
            c, d = fma(load(x, 2 * LANES), weight, c), fma(load(x, 3 * LANES), weight, d)
            e, f = fma(load(x, 4 * LANES), weight, e), fma(load(x, 5 * LANES), weight, f)
            g, h = fma(load(x, 6 * LANES), weight, g), fma(load(x, 7 * LANES), weight, h)
        sums = (a, b, c, d, e, f, g, h)
        for vector in range(8):
            store(out, at + vector * LANES, _rectified(sums[vector], floor))


@inline
def _own_part(s: Any, number: int) -> tuple[int, int, int, int]:
    """A task's range of groups and of cell rows."""
    group, row = number // s.splits * s.task_groups, number % s.splits * s.split_rows
    return group, min(group + s.task_groups, s.groups), row, min(row + s.split_rows, s.cell_rows)


@task(_SETTINGS)
def _convolve(s: Any, number: int, thread: int) -> None:
    scratch = s.scratch + thread * s.scratch_bytes
    source, written = floats(scratch), floats(scratch + s.written)
    first_group, end_group, first_row, end_row = _own_part(s, number)
    for group in range(first_group, end_group):
        for row in range(first_row, end_row, s.band_rows):
            rows = min(s.band_rows, end_row - row)
            call(s.read, (s.source, group * s.sources, s.sources, row, rows, source))
            for target in range(s.targets):
                w = advanced(floats(s.w), group * s.group_step + target * s.target_step)
                bias = splat(floats(s.bias)[group * s.targets + target] if s.bias else 0)
                for phase in range(s.phases):
                    _apply_taps(s, source, w, phase, bias, advanced(written, phase * s.plane), rows * s.pitch)
                call(s.write, (s.target, group * s.targets + target, row, rows, written))


@jit
def _correlate(source: Any, shifts: Any, taps: int, dy: Any, count: int, sums: Any) -> None:
    """Adds to a vector of sums for each of up to three taps."""
    first, second = advanced(source, shifts[0]), advanced(source, shifts[min(1, taps - 1)])
    third = advanced(source, shifts[taps - 1])
    a = b = c = d = e = f = splat(0)
    for at in range(0, count, 2 * LANES):
        one, other = load(dy, at), load(dy, at + LANES)
        a, d = fma(load(first, at), one, a), fma(load(first, at + LANES), other, d)
        b, e = fma(load(second, at), one, b), fma(load(second, at + LANES), other, e)
        c, f = fma(load(third, at), one, c), fma(load(third, at + LANES), other, f)
    found = (a + d, b + e, c + f)
    for tap in range(taps):
        store(sums, tap * LANES, load(sums, tap * LANES) + found[tap])


@task(_SETTINGS)
def _weight_gradient(s: Any, number: int, thread: int) -> None:
    scratch, taps = s.scratch + thread * s.scratch_bytes, integers(s.starts)[1]
    source, dy, sums = floats(scratch), floats(scratch + s.written), floats(scratch + s.sums)
    first_group, end_group, first_row, end_row = _own_part(s, number)
    dw, db = (
        advanced(floats(s.dw), number % s.splits * s.dw_size),
        advanced(floats(s.db), number % s.splits * s.db_size),
    )
    for group in range(first_group, end_group):
        for vector in range(s.targets * (taps + 1)):  # each filter's taps, and then its bias
            store(sums, vector * LANES, splat(0))
        for row in range(first_row, end_row, s.band_rows):
            rows = min(s.band_rows, end_row - row)
            call(s.read, (s.source, group * s.sources, s.sources, row, rows, source))
            for target in range(s.targets):
                own = advanced(sums, target * (taps + 1) * LANES)
                call(s.read, (s.target, group * s.targets + target, np.int64(1), row, rows, dy))
                for tap in range(0, taps, 3):
                    shifts = advanced(integers(s.shifts), tap)
                    _correlate(source, shifts, min(3, taps - tap), dy, rows * s.pitch, advanced(own, tap * LANES))
                band = splat(0)
                for at in range(0, rows * s.pitch if s.db else 0, LANES):
                    band += load(dy, at)
                store(own, taps * LANES, load(own, taps * LANES) + band)
        for target in range(s.targets):
            own, filter_ = advanced(sums, target * (taps + 1) * LANES), group * s.targets + target
            for tap in range(taps):
                dw[integers(s.weight_at)[tap] + filter_] = total(load(own, tap * LANES))
            if s.db:
                db[filter_] = total(load(own, taps * LANES))


class GroupedKernel(CpuKernel):
    """A band has about z thousand elements. Work is cut until each thread has `tasks` tasks."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.shape = shape = Grouped.of(case)
        self._halo, columns = ((walk.span - 1) // walk.read_step for walk in (shape.down, shape.across))
        self._pitch = (shape.across.cells + columns) * shape.op.batch
        self._read_planes = shape.sources * shape.down.read_step * shape.across.read_step
        self._phases = shape.down.write_step * shape.across.write_step
        self._sums_weights = case.pass_ == "coefficient"

    def space(self) -> dict[str, list[int]]:
        return {"z": [64, 8, 16, 32, 128], "tasks": [8, 2, 32]}

    def functions(self) -> list[CFunction]:
        return [read_band, *([_weight_gradient] if self._sums_weights else [_convolve, write_band])]

    def _plan(self, tile: Tile) -> dict[str, int]:
        groups, cell_rows = self.shape.op.groups, self.shape.down.cells
        fitting = 1024 * tile["z"] // (self._pitch * (self._read_planes + self._phases))
        band_rows = ceil_div(cell_rows, ceil_div(cell_rows, max(fitting, 2 * self._halo, 1)))
        wanted = tile["tasks"] * self.threads
        split_rows = round_up(ceil_div(cell_rows, ceil_div(wanted, groups)), band_rows)
        return {
            "task_groups": max(1, groups // wanted),
            "band_rows": band_rows,
            "splits": ceil_div(cell_rows, split_rows),
            "split_rows": split_rows,
            # A shifted plane is read up to a row and _AT_ONCE floats past its end.
            "plane": round_up((band_rows + self._halo + 1) * self._pitch + _AT_ONCE + LANES, 16),
        }

    def _scratch(self, plan: dict[str, int]) -> dict[str, int]:
        shape = self.shape
        sums = shape.targets * (shape.sources * shape.down.taps * shape.across.taps + 1) * LANES
        planes = {"read": self._read_planes, "written": self._phases}
        return areas({name: 4 * count * plan["plane"] for name, count in planes.items()} | {"sums": 4 * sums})

    def _areas(self, plan: dict[str, int]) -> dict[str, int]:
        has_parts = self._sums_weights and plan["splits"] > 1
        parts = {name: 4 * plan["splits"] * tensor.size for name, tensor in self.case.outputs.items() if has_parts}
        return areas({"scratch": self.threads * self._scratch(plan)["end"]} | parts)

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(self._plan(tile))["end"]

    def _taps(self, plane: int) -> dict[str, np.ndarray]:
        """Each term's shift in the scratch memory and its weight's offset, sorted by phase, and each phase's start."""
        shape, terms = self.shape, []
        down, across = shape.down, shape.across
        for source, row, column in product(range(shape.sources), range(down.taps), range(across.taps)):
            rows, high = divmod(down.shift(row) - down.first, down.read_step)
            columns, wide = divmod(across.shift(column) - across.first, across.read_step)
            start = ((source * down.read_step + high) * across.read_step + wide) * plane
            weight = (row * across.taps + column) * shape.tap_step + source * shape.source_step
            phase = down.phase(row) * across.write_step + across.phase(column)
            terms.append((phase, start + rows * self._pitch + columns * shape.op.batch, weight))
        phases, shifts, weights = np.array(sorted(terms), np.int64).T.copy()
        return {"starts": np.searchsorted(phases, np.arange(self._phases + 1)), "shifts": shifts, "weight_at": weights}

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        shape, plan, pass_ = self.shape, self._plan(tile), self.case.pass_
        op, down, across, taps = shape.op, shape.down, shape.across, self._taps(plan["plane"])
        spaces = {name: buffers["workspace"][start:] for name, start in self._areas(plan).items()}
        scratch, mask = self._scratch(plan), buffers.get("y") if pass_ != "forward" else None

        def band(name: str, *geometry: int) -> tuple[object, ...]:
            data = buffers[name]
            return data, mask if name == "dy" else None, data.size, op.batch, self._pitch, plan["plane"], *geometry

        read, written = {"forward": ("x", "y"), "coefficient": ("x", "dy"), "gradient": ("dy", "dx")}[pass_]
        settings = record(
            _SETTINGS,
            **plan,
            **taps,
            **{name: spaces.get(name, buffers.get(name)) for name in ("w", "dw", "db", "scratch")},
            **{name: getattr(shape, name) for name in ("sources", "targets", "group_step", "target_step")},
            read=read_band(),
            write=None if self._sums_weights else write_band(),
            source=band(
                read, down.reads, across.reads, down.read_step, across.read_step, down.first, across.first, self._halo
            ),
            target=band(written, down.writes, across.writes, down.write_step, across.write_step, 0, 0, 0),
            groups=op.groups,
            cell_rows=down.cells,
            phases=self._phases,
            pitch=self._pitch,
            bias=buffers.get("b") if pass_ == "forward" else None,
            floor=0.0 if op.relu and pass_ == "forward" else -np.inf,
            dw_size=op.tensors()["dw"].size,
            db_size=op.filters,
            scratch_bytes=scratch["end"],
            written=scratch["written"],
            sums=scratch["sums"],
        )
        tasks = ceil_div(op.groups, plan["task_groups"]) * plan["splits"]
        stages: list[Stage] = [self.stage((_weight_gradient if self._sums_weights else _convolve)(), settings, tasks)]
        for name in self.case.outputs.keys() & spaces.keys():
            stages.append(self.stage(*core.summing(spaces[name], buffers[name], plan["splits"])))
        return launcher(stages, taps)
