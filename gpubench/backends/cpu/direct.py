"""Direct convolution on the CPU, for layers with too few channels or filters a group to repay a product's packing.

A task copies a band of cell rows into scratch memory, padded with zeros and with a plane for each phase of the stride.
There every tap is one shift of the whole plane, so the sums run in whole vectors across pixels, images and rows,
whatever the batch. The weights are read in place.
"""

import math
from dataclasses import replace

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.bands import read_band, write_band
from gpubench.backends.cpu.direct_tasks import SETTINGS, convolve, weight_gradient
from gpubench.backends.cpu.direct_tiles import MOST_VECTORS, direct_tile, direct_tile_builds, terms_at_once
from gpubench.backends.cpu.simd import LANES
from gpubench.backends.cpu.tasks import CFunction, Stage, StagedKernel, areas, record
from gpubench.backends.grouped import Grouped, Walk
from gpubench.backends.kernel import Build
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv, Image
from gpubench.ops.window import NO_PADDING

_CHUNK_TERMS = 64  # enough to pay for loading and storing the sums
_MOST_TARGETS = 6  # in registers. With more, LLVM unrolls the loop into spills
_LINE = 16  # floats in a cache line
_POINTWISE_ROW = 256  # floats, at most


def _is_pointwise(op: Conv) -> bool:
    return op.kernel == op.stride == (1, 1) and op.padding == NO_PADDING


def _in_short_rows(case: Case) -> Case:
    """A 1x1 convolution is the same on an image of any shape, and short rows let its bands be of any size."""
    op = case.op
    assert isinstance(op, Conv)
    size = op.input.height * op.input.width * op.batch
    width = math.gcd(size, _POINTWISE_ROW)
    if not (_is_pointwise(op) and width > op.batch):
        return case
    image = Image(channels=op.input.channels, height=size // width, width=width)
    return replace(case, op=op.model_copy(update={"input": image, "batch": 1}))


def _padded_width(across: Walk) -> int:
    """Of a plane, in pixels. The zeros after one row are also those before the next."""
    reach = (across.span - 1) // across.read_step
    lefts = range(across.first, across.first + across.read_step)
    before = min(-(left // across.read_step) for left in lefts)
    end = max(ceil_div(across.reads - left, across.read_step) for left in lefts)
    return int(across.cells + reach - max(0, min(before, across.cells + reach - end, across.cells, reach)))


class DirectKernel(StagedKernel):
    """y targets are in registers. A band has about z thousand elements. Each thread has about `tasks` tasks."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.shape = shape = Grouped.of(_in_short_rows(case))
        self._halo = (shape.down.span - 1) // shape.down.read_step
        self._pitch = _padded_width(shape.across) * shape.op.batch
        self._taps = shape.down.taps * shape.across.taps
        self._read_phases = shape.down.read_step * shape.across.read_step
        self._phases = shape.down.write_step * shape.across.write_step
        self._sums_weights = case.pass_ == "coefficient"
        # Rows that need no padding and hold whole pairs of vectors are as good as their copies.
        self._in_place = self._sums_weights and _is_pointwise(shape.op) and self._pitch % (2 * LANES) == 0

    def space(self) -> dict[str, list[int]]:
        targets, tallest = self.shape.targets, 4 if self._sums_weights else _MOST_TARGETS
        heights = [y for y in (6, 4, 3, 2, 1) if y <= min(targets, tallest)]
        heights.sort(key=lambda y: round_up(targets, y) * (1 + 0.5 / y))  # a short tile loads more
        return {"y": heights[:2], "z": [64, 16, 32, 128], "tasks": [2, 8] if self._sums_weights else [8, 2]}

    def impossible(self, tile: Tile) -> str | None:
        most = min(self.shape.targets, _MOST_TARGETS)
        return None if 1 <= tile["y"] <= most else f"y must be from 1 to {most}"

    def functions(self) -> list[CFunction]:
        return [read_band, *([weight_gradient] if self._sums_weights else [convolve, write_band])]

    def builds(self, tile: Tile) -> list[Build]:
        return [*super().builds(tile), *direct_tile_builds(tile["y"], self._sums_weights)]

    def compile(self, tile: Tile) -> None:
        direct_tile(tile["y"], self._sums_weights)()

    def _chunk(self) -> int:
        """The sources in a band: a few at a time, where keeping every target's sums takes less room."""
        shape = self.shape
        few = min(shape.sources, max(ceil_div(_CHUNK_TERMS * self._phases, self._taps), 2 * shape.targets))
        is_smaller = (shape.sources - few) * self._read_phases > shape.targets * self._phases
        chunks = ceil_div(shape.sources, few) if is_smaller and not self._in_place else 1
        return int(ceil_div(shape.sources, chunks))

    def _plan(self, tile: Tile) -> dict[str, int]:
        shape, chunk, block = self.shape, self._chunk(), tile["y"]
        groups, cell_rows, wanted = shape.op.groups, shape.down.cells, tile["tasks"] * self.threads
        keeps_sums = chunk < shape.sources and not self._sums_weights
        kept = self._phases * (round_up(shape.targets, block) if keeps_sums else block)
        fitting = 1024 * tile["z"] // (self._pitch * (chunk * self._read_phases + kept))
        bands = ceil_div(cell_rows, max(fitting, 2 * self._halo, 1))
        parts = ceil_div(shape.sources, chunk) if self._sums_weights else 1
        if groups * parts < 4 * self.threads:  # so few that each thread's share has to be even
            step = self.threads // math.gcd(self.threads, groups * parts)
            bands = min(round_up(bands, step), max(bands, cell_rows * self._pitch // (6 * LANES)), cell_rows)
        band_rows = ceil_div(cell_rows, bands)
        split_rows = round_up(ceil_div(cell_rows, ceil_div(wanted, groups * parts)), band_rows)
        splits, part_size = ceil_div(cell_rows, split_rows), chunk
        if not self._sums_weights:
            part_size = round_up(ceil_div(shape.targets, ceil_div(self.threads, groups * splits)), block)
            parts = ceil_div(shape.targets, part_size)
        # A shifted plane is read up to a row and a strip past its end. An odd count of lines spreads the planes over
        # the sets of the cache.
        lines = ceil_div((band_rows + self._halo + 1) * self._pitch + (MOST_VECTORS + 1) * LANES, _LINE) | 1
        return {
            "task_groups": max(1, groups // wanted),
            "band_rows": band_rows,
            "splits": splits,
            "split_rows": split_rows,
            "parts": parts,
            "part_size": part_size,
            "chunk": chunk,
            "block": block,
            "term_block": terms_at_once(block),
            "plane": lines * _LINE,
            "kept": kept,
        }

    def _scratch(self, plan: dict[str, int]) -> dict[str, int]:
        sums = (self.shape.targets + plan["block"] - 1) * (plan["chunk"] * self._taps + plan["term_block"]) * LANES
        planes = {"read": plan["chunk"] * self._read_phases, "written": plan["kept"]}
        sizes = {name: 4 * count * plan["plane"] for name, count in planes.items()}
        return areas(sizes | {"sums": 4 * sums * self._sums_weights})

    def _areas(self, plan: dict[str, int]) -> dict[str, int]:
        has_parts = self._sums_weights and plan["splits"] > 1
        parts = {name: 4 * plan["splits"] * tensor.size for name, tensor in self.case.outputs.items() if has_parts}
        return areas({"scratch": self.threads * self._scratch(plan)["end"]} | parts)

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(self._plan(tile))["end"]

    def _terms(self, plan: dict[str, int]) -> dict[str, np.ndarray]:
        """Each term's shift in the scratch memory and its weight's offset, and where each chunk's phases start."""
        shape, down, across, chunk = self.shape, self.shape.down, self.shape.across, plan["chunk"]
        sources = chunk if self._sums_weights else shape.sources
        source, row, column = np.indices((sources, down.taps, across.taps)).reshape(3, -1)
        (rows, high, phase_h), (columns, wide, phase_w) = (
            np.array([(*divmod(walk.shift(t) - walk.first, walk.read_step), walk.phase(t)) for t in range(walk.taps)])[
                tap
            ].T
            for walk, tap in ((down, row), (across, column))
        )
        plane = (source % chunk * down.read_step + high) * across.read_step + wide
        apart = down.reads * self._pitch if self._in_place else plan["plane"]
        shifts = plane * apart + rows * self._pitch + columns * shape.op.batch
        tap = row * across.taps + column
        weights = tap * shape.tap_step + source * shape.source_step
        owner = source // chunk * self._phases + phase_h * across.write_step + phase_w
        # A gradient's weights lie along the sources, so it takes a cache line of those for each tap.
        order = np.lexsort((source, tap, source // _LINE if down.backward else source, owner))
        starts = np.searchsorted(owner[order], np.arange(ceil_div(sources, chunk) * self._phases + 1))
        shifts = np.pad(shifts[order], (0, plan["term_block"]), "edge")
        return {"starts": starts, "shifts": shifts, "weight_at": weights[order]}

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        shape, plan, pass_ = self.shape, self._plan(tile), self.case.pass_
        op, down, across, terms = shape.op, shape.down, shape.across, self._terms(plan)
        spaces = {name: buffers["workspace"][start:] for name, start in self._areas(plan).items()}
        scratch, mask = self._scratch(plan), buffers.get("y") if pass_ != "forward" else None

        def band(name: str, *geometry: int) -> tuple[object, ...]:
            data = buffers[name]
            return data, mask if name == "dy" else None, data.size, op.batch, self._pitch, plan["plane"], *geometry

        read, written = {"forward": ("x", "y"), "coefficient": ("x", "dy"), "gradient": ("dy", "dx")}[pass_]
        steps = "sources", "targets", "group_step", "source_step", "target_step"
        settings = record(
            SETTINGS,
            **plan,
            **terms,
            **{name: spaces.get(name, buffers.get(name)) for name in ("w", "dw", "db", "scratch")},
            **{name: getattr(shape, name) for name in steps},
            read=read_band(),
            write=None if self._sums_weights else write_band(),
            tile=direct_tile(tile["y"], self._sums_weights)(),
            source=band(
                read, down.reads, across.reads, down.read_step, across.read_step, down.first, across.first, self._halo
            ),
            target=band(written, down.writes, across.writes, down.write_step, across.write_step, 0, 0, 0),
            source_in_place=self._in_place,
            dy_in_place=self._in_place and mask is None and shape.targets % tile["y"] == 0,
            groups=op.groups,
            cell_rows=down.cells,
            taps=self._taps,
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
        tasks = ceil_div(op.groups, plan["task_groups"]) * plan["splits"] * plan["parts"]
        stages = [self.stage((weight_gradient if self._sums_weights else convolve)(), settings, tasks, terms)]
        for name in self.case.outputs.keys() & spaces.keys():
            stages.append(self.stage(*core.summing(spaces[name], buffers[name], plan["splits"])))
        return stages
