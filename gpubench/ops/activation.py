"""A function of each element. Gated, it is f(the first half of the features) times the second half."""

import math
from typing import ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import model_validator

from gpubench.ops.fields import Switch
from gpubench.ops.hard import HardData, scaled, with_zeros
from gpubench.ops.inputs import Input
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of, with_features

Function = Literal["relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish"]
FUNCTIONS: tuple[Function, ...] = get_args(Function)  # kernels number them in this order
_LIMIT = 8.0  # past every function's bends
_GELU_SCALE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


def value_and_slope(function: Function, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import expit, ndtr

    if function in ("relu", "relu6"):
        top = 6 if function == "relu6" else np.inf
        return np.clip(x, 0, top), (x > 0) & (x < top)
    if function == "tanh":
        return np.tanh(x), 1 - np.tanh(x) ** 2
    if function == "sigmoid":
        return expit(x), expit(x) * expit(-x)
    # The others are x times a share of it.
    if function == "gelu":
        share, rise = ndtr(x), np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    elif function == "hardswish":
        share, rise = np.clip(x / 6 + 0.5, 0, 1), (np.abs(x) < 3) / 6
    else:
        scale, cube = (_GELU_SCALE, _GELU_CUBE) if function == "gelu_tanh" else (1, 0)
        share = expit(scale * x * (1 + cube * x * x))
        rise = share * (1 - share) * scale * (1 + 3 * cube * x * x)
    return x * share, share + x * rise


class Activation(Shaped):
    name: ClassVar[str] = "activation"

    function: Function
    gated: Switch = False

    @model_validator(mode="after")
    def _has_two_halves(self) -> Self:
        if self.gated and self.features % 2:
            raise ValueError(f"gated: the input's {self.features} features have no two halves")
        return self

    @property
    def output(self) -> Input:
        return with_features(self.input, self.features // 2) if self.gated else self.input

    def tensors(self) -> dict[str, Tensor]:
        x, y = tensor_of(self.input, self.batch, _LIMIT), tensor_of(self.output, self.batch)
        return {"x": x, "y": y, "dy": y, "dx": x}

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x",) if pass_ == "forward" else ("x", "dy")

    def flops(self, pass_: str) -> int:
        return self.elements * (1 if pass_ == "forward" else 2)

    def terms(self, pass_: str) -> int:
        return 1

    def extra_roundings(self) -> float:
        return 0 if self.function in ("relu", "relu6") else 24  # a library's erf and tanh are good to a few

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        """Moves inputs off hardswish's corners, where PyTorch's own versions differ on its slope."""
        return np.where(np.abs(noise) == 3, noise / 3, noise) if name == "x" and self.function == "hardswish" else noise

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        def large(inputs: Arrays) -> Arrays:
            return {"x": self.realistic("x", inputs["x"] * np.float32(16))}

        return [HardData("large values", large), scaled("small values", {"x": -4}), with_zeros(["x"])]

    def _halves(self, x: np.ndarray) -> list[np.ndarray]:
        return np.split(x, 2, self._axis) if self.gated else [x, np.ones((), x.dtype)]

    @property
    def _axis(self) -> int:
        return -1 if self.sequences else 1

    def _combined(self, pass_: str, inputs: Arrays, value: np.ndarray, slope: np.ndarray) -> Arrays:
        _, other = self._halves(inputs["x"])
        if pass_ == "forward":
            return {"y": value * other}
        dx = inputs["dy"] * other * slope
        return {"dx": np.concatenate([dx, inputs["dy"] * value], self._axis) if self.gated else dx}

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        return self._combined(pass_, inputs, *value_and_slope(self.function, self._halves(inputs["x"])[0]))

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """Where a function flattens out, right kernels get it as a difference of numbers near 1."""
        sizes = {name: np.abs(values) for name, values in inputs.items()}
        x = self._halves(sizes["x"])[0]
        steepness = 1 + np.minimum(x, _LIMIT) ** 2 / _LIMIT  # of what that difference is multiplied by, in a slope
        return self._combined(pass_, sizes, np.ones_like(x) if self.function in ("sigmoid", "tanh") else x, steepness)
