"""Fused attention in Triton: tiles and launch geometry."""

from gpubench.backends import Tile
from gpubench.backends.cuda.attention import FusedAttention
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.triton.compiler import TENSOR_MEMORY_COLUMNS, Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_SPARE_REGISTERS = 56  # for addresses and the softmax's state
_HAS_TENSOR_MEMORY = range(100, 120)  # by sm
_LANES = 128  # of tensor memory. A block with under half as many rows does not use it
_WIDEST_PADDED = (
    128  # of heads that are simply padded to a power of two. A wider one is cut in two, as 192 is 128 and 64
)
_MERGED, _MERGING_WARPS = 128, 4  # features of a row that a block of the merge has
_POINTERS = {"lse": "float32", "table": "int32", "key_lengths": "int32"}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class TritonAttention(TritonKernel, FusedAttention):
    """A block of `warps` warps has x rows, which meet y others at a time, with `stages` of those in flight.

    With few queries, a forward pass splits the keys until the device is filled `waves` times.
    """

    dtypes = ("tf32", "float16", "bfloat16")
    extras = ("value_size", "key_lengths", "page", "softcap", "sinks", "shared_values")

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        op = self.op
        whole = _power_of_two(max(op.head_size, 16))
        tail = _power_of_two(max(op.head_size - whole // 2, 16))
        is_cut = self.is_forward and (whole > _WIDEST_PADDED or op.shared_values) and 2 * tail < whole
        self._key_widths = (whole // 2, tail) if is_cut else (whole, 0)
        # Shared values are then multiplied from the keys' own tile, so that the cache is read once.
        self._keys_are_values = bool(op.shared_values) and op.value_features <= self._key_widths[0]
        self._value_width = self._key_widths[0] if self._keys_are_values else _power_of_two(max(op.value_features, 16))
        self.widest_head = 640 if self.is_forward else 256

    @property
    def _sums(self) -> int:
        """That a row keeps."""
        return self._value_width + (0 if self.is_forward else self._key_widths[0])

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
        size, keys, values = self.case.precision.operands.itemsize, sum(self._key_widths), self._value_width
        own, crossed, scores = (keys, values, 1) if self.is_forward else (keys + values, keys + values, 2)
        streamed = tile["stages"] * (keys + values * (not self._keys_are_values)) + size // 4 * crossed
        shares = tile["x"] * tile["y"] * (self.device.sm >= 100 or tile["x"] < 16 * tile["warps"]) * scores
        return (own * tile["x"] + streamed * tile["y"] + shares) * size + 2048

    def _tensor_columns(self, tile: Tile) -> int:
        """A lower estimate: the sums and the scores, of which a backward pass has two each."""
        if self.device.sm not in _HAS_TENSOR_MEMORY or 2 * tile["x"] < _LANES:
            return 0
        return (self._sums + tile["y"] * (1 if self.is_forward else 2)) * tile["x"] // _LANES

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
        key_width, both_widths = sum(self._key_widths), sum(self._key_widths) + self._value_width
        held = self._sums + met * (1 + size / 4) * (1 if self.is_forward else 2)
        # Without wgmma, warps that have rows of their own keep those operands in registers too.
        keeps_own = rows >= 16 * warps and (self.device.sm < 90 or rows < 64)
        held += (key_width if self.is_forward else both_widths) * size / 4 * keeps_own
        # In tf32 the other operands cross through registers.
        registers = (rows * held + (size == 4) * met * both_widths) / (32 * warps) + _SPARE_REGISTERS
        blocks = ceil_div(self.blocks(tile, self.rows) * splits, self.device.units)
        resident = min(
            self.device.shared_bytes_per_unit // self._shared_bytes(tile), 2048 // (min(registers, 255) * warps)
        )
        together = min(max(resident, 1), blocks) * warps
        keys = self.op.pairs / self.op.steps / splits + met + rows / self.op.group / 2
        if splits > 1:  # its results are written and read again in float32, which moves as much as so many keys
            keys += (
                8 * min(rows, self.rows) * self.op.value_features * self.op.key_heads / (size * self.op.token_elements)
            )
        each = (max(rows, 16 * warps) + 32) * keys * (1 + 16 / met)
        waits = (
            (1 + 4 / together)
            * (1 + 0.3 / tile["stages"] ** 2)
            * (1.5 if self.device.sm >= 90 and rows < 64 <= self.rows else 1)
        )
        return float(blocks * each * waits * (4 if registers > (200 if self.device.sm >= 100 else 240) else 1))

    def _constants(self, tile: Tile) -> Frozen:
        op, splits, (main, tail) = self.op, self.splits(tile), self._key_widths
        value_pitch = op.head_size if op.shared_values else op.value_features
        return Frozen(
            of_keys=Frozen(first=0, end=op.head_size, pitch=op.head_size, padded=main),
            tail=Frozen(first=main, end=op.head_size, pitch=op.head_size, padded=tail),
            of_values=Frozen(first=0, end=op.value_features, pitch=value_pitch, padded=self._value_width),
            result=Frozen(first=0, end=op.value_features, pitch=op.value_features, padded=self._value_width),
            has_tail=bool(tail),
            keys_are_values=self._keys_are_values,
            heads=self.heads,
            key_heads=op.key_heads,
            group=op.group,
            rows=self.rows,
            steps=op.steps,
            keys=op.key_count,
            before=op.reach[0],
            after=op.reach[1],
            windowed=op.window is not None,
            ragged=op.key_lengths is not None,
            page=op.page or 0,
            entries=op.pages_each,
            sinks=bool(op.sinks),
            softcap=op.softcap or 0,
            scale=op.head_size**-0.5,
            unit=op.softcap or op.head_size**-0.5,
            own=tile["x"],
            met=tile["y"],
            splits=splits,
            padded_splits=_power_of_two(splits),
            merged=min(self._value_width, _MERGED),
        )

    def calls(self, tile: Tile) -> list[Call]:
        op, splits, rows, constants = self.op, self.splits(tile), self.heads * self.rows, self._constants(tile)
        # Triton shares its stages out between a load and the one that gives its address.
        stages = 2 * tile["stages"] - 1 if op.page else tile["stages"]

        def call(source: str, grid: tuple[int, ...], *arguments: str | int) -> Call:
            pointers = tuple(
                _POINTERS.get(one, self.case.dtype) if isinstance(one, str) else "float32" for one in arguments
            )
            given = (one if isinstance(one, int) or one in self.case.tensors else None for one in arguments)
            warps = _MERGING_WARPS if source == "attention_merge" else tile["warps"]
            program = Program(source, Specialised(constants, pointers, stages), 32 * warps)
            return Call(program, grid, (*given, None, None))

        blocks, parts = self.blocks(tile, self.rows), round_up(4 * rows * splits, 256)
        if not self.is_forward:
            return [
                call("attention_queries", (blocks,), "q", "k", "v", "y", "lse", "dy", 0, "dq"),
                call("attention_keys", (self.blocks(tile, op.key_count),), "q", "k", "v", "lse", "dy", 0, "dk", "dv"),
            ]
        inputs = "q", "k", "k" if op.shared_values else "v", "table", "key_lengths", "sinks"
        if splits == 1:
            return [call("attention", (blocks,), *inputs, "lse", "y")]
        return [
            call("attention", (blocks, splits), *inputs, 0, parts),
            call("attention_merge", (rows, ceil_div(op.value_features, _MERGED)), 0, parts, "lse", "y"),
        ]


KERNELS = {"attention": TritonAttention}
