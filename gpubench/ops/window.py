"""Windows that slide over an image: the fields and geometry that convolution and pooling share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gpubench.ops.fields import CountOrZero, whole


def as_pair(value: Any) -> Any:
    if isinstance(value, str) and len(parts := re.split("[xX\u00d7]", value)) > 1:
        value = parts
    if not isinstance(value, list | tuple):
        return (value, value)
    if len(value) != 2:
        raise ValueError(f"expected a number or [height, width], got {list(value)!r:.60}")
    return value


def _sides(value: Any) -> Any:
    try:
        return tuple(as_pair(axis) for axis in as_pair(value))
    except ValueError:
        raise ValueError(f"expected a number, [height, width] or [[top, bottom], [left, right]], got {value}") from None


_Extent = Annotated[int, Field(strict=True, ge=1, lt=2**20), BeforeValidator(whole)]
Pair = Annotated[tuple[_Extent, _Extent], BeforeValidator(as_pair)]
Padding = Annotated[tuple[tuple[CountOrZero, CountOrZero], tuple[CountOrZero, CountOrZero]], BeforeValidator(_sides)]
NO_PADDING = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Slide:
    """A window's travel along one axis: tap `t` of output `o` reads input `o * stride + t * dilation - before`."""

    size: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        room = self.size + self.before + self.after - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        starts_past_the_image = (count - 1) * self.stride >= self.size + self.before
        return count - starts_past_the_image

    @property
    def taps_inside(self) -> int:
        """Over all outputs, the taps that lie inside the image."""
        return sum(pair[0].stop - pair[0].start for pair in map(self.overlap, range(self.kernel)) if pair)

    def overlap(self, tap: int) -> tuple[slice, slice] | None:
        """The outputs for which a tap lies inside the image, and the inputs that it reads for them."""
        shift = tap * self.dilation - self.before
        first = max(0, -(shift // self.stride))
        last = min(self.outputs - 1, (self.size - 1 - shift) // self.stride)
        if last < first:
            return None
        return slice(first, last + 1), slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)


def require_fit(down: Slide, across: Slide) -> None:
    for axis, slide in (("height", down), ("width", across)):
        if slide.outputs < 1:
            padded = slide.size + slide.before + slide.after
            raise ValueError(f"kernel: it spans {slide.reach}, but the input's {axis} is {padded} with its padding")


def taps(down: Slide, across: Slide) -> Iterator[tuple[int, int, tuple[Any, ...], tuple[Any, ...]]]:
    """Each tap's row and column, with its output and input pixels as indices into the last two axes."""
    for row in range(down.kernel):
        for column in range(across.kernel):
            rows, columns = down.overlap(row), across.overlap(column)
            if rows and columns:
                yield row, column, (..., rows[0], columns[0]), (..., rows[1], columns[1])
