"""A dense layer with quantised weights in Triton: tiles and launch geometry."""

from collections.abc import Iterator

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.product import Geometry, TiledProduct, Tiles
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.tiles import Each
from gpubench.backends.triton.compiler import Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen
from gpubench.backends.triton.limits import product_limits
from gpubench.backends.triton.unpacking import FEW_ROWS, SCALES_BY_GROUP, stored_pointers, unpacking
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Dense
from gpubench.ops.quantised import FORMATS, Quantised

_GROUP_BLOCKS = 8  # of rows, that take their turn at the same weights
_WARP_UNITS, _WARP_TOKENS = 16, 64  # the least that a warp should have; and the most that it gets with mma.sync
_QUANTISED_AT_ONCE, _WIDEST_PART = 2048, 16384  # elements of a block that quantises activations: at least, and at most
# What it takes, in multiply-adds, to move a byte into a block, to unpack a weight, and for a thread to loop.
_STAGING, _UNPACKING, _LOOPING = 48, 96, 1600
_LEAST_RUN_BYTES = 64  # of a unit's weights in a step, by default, where memory is the limit
_WEIGHTS_OVER_X = 8  # in the bytes that a block reads by default, as far as its units can make them so


def quantise_call(
    matrix: Quantised, dtype: str, rows: int, x: str | int, quantised: str | int, scales: str | int
) -> Call:
    """The call that rounds rows of activations to fp8 for this matrix, with their float32 scales as [group, row]."""
    width = min(1 << (matrix.group - 1).bit_length(), _WIDEST_PART)
    block_rows = max(1, _QUANTISED_AT_ONCE // width)
    sizes = {"rows": rows, "features": matrix.features, "group": matrix.group, "parts": ceil_div(matrix.group, width)}
    constants = Specialised(Frozen(width=width, block_rows=block_rows, **sizes), (dtype, "float8_e4m3", "float32"))
    program = Program("quantise_rows", constants, 512 if width > 4 * _QUANTISED_AT_ONCE else 256)
    return Call(program, (ceil_div(rows, block_rows), matrix.groups), (x, quantised, scales, None, None))


class TritonQuantised(TritonKernel, TiledProduct):
    """A block of `warps` warps has x rows by y units, with `stages` steps of z features in flight; split-K to `waves`.

    For fp8, a launch before it quantises the activations into the workspace.
    """

    dtypes = ("float16", "bfloat16")
    weight_formats = tuple(FORMATS)
    buffer_layout = SCALES_BY_GROUP
    first_split_adds_bias = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Dense) and case.op.quantised
        self._matrix, self._tokens = case.op.quantised, case.op.rows
        self._is_fp8 = self._matrix.format.quantises_activations
        self._weight_bytes, self._x_bytes = 1 / self._matrix.format.code.per_byte, 1 if self._is_fp8 else 2

    def unsupported(self) -> str | None:
        return self._matrix.format.beyond(self.device.sm, self.case.dtype) or super().unsupported()

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [16, 32, 64, 128, 256],
            "y": [32, 64, 128, 256],
            "z": [64, 128] if self._is_fp8 else [32, 64, 128, 256],
            "warps": [4, 8],
            "stages": [2, 3, 4, 5],
            "waves": [0, 1, 2, 4],
        }

    def default_space(self) -> dict[str, list[int]]:
        space = self.space() | {"y": [64, 128, 256], "stages": [3, 4], "waves": [0, 1]}
        shortest = _LEAST_RUN_BYTES / self._weight_bytes if self._tokens <= FEW_ROWS else 0
        space["z"] = [depth for depth in space["z"] if shortest <= depth <= 128]
        if self._tokens <= min(space["x"]):
            least = min(_WEIGHTS_OVER_X * self._tokens * self._x_bytes / self._weight_bytes, max(space["y"]))
            space["y"] = [units for units in space["y"] if units >= min(least, self._matrix.units)]
        return space

    def _uses_wgmma(self, tokens: Each) -> Each:
        return (tokens > FEW_ROWS) & (90 <= self.device.sm < 120)

    def geometry(self, tile: Tiles) -> Geometry:
        """Its shared memory and registers are upper estimates. The launch takes the compiler's."""
        units, tokens, depth, threads = tile["y"], tile["x"], tile["z"], 32 * tile["warps"]
        staged = tile["stages"] * depth * (units // self._matrix.format.code.per_byte + tokens * self._x_bytes)
        shared = np.maximum(staged + units * depth // 4, np.minimum(4 * units * tokens, 2**16)) + 1024
        unpacked = units * depth // (2 * threads) * (not self._is_fp8)
        # With mma.sync a warp holds its rows too, and weights that other warps also hold.
        of_rows = np.minimum(tokens, _WARP_TOKENS) * depth * self._x_bytes // 128
        operands = np.where(
            self._uses_wgmma(tokens), unpacked + 16, unpacked * ceil_div(tokens, _WARP_TOKENS) + of_rows
        )
        registers = units * tokens // threads * (1 + self._is_fp8) + operands + 48
        return Geometry(units, tokens, units, tokens, depth, threads, tile["stages"], shared, registers)

    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        return product_limits(tile, self.geometry, self.device, 32, self._is_fp8)

    @property
    def output_cost(self) -> float:
        return (1200 if self.device.sm >= 90 else 600) / self._x_bytes

    def step_cost(self, shape: Geometry) -> Each:
        units, tokens = shape.block_rows, shape.block_columns
        is_narrow = units < _WARP_UNITS * shape.threads // 32
        unpackings = np.where(self._uses_wgmma(tokens), 1 + is_narrow, ceil_div(tokens, _WARP_TOKENS))  # of one weight
        each_weight = _STAGING * self._weight_bytes + _UNPACKING * unpackings * (not self._is_fp8)
        staging = each_weight * units + _STAGING * self._x_bytes * np.minimum(tokens, self._tokens)
        besides = (staging + _LOOPING * shape.threads / shape.step) / (units * tokens)
        return (np.where(is_narrow, 1.6, 1) + besides) * (1 + 2 / shape.stages**2)

    def _quantised_places(self, splits: int) -> tuple[int, int, int]:
        """Where the workspace has the fp8 activations and their scales, and where it ends."""
        start = self.parts_end(splits)
        scales = start + round_up(self._is_fp8 * self._tokens * self._matrix.features, 256)
        return start, scales, scales + self._is_fp8 * 4 * self._tokens * self._matrix.groups

    def workspace_bytes(self, tile: Tile) -> int:
        return self._quantised_places(self.blocking(tile).splits)[2]

    def calls(self, tile: Tile) -> list[Call]:
        case, matrix, product, (shape, _, splits, depth) = self.case, self._matrix, self.product, self.blocking(tile)
        constants = Frozen(
            weights=unpacking(matrix, shape.step, shape.block_rows, reach=splits * depth),
            tokens=self._tokens,
            block_tokens=shape.block_columns,
            group=_GROUP_BLOCKS,
            steps=depth // shape.step,
            rows=Frozen(size=matrix.units),
            bias=product.bias is not None,
            relu=product.relu and splits == 1,
            scaled=False,
        )
        x, x_scale, _ = self._quantised_places(splits)
        first = [quantise_call(matrix, case.dtype, self._tokens, "x", x, x_scale)] if self._is_fp8 else []
        activations = (x, x_scale) if self._is_fp8 else ("x", None)
        stored = (*matrix.names, None)[:3]
        kinds = "float8_e4m3" if self._is_fp8 else case.dtype, "float32", *stored_pointers(matrix, case), case.dtype
        pointers = *kinds, case.dtype if splits == 1 else "float32"
        program = Program("packed_product", Specialised(constants, pointers, shape.stages), shape.threads)
        arguments = *activations, *stored, product.bias, self.target(splits), None, None
        return [*first, *self.around(Call(program, (int(self.blocks(shape)), splits), arguments), splits)]
