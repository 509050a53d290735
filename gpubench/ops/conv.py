"""Two-dimensional convolution."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import model_validator

from gpubench.ops.fields import Count
from gpubench.ops.inputs import IMAGE_AXES, Image
from gpubench.ops.weighted import Weighted
from gpubench.ops.window import NO_PADDING, Padding, Pair, Slide, require_fit
from gpubench.threads import spans

# The reference multiplies this many elements of windows at once, but enough pixels to be worth reading the weights.
_WINDOW_ELEMENTS = 1 << 20
_LEAST_PIXELS = 64

Block = tuple[slice, ...]  # of images, output rows and output columns


class Filtering(Weighted):
    """The fields of a convolution, and of its transpose."""

    input_axes: ClassVar[tuple[str, ...]] = IMAGE_AXES
    weight_axes: ClassVar[tuple[str, ...]] = ("filter", "channel", "tap_row", "tap_column")
    output_axes: ClassVar[tuple[str, ...]] = ("batch", "filter", "row", "column")

    input: Image
    filters: Count
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Padding = NO_PADDING
    dilation: Pair = (1, 1)
    groups: Count = 1

    @model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        for what, count in (("input channels", self.input.channels), ("filters", self.filters)):
            if count % self.groups:
                raise ValueError(f"groups: {self.groups} does not divide the {count} {what}")
        return self


class Conv(Filtering):
    name: ClassVar[str] = "conv"

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        require_fit(*self.slides)
        return self

    @property
    def slides(self) -> tuple[Slide, Slide]:
        down, across = (
            Slide(size, self.kernel[axis], self.stride[axis], *self.padding[axis], dilation=self.dilation[axis])
            for axis, size in enumerate((self.input.height, self.input.width))
        )
        return down, across

    @property
    def output(self) -> Image:
        return _output(self)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.input.shape

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.filters, self.input.channels // self.groups, *self.kernel)

    def useful_flops(self, pass_: str) -> int:
        """Without the products with padding."""
        down, across = (slide.taps_inside for slide in self.slides)
        return 2 * self.batch * self.filters * self.weight_shape[1] * down * across

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("batch", "filter") if self.groups == 1 else ("batch",)

    def resized(self, axis: str, length: int) -> Self:
        return self.model_copy(update={"filters": length}) if axis == "filter" else self.with_batch(length)

    def apply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        windows, weights = self._windows(self._padded(x)), self._by_group(w)
        y = np.empty((len(x), self.groups, self.filters // self.groups, *self.output_shape[1:]), x.dtype)
        for images, rows, columns in self._blocks(len(x)):
            block = np.moveaxis(y[images, ..., rows, columns], 0, 2)
            block[...] = (weights @ _as_matrices(windows[:, images, rows, columns]).mT).reshape(block.shape)
        return y.reshape(len(x), *self.output_shape)

    def weight_gradient(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        windows = self._windows(self._padded(x))
        dw = sum(self._by_filter(dy, block) @ _as_matrices(windows[:, *block]) for block in self._blocks(len(x)))
        return np.ascontiguousarray(np.moveaxis(np.reshape(dw, (self.filters, *self.kernel, -1)), -1, 1))

    def input_gradient(self, w: np.ndarray, dy: np.ndarray) -> np.ndarray:
        padded, weights = self._padded(np.zeros((len(dy), *self.input.shape), dy.dtype)), self._by_group(w)
        windows = self._windows(padded)
        for block in self._blocks(len(dy)):
            targets = windows[:, *block]
            terms = (self._by_filter(dy, block).mT @ weights).reshape(targets.shape)
            for row, column in np.ndindex(self.kernel):  # windows overlap, but one tap's pixels do not
                targets[..., row, column, :] += terms[..., row, column, :]
        return self._image_in(padded).reshape(len(dy), *self.input.shape)

    def _padded(self, x: np.ndarray) -> np.ndarray:
        """[group, image, row, column, channel], in which a window's rows are contiguous."""
        extents = (slide.before + slide.size + slide.after for slide in self.slides)
        padded = np.zeros((self.groups, len(x), *extents, self.weight_shape[1]), x.dtype)
        inside = self._image_in(padded)
        inside[...] = x.reshape(inside.shape)
        return padded

    def _image_in(self, padded: np.ndarray) -> np.ndarray:
        """A view without the padding, as [image, group, channel, row, column]."""
        rows, columns = (slice(slide.before, slide.before + slide.size) for slide in self.slides)
        return padded[:, :, rows, columns].transpose(1, 0, 4, 2, 3)

    def _windows(self, padded: np.ndarray) -> np.ndarray:
        """A view as [group, image, output row, output column, tap row, tap column, channel]."""
        reach = tuple(slide.reach for slide in self.slides)
        every = sliding_window_view(padded, reach, axis=(2, 3), writeable=True)
        pixels, taps = ([slice(None, None, step) for step in steps] for steps in (self.stride, self.dilation))
        return np.moveaxis(every[:, :, *pixels, :, *taps], 4, -1)

    def _blocks(self, images: int) -> Iterator[Block]:
        """Cuts the output pixels into blocks whose windows take little memory, whatever the shape."""
        _, height, width = self.output_shape
        pixels = max(_LEAST_PIXELS, _WINDOW_ELEMENTS // (self.input.channels * math.prod(self.kernel)))
        steps = max(1, pixels // (height * width)), max(1, pixels // width), pixels
        return itertools.product(*map(spans, (images, height, width), steps))

    def _by_group(self, w: np.ndarray) -> np.ndarray:
        """[group, filter, tap and channel]."""
        return np.moveaxis(w, 1, -1).reshape(self.groups, self.filters // self.groups, -1)

    def _by_filter(self, dy: np.ndarray, block: Block) -> np.ndarray:
        """[group, filter, output pixel]."""
        images, rows, columns = block
        return np.moveaxis(dy[images, :, rows, columns], 0, 1).reshape(self.groups, self.filters // self.groups, -1)


def _as_matrices(windows: np.ndarray) -> np.ndarray:
    """A copy as [group, output pixel, tap and channel]."""
    return np.ascontiguousarray(windows).reshape(len(windows), -1, math.prod(windows.shape[4:]))


@lru_cache(maxsize=10_000)  # every count asks for it
def _output(op: Conv) -> Image:
    down, across = op.slides
    return Image(channels=op.filters, height=down.outputs, width=across.outputs)
