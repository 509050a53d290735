"""A convolution's forward pass with the filters in the lanes: its tiles, and how it is cut into tasks.

A task transposes what a patch of the output reads to [position][channel], once, where a product would pack it for each
tap. Its sums find their inputs through a table, so a stride, a dilation or a small batch wastes no lane, and taps in
the padding are skipped. The sums are transposed back.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu.indirect_tasks import SETTINGS, STAGED, convolve, read_patch, write_patch
from gpubench.backends.cpu.indirect_tile import indirect_tile, indirect_tile_builds
from gpubench.backends.cpu.patches import Patches, Slides, reads_along, scratch_rows
from gpubench.backends.cpu.simd import LANES, REGISTERS
from gpubench.backends.cpu.tasks import CFunction, Stage, StagedKernel, areas, record
from gpubench.backends.kernel import Build
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv
from gpubench.ops.window import NO_PADDING, Slide

_LINE = 16  # floats in a cache line
# What moving one vector takes, in multiply-adds of vectors.
_READ_COST, _WRITE_COST, _PACK_COST = 12, 10, 6
_UNUSUAL = 0.05  # what each doubling or halving, away from the default, adds to a tile's cost
_MOST_SUMS = 6144 * max(LANES, 8)  # floats that a task keeps: cores with AVX-512 have the larger second cache
_MOST_AHEAD = 4096  # lines of activations to prefetch in a turn, which the second cache has to hold


@dataclass(frozen=True)
class _Plan:
    extents: tuple[int, ...]  # a patch's rows, columns and images
    parts: int  # of the strips
    chunk: int  # channels
    sums_pitch: int  # floats of scratch memory for a strip
    scratch: dict[str, int]  # where each of a thread's areas starts


def _slides(op: Conv) -> Slides:
    def plain(size: int) -> Slide:
        return Slide(size, 1, 1, 0, 0)

    if op.kernel == op.stride == (1, 1) and op.padding == NO_PADDING:  # one long row, which can be cut anywhere
        return plain(1), plain(op.input.height * op.input.width * op.batch), plain(1)
    return *op.slides, plain(op.batch)


class IndirectKernel(StagedKernel):
    """x vectors of filters by y positions in registers; at most z positions a patch; about `depth` terms a turn."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Conv) and case.pass_ == "forward"
        self.op = op = case.op
        self._slides, self._taps = _slides(op), math.prod(op.kernel)
        self._channels, self._filters = op.input.channels // op.groups, op.filters // op.groups
        self._vectors = int(ceil_div(self._filters, LANES))

    def space(self) -> dict[str, list[int]]:
        widest = self.default_tile({})["x"]
        vectors = [x for x in (widest, widest - 1) if x > 1] or [1]
        return {"x": vectors, "y": [5, 6, 8, 12], "z": [128, 256, 512, 1024], "depth": [64, 128, 256]}

    def default_tile(self, given: Tile) -> Tile:
        widest = REGISTERS // 8
        vectors = given.get("x", int(ceil_div(self._vectors, ceil_div(self._vectors, widest))))
        height = 12 if vectors == 1 else 8 if vectors < widest else 6
        # A turn's weights stay in the first cache. A large patch has the less halo, where there is any.
        size, depth = (512, 128) if self._taps > 1 else (256, 64)
        return {"x": vectors, "y": height, "z": size, "depth": depth} | given

    def cost(self, tile: Tile) -> float:
        usual = self.default_tile({"x": tile["x"]})
        spills = tile["x"] * (tile["y"] + 1) >= REGISTERS
        unusual = sum(abs(math.log2(tile[name] / usual[name])) for name in ("y", "z", "depth"))
        return (4 if spills else 1) * (1 + _UNUSUAL * unusual)

    def functions(self) -> list[CFunction]:
        return [convolve, read_patch, write_patch]

    def builds(self, tile: Tile) -> list[Build]:
        own = [build for one in {*self._strips(tile)} for build in indirect_tile_builds(one, tile["y"])]
        return [*super().builds(tile), *own]

    def compile(self, tile: Tile) -> None:
        for vectors in self._strips(tile):
            indirect_tile(vectors, tile["y"])()

    def _strips(self, tile: Tile) -> list[int]:
        """The vectors in each strip of the filters. They differ by at most one."""
        count = ceil_div(self._vectors, tile["x"])
        return [int(one) for one in np.diff(self._vectors * np.arange(count + 1) // count)]

    def _cut(self, tile: Tile) -> tuple[tuple[int, ...], int]:
        """The patch's extents and the parts of the strips with which the slowest thread should end soonest."""
        down, across, through = self._slides
        strips = len(self._strips(tile))
        choices = (
            np.unique(ceil_div(down.outputs, np.arange(1, down.outputs + 1))),
            np.arange(1, min(across.outputs, tile["z"]) + 1),
            np.unique(np.minimum([_LINE, 2 * _LINE], through.outputs)),
            np.unique(ceil_div(strips, np.arange(1, strips + 1))),
        )
        rows, columns, images, parts = np.meshgrid(*choices, indexing="ij", sparse=True)

        def lines(high: np.ndarray, wide: np.ndarray, width: int) -> np.ndarray:
            """The vectors that cover a channel of a patch. A run of memory seldom starts or ends with one."""
            runs = np.where(images < through.outputs, high * wide, np.where(wide < width, high, 1))
            length = high * wide * images // runs
            return runs * np.where(length % LANES, 1.25 * ceil_div(length, LANES), length / LANES + 0.25)

        positions, vectors = rows * columns * images, ceil_div(strips, parts) / strips * self._vectors
        each = (
            (round_up(positions, tile["y"]) + _PACK_COST) * self._taps * self._channels * vectors
            + _WRITE_COST * lines(rows, columns, across.outputs) * LANES * vectors
            + _READ_COST
            * lines(reads_along(down, rows), reads_along(across, columns), across.size)
            * round_up(self._channels, LANES)
        )
        patches = ceil_div(down.outputs, rows) * ceil_div(across.outputs, columns) * ceil_div(through.outputs, images)
        times = ceil_div(patches * parts * self.op.groups, self.threads) * each
        fits = (positions <= max(tile["z"], _LINE)) & (positions * vectors * LANES <= _MOST_SUMS)
        best = np.unravel_index(np.argmin(np.where(fits, times, np.inf)), times.shape)
        *extents, best_parts = (int(values[index]) for values, index in zip(choices, best, strict=True))
        return tuple(extents), best_parts

    def _plan(self, tile: Tile) -> _Plan:
        (extents, parts), strips = self._cut(tile), self._strips(tile)
        chunks = ceil_div(self._channels, round_up(ceil_div(tile["depth"], self._taps), LANES))
        chunk, width = round_up(ceil_div(self._channels, chunks), LANES), max(strips) * LANES
        rows = scratch_rows(self._slides, extents)
        sums_pitch = (math.prod(extents) + LANES) * width  # a transpose reads past the last position
        floats = {
            "x": rows * chunk,
            "w": self._taps * chunk * width,
            "bias": width,
            "sums": ceil_div(len(strips), parts) * sums_pitch,
            "stage": STAGED * LANES * LANES,
            "ahead": 2 * self._most_ahead(chunk, width),
        }
        scratch = areas({name: 4 * count for name, count in floats.items()})
        return _Plan(extents, parts, chunk, sums_pitch, scratch)

    def _most_ahead(self, chunk: int, width: int) -> int:
        return int(self._taps * chunk * ceil_div(width, _LINE) + _MOST_AHEAD)

    def workspace_bytes(self, tile: Tile) -> int:
        return self.threads * self._plan(tile).scratch["end"]

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        op, plan, vectors = self.op, self._plan(tile), self._strips(tile)
        patches, widths = Patches.of(self._slides, plan.extents, tile["y"], plan.chunk), LANES * np.array(vectors)
        taps = np.arange(self._taps) * self._channels * op.filters
        lines = {width: np.add.outer(taps, np.arange(0, width, _LINE)) for width in {*widths}}
        entries = [
            (indirect_tile(one // LANES, tile["y"])(), lines[one].ctypes.data, lines[one].size)
            for one in widths.tolist()
        ]
        strips = np.column_stack([np.cumsum(widths) - widths, widths, entries])
        settings = record(
            SETTINGS,
            **{name: buffers.get(name) for name in "xwby"},
            read=read_patch(),
            write=write_patch(),
            x_size=buffers["x"].size,
            x_plane=buffers["x"].size // op.input.channels,
            y_plane=buffers["y"].size // op.filters,
            channels=self._channels,
            filters=self._filters,
            groups=op.groups,
            taps=self._taps,
            patches=patches.patches,
            patch_count=len(patches.patches),
            strips=strips,
            strip_count=len(strips),
            parts=plan.parts,
            chunk=plan.chunk,
            sums_pitch=plan.sums_pitch,
            most_ahead=self._most_ahead(plan.chunk, widths.max()),
            scratch=buffers["workspace"],
            scratch_bytes=plan.scratch["end"],
            floor=0.0 if op.relu else -np.inf,
            at=plan.scratch,
        )
        return [
            self.stage(convolve(), settings, op.groups * plan.parts * len(patches.patches), (patches, strips, lines))
        ]
