"""A mixture of experts: each token passes through the few two-layer networks that a router chose for it.

The router is a layer of its own. The weights are stacked as transformers stacks them, and the first half of a gated
expert's projections is its gate. A sequence's padding is computed like any other step.
"""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops import moe_data, moe_reference
from gpubench.ops.activation import Function
from gpubench.ops.bounds import ROUNDOFF, Bounds
from gpubench.ops.dtypes import DTYPES
from gpubench.ops.fields import Count, Real, Switch
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.quantised import FORMATS, FormatName, Quantised, require_storable, with_default_group
from gpubench.ops.quantised_data import by_group
from gpubench.ops.shaped import tensor_of

_MOST_EXPERTS = 1 << 20
# w_up's test values over a dense layer's, at which the projections reach past every function's bends.
_SPREAD, _QUANTISED_SPREAD = 4.0, 8.0
_AXES = {"up": ("expert", "projection", "feature"), "down": ("expert", "feature", "unit")}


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
    weights: FormatName | None = None
    group: Count | None = None

    _has_a_group = model_validator(mode="before")(with_default_group)

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.active > self.experts:
            raise ValueError(f"active: a token cannot choose {self.active} of {self.experts} experts")
        if isinstance(self.input, Vector) and self.input.nonzeros:
            raise ValueError(f"input: moe needs dense features, but gets {self.input}")
        self._require_features()
        require_storable(self.weights, self.group, self.features)
        require_storable(self.weights, self.group, self.units, "units")
        return self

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
        return moe_data.choices_of(self.rows, self.experts, self.active, self.skew)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, int, int]]:
        return {
            "up": (self.experts, self.projections, self.features),
            "down": (self.experts, self.features, self.units),
        }

    @property
    def weight_format(self) -> str | None:
        return self.weights

    @property
    def quantised(self) -> dict[str, Quantised]:
        """By side, "up" and "down", if the weights are."""
        if not self.weights:
            return {}
        shapes = self.weight_shapes
        return {side: Quantised.of(self.weights, self.group, f"w_{side}", shapes[side], _AXES[side]) for side in shapes}

    @property
    def quantises_activations(self) -> bool:
        """Both x and the hidden values."""
        return self.weights is not None and FORMATS[self.weights].quantises_activations

    @property
    def biases(self) -> tuple[str, ...]:
        return ("b_up", "b_down") if self.bias else ()

    @property
    def parameters(self) -> int:
        return sum(experts * rows * (depth + self.bias) for experts, rows, depth in self.weight_shapes.values())

    def _of_a_side(self, side: str) -> dict[str, Tensor]:
        """Its weights, any scales, and its bias."""
        shape, axes, is_up = self.weight_shapes[side], _AXES[side], side == "up"
        tensors = {f"w_{side}": Tensor(shape, "matrix", _SPREAD**is_up * shape[2] ** -0.5, axes=axes)}
        if matrix := self.quantised.get(side):
            tensors, scale = matrix.tensors(), matrix.names[-1]
            tensors[scale] = replace(tensors[scale], limit=tensors[scale].limit * _QUANTISED_SPREAD**is_up)
        tensors[f"b_{side}"] = Tensor(shape[:2], "bias", 1.0 if is_up else 0.25, axes=axes[:2])
        period = moe_data.period_of(self)
        if not period or period >= shape[1]:
            return tensors
        # A scale that many rows share cannot have their period, so all of an expert's rows get the same.
        return {
            name: replace(one, drawn=(self.experts, period if one.shape[1] == shape[1] else 1, *one.shape[2:]))
            for name, one in tensors.items()
        }

    def tensors(self) -> dict[str, Tensor]:
        x = tensor_of(self.input, self.batch)
        slots = Tensor((*x.shape[:-1], self.active), "integers", axes=(*x.axes[:-1], "slot"), may_repeat=True)
        routing = {"choices": slots, "shares": replace(slots, role="matrix", always_float32=True)}
        return {"x": x, **routing, **self._of_a_side("up"), **self._of_a_side("down"), "y": x}

    def reads(self, pass_: str) -> tuple[str, ...]:
        scales = (name for matrix in self.quantised.values() for name in matrix.names[1:])
        return ("x", "choices", "shares", "w_up", "w_down", *scales, *self.biases)

    def read_share(self, pass_: str, name: str) -> float | None:
        return self.chosen / self.experts if name.startswith(("w_", "b_")) else None

    def flops(self, pass_: str) -> int:
        return 2 * self.pairs * self.features * (self.projections + self.units)

    def terms(self, pass_: str) -> int:
        return self.features + self.active * self.units

    def integers(self) -> Arrays:
        return {"choices": np.resize(self._choices, self.tensors()["choices"].shape)}

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        """A token's shares are positive and unequal, and add up to 1."""
        if name == "x" and self.quantises_activations:
            return by_group(self.quantised["up"], noise, np.array([1, 0.5]))  # so a neighbour's scale is a wrong one
        if name != "shares":
            return noise
        scores = np.abs(noise) + np.float32(0.25)
        return np.asarray(scores / scores.sum(-1, keepdims=True))

    def quantisable(self, inputs: Arrays) -> Arrays:
        return {"x": self.quantised["up"].quantisable(inputs["x"])} if self.weights else {}

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("batch", "step") if self.sequences else ("batch",)

    def resized(self, axis: str, length: int) -> Self:
        return self.with_steps(length) if axis == "step" else self.with_batch(length)

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """Every kernel rounds the hidden values to its operands' format. A library rounds each step's result too.

        No data makes the hidden values exact in e4m3, so with fp8 weights that one rounding is allowed for.
        """
        if self.quantises_activations:
            return Bounds(3 * DTYPES["float8_e4m3"].roundoff)
        terms = self.terms(pass_)
        in_sums = ROUNDOFF * (32 + roundings + 4 * math.sqrt(terms) + precision.truncates * terms / 2)
        if not inexact:
            return Bounds(in_sums + (3 if self.weights else 2) * precision.operand_roundoff)
        return Bounds(16 * in_sums + 4 * max(1, math.sqrt(self.active / 8)) * precision.operand_roundoff)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return moe_data.hard_sets(self)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        return {"y": moe_reference.output(self, inputs)}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        return {"y": moe_reference.magnitude(self, inputs)}

    def dumped(self, arrays: Arrays) -> Arrays:
        """Weights that repeat, in full."""
        repeating = {name: tensor for name, tensor in self.tensors().items() if tensor.drawn and name in arrays}
        return {name: moe_reference.cycled(arrays[name], tensor.shape[1], 1) for name, tensor in repeating.items()}
