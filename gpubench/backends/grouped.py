"""A convolution whose groups are too small to be matrix products, as every backend's direct kernel sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from gpubench.backends.product import ceil_div
from gpubench.ops import Case, Conv
from gpubench.ops.window import Slide

# With more channels or filters a group than this, a product's tile is at least half full.
_MOST_A_GROUP = 8
# A thread of a GPU keeps a sum for each tap, and the loop over taps is unrolled.
_MOST_TAPS = 64
_MOST_REACH, _MOST_STRIDE = 32, 4


class Walk(NamedTuple):
    """One axis of a pass. It is cut into cells, which all use the taps alike.

    Tap `t` of cell `c` reads element `c * read_step + shift(t)` and adds to element `c * write_step + phase(t)`.
    A forward pass's cell is one output. A gradient's is one stride of the input, so it multiplies no inserted zeros.
    """

    reads: int  # the extent of the tensor that is read
    writes: int
    taps: int
    stride: int
    dilation: int
    before: int
    backward: bool

    @classmethod
    def of(cls, slide: Slide, backward: bool) -> "Walk":
        ends = (slide.outputs, slide.size) if backward else (slide.size, slide.outputs)
        return cls(*ends, slide.kernel, slide.stride, slide.dilation, slide.before, backward)

    @property
    def read_step(self) -> int:
        return 1 if self.backward else self.stride

    @property
    def write_step(self) -> int:
        return self.stride if self.backward else 1

    @property
    def cells(self) -> int:
        return int(ceil_div(self.writes, self.write_step))

    def shift(self, tap: int) -> int:
        reach = tap * self.dilation - self.before
        return -(reach // self.stride) if self.backward else reach

    def phase(self, tap: int) -> int:
        return (tap * self.dilation - self.before) % self.write_step

    @property
    def first(self) -> int:
        """The least shift."""
        return min(self.shift(0), self.shift(self.taps - 1))

    @property
    def span(self) -> int:
        """The elements from a cell's first read to its last."""
        return abs(self.shift(self.taps - 1) - self.shift(0)) + 1


@dataclass(frozen=True)
class Grouped:
    """In the batch-last layout. The coefficient pass walks as the forward pass does, and reads dy where that writes."""

    op: Conv
    down: Walk
    across: Walk
    sources: int  # a group's planes in the tensor that is read
    targets: int
    # How far apart the weights of neighbouring taps, sources and targets lie. A group's follow the last one's filters.
    tap_step: int
    source_step: int
    target_step: int

    @classmethod
    def of(cls, case: Case) -> "Grouped":
        op, backward = case.op, case.pass_ == "gradient"
        assert isinstance(op, Conv)
        down, across = (Walk.of(slide, backward) for slide in op.slides)
        channels, filters = op.input.channels // op.groups, op.filters // op.groups
        if backward:
            return cls(op, down, across, filters, channels, channels * op.filters, 1, op.filters)
        return cls(op, down, across, channels, filters, channels * op.filters, op.filters, 1)

    @property
    def group_step(self) -> int:
        return self.op.filters // self.op.groups


def has_small_groups(op: Conv) -> bool:
    return (
        op.groups > 1
        and max(op.input.channels, op.filters) <= _MOST_A_GROUP * op.groups
        and op.kernel[0] * op.kernel[1] <= _MOST_TAPS
        and all(slide.reach <= _MOST_REACH and slide.stride <= _MOST_STRIDE for slide in op.slides)
    )
