"""Conv, dense and matmul in tf32, float16 and bfloat16 on tensor cores: tiles and launch geometry."""

from collections.abc import Iterator

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.masking import Masking
from gpubench.backends.cuda.product import Geometry, TiledProduct, Tiles
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div
from gpubench.backends.tiles import Each
from gpubench.devices import DeviceInfo
from gpubench.ops import DTYPES, Case

FRAGMENT = 16


class TensorProduct(TiledProduct):
    """x by y fragments of 16 a warp; z rows and `warps` warps across in a block; `stages` of `depth` in flight."""

    dtypes = ("tf32", "float16", "bfloat16")

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self._element = DTYPES[case.dtype].storage.itemsize
        self._accesses = [self.product.access(side, self.widest) for side in (self.product.left, self.product.right)]

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 3, 4, 5, 6],
            "y": [1, 2, 3, 4, 5, 6],
            "z": [16, 32, 48, 64, 96, 128, 160, 192, 256],
            "warps": [1, 2, 3, 4, 8],
            "depth": [4 * self.widest, 8 * self.widest],
            "stages": [2, 3, 4, 5],
            "waves": [0, 1, 2, 4],
        }

    def default_space(self) -> dict[str, list[int]]:
        patches = {"x": [1, 2, 3, 4], "y": [1, 2, 3, 4]}
        return self.space() | patches | {"depth": [4 * self.widest], "stages": [3], "waves": [0, 1]}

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
            (16 + 16 * self.widest / access.vector) * extent
            for access, extent in zip(self._accesses, extents, strict=True)
        )
        return 1 + shared + staging / (extents[0] * extents[1]) + 0.15 * (shape.stages == 2)

    def workspace_bytes(self, tile: Tile) -> int:
        return Masking.of(self, self.blocking(tile).splits).end

    def calls(self, tile: Tile) -> list[Call]:
        product, (shape, resident, splits, depth) = self.product, self.blocking(tile)
        program = Program(
            "tensor", self.constants(shape, splits, fused=False), shape.threads, resident, shape.shared_bytes
        )
        masking, left = Masking.of(self, splits), self.turning.argument(product.left.tensor)
        arguments = left, masking.right, product.bias, self.target(splits), np.uint32(depth)
        return [*masking.calls, *self.around(Call(program, (self.blocks(shape), splits), arguments), splits)]
