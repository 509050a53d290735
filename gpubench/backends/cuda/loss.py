"""softmax_loss and CTC on the GPU: tiles and launch geometry."""

from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import MAX_ELEMENTS, STATIC_SHARED_BYTES, Call, CudaKernel, Program
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Ctc, SoftmaxLoss

FRAME_LANES = 8  # threads that share a frame's occupancy
_THREADS = 256
_MOST_PAIRS = STATIC_SHARED_BYTES // 16 - 1024


class LossConstants(NamedTuple):
    """Mirrors Constants in loss.cuh."""

    steps: int
    batch: int
    classes: int
    width: int  # of a row of CTC's labels, and 0 for softmax_loss
    padded: bool
    dtype: str
    lanes: int = 0  # frames across a block
    ahead: int = 0  # frames whose emissions are fetched at once


class LossKernel(CudaKernel):
    """A block has x frames, and y threads that share each one's classes. It also does the gradient of CTC."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        op = case.op
        assert isinstance(op, SoftmaxLoss | Ctc)
        steps, width = op.sequences.steps if op.sequences else 1, op.width if isinstance(op, Ctc) else 0
        self.constants, self.frames = (
            LossConstants(steps, op.batch, op.classes, width, bool(op.sequences), case.dtype),
            steps * op.batch,
        )

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 8, 16, 32, 64, 128], "y": [1, 2, 4, 8, 16, 32, 64, 128]}

    def impossible(self, tile: Tile) -> str | None:
        return "x times y must be at most 1024" if tile["x"] * tile["y"] > 1024 else None

    def cost(self, tile: Tile) -> float:
        warps = ceil_div(self.frames, tile["x"]) * ceil_div(tile["x"] * tile["y"], 32)
        busy = min(ceil_div(self.frames, tile["x"]), self.device.units)
        each = (
            ceil_div(self.constants.classes, tile["y"]) * max(1, 8 / tile["x"])
            + (tile["y"] + self.constants.width) / 8
            + 2
        )
        return max(warps / busy, 24) * each

    def call(self, program: Program, blocks: int, *names: str | int) -> Call:
        known = self.case.tensors
        return Call(program, (blocks,), [name if isinstance(name, int) or name in known else None for name in names])

    def calls(self, tile: Tile) -> list[Call]:
        source, names = "softmax", ["normaliser", "y"]
        if self.case.pass_ == "gradient":
            source, names = "softmax_gradient", ["label_lengths", "normaliser", "occupancy", "dy", "dx"]
        program = Program(source, self.constants._replace(lanes=tile["x"]), tile["x"] * tile["y"])
        return [self.call(program, ceil_div(self.frames, tile["x"]), "x", "lengths", "labels", *names)]


class SoftmaxLossKernel(LossKernel):
    is_generic = True


class CtcForward(LossKernel):
    """After the softmax, a block runs one recursion of one sequence, fetching z frames' emissions at a time."""

    main_source = "ctc_recursion"

    def unsupported(self) -> str | None:
        if self.constants.width >= _MOST_PAIRS:
            return f"a label of {_MOST_PAIRS:,} or more does not fit a block's shared memory"
        too_many = "its recursions have more states than 32-bit offsets reach; use a smaller batch"
        return super().unsupported() or (too_many if self.workspace_bytes({}) // 4 > MAX_ELEMENTS else None)

    def space(self) -> dict[str, list[int]]:
        return super().space() | {"z": [8, 4, 16] if self.constants.width < 512 else [2, 4]}

    def workspace_bytes(self, tile: Tile) -> int:
        return 32 * self.frames * (self.constants.width + 1)

    def calls(self, tile: Tile) -> list[Call]:
        c, given = self.constants, ("lengths", "labels", "label_lengths")
        recursion = Program("ctc_recursion", c._replace(ahead=tile["z"]), min(round_up(c.width + 1, 32), 512))
        occupancy = Program("ctc_occupancy", c._replace(lanes=_THREADS // FRAME_LANES), _THREADS)
        return [
            *super().calls(tile),
            self.call(recursion, 2 * c.batch, "x", *given, "normaliser", 0),
            self.call(
                occupancy,
                ceil_div(self.frames * FRAME_LANES, _THREADS),
                "lengths",
                "label_lengths",
                0,
                "occupancy",
                "y",
            ),
        ]

    def untimed_calls(self) -> list[Call]:
        names = "x", "lengths", "labels", "label_lengths", "decoded", "edit_distance"
        return [self.call(Program("ctc_decode", self.constants, _THREADS), self.constants.batch, *names)]


KERNELS = {
    "softmax_loss": Listed("softmax", lambda case: SoftmaxLossKernel),
    "ctc": Listed("ctc_recursion", lambda case: CtcForward if case.pass_ == "forward" else LossKernel),
}
