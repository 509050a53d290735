"""Local response normalisation across channels: y = x (k + alpha mean(x^2))^-beta."""

import math
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops.fields import Count, Real
from gpubench.ops.hard import HardData, scaled, with_zeros
from gpubench.ops.inputs import Image
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import tensor_of


class Lrn(Op):
    """Channel c's window runs from c - size // 2 to c + (size - 1) // 2, and stops at the edges of its group."""

    name: ClassVar[str] = "lrn"

    input: Image
    size: Count
    alpha: Annotated[Real, Field(ge=0, le=1e6)] = 1e-4
    beta: Annotated[Real, Field(ge=0, le=4)] = 0.75
    k: Annotated[Real, Field(ge=1e-6, le=1e6)] = 1.0
    groups: Count = 1

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.input.channels % self.groups:
            raise ValueError(f"groups: {self.groups} does not divide the {self.input.channels} input channels")
        return self

    @property
    def output(self) -> Image:
        return self.input

    def tensors(self) -> dict[str, Tensor]:
        # With inputs near 1 the usual alpha makes the layer all but the identity, which would pass any check.
        limit = min(2 * math.sqrt(self.k / self.alpha), 1e4) if self.alpha else 1.0
        y = tensor_of(self.input, self.batch)
        return {"x": tensor_of(self.input, self.batch, limit), "y": y, "dy": y, "dx": y}

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x",) if pass_ == "forward" else ("x", "dy")

    def flops(self, pass_: str) -> int:
        return 2 * self.terms(pass_) * self.batch * math.prod(self.input.shape)

    def terms(self, pass_: str) -> int:
        return self.size if pass_ == "forward" else 2 * self.size

    def extra_roundings(self) -> float:
        # A power is exp2(beta log2 s): the logarithm's error grows with its size and lands in the exponent.
        return (1 + self.beta) * (12 + 4 * abs(math.log2(self.k)))

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            return {"y": inputs["x"] * self._scale(inputs["x"]) ** -self.beta}
        direct, through_scale = self._gradient_parts(inputs["x"], inputs["dy"])
        return {"dx": direct - through_scale}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            return super().magnitude(pass_, inputs)
        direct, through_scale = self._gradient_parts(np.abs(inputs["x"]), np.abs(inputs["dy"]))
        return {"dx": direct + through_scale}

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return [scaled("large values", {"x": 2}), scaled("tiny values", {"x": -precision.reach}), with_zeros(["x"])]

    def _scale(self, x: np.ndarray) -> np.ndarray:
        return self.k + self.alpha / self.size * self._window_sums(x * x, self.size // 2, (self.size - 1) // 2)

    def _gradient_parts(self, x: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = self._scale(x)
        direct = dy * scale**-self.beta
        sums = self._window_sums(direct * x / scale, (self.size - 1) // 2, self.size // 2)
        return direct, 2 * self.alpha * self.beta / self.size * x * sums

    def _window_sums(self, values: np.ndarray, before: int, after: int) -> np.ndarray:
        channels = self.input.channels // self.groups
        grouped = values.reshape(len(values), self.groups, channels, -1)
        sums = grouped.copy()
        for distance in range(1, min(before + 1, channels)):
            sums[:, :, distance:] += grouped[:, :, :-distance]
        for distance in range(1, min(after + 1, channels)):
            sums[:, :, :-distance] += grouped[:, :, distance:]
        return sums.reshape(values.shape)
