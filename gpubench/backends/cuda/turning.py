"""Gives a product whole vectors to load at a small or odd batch, by first copying its activations channels-last.

In the batch-last layout a tap moves by the batch, so at batch 1 or 7 no vector is aligned. The copy is part of the
timed launch, and the tensors that neighbouring layers share keep their layout.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.lowering import lower, lower_batch_first
from gpubench.backends.product import Product, ceil_div, round_up
from gpubench.ops import Case, Conv, Dense

CHANNELS, POSITIONS = 32, 64  # a block's
_THREADS = 256


class TurnConstants(NamedTuple):
    """Mirrors Constants in turn.cu."""

    dtype: str
    channels: int
    positions: int
    masked: bool


@dataclass(frozen=True)
class Turning:
    """A product, some of whose operands are copies that open the workspace."""

    product: Product
    calls: list[Call]
    starts: dict[str, int]  # of each copy
    end: int

    @classmethod
    def of(cls, case: Case, widest: int) -> "Turning":
        op, plain = case.op, lower(case.op, case.pass_)
        if isinstance(op, Dense) and (case.scales or op.weights):  # these keep PyTorch's layout
            return cls(lower_batch_first(op, case.pass_), [], {}, 0)
        if not isinstance(op, Conv | Dense):
            return cls(plain, [], {}, 0)
        # How many times longer its vectors have to get. A window reads each element again for every tap.
        worthwhile = 2 if isinstance(op, Conv) and op.kernel != (1, 1) else 4
        every = lower(op, case.pass_, ("x", "dy"))
        names = tuple(
            before.tensor
            for before, after in ((plain.left, every.left), (plain.right, every.right))
            if every.access(after, widest).vector >= worthwhile * plain.access(before, widest).vector
        )
        calls, starts, end = [], {}, 0
        for name in names:
            size, mask = case.tensors[name].size, plain.mask if name == "dy" else None
            channels = op.input_shape[0] if name == "x" else op.weight_shape[0]
            constants = TurnConstants(case.dtype, channels, size // channels, mask is not None)
            blocks = ceil_div(channels, CHANNELS) * ceil_div(size // channels, POSITIONS)
            calls.append(Call(Program("turn", constants, _THREADS), (blocks,), (name, mask, end)))
            starts[name], end = end, end + round_up(size * case.precision.operands.itemsize, 256)
        product = lower(op, case.pass_, names)
        return cls(replace(product, mask=None) if "dy" in names else product, calls, starts, end)

    def argument(self, name: str) -> str | int:
        return self.starts.get(name, name)
