"""Conv, dense and matmul in tf32, float16 and bfloat16 on tensor cores: tiles and launch geometry."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.product import Geometry, TiledProduct, Tiles
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.tiles import Each
from gpubench.devices import DeviceInfo
from gpubench.ops import DTYPES, Case

FRAGMENT = 16
_MASK_THREADS = 256
_MASK_LOADS = 8  # a thread


class MaskConstants(NamedTuple):
    dtype: str
    vector: int
    masked: bool
    sums: bool


class TensorProduct(TiledProduct):
    """x by y fragments of 16 a warp; z rows and `warps` warps across in a block; `stages` of `depth` in flight."""

    dtypes = ("tf32", "float16", "bfloat16")

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self._element = DTYPES[case.dtype].storage.itemsize
        self._widest = 16 // self._element
        self._accesses = [self.product.access(side, self._widest) for side in (self.product.left, self.product.right)]

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 3, 4, 5, 6],
            "y": [1, 2, 3, 4, 5, 6],
            "z": [16, 32, 48, 64, 96, 128, 160, 192, 256],
            "warps": [1, 2, 3, 4, 8],
            "depth": [4 * self._widest, 8 * self._widest],
            "stages": [2, 3, 4, 5],
            "waves": [0, 1, 2, 4],
        }

    def default_space(self) -> dict[str, list[int]]:
        patches = {"x": [1, 2, 3, 4], "y": [1, 2, 3, 4]}
        return self.space() | patches | {"depth": [4 * self._widest], "stages": [3], "waves": [0, 1]}

    def geometry(self, tile: Tiles) -> Geometry:
        rows, columns = (FRAGMENT * count for count in self.rows_and_columns(tile))
        extents, depth = (tile["z"], tile["warps"] * columns), tile["depth"]
        threads = 32 * tile["warps"] * (tile["z"] // rows)
        stage = copies = 0
        for access, extent in zip(self._accesses, extents, strict=True):
            stage += depth * (extent if access.along_depth else extent + 8) * self._element
            copies += ceil_div(extent * depth, access.vector * threads)
        registers = rows * columns // 32 + (rows + columns) // 2 + 2 * copies + 24
        return Geometry(rows, columns, *extents, depth, threads, tile["stages"], stage * tile["stages"], registers)

    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        rows, columns = self.rows_and_columns(tile)
        yield tile["z"] % (FRAGMENT * rows) != 0, f"z must be a multiple of a warp's rows, {FRAGMENT} a fragment"
        yield (
            ~np.isin(tile["depth"], self.space()["depth"]) | (tile["stages"] < 2),
            "depth must be 64 or 128 bytes, in at least 2 stages",
        )
        shape = self.geometry(tile)
        yield (
            (rows * columns > 24) | (shape.threads > 1024) | (shape.threads * (8 * rows * columns + 48) > 65536),
            "it needs more registers than a thread or a multiprocessor has",
        )
        yield (
            shape.shared_bytes > self.device.shared_bytes_per_block,
            f"it needs more shared memory than the {self.device.shared_bytes_per_block:,} bytes of a block",
        )

    @property
    def output_cost(self) -> float:
        return 600 / self._element

    def step_cost(self, shape: Geometry) -> Each:
        extents = shape.block_rows, shape.block_columns
        shared = 12 / shape.worker_rows + 12 / shape.worker_columns
        staging = sum(
            (16 + 16 * self._widest / access.vector) * extent
            for access, extent in zip(self._accesses, extents, strict=True)
        )
        return 1 + shared + staging / (extents[0] * extents[1]) + 0.15 * (shape.stages == 2)

    def _mask_pass(self, splits: int) -> tuple[list[Call], int]:
        """cp.async cannot mask or sum what it copies, so an earlier pass does. Also gives the workspace's end."""
        product, start = self.product, self.parts_bytes(splits)
        if not (product.mask or product.sums):
            return [], start
        dy = self.case.tensors[product.right.tensor]
        rows = self.case.tensors[product.sums].size if product.sums else 1
        length = dy.size // rows
        vector = min(self._widest, length & -length)
        threads = min(_MASK_THREADS, round_up(ceil_div(length, vector), 32))
        chunks = ceil_div(length, vector * threads * _MASK_LOADS)
        partial = start + (round_up(dy.size * self._element, 256) if product.mask else 0)
        constants = MaskConstants(self.case.dtype, vector, product.mask is not None, product.sums is not None)
        sums = partial if chunks > 1 else product.sums
        arguments = (product.right.tensor, product.mask, start, sums, np.uint32(rows), np.uint32(length))
        calls = [Call(Program("mask", constants, threads), (rows * chunks,), arguments)]
        if product.sums and chunks > 1:
            calls.append(self.reduce(partial, product.sums, chunks))
        return calls, partial + 4 * rows * chunks

    def workspace_bytes(self, tile: Tile) -> int:
        return self._mask_pass(self.blocking(tile).splits)[1]

    def calls(self, tile: Tile) -> list[Call]:
        product, (shape, resident, splits, depth) = self.product, self.blocking(tile)
        constants = self.constants(shape, splits, self._widest, fused=False)
        program = Program("tensor", constants, shape.threads, resident, shape.shared_bytes)
        right = self.parts_bytes(splits) if product.mask else product.right.tensor
        arguments = (
            product.left.tensor,
            right,
            product.bias,
            0 if splits > 1 else product.out.tensor,
            np.uint32(depth),
        )
        core = Call(program, (self.blocks(shape), splits), arguments)
        return [*self._mask_pass(splits)[0], *self.around(core, splits)]
