"""What convolution and dense layers share: weights, a bias, a ReLU and three passes."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from gpubench.ops.fields import Switch
from gpubench.ops.hard import HardData, for_products
from gpubench.ops.op import PASSES, Arrays, Op, Tensor
from gpubench.ops.precision import Precision

_NEAR_ZERO = 0.1  # of a typical sum: well over the error of one in bfloat16


class Weighted(Op):
    passes: ClassVar[tuple[str, ...]] = PASSES
    is_product: ClassVar[bool] = True
    input_axes: ClassVar[tuple[str, ...]]
    weight_axes: ClassVar[tuple[str, ...]]
    output_axes: ClassVar[tuple[str, ...]]  # the bias runs along the second

    bias: Switch = True
    relu: Switch = False

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def weight_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def apply(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        """The output before bias and ReLU."""

    @abstractmethod
    def weight_gradient(self, x: np.ndarray, dy: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def input_gradient(self, w: np.ndarray, dy: np.ndarray) -> np.ndarray: ...

    def tensors(self) -> dict[str, Tensor]:
        x, y = self.activations()
        bias_axis, limit = self.output_axes[1], math.prod(self.weight_shape[1:]) ** -0.5
        w = partial(Tensor, self.weight_shape, "weight", axes=self.weight_axes)
        b = partial(Tensor, (y.shape[y.axes.index(bias_axis)],), "bias", axes=(bias_axis,))
        return {
            "x": x,
            "w": w(limit=limit),
            "b": b(limit=0.25),
            "y": replace(y, source="rectified"),
            "dy": y,
            "dx": x,
            "dw": w(always_float32=True),
            "db": b(always_float32=True),
        }

    def activations(self) -> tuple[Tensor, Tensor]:
        """The input and the output."""
        x = Tensor((self.batch, *self.input_shape), axes=self.input_axes)
        return x, Tensor((self.batch, *self.output_shape), axes=self.output_axes)

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("x", "w", "b") if self.bias else ("x", "w")
        operand = "x" if pass_ == "coefficient" else "w"
        return (operand, "dy", "y") if self.relu else (operand, "dy")

    def writes(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "coefficient":
            return ("dw", "db") if self.bias else ("dw",)
        return super().writes(pass_)

    def flops(self, pass_: str) -> int:
        return 2 * self.terms("coefficient") * math.prod(self.weight_shape)

    def terms(self, pass_: str) -> int:
        if pass_ == "forward":
            return math.prod(self.weight_shape[1:]) + self.bias
        if pass_ == "coefficient":
            return self.batch * math.prod(self.output_shape[1:])
        return math.prod(self.weight_shape) // self.input_shape[0]

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            y = self.apply(inputs["x"], inputs["w"])
            if self.bias:
                y += inputs["b"].reshape(-1, *[1] * (y.ndim - 2))
            return {"y": np.maximum(y, 0, out=y) if self.relu else y}
        dy = inputs["dy"] * (inputs["y"] > 0) if self.relu else inputs["dy"]
        if pass_ == "gradient":
            return {"dx": self.input_gradient(inputs["w"], dy)}
        outputs = {"dw": self.weight_gradient(inputs["x"], dy)}
        if self.bias:
            outputs["db"] = dy.sum(axis=(0, *range(2, dy.ndim)))
        return outputs

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        return self.reference(pass_, {name: v if name == "y" else np.abs(v) for name, v in inputs.items()})

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        operands = {"forward": ("x", "w"), "coefficient": ("x", "dy"), "gradient": ("dy", "w")}[pass_]
        return for_products(
            *operands, precision.reach_for(self.terms(pass_)), added=["b"] if pass_ == "forward" else []
        )

    def settled(self, layer: Arrays) -> Arrays:
        """No gradient arrives where the sum is so near zero that either side of the ReLU is right."""
        if not self.relu:
            return {}
        linear, read = self.model_copy(update={"relu": False}), {name: layer[name] for name in self.reads("forward")}
        sums = np.abs(linear.reference("forward", read)["y"])
        return {"dy": layer["dy"] * (sums > _NEAR_ZERO * sums.mean())}
