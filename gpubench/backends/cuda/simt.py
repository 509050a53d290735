"""Conv, dense and matmul in float32 on the GPU's ordinary arithmetic units."""

from collections.abc import Iterator

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.product import Geometry, TiledProduct, Tiles
from gpubench.backends.cuda.program import STATIC_SHARED_BYTES, Call, Program
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.product import Access, ceil_div, round_up
from gpubench.backends.tiles import Each
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_MOST_SUMS = 192
_MOST_STAGED = 64


def pitch(extent: Each, along_depth: bool) -> Each:
    """Floats between steps of depth in shared memory. An odd multiple of 4 spreads a transpose over the banks."""
    return round_up(extent, 8) + 4 if along_depth else round_up(extent, 4)


def staged_vector(access: Access, extent: Each) -> Each:
    """The floats that a thread loads at once."""
    return access.vector if access.along_depth else np.gcd(access.vector, extent)


class SimtProduct(TiledProduct):
    """x by y sums a thread; z rows and `lanes` threads across in a block; `depth` a step; split-K to `waves`."""

    follows_suite = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self._accesses = self.product.access(self.product.left, 4), self.product.access(self.product.right, 4)

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 4, 6, 8, 12, 16],
            "y": [1, 2, 4, 6, 8, 12, 16],
            "z": [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256],
            "lanes": [4, 8, 12, 16, 24, 32, 64, 128],
            "depth": [8, 16, 32],
            "waves": [0, 1, 2, 4],
        }

    def default_space(self) -> dict[str, list[int]]:
        return self.space() | {"x": [1, 2, 4, 8], "y": [1, 2, 4, 8], "depth": [8]}

    def geometry(self, tile: Tiles) -> Geometry:
        rows, columns = self.rows_and_columns(tile)
        extents, depth = (tile["z"], tile["lanes"] * columns), tile["depth"]
        threads = tile["lanes"] * (tile["z"] // rows)
        shared = staging = 0
        for access, extent, copies in zip(self._accesses, extents, (1, 1 + bool(self.product.mask)), strict=True):
            vector = staged_vector(access, extent)
            shared += 8 * depth * pitch(extent, access.along_depth)
            staging += ceil_div(extent * depth, vector * threads) * (vector * copies + 1)
        registers = rows * columns + rows + columns + staging + 30
        return Geometry(rows, columns, *extents, depth, threads, 2, shared, registers)

    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        rows, columns = self.rows_and_columns(tile)
        yield tile["z"] % rows != 0, f"z must be a multiple of {'x' if self.case.pass_ == 'coefficient' else 'y'}"
        yield tile["depth"] % 8 != 0, "depth must be a multiple of 8"
        yield rows * columns > _MOST_SUMS, f"x times y is over {_MOST_SUMS}, more than a thread's registers hold"
        threads = tile["lanes"] * tile["z"] // rows
        yield (
            (threads > 1024) | (threads * (rows * columns + rows + columns + 16) > 65536),
            "a block of so many such threads is more than a multiprocessor holds",
        )
        yield (
            (tile["z"] + tile["lanes"] * columns) * tile["depth"] > _MOST_STAGED * threads,
            f"each thread would stage more than {_MOST_STAGED} floats a step",
        )
        yield (
            self.geometry(tile).shared_bytes > STATIC_SHARED_BYTES,
            f"it needs more shared memory than the {STATIC_SHARED_BYTES:,} bytes of a block",
        )

    def step_cost(self, shape: Geometry) -> Each:
        rows, columns = shape.worker_rows, shape.worker_columns
        # A shared load takes several issue slots' worth of bandwidth, and at most four floats.
        shared = 4 * sum(count // np.gcd(count, 4) for count in (rows, columns)) / (rows * columns)
        extents = shape.block_rows, shape.block_columns
        staging = sum(
            (4 + 16 / staged_vector(access, extent)) * np.maximum(extent, shape.threads * access.vector / shape.step)
            for access, extent in zip(self._accesses, extents, strict=True)
        )
        # Warps are eight threads by four where the block allows it, which halves their shared loads.
        squarish = (shape.block_columns // columns % 8 == 0) & (shape.block_rows // rows % 4 == 0)
        barrier = 16 / (shape.step * rows * columns)
        return 1 + shared * np.where(squarish, 1, 1.3) + staging / (extents[0] * extents[1]) + barrier

    def workspace_bytes(self, tile: Tile) -> int:
        splits = self.blocking(tile).splits
        sums = 4 * splits * self.case.tensors[self.product.sums].size if self.product.sums and splits > 1 else 0
        return self.parts_end(splits) + sums

    def calls(self, tile: Tile) -> list[Call]:
        product, (shape, resident, splits, depth) = self.product, self.blocking(tile)
        program = Program("simt", self.constants(shape, splits, fused=True), shape.threads, resident)
        sums = self.parts_end(splits) if splits > 1 else product.sums
        operands = [self.turning.argument(side.tensor) for side in (product.left, product.right)]
        arguments = *operands, product.mask, product.bias, self.target(splits), sums, np.uint32(depth)
        calls = self.around(Call(program, (self.blocks(shape), splits), arguments), splits)
        if product.sums and splits > 1:
            calls.append(reduce_call(self.case, self.parts_end(splits), product.sums, splits))
        return calls
