"""What every backend makes of the memory-bound ops: rows that share a statistic, or elements that stand alone."""

from typing import NamedTuple

from gpubench.ops import Activation, BatchNorm, Case, GroupNorm, Multiply, Rotary
from gpubench.ops.activation import FUNCTIONS

# What the elementwise cores do. An activation is its function's place in FUNCTIONS.
ADD, MULTIPLY, ROTATE = range(len(FUNCTIONS), len(FUNCTIONS) + 3)


class Elements(NamedTuple):
    """`size` items, in runs of `run`. An item of a paired op is one element of each half of a run's two."""

    kind: int
    backward: bool
    size: int
    run: int
    gated: bool = False
    runs_a_step: int = 1  # for ROTATE: that share a row of its tables


def elements(case: Case) -> Elements:
    """In the batch-last layout, where a gated input's halves are contiguous. Rotary keeps PyTorch's."""
    op, backward, size = case.op, case.pass_ != "forward", case.op.tensors()["y"].size
    if isinstance(op, Rotary):
        return Elements(ROTATE, backward, size // 2, op.pairs, runs_a_step=op.batch * op.heads)
    if isinstance(op, Activation):
        return Elements(FUNCTIONS.index(op.function), backward, size, size, op.gated)
    return Elements(MULTIPLY if isinstance(op, Multiply) else ADD, backward, size, size)


def element_tensors(case: Case) -> list[str | None]:
    """A core's arguments: x, w, dy and sin to read, then its output and the second operand's gradient."""
    names = ["x", "cos" if isinstance(case.op, Rotary) else "w", "dy", "sin", next(iter(case.outputs)), "dw"]
    return [name if name in case.tensors else None for name in names]


class Segments(NamedTuple):
    """`number` contiguous segments of `length`, which take the channels in turn. Each `group` of them shares a mean."""

    number: int
    length: int
    channels: int
    group: int


def segments(op: BatchNorm | GroupNorm) -> Segments:
    """A batch norm in the batch-last layout, and a group norm in PyTorch's."""
    count, group = (op.features, 1) if isinstance(op, BatchNorm) else (op.batch * op.features, op.features // op.groups)
    return Segments(count, op.elements // count, op.features, group)
