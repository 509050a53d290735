"""A mixture of experts in Triton: tiles and launch geometry.

Its launches sort the pairs, multiply up, multiply down, and add up each token's results. With fp8 weights, one more
before each product quantises its operand.
"""

from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.program import MAX_ELEMENTS, Call, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.triton.compiler import Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen
from gpubench.backends.triton.limits import FP8_MOST_STEP
from gpubench.backends.triton.quantised import quantise_call
from gpubench.backends.triton.unpacking import SCALES_BY_GROUP, stored_pointers, unpacking
from gpubench.devices import DeviceInfo
from gpubench.ops import PLAIN_DTYPES, Case, Moe
from gpubench.ops.quantised import FORMATS

_MOST_UNSORTED = 128  # pairs, among which each block finds its own sooner than a launch could sort them
_SORTED_AT_ONCE, _SUMMED_AT_ONCE = 2048, 1024
_GROUP_BATCHES = 8  # that take their turn at the same rows
_LEAST_NARROWED = 128  # the narrowest batch that has a second loop, a quarter as wide, for when it is nearly empty
# Ordinary arithmetic keeps all of a step's operands in registers, and so has small tiles.
_WITHOUT_TENSOR_CORES = {
    "x": [16, 32, 64],
    "y": [16, 32],
    "w": [32, 64],
    "z": [16, 32],
    "warps": [4, 8],
    "stages": [3, 4],
}
_MOST_SUMS, _MOST_REGISTERS = 128, 230  # a thread's
# The cost model's guesses, in a multiprocessor's clocks: a load's latency, and a block's start and end.
_LATENCY, _OVERHEAD = 800, 3000
# What one does in a clock: bytes from memory and from the L2 cache, and weights unpacked.
_FROM_MEMORY, _FROM_CACHE, _UNPACKED = 12, 40, 64
_FLOAT32_RATE = 64  # multiply-adds without tensor cores
_RUN_COST = 16  # bytes' worth of memory's time that each separate run of them costs


class _Side(NamedTuple):
    """One of the two products, at a tile."""

    name: str
    outputs: int
    depth: int
    block_rows: int
    halves: int  # 2 if each row has a partner


class TritonMoe(TritonKernel):
    """A block of `warps` warps has x pairs, and y hidden units or w features, with `stages` steps of z in flight."""

    dtypes = PLAIN_DTYPES  # float32 without tensor cores, since no other backend has the op on a GPU
    weight_formats = tuple(FORMATS)
    buffer_layout = SCALES_BY_GROUP
    main_source = "expert_product"

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Moe)
        self._op = op = case.op
        self._is_fp8, self._is_sorted = op.quantises_activations, op.pairs > _MOST_UNSORTED
        self._itemsize = case.precision.operands.itemsize
        self._x_bytes = 1 if self._is_fp8 else self._itemsize
        self._weight_bytes = 1 / FORMATS[op.weights].code.per_byte if op.weights else self._itemsize

    def reach(self, name: str) -> int:
        """An expert's start has 64 bits."""
        return super().reach(name) // (self._op.experts if name.startswith("w_") else 1)

    def unsupported(self) -> str | None:
        op = self._op
        if op.weights and (beyond := FORMATS[op.weights].beyond(self.device.sm, self.case.dtype)):
            return beyond
        if self.device.sm < 80:
            return f"moe needs sm_80 or later; this GPU is {self.device.architecture}"
        if self._is_fp8 and op.pairs * op.units > MAX_ELEMENTS:
            return "the hidden values are more than 32-bit offsets reach; use a smaller batch"
        return super().unsupported()

    def space(self) -> dict[str, list[int]]:
        op, least = self._op, 32 if self._op.weights else 16
        if self.case.dtype == "float32":
            return _WITHOUT_TENSOR_CORES
        depths = [64, 128] if self._is_fp8 else [size // self._itemsize for size in (64, 128, 256, 512)]
        return {
            "x": [x for x in (16, 32, 64, 128, 256) if x < max(2 * op.rows, 17)],
            "y": [y for y in (16, 32, 64, 128) if y >= least],
            "w": [32, 64, 128, 256],
            "z": [z for z in depths if z >= 64 or not op.weights],
            "warps": [4, 8],
            "stages": [2, 3, 4, 5],
        }

    def _sides(self, tile: Tile) -> tuple[_Side, _Side]:
        op = self._op
        up = _Side("up", op.units, op.features, tile["y"], 1 + op.gated)
        return up, _Side("down", op.features, op.units, tile["w"], 1)

    def _step_rows(self, side: _Side) -> int:
        """Of the weights. Packed ones have a loop for the gate and another for its partner."""
        return side.block_rows * (1 if self._op.weights else side.halves)

    def _shared_bytes(self, tile: Tile, side: _Side) -> int:
        """An upper estimate, as `_registers` is. The launch takes the compiler's."""
        step = tile["z"] * (self._step_rows(side) * self._weight_bytes + tile["x"] * self._x_bytes)
        unpacked = side.block_rows * tile["z"] // 4 if self._op.weights else 0
        return int(max(tile["stages"] * step + unpacked, min(4 * side.block_rows * tile["x"], 2**16))) + 2048

    def _registers(self, tile: Tile, side: _Side) -> int:
        threads, rows, x = 32 * tile["warps"], self._step_rows(side), tile["x"]
        sums = side.block_rows * x * (side.halves + self._is_fp8)
        unpacked = 1.5 * rows * tile["z"] * (self._weight_bytes < self._x_bytes)
        fragments = (rows + x) * min(tile["z"], 128) * self._x_bytes * 3 / 8 * self._uses_mma_sync(tile, side)
        addresses = (rows * self._weight_bytes + x * self._x_bytes) * tile["z"] / 8
        return int(sums + unpacked + fragments + addresses) // threads + x // 2 * self._is_fp8 + 48

    def _uses_mma_sync(self, tile: Tile, side: _Side) -> bool:
        return self.device.sm not in range(90, 120) or side.block_rows < 64

    def impossible(self, tile: Tile) -> str | None:
        least_z = 64 if self._op.weights else 16
        for name, least in (("x", 16), ("y", 16), ("w", 16), ("z", least_z), ("warps", 1)):
            if tile[name] & (tile[name] - 1) or tile[name] < least:
                return f"{name} must be a power of two, from {least}"
        if tile["stages"] < 2:
            return "stages must be at least 2"
        if self._is_fp8 and tile["z"] > FP8_MOST_STEP:
            return f"an fp8 sum has to move to float32 every {FP8_MOST_STEP} terms"
        for side in self._sides(tile):
            if side.block_rows * side.halves * tile["x"] > _MOST_SUMS * 32 * tile["warps"]:
                return "it has more sums than a thread's registers hold"
            if (needed := self._shared_bytes(tile, side)) > (limit := self.device.shared_bytes_per_block):
                return f"it may need {needed:,} bytes of shared memory, and a block has {limit:,}"
        return None

    @cached_property
    def _counts(self) -> np.ndarray:
        """Of each chosen expert's pairs, in the data that is timed."""
        counts = np.bincount(self._op.integers()["choices"].reshape(-1))
        return np.asarray(counts[counts > 0])

    def _narrow(self, tile: Tile) -> int:
        return tile["x"] // 4 if tile["x"] >= _LEAST_NARROWED else 0

    def _batches(self, tile: Tile) -> tuple[int, int]:
        """How many batches that data makes, and how many pairs they have room for."""
        whole, rest = np.divmod(self._counts, tile["x"])
        last = np.where(rest <= self._narrow(tile), self._narrow(tile), tile["x"])[rest > 0]
        return int(whole.sum()) + len(last), int(whole.sum() * tile["x"] + last.sum())

    def tile_fill(self, tile: Tile) -> float:
        return self._op.pairs / self._batches(tile)[1]

    def _clocks(self, tile: Tile, side: _Side) -> float:
        device, z, rows, (batches, room) = self.device, tile["z"], self._step_rows(side), self._batches(tile)
        blocks, registers = batches * ceil_div(side.outputs, side.block_rows), self._registers(tile, side)
        in_turn, weights = ceil_div(blocks, device.units), rows * z * self._weight_bytes
        fitting = device.shared_bytes_per_unit // self._shared_bytes(tile, side), 2048 // (registers * tile["warps"])
        together = max(1, min(*fitting, in_turn))
        rate = (2048 if device.sm < 90 else 4500 if self._uses_mma_sync(tile, side) else 8192) / self._x_bytes
        rate = _FLOAT32_RATE if self.case.dtype == "float32" else rate
        is_shared_out = side.block_rows < 16 * tile["warps"]  # so that several warps read the same weights
        times = (
            rows * z * room / batches / rate * (1.3 if is_shared_out else 1)
            + rows * z / _UNPACKED * (self._weight_bytes < self._x_bytes) * (1 + is_shared_out),
            (weights + z * self._x_bytes * self._op.pairs / batches) / _FROM_CACHE,
            _LATENCY / (tile["stages"] - 1) / together,
        )
        steps = ceil_div(side.depth, z) * side.halves * side.block_rows // rows
        busy = in_turn * (steps * (max(times) + 0.2 * sum(times)) + _OVERHEAD / together)
        read = len(self._counts) * side.halves * side.outputs * side.depth * self._weight_bytes
        reading = read * (1 + _RUN_COST / (z * self._weight_bytes)) / (_FROM_MEMORY * device.units)
        stalls = (1 + 0.2 / (tile["stages"] - 1) ** 2) * (3 if registers > _MOST_REGISTERS else 1)
        return (max(busy, reading) + 0.2 * min(busy, reading)) * stalls

    def cost(self, tile: Tile) -> float:
        return sum(self._clocks(tile, side) for side in self._sides(tile))

    def _places(self, tile: Tile) -> int:
        """For batches."""
        return self._op.pairs // tile["x"] + self._op.experts if self._is_sorted else self._op.pairs

    def _areas(self, tile: Tile) -> dict[str, int]:
        """Their starts in the workspace, and under "end" its size."""
        op = self._op
        sizes = {"order": 4 * op.pairs, "batches": 12 * self._places(tile)}
        sizes |= {"hidden": self._itemsize * op.pairs * op.units, "parts": self._itemsize * op.pairs * op.features}
        for side, rows in (("up", op.rows), ("down", op.pairs)) if self._is_fp8 else ():
            matrix = op.quantised[side]
            sizes |= {f"{side}_codes": rows * matrix.features, f"{side}_scales": 4 * rows * matrix.groups}
        starts = accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        return dict(zip([*sizes, "end"], starts, strict=True))

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(tile)["end"]

    def _routing(self, tile: Tile) -> Frozen:
        op = self._op
        chunk = min(1 << (op.pairs - 1).bit_length(), _SORTED_AT_ONCE)
        return Frozen(pairs=op.pairs, experts=op.experts, chunk=chunk, block_pairs=tile["x"], is_sorted=self._is_sorted)

    def _product(self, tile: Tile, side: _Side, x: str | int, out: str | int) -> list[Call]:
        op, dtype, at, is_up = self._op, self.case.dtype, self._areas(tile), side.name == "up"
        matrix, x_rows = op.quantised.get(side.name), op.rows if is_up else op.pairs
        stored = matrix.names if matrix else (f"w_{side.name}",)
        pitches = [self.case.inputs[name].size // op.experts for name in stored]
        is_aligned = side.halves == 1 or side.outputs % side.block_rows == 0
        constants = Frozen(
            routing=self._routing(tile),
            places=self._places(tile),
            group=_GROUP_BATCHES,
            narrow=self._narrow(tile),
            pairs_a_row=op.active if is_up else 1,
            x_rows=x_rows,
            rows=side.outputs * side.halves,
            outputs=side.outputs,
            depth=side.depth,
            block_rows=side.block_rows,
            step=tile["z"],
            gated=side.halves == 2,
            is_up=is_up,
            function=op.function,
            bias=op.bias,
            precision="tf32" if dtype == "tf32" else "ieee",
            is_packed=matrix is not None,
            weights=matrix and unpacking(matrix, tile["z"], side.block_rows, is_aligned),
            w_pitch=pitches[0],
            scale_pitch=pitches[1] if matrix else 0,
        )
        operand: tuple[str | int, int | None] = x, None
        first, operand_dtype = list[Call](), dtype
        if matrix and self._is_fp8:
            operand, operand_dtype = (at[f"{side.name}_codes"], at[f"{side.name}_scales"]), "float8_e4m3"
            first = [quantise_call(matrix, dtype, x_rows, x, *operand)]
        layer = stored_pointers(matrix, self.case) if matrix else (dtype, dtype, dtype)
        pointers = operand_dtype, "float32", *layer, dtype, "int32", "int32", "int32", dtype
        program = Program("expert_product", Specialised(constants, pointers, tile["stages"]), 32 * tile["warps"])
        weights = *(*stored, None, None)[:3], f"b_{side.name}" if op.bias else None
        arguments = *operand, *weights, "choices", at["order"], at["batches"], out, None, None
        return [*first, Call(program, (self._places(tile) * ceil_div(side.outputs, side.block_rows),), arguments)]

    def calls(self, tile: Tile) -> list[Call]:
        op, dtype, at, (up, down) = self._op, self.case.dtype, self._areas(tile), self._sides(tile)
        sorting = Program("sort_pairs", Specialised(self._routing(tile), ("int32",) * 3), 256)
        sizes = Frozen(features=op.features, active=op.active, unrolled=min(op.active, 8), block=_SUMMED_AT_ONCE)
        summing = Program("sum_pairs", Specialised(sizes, (dtype, "float32", dtype)), 128)
        return [
            *[Call(sorting, (op.experts,), ("choices", at["order"], at["batches"], None, None))] * self._is_sorted,
            *self._product(tile, up, "x", at["hidden"]),
            *self._product(tile, down, at["hidden"], at["parts"]),
            Call(summing, (op.rows, ceil_div(op.features, _SUMMED_AT_ONCE)), (at["parts"], "shares", "y", None, None)),
        ]


KERNELS = {"moe": TritonMoe}
