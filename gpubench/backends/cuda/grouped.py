"""Depthwise and small-group convolutions on the GPU: tiles and launch geometry."""

import math
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.elementwise import widest_vector
from gpubench.backends.cuda.program import STATIC_SHARED_BYTES, Call, CudaKernel, Program
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.grouped import Grouped, Walk
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_SECTOR_BYTES = 32
_MOST_UNEVEN_IMAGES = 48  # a batch that is no multiple of a sector is taken whole up to this size
_MOST_SUMS = 64
# What a multiprocessor moves and issues in a cycle, and a block's wait for its first loads. They only rank tiles.
_BYTES_A_CYCLE, _LANES_A_CYCLE, _LATENCY_CYCLES = 6, 64, 1200
_FAIR_WASTE = 1.3


class GroupedConstants(NamedTuple):
    """Mirrors Constants in grouped.cu."""

    dtype: str
    down: Walk
    across: Walk
    batch: int
    groups: int
    sources: int
    targets: int
    tap_step: int
    source_step: int
    target_step: int
    group_step: int
    coefficient: bool
    masked: bool
    bias: bool  # added, or in a coefficient pass summed
    relu: bool
    cells: int  # rows of them a thread
    rows: int  # of cells, a block
    columns: int
    images: int
    lanes: int
    fetched: int  # images that a thread loads at once
    vector: int  # and that it sums at once
    flat: bool  # the block has whole rows of a batch too small or odd for vectors, so it loads and stores along them

    @property
    def patch(self) -> tuple[int, int]:
        """The rows and columns of a source that a block reads."""
        down, across = self.down, self.across
        return (self.rows - 1) * down.read_step + down.span, (self.columns - 1) * across.read_step + across.span

    @property
    def parts(self) -> tuple[int, int, int]:
        """The blocks down a group, across it and along its images."""
        sizes = (self.down.cells, self.rows), (self.across.cells, self.columns), (self.batch, self.images)
        down, across, images = (ceil_div(*pair) for pair in sizes)
        return down, across, images

    @property
    def weights(self) -> int:
        """Of one group."""
        return self.sources * self.targets * self.down.taps * self.across.taps


class GroupedKernel(CudaKernel):
    """A block of z threads has y rows of cells, and `images` images, of some groups. Each group has `lanes` threads.

    A thread sums x cells of a column at once.
    """

    is_generic = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.shape, self._itemsize = Grouped.of(case), case.precision.operands.itemsize
        op = self.shape.op
        self._useful_flops, self._bytes = max(op.useful_flops(case.pass_), 1), case.bytes
        self._has_bias, self._relu = op.bias and case.pass_ != "gradient", op.relu and case.pass_ == "forward"

    def add_epilogue(self, bias: bool, relu: bool) -> None:
        self._has_bias, self._relu = bias, relu

    def space(self) -> dict[str, list[int]]:
        batch, sector, cells = self.shape.op.batch, _SECTOR_BYTES // self._itemsize, self.shape.down.cells
        is_whole = batch % sector and batch <= _MOST_UNEVEN_IMAGES
        sides = [1, 2, 4, 8, 16, 32]
        return {
            "x": [x for x in (1, 2, 4, 7) if x <= cells],
            "y": [y for y in sides if y < 2 * max(cells, self.shape.across.cells)],
            "z": [64, 128, 256],
            "lanes": [2, 4, 8, 16, 32, 64, 128, 256],
            "images": [batch] if is_whole else [n for n in (sector, 2 * sector, 4 * sector) if n <= batch],
        }

    def _constants(self, tile: Tile) -> GroupedConstants:
        shape, op, images = self.shape, self.shape.op, tile["images"]
        fetched = widest_vector(self.case, math.gcd(op.batch, images))
        # With few images a row is short, so a block takes more of it.
        columns = tile["y"] * max(
            1, (4 if images == op.batch and images % 2 else 1) * _SECTOR_BYTES // (self._itemsize * images)
        )
        return GroupedConstants(
            self.case.dtype,
            shape.down,
            shape.across,
            op.batch,
            op.groups,
            shape.sources,
            shape.targets,
            shape.tap_step,
            shape.source_step,
            shape.target_step,
            shape.group_step,
            coefficient=self.case.pass_ == "coefficient",
            masked=op.relu and self.case.pass_ != "forward",
            bias=self._has_bias,
            relu=self._relu,
            cells=tile["x"],
            rows=round_up(_even_part(shape.down.cells, tile["y"]), tile["x"]),
            columns=_even_part(shape.across.cells, columns),
            images=images,
            lanes=tile["lanes"],
            fetched=fetched,
            vector=min(fetched, 4),
            # Single floats already fill a warp's request.
            flat=fetched * self._itemsize < 4 and images == op.batch and columns >= shape.across.cells,
        )

    @staticmethod
    def _shared_bytes(c: GroupedConstants, threads: int) -> int:
        band = c.flat * c.targets * c.rows * c.down.write_step * c.across.writes * c.batch
        return 4 * (threads // c.lanes * (c.sources * math.prod(c.patch) * c.images + band + c.weights) + 48)

    def impossible(self, tile: Tile) -> str | None:
        if tile["lanes"].bit_count() != 1 or tile["z"] % max(tile["lanes"], 32) or tile["z"] > 1024:
            return "lanes must be a power of two, and z a multiple of it and of 32, up to 1024"
        c = self._constants(tile)
        if c.cells * c.down.write_step * c.across.write_step * c.vector > _MOST_SUMS:
            return f"a thread would have more than {_MOST_SUMS} sums"
        if self._shared_bytes(c, tile["z"]) > STATIC_SHARED_BYTES:
            return f"it needs more shared memory than the {STATIC_SHARED_BYTES:,} bytes of a block"
        return None

    def _blocks(self, c: GroupedConstants, threads: int) -> int:
        return int(ceil_div(c.groups, threads // c.lanes) * math.prod(c.parts))

    def _waste(self, c: GroupedConstants, threads: int) -> tuple[float, float]:
        """Estimates of a tile's arithmetic and of its traffic, each over the least possible."""
        groups, (height, width), blocks = threads // c.lanes, c.patch, self._blocks(c, threads)
        cells, size = c.rows * c.columns * c.images, self._itemsize
        # The lanes of a coefficient pass add up each sum in a butterfly, and then across their warps.
        additions = c.coefficient * c.lanes * (min(c.lanes, 32).bit_length() - 1 + max(c.lanes // 32 - 1, 0))
        flops = blocks * groups * c.weights * (2 * cells + additions)
        read = min(height, c.down.reads) * min(width, c.across.reads) * c.images * c.sources
        written = (
            min(c.rows * c.down.write_step, c.down.writes) * c.columns * c.across.write_step * c.images * c.targets
        )
        # A warp's request for single elements is unaligned, and so takes a sector more than it needs.
        ragged = 1 + (c.fetched * size < _SECTOR_BYTES // 4 and not c.flat) / (c.fetched * size)
        sectors = c.weights // c.targets * (1 + groups * c.targets * (4 if c.coefficient else size) / _SECTOR_BYTES)
        moved = groups * (read + written) * size * ragged * (1 + c.masked / 2)
        moved += sectors * _SECTOR_BYTES * (2 if c.coefficient and math.prod(c.parts) > 1 else 1)
        return flops / self._useful_flops, blocks * moved / self._bytes

    def cost(self, tile: Tile) -> float:
        c, threads, device = self._constants(tile), tile["z"], self.device
        (work, traffic), taps = self._waste(c, threads), c.down.taps * c.across.taps
        turns = ceil_div(c.rows * c.columns * c.images // (c.cells * c.vector), c.lanes) * c.sources * c.targets
        shared_loads = ((c.cells - 1) * c.down.read_step + c.down.span) * c.across.taps
        issued = threads * turns * (c.vector * (c.cells * taps + shared_loads) + 30)
        issued += 16 * threads // c.lanes * c.sources * math.prod(c.patch) * c.images // c.fetched
        issued += c.coefficient * threads * c.weights * (4 * c.lanes.bit_length() + 20 * (c.lanes > 32))
        blocks = self._blocks(c, threads)
        by_shared = device.shared_bytes_per_unit // (self._shared_bytes(c, threads) + 1024)
        together = max(1, min(ceil_div(blocks, device.units), by_shared, device.threads_per_unit // threads, 16))
        each = traffic * self._bytes / blocks / _BYTES_A_CYCLE + issued / _LANES_A_CYCLE + _LATENCY_CYCLES / together
        # The guess at cycles is rough, and waste is certain, so a wasteful tile has to look far better to come first.
        doubt = (max(work / _FAIR_WASTE, 1) * max(traffic / _FAIR_WASTE, 1)) ** 8
        return float(ceil_div(blocks, device.units) * each * (1 + 32 / (together * threads)) * doubt)

    def _partial_starts(self, c: GroupedConstants) -> dict[str, int]:
        """Where each block's share of dw and db goes, if a group has several blocks."""
        splits, starts, end = math.prod(c.parts), {}, 0
        for name, tensor in self.case.outputs.items() if c.coefficient and splits > 1 else ():
            starts[name], end = end, end + round_up(4 * splits * tensor.size, 256)
        return starts | {"end": end}

    def workspace_bytes(self, tile: Tile) -> int:
        return self._partial_starts(self._constants(tile))["end"]

    def calls(self, tile: Tile) -> list[Call]:
        c, starts = self._constants(tile), self._partial_starts(self._constants(tile))
        mask, bias = "y" if c.masked else None, "b" if c.bias else None
        arguments: list[str | int | None] = ["x", None, "w", bias, "y", None, None]
        if c.coefficient:
            arguments = [
                "x",
                mask,
                "dy",
                None,
                None,
                starts.get("dw", "dw"),
                starts.get("db", "db") if c.bias else None,
            ]
        elif c.down.backward:
            arguments = ["dy", mask, "w", bias, "dx", None, None]
        splits = math.prod(c.parts)
        return [
            Call(Program("grouped", c, tile["z"]), (self._blocks(c, tile["z"]),), arguments),
            *(reduce_call(self.case, starts[name], name, splits) for name in self.case.outputs if name in starts),
        ]


def _even_part(total: int, most: int) -> int:
    return int(ceil_div(total, ceil_div(total, most)))


def fits_a_block(case: Case) -> bool:
    """Whether the smallest tile's patch fits shared memory, which a wide window over many images may not."""
    kernel = GroupedKernel(case, DeviceInfo(kind="cuda", name=""))
    return not kernel.impossible({name: min(values) for name, values in kernel.space().items()} | {"lanes": 64})
