"""Maximum and average pooling. Padding takes no part in either."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.fields import Switch
from gpubench.ops.hard import HardData, scaled, with_zeros
from gpubench.ops.inputs import Image
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import tensor_of
from gpubench.ops.spotlight import few_terms
from gpubench.ops.window import NO_PADDING, Padding, Pair, Slide, require_fit, taps

_FEW_TAPS = 64  # of which one that is missing shows in 16 bits


class Pool(Op):
    input: Image
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Padding = NO_PADDING
    ceil_mode: Switch = False

    @model_validator(mode="before")
    @classmethod
    def _stride_defaults_to_the_kernel(cls, fields: Any) -> Any:
        return {"stride": fields["kernel"], **fields} if "kernel" in fields else fields

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        for slide in self.slides:
            if (margin := max(slide.before, slide.after)) >= slide.kernel:
                raise ValueError(
                    f"padding: {margin} leaves a window empty; it must be under the kernel's {slide.kernel}"
                )
        require_fit(*self.slides)
        return self

    @property
    def slides(self) -> tuple[Slide, Slide]:
        down, across = (
            Slide(size, self.kernel[axis], self.stride[axis], *self.padding[axis], ceil_mode=self.ceil_mode)
            for axis, size in enumerate((self.input.height, self.input.width))
        )
        return down, across

    @property
    def output(self) -> Image:
        down, across = self.slides
        return Image(channels=self.input.channels, height=down.outputs, width=across.outputs)

    def tensors(self) -> dict[str, Tensor]:
        x, y = tensor_of(self.input, self.batch), tensor_of(self.output, self.batch)
        return {"x": x, "y": y, "dy": y, "dx": x}

    def flops(self, pass_: str) -> int:
        return self.batch * math.prod(self.output_shape) * math.prod(self.kernel)

    def terms(self, pass_: str) -> int:
        if pass_ == "forward":
            return math.prod(self.kernel)
        return math.prod(-(-slide.kernel // slide.stride) for slide in self.slides)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        (source, *_), reach = self.reads(pass_), precision.reach_for(self.terms(pass_))
        sizes = [scaled(f"{size} values", {source: power}) for size, power in (("large", reach), ("tiny", -reach))]
        return [*sizes, with_zeros([source])]


class AvgPool(Pool):
    name: ClassVar[str] = "avg_pool"

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x",) if pass_ == "forward" else ("dy",)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        sets, window = super().hard_data(pass_, precision), math.prod(self.kernel)
        if pass_ != "forward" or window <= _FEW_TAPS:
            return sets
        count = math.ceil(8 * self.input.height * self.input.width / window)
        return [*sets, *few_terms("x", self.tensors()["x"], ("row", "column"), count)]

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        source = inputs["x" if pass_ == "forward" else "dy"]
        down, across = ([*filter(None, map(slide.overlap, range(slide.kernel)))] for slide in self.slides)
        counts = np.zeros(self.output_shape[1:], source.dtype)
        for _, _, outputs, _ in taps(*self.slides):
            counts[outputs] += 1
        # A window's sum is one down the rows and then one across the columns.
        by_row = np.zeros((len(source), *self.output_shape[:2], self.input.width), source.dtype)
        if pass_ == "forward":
            y = np.zeros((len(source), *self.output_shape), source.dtype)
            for outputs_down, rows in down:
                by_row[:, :, outputs_down] += source[:, :, rows]
            for outputs_across, columns in across:
                y[..., outputs_across] += by_row[..., columns]
            return {"y": y / counts}
        shares, dx = source / counts, np.zeros((len(source), *self.input.shape), source.dtype)
        for outputs_across, columns in across:
            by_row[..., columns] += shares[..., outputs_across]
        for outputs_down, rows in down:
            dx[:, :, rows] += by_row[:, :, outputs_down]
        return {"dx": dx}


class MaxPool(Pool):
    """`argmax` numbers a window's taps row by row. In the reference the first of equal maxima wins."""

    name: ClassVar[str] = "max_pool"

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        return tensors | {"argmax": replace(tensors["y"], role="index", limit=math.prod(self.kernel))}

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x",) if pass_ == "forward" else ("dy", "argmax")

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y", "argmax") if pass_ == "forward" else ("dx",)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            x = inputs["x"]
            y = np.full((len(x), *self.output_shape), -np.inf, x.dtype)
            argmax = np.zeros(y.shape, np.int32)
            for row, column, outputs, pixels in taps(*self.slides):
                np.copyto(argmax[outputs], row * self.kernel[1] + column, where=x[pixels] > y[outputs])
                np.maximum(y[outputs], x[pixels], out=y[outputs])
            return {"y": y, "argmax": argmax}
        dy = inputs["dy"]
        dx = np.zeros((len(dy), *self.input.shape), dy.dtype)
        for row, column, outputs, pixels in taps(*self.slides):
            dx[pixels] += dy[outputs] * (inputs["argmax"][outputs] == row * self.kernel[1] + column)
        return {"dx": dx}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "gradient":
            return super().magnitude(pass_, inputs)
        nothing_is_summed = np.zeros((len(inputs["x"]), *self.output_shape), np.float32)
        return {"y": nothing_is_summed, "argmax": nothing_is_summed}

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        far = np.float32(2.0**precision.reach)
        negative = HardData("windows that are all negative", lambda inputs: {"x": (inputs["x"] - 2) * far})
        sets = super().hard_data(pass_, precision)
        return [negative, *sets] if pass_ == "forward" else sets

    def alternatives(self, pass_: str, inputs: Arrays, outputs: Arrays, expected: Arrays) -> Arrays:
        """Any of equal maxima may win."""
        if pass_ != "forward" or "argmax" not in outputs:
            return {}
        argmax = expected["argmax"].copy()
        for row, column, places, pixels in taps(*self.slides):
            tap = row * self.kernel[1] + column
            argmax[places][(outputs["argmax"][places] == tap) & (inputs["x"][pixels] == expected["y"][places])] = tap
        return {"argmax": argmax}

    def settled(self, layer: Arrays) -> Arrays:
        """No gradient arrives at a window with equal maxima."""
        y = self.reference("forward", layer)["y"]
        winners = np.zeros(y.shape, np.int32)
        for _, _, places, pixels in taps(*self.slides):
            winners[places] += layer["x"][pixels] == y[places]
        return {"dy": layer["dy"] * (winners == 1)}
