"""A transposed convolution: the gradient pass of the convolution that takes its output back to its input."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from gpubench.ops.conv import Conv, Filtering
from gpubench.ops.fields import CountOrZero
from gpubench.ops.inputs import Image
from gpubench.ops.op import Tensor
from gpubench.ops.window import as_pair


class ConvTranspose(Filtering):
    """Its weights are [input channel, filter of a group, row, column], as PyTorch's are."""

    name: ClassVar[str] = "conv_transpose"
    weight_axes: ClassVar[tuple[str, ...]] = ("channel", "filter", "tap_row", "tap_column")

    output_padding: Annotated[tuple[CountOrZero, CountOrZero], BeforeValidator(as_pair)] = (0, 0)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if any(extra >= stride for extra, stride in zip(self.output_padding, self.stride, strict=True)):
            raise ValueError(
                f"output_padding: {list(self.output_padding)} must be under the stride, {list(self.stride)}"
            )
        if min(self._extents) < 1:
            raise ValueError("padding: it leaves nothing of the output")
        return self

    @property
    def _extents(self) -> list[int]:
        axes = self.input.shape[1:], self.stride, self.kernel, self.dilation, self.padding, self.output_padding
        return [
            (size - 1) * stride + (kernel - 1) * dilation + 1 - sum(padding) + extra
            for size, stride, kernel, dilation, padding, extra in zip(*axes, strict=True)
        ]

    @property
    def output(self) -> Image:
        height, width = self._extents
        return Image(channels=self.filters, height=height, width=width)

    @property
    def mirror(self) -> Conv:
        """The convolution with the same weights, from this layer's output to its input."""
        same = {name: getattr(self, name) for name in ("batch", "kernel", "stride", "padding", "dilation", "groups")}
        return Conv(input=self.output, filters=self.input.channels, bias=False, **same)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.input.shape

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.input.channels, self.filters // self.groups, *self.kernel)

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        return tensors | {"w": replace(tensors["w"], limit=self.terms("forward") ** -0.5)}

    def flops(self, pass_: str) -> int:
        return self.mirror.flops(pass_)

    def useful_flops(self, pass_: str) -> int:
        return self.mirror.useful_flops(pass_)

    def terms(self, pass_: str) -> int:
        if pass_ == "forward":
            return self.input.channels // self.groups * math.prod(self.kernel) + self.bias
        return (
            math.prod(self.weight_shape[1:])
            if pass_ == "gradient"
            else max(super().terms(pass_), self.mirror.terms(pass_))
        )

    def apply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.mirror.input_gradient(w, x))

    def weight_gradient(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return self.mirror.weight_gradient(dy, x)

    def input_gradient(self, w: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return self.mirror.apply(dy, w)
