"""A matrix product whose operands are addressed in place: what every tiled core computes.

    out[problem, row, column] = sum over depth of left[problem, row, depth] * right[problem, column, depth]

Each axis counts in three digits. In a tensor, the first two move over a grid of pixels (or of a filter's taps),
outside which everything reads as zero and nothing is written, and the third has a plain stride. That is enough for
every pass of a convolution, so no core knows what a convolution is.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpubench.backends.tiles import Each


class Axis(NamedTuple):
    """An axis's digits, slowest first."""

    high: int = 1
    wide: int = 1
    inner: int = 1

    @property
    def size(self) -> int:
        return self.high * self.wide * self.inner


class Step(NamedTuple):
    """How far each digit of an axis moves: in grid rows, in grid columns, and in elements."""

    h: int = 0
    w: int = 0
    inner: int = 0


class View(NamedTuple):
    """A tensor seen along three axes. For `out`, `index` is the columns and `depth` the rows."""

    height: int
    width: int
    stride_h: int
    stride_w: int
    top: int
    left: int
    problem: Step
    index: Step  # type: ignore[assignment]  # hides tuple.index
    depth: Step

    def transposed(self) -> "View":
        return self._replace(index=self.depth, depth=self.index)

    def strides(self, step: Step, axis: Axis) -> list[int]:
        """In elements, for the digits of an axis that count past one."""
        moves = (step.h * self.stride_h, step.w * self.stride_w, step.inner)
        return [move for move, extent in zip(moves, axis, strict=True) if extent > 1]


class Access(NamedTuple):
    """How a view is best read or written."""

    along_depth: bool  # neighbours in memory differ in depth rather than in index
    vector: int  # aligned runs of this many elements are contiguous, and all inside the grid or all outside
    bounded: bool  # some elements lie outside the grid


@dataclass(frozen=True)
class Operand:
    tensor: str
    view: View


@dataclass(frozen=True)
class Product:
    problems: Axis
    rows: Axis
    columns: Axis
    depth: Axis
    left: Operand
    right: Operand
    out: Operand
    mask: str | None = None  # laid out like `right`, which counts as zero wherever this is not positive
    bias: str | None = None  # added to each row
    relu: bool = False
    sums: str | None = None  # receives each column of `right` summed over depth
    # The problems are the phases of a strided gradient. Each has only the taps that lie inside `left`'s grid,
    # so its depth's first two digits can stop one short.
    phased: bool = False
    sparse_out: bool = False  # some of `out` belongs to no problem, and has to be zeroed

    def fill(self, rows: int, columns: int) -> float:
        """The share of tiles of this size that the output fills."""
        padded = round_up(self.rows.size, rows) * round_up(self.columns.size, columns)
        return round(float(self.rows.size * self.columns.size / padded), 3)

    def _axes(self, operand: Operand) -> tuple[Axis, Axis]:
        """Those of its index and of its depth."""
        return self.rows if operand is self.left else self.columns, self.rows if operand is self.out else self.depth

    def is_bounded(self, operand: Operand) -> bool:
        """Whether some of its elements lie outside its grid."""
        view, (index, depth) = operand.view, self._axes(operand)
        moves, bounded = ((view.problem, self.problems), (view.index, index), (view.depth, depth)), False
        for digit, (origin, limit) in enumerate(((view.top, view.height), (view.left, view.width))):
            travel = [by[digit] * (along[digit] - 1) for by, along in moves]
            lowest, highest = (origin + sum(pick(0, far) for far in travel) for pick in (min, max))
            bounded |= lowest < 0 or highest >= limit
        return bounded and not (self.phased and operand is self.left)

    def is_run(self, operand: Operand, along_depth: bool) -> bool:
        """Whether the whole of an operand's depth, or of its index, is one run of memory with no padding."""
        view, axis = operand.view, self._axes(operand)[along_depth]
        step = view.depth if along_depth else view.index
        in_order = [
            move for move, extent in zip((axis.wide * axis.inner, axis.inner, 1), axis, strict=True) if extent > 1
        ]
        return (
            view.strides(step, axis) == in_order and step.inner == 1 and not (self.phased or self.is_bounded(operand))
        )

    def access(self, operand: Operand, widest: int) -> Access:
        view, (index, depth) = operand.view, self._axes(operand)
        by_index, by_depth = view.strides(view.index, index), view.strides(view.depth, depth)
        nearest = [min(map(abs, strides), default=2**62) for strides in (by_index, by_depth)]
        along_depth = operand is not self.out and nearest[1] < nearest[0]
        step, axis, others = (view.depth, depth, by_index) if along_depth else (view.index, index, by_depth)
        jumps = [1]
        if self.is_run(operand, along_depth):
            jumps = [axis.size]
        elif step.inner == 1 and axis.inner > 1:
            jumps = [axis.inner, *view.strides(step, axis)[:-1]]
        jumps += [
            view.top * view.stride_h + view.left * view.stride_w,
            *others,
            *view.strides(view.problem, self.problems),
        ]
        return Access(along_depth, math.gcd(widest, *jumps), self.is_bounded(operand))


def ceil_div(total: Each, part: Each) -> Each:
    return -(-total // part)


def round_up(total: Each, part: Each) -> Each:
    return ceil_div(total, part) * part
