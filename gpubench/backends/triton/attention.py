"""Fused attention in Triton: tiles and launch geometry."""

from gpubench.backends import Tile
from gpubench.backends.cuda.attention import FusedAttention
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.triton.compiler import TENSOR_MEMORY_COLUMNS, Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen

_SPARE_REGISTERS = 56  # for addresses and the softmax's state
_HAS_TENSOR_MEMORY = range(100, 120)  # by sm
_LANES = 128  # of tensor memory. A block with under half as many rows does not use it


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class TritonAttention(TritonKernel, FusedAttention):
    """A block of `warps` warps has x rows, which meet y others at a time, with `stages` of those in flight.

    With few queries, a forward pass splits the keys until the device is filled `waves` times.
    """

    dtypes = ("tf32", "float16", "bfloat16")

    @property
    def _padded(self) -> int:
        return _power_of_two(max(self.op.head_size, 16))

    def smallest_tile(self) -> Tile:
        return {"x": 16, "y": 16, "warps": 4, "stages": 1}

    def rows_a_block(self, tile: Tile) -> int:
        return tile["x"]

    def warps(self, tile: Tile) -> int:
        return tile["warps"]

    def space(self) -> dict[str, list[int]]:
        return {"x": [16, 32, 64, 128], "y": [16, 32, 64, 128], "warps": [4, 8], "stages": [1, 2, 3]} | self.waves()

    def _shared_bytes(self, tile: Tile) -> int:
        """An upper estimate. In tf32 an operand that is multiplied transposed is copied once more."""
        size = self.case.precision.operands.itemsize
        own, crossed = (1, size // 4) if self.is_forward else (2, size // 4 * 2)
        shares = tile["x"] * tile["y"] * (self.device.sm >= 100 or tile["x"] < 16 * tile["warps"]) * own
        return ((own * tile["x"] + (2 * tile["stages"] + crossed) * tile["y"]) * self._padded + shares) * size + 2048

    def _tensor_columns(self, tile: Tile) -> int:
        """A lower estimate: the sums and the scores, of which a backward pass has two each."""
        if self.device.sm not in _HAS_TENSOR_MEMORY or 2 * tile["x"] < _LANES:
            return 0
        return (1 if self.is_forward else 2) * (self._padded + tile["y"]) * tile["x"] // _LANES

    def impossible(self, tile: Tile) -> str | None:
        if (
            any(tile[name] != _power_of_two(tile[name]) for name in ("x", "y", "warps"))
            or min(tile["x"], tile["y"]) < 16
        ):
            return "x, y and warps must be powers of two, and x and y at least 16"
        if (columns := self._tensor_columns(tile)) > TENSOR_MEMORY_COLUMNS:
            return f"it needs at least {columns} columns of tensor memory, and a block has {TENSOR_MEMORY_COLUMNS}"
        needed, limit = self._shared_bytes(tile), self.device.shared_bytes_per_block
        return f"it may need {needed:,} bytes of shared memory, and a block has {limit:,}" if needed > limit else None

    def cost(self, tile: Tile) -> float:
        rows, met, warps, splits, size = (
            tile["x"],
            tile["y"],
            tile["warps"],
            self.splits(tile),
            self.case.precision.operands.itemsize,
        )
        held = self._padded + met * (1 + size / 4) if self.is_forward else 2 * self._padded + met * (2 + size / 2)
        # Before Hopper the block's own operands stay in registers too, and in tf32 the others cross through them.
        held += self._padded * size / 4 * (1 if self.is_forward else 2) * (self.device.sm < 90 or rows < 64)
        registers = (rows * held + (size == 4) * 2 * met * self._padded) / (32 * warps) + _SPARE_REGISTERS
        blocks = ceil_div(self.blocks(tile, self.rows) * splits, self.device.units)
        resident = min(
            self.device.shared_bytes_per_unit // self._shared_bytes(tile), 2048 // (min(registers, 255) * warps)
        )
        together = min(max(resident, 1), blocks) * warps
        keys = self.op.pairs / self.op.steps / splits + met + rows / self.op.group / 2
        each = (max(rows, 16 * warps) + 32) * keys * (1 + 16 / met)
        waits = (
            (1 + 4 / together)
            * (1 + 0.3 / tile["stages"] ** 2)
            * (1.5 if self.device.sm >= 90 and rows < 64 <= self.rows else 1)
        )
        return float(blocks * each * waits * (4 if registers > (200 if self.device.sm >= 100 else 240) else 1))

    def calls(self, tile: Tile) -> list[Call]:
        op, splits, rows, dtype = self.op, self.splits(tile), self.heads * self.rows, self.case.dtype
        constants = Frozen(
            size=op.head_size,
            padded=self._padded,
            heads=self.heads,
            group=op.group,
            rows=self.rows,
            steps=op.steps,
            keys=op.key_count,
            before=op.reach[0],
            after=op.reach[1],
            windowed=op.window is not None,
            scale=op.head_size**-0.5,
            own=tile["x"],
            met=tile["y"],
            splits=splits,
            padded_splits=_power_of_two(splits),
        )

        def call(source: str, grid: tuple[int, ...], *arguments: str | int) -> Call:
            pointers = tuple(dtype if isinstance(one, str) and one != "lse" else "float32" for one in arguments)
            program = Program(source, Specialised(constants, pointers, tile["stages"]), 32 * tile["warps"])
            return Call(program, grid, (*arguments, None, None))

        blocks, parts = self.blocks(tile, self.rows), round_up(4 * rows * splits, 256)
        if not self.is_forward:
            return [
                call("attention_queries", (blocks,), "q", "k", "v", "y", "lse", "dy", 0, "dq"),
                call("attention_keys", (self.blocks(tile, op.key_count),), "q", "k", "v", "lse", "dy", 0, "dk", "dv"),
            ]
        if splits == 1:
            return [call("attention", (blocks,), "q", "k", "v", "lse", "y")]
        return [
            call("attention", (blocks, splits), "q", "k", "v", 0, parts),
            call("attention_merge", (rows,), 0, parts, "lse", "y"),
        ]


KERNELS = {"attention": TritonAttention}
