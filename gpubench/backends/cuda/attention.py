"""Fused attention on the GPU: tiles and launch geometry."""

from abc import abstractmethod
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.elementwise import widest_vector
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Attention, Case

_WARP_ROWS = 16
_WIDEST_PART = 128  # columns of dk and dv that a warp's registers hold
_LEAST_SPLIT_KEYS, _MOST_SPLITS = 128, 64
_MERGE_THREADS = 128


class AttentionConstants(NamedTuple):
    """Mirrors Constants in attention.cuh."""

    dtype: str
    size: int
    padded: int
    vector: int
    heads: int  # of keys, through the batch
    group: int
    steps: int
    keys: int
    before: int
    after: int
    scale: float
    step: int  # rows that stream through shared memory at once
    stages: int
    splits: int


class FusedAttention(CudaKernel):
    """What the GPU backends share: the heads that share keys are one axis of rows, and few rows split the keys."""

    buffer_layout = PYTORCH
    widest_head = 256

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Attention)
        self.op, self.is_forward = case.op, case.pass_ == "forward"
        self.heads, self.rows = case.op.batch * case.op.key_heads, case.op.steps * case.op.group

    @abstractmethod
    def smallest_tile(self) -> Tile: ...

    @abstractmethod
    def rows_a_block(self, tile: Tile) -> int: ...

    @abstractmethod
    def warps(self, tile: Tile) -> int: ...

    def unsupported(self) -> str | None:
        if not self.lacks() and (size := max(self.op.head_size, self.op.value_features)) > self.widest_head:
            return f"a head of {size} features is more than this kernel's {self.widest_head}"
        return super().unsupported() or self.impossible(self.smallest_tile())

    def waves(self) -> dict[str, list[int]]:
        is_few = self.is_forward and self.heads * ceil_div(self.rows, 64) < 2 * self.device.units
        return {"waves": [0, 1, 2, 4]} if is_few else {}

    def blocks(self, tile: Tile, rows: int) -> int:
        return int(self.heads * ceil_div(rows, self.rows_a_block(tile)))

    def splits(self, tile: Tile) -> int:
        seen = min(self.op.key_count, self.op.reach[0] + self.op.steps)
        wanted = ceil_div(tile.get("waves", 0) * self.device.units * 4, self.blocks(tile, self.rows) * self.warps(tile))
        return int(max(1, min(wanted, seen // max(_LEAST_SPLIT_KEYS, tile["y"]), _MOST_SPLITS)))

    def workspace_bytes(self, tile: Tile) -> int:
        """Each split's lse and results, or each row's mean of its shares' gradients."""
        splits, rows = self.splits(tile), self.heads * self.rows
        return 256 + 4 * rows * (splits * (1 + self.op.value_features) if splits > 1 else not self.is_forward)


class AttentionKernel(FusedAttention):
    """A block has x warps of 16 rows, which meet y others at a time, with `stages` of those in shared memory.

    With few queries, a forward pass splits the keys until the device is filled `waves` times.
    """

    is_generic = True

    @property
    def _padded(self) -> int:
        return int(round_up(self.op.head_size, 16 if self.op.head_size <= _WIDEST_PART else 32))

    def smallest_tile(self) -> Tile:
        return {"x": 1, "y": 16, "stages": 1}

    def rows_a_block(self, tile: Tile) -> int:
        return _WARP_ROWS * tile["x"]

    def warps(self, tile: Tile) -> int:
        return tile["x"]

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 2, 4, 8], "y": [16, 32, 64, 128], "stages": [1, 2]} | self.waves()

    def _shared_bytes(self, tile: Tile) -> int:
        own = _WARP_ROWS * tile["x"] * (1 if self.is_forward else 2)
        return (own + 2 * tile["stages"] * tile["y"]) * (self._padded * self.case.precision.operands.itemsize + 16)

    def impossible(self, tile: Tile) -> str | None:
        if tile["y"] % 16 or tile["stages"] > 2:
            return "y must be a multiple of 16, and stages 1 or 2"
        needed, limit = self._shared_bytes(tile), self.device.shared_bytes_per_block
        return f"it needs {needed:,} bytes of shared memory, and a block has {limit:,}" if needed > limit else None

    def cost(self, tile: Tile) -> float:
        op, warps, splits, is_float = (
            self.op,
            tile["x"],
            self.splits(tile),
            self.case.precision.operands.itemsize == 4,
        )
        sums = (self._padded + tile["y"]) // 2 if self.is_forward else min(self._padded, _WIDEST_PART) + tile["y"]
        registers = sums + (100 if is_float else 56 if self.is_forward else 72)
        resident = min(
            self.device.shared_bytes_per_unit // (self._shared_bytes(tile) + 1024),
            2048 // (min(registers, 255) * warps),
        )
        blocks = self.blocks(tile, self.rows) * splits
        together = min(max(resident, 1), ceil_div(blocks, self.device.units)) * warps
        # Each block reads all of its keys, whatever its rows, and wastes about half a step at each edge of the mask.
        each = (warps + 2) * (op.pairs / op.steps / splits + tile["y"] + 8 * warps / op.group) * (1 + 16 / tile["y"])
        waits = (1 + 4 / together) * (1.15 if tile["stages"] == 1 else 1) * (4 if registers > 255 else 1)
        return float(ceil_div(blocks, self.device.units) * each * waits)

    def calls(self, tile: Tile) -> list[Call]:
        op, splits, rows = self.op, self.splits(tile), self.heads * self.rows
        head = op.head_size, self._padded, widest_vector(self.case, op.head_size)
        mask = self.heads, op.group, op.steps, op.key_count, *op.reach
        constants = AttentionConstants(
            self.case.dtype, *head, *mask, op.head_size**-0.5, tile["y"], tile["stages"], splits
        )

        def call(source: str, grid: tuple[int, ...], *arguments: str | int) -> Call:
            return Call(Program(source, constants, 32 * tile["x"], 1, self._shared_bytes(tile)), grid, arguments)

        blocks = self.blocks(tile, self.rows)
        if not self.is_forward:
            parts = (self.blocks(tile, op.key_count), 1 + (self._padded > _WIDEST_PART))
            return [
                call("attention_queries", (blocks,), "q", "k", "v", "y", "lse", "dy", 0, "dq"),
                call("attention_keys", parts, "q", "k", "v", "lse", "dy", 0, "dk", "dv"),
            ]
        if splits == 1:
            return [call("attention", (blocks,), "q", "k", "v", "lse", "y")]
        merge = Program("attention_merge", constants, _MERGE_THREADS)
        return [
            call("attention", (blocks, splits), "q", "k", "v", 0, 4 * rows * splits),
            Call(merge, (ceil_div(rows * op.head_size, _MERGE_THREADS),), (0, 4 * rows * splits, "lse", "y")),
        ]


KERNELS = {"attention": Listed("attention", lambda case: AttentionKernel)}
