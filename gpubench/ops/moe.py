"""A mixture of experts: each token passes through the few two-layer networks that a router chose for it.

The router is a layer of its own. The weights are stacked as transformers stacks them, and the first half of a gated
expert's projections is its gate. A sequence's padding is computed like any other step.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops.activation import Function, value_and_slope
from gpubench.ops.bounds import ROUNDOFF, Bounds
from gpubench.ops.fields import Count, Real, Switch
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import tensor_of

_MOST_EXPERTS = 1 << 20
_MOST_SCORES = 1 << 24  # that are drawn to choose experts. Further tokens repeat the choices
_SPREAD = 4.0  # of w_up, at which the projections reach past every function's bends


@lru_cache(maxsize=8)
def seeded_choices(tokens: int, experts: int, active: int, skew: float) -> np.ndarray:
    """[token, slot]: different experts for each token, of which the nth likeliest has a weight of n ** -skew."""
    ranks = np.random.default_rng(experts).permutation(experts) + 1
    noise = np.random.default_rng(0).gumbel(size=(min(tokens, _MOST_SCORES // experts), experts))
    return np.argsort(skew * np.log(ranks) - noise, axis=1)[:, :active].astype(np.int32)


class Moe(Op):
    name: ClassVar[str] = "moe"
    passes: ClassVar[tuple[str, ...]] = ("forward",)
    is_product: ClassVar[bool] = True
    is_exact: ClassVar[bool] = False

    input: Vector | Sequences
    experts: Annotated[Count, Field(le=_MOST_EXPERTS)]
    active: Count
    units: Count
    function: Function = "silu"
    gated: Switch = True
    bias: Switch = False
    skew: Annotated[Real, Field(ge=0)] = 0.0

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.active > self.experts:
            raise ValueError(f"active: a token cannot choose {self.active} of {self.experts} experts")
        if isinstance(self.input, Vector) and self.input.nonzeros:
            raise ValueError(f"input: moe needs dense features, but gets {self.input}")
        return self._require_features()

    @property
    def output(self) -> Vector | Sequences:
        return self.input

    @property
    def features(self) -> int:
        return self.input.shape[-1]

    @property
    def projections(self) -> int:
        """The outputs of an expert's first product."""
        return self.units * (2 if self.gated else 1)

    @property
    def rows(self) -> int:
        """The tokens, padding included."""
        return self.batch * (self.sequences.steps if self.sequences else 1)

    @property
    def pairs(self) -> int:
        """Of a token and one of its experts."""
        return self.rows * self.active

    @property
    def chosen(self) -> int:
        """The experts that at least one token chooses."""
        return int(np.count_nonzero(np.bincount(self._choices.reshape(-1))))

    @property
    def _choices(self) -> np.ndarray:
        return seeded_choices(self.rows, self.experts, self.active, self.skew)

    @property
    def learnt(self) -> tuple[str, ...]:
        return ("w_up", "w_down", *("b_up", "b_down") * self.bias)

    @property
    def parameters(self) -> int:
        tensors = self.tensors()
        return sum(tensors[name].size for name in self.learnt)

    def tensors(self) -> dict[str, Tensor]:
        x = tensor_of(self.input, self.batch)
        slots = Tensor((*x.shape[:-1], self.active), "integers", axes=(*x.axes[:-1], "slot"))
        up, down = (self.experts, self.projections), (self.experts, self.features)
        up_axes, down_axes = ("expert", "projection"), ("expert", "feature")
        return {
            "x": x,
            "choices": slots,
            "shares": replace(slots, role="matrix", always_float32=True),
            "w_up": Tensor((*up, self.features), "matrix", _SPREAD * self.features**-0.5, axes=(*up_axes, "feature")),
            "w_down": Tensor((*down, self.units), "matrix", self.units**-0.5, axes=(*down_axes, "unit")),
            "b_up": Tensor(up, "bias", axes=up_axes),
            "b_down": Tensor(down, "bias", 0.25, axes=down_axes),
            "y": x,
        }

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x", "choices", "shares", *self.learnt)

    def read_share(self, pass_: str, name: str) -> float | None:
        return self.chosen / self.experts if name in self.learnt else None

    def flops(self, pass_: str) -> int:
        return 2 * self.pairs * self.features * (self.projections + self.units)

    def terms(self, pass_: str) -> int:
        return self.features + self.active * self.units

    def integers(self) -> Arrays:
        return {"choices": np.resize(self._choices, self.tensors()["choices"].shape)}

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        """A token's shares are positive and unequal, and add up to 1."""
        if name != "shares":
            return noise
        scores = np.abs(noise) + np.float32(0.25)
        return np.asarray(scores / scores.sum(-1, keepdims=True))

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("batch", "step") if self.sequences else ("batch",)

    def resized(self, axis: str, length: int) -> Self:
        return self.with_steps(length) if axis == "step" else self.with_batch(length)

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """Every kernel rounds the hidden values to its operands' format. A library rounds each step's result too."""
        terms = self.terms(pass_)
        in_sums = ROUNDOFF * (32 + roundings + 4 * math.sqrt(terms) + precision.truncates * terms / 2)
        if not inexact:
            return Bounds(in_sums + 2 * precision.operand_roundoff)
        return Bounds(16 * in_sums + 4 * max(1, math.sqrt(self.active / 8)) * precision.operand_roundoff)

    def _routed(self, inputs: Arrays) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each chosen expert, with its tokens and a column of their shares."""
        choices, shares = inputs["choices"].reshape(-1), inputs["shares"].reshape(-1, 1)
        order = np.argsort(choices, kind="stable")
        experts, starts = np.unique(choices[order], return_index=True)
        for expert, pairs in zip(experts, np.split(order, starts[1:]), strict=True):
            yield expert, pairs // self.active, shares[pairs]

    def _affine(self, x: np.ndarray, inputs: Arrays, side: str, expert: int, power: int = 1) -> np.ndarray:
        """One of an expert's two layers, with its weights and bias raised to a power."""
        w = inputs[f"w_{side}"][expert]
        sums = x @ (w if power == 1 else w**power).T
        return sums + inputs[f"b_{side}"][expert] ** power if self.bias else sums

    def _halves(self, projected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the function is applied to, and what its value is multiplied by."""
        gate = projected[:, : self.units]
        return gate, projected[:, self.units :] if self.gated else np.ones_like(gate)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        x = inputs["x"].reshape(-1, self.features)
        y = np.zeros_like(x)
        for expert, tokens, shares in self._routed(inputs):
            gate, other = self._halves(self._affine(x[tokens], inputs, "up", expert))
            hidden = value_and_slope(self.function, gate)[0] * other
            y[tokens] += shares * self._affine(hidden, inputs, "down", expert)
        return {"y": y.reshape(inputs["x"].shape)}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """The root of the sum of the squares of all that is rounded on the way, each as much as it counts in y.

        Rounding errors add up at random. The plain sum of thousands of hidden values would dwarf y itself.
        """
        x = inputs["x"].reshape(-1, self.features)
        squares = np.zeros_like(x)
        for expert, tokens, shares in self._routed(inputs):
            projected = self._affine(x[tokens], inputs, "up", expert)
            gate, other = self._halves(projected)
            in_gate, in_other = self._halves(projected**2 + self._affine(x[tokens] ** 2, inputs, "up", expert, 2))
            value = value_and_slope(self.function, gate)[0]
            in_hidden = (in_gate + value**2) * other**2 + value**2 * in_other  # no function's slope is far over 1
            output = self._affine(value * other, inputs, "down", expert)
            squares[tokens] += shares**2 * (output**2 + self._affine(in_hidden, inputs, "down", expert, 2))
        return {"y": np.sqrt(squares).reshape(inputs["x"].shape)}
