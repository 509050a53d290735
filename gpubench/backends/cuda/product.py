"""What the GPU's two product kernels share: blocks, split-K, and choosing a default tile by a rough cost.

Geometry, limits and costs are written in array arithmetic, so they take one tile or a table of them alike.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.program import MAX_ELEMENTS, Call, CudaKernel
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.cuda.turning import Turning
from gpubench.backends.product import Access, Axis, Step, View, ceil_div, round_up
from gpubench.backends.tiles import Each, TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_LEAST_SPLIT_STEPS = 4
_MOST_SPLITS = 1024


Tiles = Tile | TileTable


class Geometry(NamedTuple):
    """A tile in the product's terms. A worker is a thread, or on tensor cores a warp."""

    worker_rows: Each
    worker_columns: Each
    block_rows: Each
    block_columns: Each
    step: Each  # of depth, staged at once
    threads: Each
    stages: Each
    shared_bytes: Each
    registers: Each  # an estimate


class Blocking(NamedTuple):
    """How one tile cuts the product into blocks."""

    shape: Geometry
    resident: int  # blocks on a multiprocessor
    splits: int
    depth: int  # of one split


class ProductConstants(NamedTuple):
    """Mirrors Constants in product.cuh."""

    problems: Axis
    rows: Axis
    columns: Axis
    depth: Axis
    left: View
    right: View
    out: View
    left_access: Access
    right_access: Access
    out_access: Access
    out_size: int
    masked: bool
    bias: bool
    relu: bool
    sums: bool
    phased: bool
    worker_rows: int
    worker_columns: int
    block_rows: int
    block_columns: int
    step: int
    stages: int
    dtype: str
    out_dtype: str


class TiledProduct(CudaKernel):
    """The workspace has any turned operands, and then the splits' partial outputs."""

    first_split_adds_bias: ClassVar[bool] = False  # rather than the sum of the splits

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.widest = 16 // case.precision.operands.itemsize
        self.turning = Turning.of(case, self.widest)
        self.product = product = self.turning.product
        out = case.tensors[product.out.tensor]
        self.out_dtype = case.dtype_of(out, written=True).name
        # Where the output's rows are unaligned, the partial outputs' are padded, so that those are stored in vectors.
        is_padded = case.pass_ != "coefficient" and product.is_run(product.out, along_depth=False)
        self._pitch = round_up(product.columns.size, 4) if is_padded else 0
        self.out_size = out.size // product.columns.size * self._pitch or out.size  # of a partial output

    def add_epilogue(self, bias: bool, relu: bool) -> None:
        self.product = replace(self.product, bias="b" if bias else None, relu=relu)

    @abstractmethod
    def geometry(self, tile: Tiles) -> Geometry: ...

    @abstractmethod
    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        """For each limit on a tile, whether the tile breaks it and how to say so."""

    @abstractmethod
    def step_cost(self, shape: Geometry) -> Each:
        """What a block spends on each multiply-add, where the multiply-add itself costs 1."""

    def rows_and_columns(self, tile: Tiles) -> tuple[Each, Each]:
        """x and y in the product's order: columns are what is contiguous in the output."""
        return (tile["x"], tile["y"]) if self.case.pass_ == "coefficient" else (tile["y"], tile["x"])

    def blocks(self, shape: Geometry) -> Each:
        product = self.product
        across = ceil_div(product.columns.size, shape.block_columns)
        return product.problems.size * ceil_div(product.rows.size, shape.block_rows) * across

    def resident(self, shape: Geometry) -> Each:
        """The blocks expected to fit on one multiprocessor."""
        threads, device = round_up(shape.threads, 32), self.device
        # Each quarter of a multiprocessor has registers of its own, for whole warps.
        by_registers = 4 * (512 // round_up(np.minimum(shape.registers, 255), 8)) // (threads // 32)
        by_shared = device.shared_bytes_per_unit // (shape.shared_bytes + 1024)
        return np.clip(np.minimum(np.minimum(by_registers, by_shared), device.threads_per_unit // threads), 1, 16)

    def split(self, shape: Geometry, waves: Each) -> tuple[Each, Each]:
        """The number of splits of the depth that fills the device `waves` times, and the depth of each."""
        steps = ceil_div(self.product.depth.size, shape.step)
        wanted = waves * self.device.units * self.resident(shape) // self.blocks(shape)
        allowed = 1 if self.product.sparse_out else min(_MOST_SPLITS, MAX_ELEMENTS // self.out_size)
        most = np.minimum(steps // _LEAST_SPLIT_STEPS, allowed)
        each = ceil_div(steps, np.maximum(1, np.minimum(wanted, most)))
        return ceil_div(steps, each), each * shape.step

    def blocking(self, tile: Tile) -> Blocking:
        shape = Geometry(*map(int, self.geometry(tile)))
        return Blocking(shape, int(self.resident(shape)), *map(int, self.split(shape, tile["waves"])))

    def tile_fill(self, tile: Tile) -> float:
        shape = self.geometry(tile)
        return self.product.fill(shape.block_rows, shape.block_columns)

    def impossible(self, tile: Tile) -> str | None:
        return next((reason for is_broken, reason in self.limits(tile) if is_broken), None)

    def cost(self, tile: Tile) -> float:
        return float(self._cost(tile))

    def costs(self, tiles: TileTable) -> np.ndarray:
        with np.errstate(divide="ignore"):  # a tile that breaks one limit may have no threads when the next is tested
            possible = ~np.any([is_broken for is_broken, _ in self.limits(tiles)], axis=0)
        costs = np.full(len(tiles), np.inf)
        costs[possible] = self._cost(tiles.take(possible))
        return costs

    def _cost(self, tile: Tiles) -> Each:
        shape, waves = self.geometry(tile), tile["waves"]
        splits, depth = self.split(shape, waves)
        # More waves that split the depth no further are the same kernel over again.
        choices = np.array(self.space()["waves"])
        fewer = choices[np.maximum(np.searchsorted(choices, waves) - 1, 0)]
        repeats = (fewer < waves) & (self.split(shape, fewer)[0] == splits)
        # A multiprocessor takes its blocks in turn, and is at full speed with about eight warps to choose from.
        turns = ceil_div(self.blocks(shape) * splits, self.device.units)
        together = np.minimum(turns, self.resident(shape))
        warps = together * ceil_div(shape.threads, 32)
        idle_lanes = 32 * round_up(warps, 4) / (together * shape.threads)
        barriers = np.where(together == 1, 1.08, 1.0)  # no other block fills the wait
        work = turns * shape.block_rows * shape.block_columns * (depth * self.step_cost(shape) + self.output_cost)
        reduction = (splits > 1) * (splits + 1) * self.out_size * self.output_cost / self.device.units
        spills = np.where(shape.registers > np.minimum(255, 512 // ceil_div(shape.threads, 128)), 4, 1)
        return (work * idle_lanes * barriers * spills * (1 + 1.5 / warps) + reduction) * np.where(repeats, 4, 1)

    @property
    def output_cost(self) -> float:
        """Multiply-adds that the device does in the time it takes to move one float32 to or from memory."""
        return 24.0

    def default_space(self) -> dict[str, list[int]]:
        """The part of the space that is safe on any GPU without measuring."""
        return self.space()

    def default_tile(self, given: Tile) -> Tile:
        tiles = TileTable.of(self.default_space() | {name: [value] for name, value in given.items()})
        costs = self.costs(tiles)
        possible = np.isfinite(costs)
        if not possible.any():
            return tiles.tile(0)
        tiles = tiles.take(possible)
        # Up to 256 threads can each have every register there is, so a misjudged count cannot spill.
        return tiles.tile(np.lexsort((costs[possible], self.geometry(tiles).threads > 256))[0])

    def constants(self, shape: Geometry, splits: int, fused: bool) -> ProductConstants:
        """The core's constants for one blocking.

        With `fused`, it applies the mask and sums the right operand itself.
        """
        product, whole = self.product, splits == 1
        out, out_access = product.out.view, product.access(product.out, 4)
        if self._pitch and not whole:
            steps = {"problem": Step(inner=product.rows.size * self._pitch), "depth": Step(inner=self._pitch)}
            out, out_access = out._replace(**steps), Access(False, 4, False)  # type: ignore[arg-type]
        return ProductConstants(
            product.problems,
            product.rows,
            product.columns,
            product.depth,
            product.left.view,
            product.right.view,
            out,
            product.access(product.left, self.widest),
            product.access(product.right, self.widest),
            out_access,
            self.out_size,
            masked=fused and product.mask is not None,
            bias=(whole or self.first_split_adds_bias) and product.bias is not None,
            relu=whole and product.relu,
            sums=fused and product.sums is not None,
            phased=product.phased,
            worker_rows=shape.worker_rows,
            worker_columns=shape.worker_columns,
            block_rows=shape.block_rows,
            block_columns=shape.block_columns,
            step=shape.step,
            stages=shape.stages,
            dtype=self.case.dtype,
            out_dtype=self.out_dtype if whole else "float32",
        )

    def parts_end(self, splits: int) -> int:
        return self.turning.end + (round_up(4 * splits * self.out_size, 256) if splits > 1 else 0)

    def target(self, splits: int) -> str | int:
        """What the core writes to."""
        return self.turning.end if splits > 1 else self.product.out.tensor

    def around(self, core: Call, splits: int) -> list[Call]:
        """The core's call, after any turning and filling of its gaps, and before any sum of its splits."""
        product, turns = self.product, self.turning.calls
        rows = product.problems.inner * product.rows.size if product.bias or self._pitch else 1
        epilogue = None if self.first_split_adds_bias else product.bias, product.relu, rows
        if product.sparse_out:
            return [*turns, reduce_call(self.case, None, product.out.tensor, 0, *epilogue), core]
        if splits == 1:
            return [*turns, core]
        return [
            *turns,
            core,
            reduce_call(self.case, self.turning.end, product.out.tensor, splits, *epilogue, self._pitch),
        ]
