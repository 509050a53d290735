"""Softmax over the features."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from gpubench.ops.bounds import FLOAT16_LEAST_NORMAL
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.logits import LOGIT_LIMIT, leading_logits, shifted_logits, with_leads
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of
from gpubench.ops.spotlight import Spotlight

_TERMS = 32  # of a row's sum that matter: the most of which each is still well over the widest bound, 1.6%


def _few_terms_of_the_gradient(x: Tensor) -> list[HardData]:
    """A few shares have a `dy`. One more has none, so its `dx` shows the row's sum with no term of its own beside it.

    One series of sets takes the positions from the riskiest on, and a second from the other end.
    """
    terms, witness = (Spotlight.on(x, x.axes[-1:], count) for count in (_TERMS, 1))

    def change(turn: int, inputs: Arrays) -> Arrays:
        is_lead = terms.mask(turn) | witness.mask(-1 - turn)
        return {"x": with_leads(inputs["x"], is_lead), "dy": terms.lit(inputs["dy"], turn)}

    first = terms.in_turns("a few dominant logits, with the only non-zero dy", change)
    second = terms.in_turns("a few other dominant logits", lambda turn, inputs: change(-1 - turn, inputs))
    return [replace(one, is_coarse=False) for one in (*first, *second)]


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
        x = self.tensors()["x"]
        few = leading_logits(x, precision, _TERMS) if pass_ == "forward" else _few_terms_of_the_gradient(x)
        return [*shifted_logits(8, 200, 2000), *few]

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
