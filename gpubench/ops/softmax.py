"""Softmax over the features."""

import math
from typing import ClassVar

import numpy as np

from gpubench.ops.bounds import FLOAT16_LEAST_NORMAL
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.logits import LOGIT_LIMIT, leading_logits, shifted_logits
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of


class Softmax(Shaped):
    name: ClassVar[str] = "softmax"

    input: Vector | Sequences

    def tensors(self) -> dict[str, Tensor]:
        y = tensor_of(self.input, self.batch)
        return {"x": tensor_of(self.input, self.batch, LOGIT_LIMIT), "y": y, "dy": y, "dx": y}

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x",) if pass_ == "forward" else ("y", "dy")

    def flops(self, pass_: str) -> int:
        return 4 * self.elements

    def terms(self, pass_: str) -> int:
        return self.features

    def extra_roundings(self) -> float:
        return 16 + math.sqrt(self.features) / 2

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return [*shifted_logits(8, 200, 2000), *leading_logits(self.tensors()["x"], precision)]

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            shares = np.exp(inputs["x"] - inputs["x"].max(-1, keepdims=True))
            return {"y": shares / shares.sum(-1, keepdims=True)}
        y, dy = inputs["y"], inputs["dy"]
        return {"dx": y * (dy - (y * dy).sum(-1, keepdims=True))}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":  # an exponential magnifies its argument's rounding
            below = inputs["x"].max(-1, keepdims=True) - inputs["x"]
            return {"y": self.reference(pass_, inputs)["y"] * (1 + below / 8)}
        y, dy = np.abs(inputs["y"]), np.abs(inputs["dy"])
        # What float16 loses of its smallest shares has random signs in their sum.
        lost = 2 * FLOAT16_LEAST_NORMAL * np.linalg.norm(dy, axis=-1, keepdims=True)
        return {"dx": (y + FLOAT16_LEAST_NORMAL) * (dy + (y * dy).sum(-1, keepdims=True) + lost)}
