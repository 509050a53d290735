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
from gpubench.backends.triton.unpacking import FP8_MOST_STEP, FP8_SM, SCALES_BY_GROUP, stored_pointers, unpacking
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Dense
from gpubench.ops.quantised import FORMATS, Quantised

_GROUP_BLOCKS = 8  # of rows, that take their turn at the same weights
_WGMMA_UNITS = 16  # a warp's, in a block that Hopper multiplies at full speed
_QUANTISED_AT_ONCE, _WIDEST_PART = 2048, 16384  # elements of a block that quantises activations: at least, and at most
# In multiply-adds of the same time: moving a byte from the L2 cache into a block, and unpacking a weight.
_STAGING, _UNPACKING = 32, 48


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


def lacks_fp8(matrix: Quantised, device: DeviceInfo) -> str | None:
    if matrix.format.quantises_activations and device.sm < FP8_SM:
        return f"{matrix.format.name} weights need sm_{FP8_SM} or later; this GPU is {device.architecture}"
    return None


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
        if self.case.dtype in ("float32", "tf32"):
            return f"{self._matrix.format.name} weights take 16-bit activations on a GPU; add --dtype bfloat16"
        return lacks_fp8(self._matrix, self.device) or super().unsupported()

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [16, 32, 64, 128, 256],
            "y": [32, 64, 128, 256],
            "z": [64, 128] if self._is_fp8 else [64, 128, 256],
            "warps": [4, 8],
            "stages": [2, 3, 4, 5],
            "waves": [0, 1, 2, 4],
        }

    def default_space(self) -> dict[str, list[int]]:
        return self.space() | {"y": [64, 128, 256], "z": [64, 128], "stages": [3, 4], "waves": [0, 1]}

    def geometry(self, tile: Tiles) -> Geometry:
        """Its shared memory and registers are upper estimates. The launch takes the compiler's."""
        units, tokens, depth, threads = tile["y"], tile["x"], tile["z"], 32 * tile["warps"]
        staged = tile["stages"] * depth * (units // self._matrix.format.code.per_byte + tokens * self._x_bytes)
        shared = np.maximum(staged + units * depth // 4, np.minimum(4 * units * tokens, 2**16)) + 1024
        operands = (units * (not self._is_fp8) + 2 * tokens * (self.device.sm < 90)) * depth // (2 * threads)
        registers = units * tokens // threads * (1 + self._is_fp8) + 3 * operands // 2 + 40
        return Geometry(units, tokens, units, tokens, depth, threads, tile["stages"], shared, registers)

    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        for name, least in (("x", 16), ("y", 16), ("z", 32), ("warps", 1)):
            yield (
                (tile[name] & (tile[name] - 1) != 0) | (tile[name] < least),
                f"{name} must be a power of two, from {least}",
            )
        yield self._is_fp8 & (tile["z"] > FP8_MOST_STEP), "an fp8 sum has to move to float32 every 128 terms"
        shape = self.geometry(tile)
        sums = shape.block_rows * shape.block_columns * (1 + self._is_fp8)
        yield sums > 192 * shape.threads, "it has more sums than a thread's registers hold"
        yield (
            shape.shared_bytes > self.device.shared_bytes_per_block,
            f"it may need more shared memory than the {self.device.shared_bytes_per_block:,} bytes of a block",
        )

    @property
    def output_cost(self) -> float:
        return (1200 if self.device.sm >= 90 else 600) / self._x_bytes

    def step_cost(self, shape: Geometry) -> Each:
        units, tokens = shape.block_rows, shape.block_columns
        is_narrow = units < _WGMMA_UNITS * shape.threads // 32  # so that several warps unpack the same weights
        each_weight = _STAGING * self._weight_bytes + _UNPACKING * (not self._is_fp8) * (1 + is_narrow)
        staging = each_weight * units + _STAGING * self._x_bytes * np.minimum(tokens, self._tokens)
        waits = 2 / shape.stages**2 + 2 / (shape.step * self._weight_bytes)
        return (np.where(is_narrow, 1.6, 1) + staging / (units * tokens)) * (1 + waits)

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
