"""Norms and softmax on the GPU: tiles and launch geometry."""

from typing import NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.elementwise import widest_vector
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.layouts import BATCH_LAST, PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.backends.rows import Segments, segments
from gpubench.devices import DeviceInfo
from gpubench.ops import BatchNorm, Case, GroupNorm, Norm, Softmax

COLUMNS = 16  # that a block of the last sum has
_COLUMN_THREADS = 512
# The elements of a row that a thread keeps in registers. A backward pass has four numbers for each.
_KEPT = {False: 32, True: 16}


class RowConstants(NamedTuple):
    """Mirrors Constants in rowwise.cu."""

    dtype: str
    softmax: bool
    centred: bool
    bias: bool
    backward: bool
    eps: float
    rows: int
    length: int
    vector: int
    lanes: int  # threads that share a row
    kept: bool  # the row stays in registers, rather than being read again
    residual: bool = False


class SegmentConstants(NamedTuple):
    """Mirrors Constants in segments.cu."""

    dtype: str
    length: int
    channels: int
    group: int
    vector: int
    items: int
    backward: bool = True
    applies: bool = False  # the second of the two stages
    measures: bool = True  # the statistics are the input's own
    sums_only: bool = False
    relu: bool = False
    eps: float = 0.0


class ColumnConstants(NamedTuple):
    columns: int


def column_sums(parts: list[int], outs: list[str], rows: int, columns: int) -> Call:
    """Sums one or two areas of the workspace, each [rows][columns] of float32, down their columns."""
    program, grid = (
        Program("columns", ColumnConstants(COLUMNS), _COLUMN_THREADS),
        (ceil_div(columns, COLUMNS), len(outs)),
    )
    return Call(program, grid, (parts[0], parts[-1], outs[0], outs[-1], np.uint32(rows), np.uint32(columns)))


def _given(case: Case, names: str) -> list[str | None]:
    return [name if name in case.tensors else None for name in names.split()]


class RowwiseKernel(CudaKernel):
    """x threads share a row, in blocks of z. A norm's backward pass has `waves` blocks on each multiprocessor."""

    buffer_layout, is_generic, main_source = PYTORCH, True, "rowwise"

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        op = case.op
        assert isinstance(op, Norm | Softmax)
        kind = (False, op.is_centred, op.has_bias) if isinstance(op, Norm) else (True, False, False)
        rows, eps = op.elements // op.features, op.eps if isinstance(op, Norm) else 0.0
        sizes = rows, op.features, widest_vector(case, op.features)
        self._constants = RowConstants(case.dtype, *kind, case.pass_ != "forward", eps, *sizes, 0, False)
        self._summed: list[str] = [name for name in ("dw", "db") if name in case.outputs]

    def space(self) -> dict[str, list[int]]:
        waves = {"waves": [1, 2, 4, 8]} if self._summed else {}
        return {"x": [4, 8, 16, 32, 64, 128, 256, 512], "z": [128, 256, 512]} | waves

    def impossible(self, tile: Tile) -> str | None:
        is_shared_out = tile["z"] % tile["x"] == 0 and tile["x"].bit_count() == 1 and tile["z"] % 32 == 0
        return None if is_shared_out else "x must be a power of two that divides z, and z a multiple of 32"

    def _each(self, tile: Tile) -> int:
        """The elements of a row that a thread has."""
        c = self._constants
        return int(ceil_div(c.length, c.vector * tile["x"]) * c.vector)

    def _blocks(self, tile: Tile) -> int:
        needed = int(ceil_div(self._constants.rows, tile["z"] // tile["x"]))
        return min(needed, tile["waves"] * self.device.units) if self._summed else needed

    def cost(self, tile: Tile) -> float:
        c, each = self._constants, self._each(tile)
        reads = 1 if each <= _KEPT[c.backward] else 2
        busy = min(1, self._blocks(tile) * tile["z"] / (512 * self.device.units))
        shares = self.workspace_bytes(tile) / self.case.bytes
        return float((each + 2) * tile["x"] * (reads + 2 * shares) * (1 + tile["z"] / 4096) / busy**0.5)

    def _shares(self, tile: Tile) -> int:
        """The rows of dw's shares, and of db's."""
        return self._blocks(tile) * tile["z"] // tile["x"]

    def workspace_bytes(self, tile: Tile) -> int:
        return 4 * len(self._summed) * self._shares(tile) * self._constants.length

    def calls(self, tile: Tile) -> list[Call]:
        is_kept = self._each(tile) <= _KEPT[self._constants.backward]
        c = self._constants._replace(lanes=tile["x"], kept=is_kept, residual="residual" in self.case.inputs)
        parts = [4 * at * self._shares(tile) * c.length for at in range(len(self._summed))]
        source = "y" if c.softmax and c.backward else "x"
        tensors = _given(self.case, f"{source} w b dy mean rstd {'dx' if c.backward else 'y'}")
        terms = _given(self.case, "residual sum") if "residual" in self.extras else []
        arguments = [*tensors, *[*parts, None, None][:2], *terms]
        core = Call(Program("rowwise", c, tile["z"]), (self._blocks(tile),), arguments)
        return [core, column_sums(parts, self._summed, self._shares(tile), c.length)] if parts else [core]


class SegmentPlan(NamedTuple):
    """Segments cut into parts of one block each. Each part leaves two floats in the workspace."""

    shape: Segments
    constants: SegmentConstants
    threads: int

    @classmethod
    def of(cls, case: Case, shape: Segments, items: int, threads: int) -> "SegmentPlan":
        return cls(shape, SegmentConstants(case.dtype, *shape[1:], widest_vector(case, shape.length), items), threads)

    @property
    def blocks(self) -> int:
        return int(
            self.shape.number * ceil_div(self.shape.length, self.threads * self.constants.vector * self.constants.items)
        )

    def call(self, tensors: list[str | int | None], start: int, **constants: float) -> Call:
        program = Program("segments", self.constants._replace(**constants), self.threads)  # type: ignore[arg-type]
        return Call(program, (self.blocks,), [*tensors, start, start + 4 * self.blocks])

    def sums(self, start: int, outs: list[str]) -> Call:
        channels = self.shape.channels
        return column_sums([start, start + 4 * self.blocks][: len(outs)], outs, self.blocks // channels, channels)


class SegmentKernel(CudaKernel):
    """A block has z threads, and each has x vectors. One stage sums parts of a row, and another applies the sums."""

    buffer_layout, is_generic, main_source = PYTORCH, True, "segments"

    def _plan(self, tile: Tile) -> SegmentPlan:
        assert isinstance(self.case.op, BatchNorm | GroupNorm)
        return SegmentPlan.of(self.case, segments(self.case.op), tile["x"], tile["z"])

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 2, 4], "z": [32, 64, 128, 256, 512]}

    def impossible(self, tile: Tile) -> str | None:
        return "z must be a multiple of 32" if tile["z"] % 32 else None

    def cost(self, tile: Tile) -> float:
        plan = self._plan(tile)
        in_a_row = plan.blocks * plan.shape.group / plan.shape.number
        each = tile["z"] * (tile["x"] + 1) * (1 + tile["z"] / 2048) + in_a_row
        return float(max(plan.blocks, 2 * self.device.units) * each)

    def workspace_bytes(self, tile: Tile) -> int:
        return 8 * self._plan(tile).blocks

    def calls(self, tile: Tile) -> list[Call]:
        op, plan, backward = self.case.op, self._plan(tile), self.case.pass_ != "forward"
        assert isinstance(op, Norm)
        kind = {"backward": backward, "measures": op.measures, "relu": op.has_relu, "eps": op.eps}
        saved, running = ("mean rstd", "- -") if op.measures else ("- -", " ".join(op.statistics))
        tensors: list[str | int | None] = [
            *_given(self.case, f"x w b y dy {saved} {running} {'dx' if backward else 'y'}")
        ]
        calls = [plan.call(tensors, 0, **kind)] * (backward or op.measures) + [
            plan.call(tensors, 0, applies=True, **kind)
        ]
        return [*calls, plan.sums(0, ["db", "dw"])] if backward else calls


class BatchNormKernel(SegmentKernel):
    buffer_layout = BATCH_LAST


KERNELS = dict.fromkeys(("layer_norm", "rms_norm", "softmax"), Listed("rowwise", lambda case: RowwiseKernel)) | {
    "group_norm": Listed("segments", lambda case: SegmentKernel),
    "batch_norm": Listed("segments", lambda case: BatchNormKernel),
}
