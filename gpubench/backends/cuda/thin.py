"""A product with at most 16 rows or columns on the GPU: tiles and launch geometry."""

import math
from typing import NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.elementwise import widest_vector
from gpubench.backends.cuda.program import STATIC_SHARED_BYTES, Call, CudaKernel, Program
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.thin import Strides, as_thin
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_MOST_SUMS = 128
_MOST_SPLITS = 64
_LINE_BYTES = 128
_WARPS_A_UNIT = 8  # that one of a tile's `waves` stands for


class ThinConstants(NamedTuple):
    """Mirrors Constants in thin.cu."""

    dtype: str
    out_dtype: str
    few: int
    many: int
    depth: int
    thin: Strides
    wide: Strides
    out: Strides
    out_size: int
    along_depth: bool
    masked: bool
    bias: bool
    relu: bool
    owned: int  # indices of the wide side, a thread
    run: int  # steps of depth that a thread takes at once
    slices: int
    chunk: int
    by_index: bool  # the thin operand is contiguous along its index, not its depth
    thin_vector: int


class ThinKernel(CudaKernel):
    """A thread sums x indices of the wide side. A block of z threads has y slices of the depth.

    It stages `depth` steps of the thin operand at a time. Blocks split the depth to fill the device `waves` times.
    """

    is_generic = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        shape = as_thin(case)
        assert shape is not None
        self.shape, self._itemsize = shape, case.precision.operands.itemsize
        self._vector = widest_vector(case, shape.depth if shape.along_depth else shape.many)

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 4, 8] if self.shape.along_depth else sorted({self._vector, min(self._vector, 4)}),
            "y": [1, 2, 4, 8, 16, 32],
            "z": [128, 256],
            "depth": [128, 256, 512],
            "waves": [0, 1, 2, 4],
        }

    @property
    def _run(self) -> int:
        return self._vector if self.shape.along_depth else 4

    @staticmethod
    def _extent(tile: Tile) -> int:
        return tile["z"] // tile["y"] * tile["x"]

    def impossible(self, tile: Tile) -> str | None:
        few, extent = self.shape.few, self._extent(tile)
        if tile["z"] % tile["y"] or tile["z"] > 1024 or tile["depth"] % (tile["y"] * max(self._run, 8)):
            return "y must divide z, which is at most 1024, and depth must be a multiple of 8 times y"
        if not self.shape.along_depth and self._vector % tile["x"]:
            return f"x must divide {self._vector}, the elements that are aligned"
        if few * tile["x"] > _MOST_SUMS:
            return f"a thread would have more than {_MOST_SUMS} sums"
        if 4 * (few * max(tile["depth"] + 4, extent + 1) + tile["y"] * (extent + 1)) > STATIC_SHARED_BYTES:
            return f"it needs more shared memory than the {STATIC_SHARED_BYTES:,} bytes of a block"
        return None

    def _blocks(self, tile: Tile) -> int:
        return int(self.shape.problems * ceil_div(self.shape.many, self._extent(tile)))

    def _split(self, tile: Tile) -> tuple[int, int]:
        """The number of splits of the depth, and the depth of each."""
        wanted = tile["waves"] * self.device.units * _WARPS_A_UNIT * 32 // (self._blocks(tile) * tile["z"])
        chunks = ceil_div(self.shape.depth, tile["depth"])
        each = ceil_div(chunks, max(1, min(wanted, _MOST_SPLITS)))
        return ceil_div(chunks, each), each * tile["depth"]

    def cost(self, tile: Tile) -> float:
        """Bytes that a multiprocessor moves, with what else a block does counted as bytes too."""
        shape, extent, (splits, depth) = self.shape, self._extent(tile), self._split(tile)
        depth = min(depth, round_up(shape.depth, tile["y"] * self._run))
        contiguous = (tile["y"] * self._run if shape.along_depth else min(extent, 32 * tile["x"])) * self._itemsize
        streamed = extent * depth * self._itemsize * (1 + 0.1 * max(0, _LINE_BYTES / contiguous - 1))
        shared_loads = shape.few * depth * extent / tile["x"] / 8
        each = (
            streamed + shape.few * (2 * depth * self._itemsize + extent * (tile["y"] + 8 * (splits > 1))) + shared_loads
        )
        blocks, sums = ceil_div(self._blocks(tile) * splits, self.device.units), shape.few * tile["x"]
        resident = max(1, 65536 // (tile["z"] * (sums + 2 * tile["x"] * self._run + 40)))
        # Memory runs at full speed once a multiprocessor has some tens of kilobytes under way.
        under_way = min(blocks, resident) * tile["z"] * tile["x"] * self._run * self._itemsize
        repeats = tile["waves"] > 0 and self._split(tile | {"waves": tile["waves"] // 2})[0] == splits
        return float(blocks * each * (1 + 4096 / under_way) * (1 + 16 / tile["depth"]) * (4 if repeats else 1))

    def workspace_bytes(self, tile: Tile) -> int:
        splits = self._split(tile)[0]
        return 4 * splits * self.case.tensors[self.shape.out].size * (splits > 1)

    def calls(self, tile: Tile) -> list[Call]:
        shape, (splits, depth), out = self.shape, self._split(tile), self.case.tensors[self.shape.out]
        by_index, whole = shape.thin_strides.depth != 1, splits == 1
        constants = ThinConstants(
            self.case.dtype,
            self.case.dtype_of(out).name if whole else "float32",
            *(shape.few, shape.many, shape.depth, shape.thin_strides, shape.wide_strides, shape.out_strides),
            out_size=out.size,
            along_depth=shape.along_depth,
            masked=shape.mask is not None,
            bias=whole and shape.bias is not None,
            relu=whole and shape.relu,
            owned=tile["x"],
            run=self._run,
            slices=tile["y"],
            chunk=tile["depth"],
            by_index=by_index,
            thin_vector=math.gcd(widest_vector(self.case, shape.few if by_index else shape.depth), tile["depth"]),
        )
        arguments = shape.thin, shape.mask, shape.wide, shape.bias, shape.out if whole else 0, np.uint32(depth)
        core = Call(Program("thin", constants, tile["z"]), (self._blocks(tile), splits), arguments)
        rows = shape.many if shape.bias else 1
        return [core] if whole else [core, reduce_call(self.case, 0, shape.out, splits, shape.bias, shape.relu, rows)]
