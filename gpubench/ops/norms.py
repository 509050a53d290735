"""y = (x - mean) / sqrt(variance + eps) * w + b, with the statistics taken over different axes."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops.fields import Count, Real, Switch
from gpubench.ops.hard import HardData, scaled
from gpubench.ops.inputs import Image, Sequences, Vector
from gpubench.ops.op import Arrays, Split, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of, with_features

_NEAR_ZERO = 0.05  # of a normalised value: well over its error in bfloat16


class Grouping(NamedTuple):
    shape: tuple[int, ...]  # to which x is reshaped
    axes: tuple[int, ...]  # over which the statistics are taken
    weight_axes: tuple[int, ...]  # along which the weights vary


class Norm(Shaped):
    """The gradient pass writes dx, dw and db at once, from the `mean` and `rstd` that the forward pass saved."""

    is_centred: ClassVar[bool] = True

    eps: Annotated[Real, Field(ge=1e-30, le=1)] = 1e-5

    @property
    @abstractmethod
    def grouping(self) -> Grouping: ...

    @property
    def has_bias(self) -> bool:
        return True

    @property
    def has_relu(self) -> bool:
        return False

    @property
    def statistics(self) -> tuple[str, ...]:
        """The tensors that hold them."""
        return ("mean", "rstd") if self.is_centred else ("rstd",)

    @property
    def measures(self) -> bool:
        """Whether the statistics are the input's own."""
        return "rstd" in self.statistics

    @property
    def length(self) -> int:
        """The elements that share a mean."""
        shape, axes, _ = self.grouping
        return math.prod(shape[axis] for axis in axes)

    def tensors(self) -> dict[str, Tensor]:
        x, (shape, axes, _) = tensor_of(self.input, self.batch), self.grouping
        each = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        statistic = Tensor(each, "matrix", always_float32=self.measures, internal=self.measures)
        weight, gradient = Tensor((self.features,), "bias"), Tensor((self.features,), "bias", always_float32=True)
        activations = dict.fromkeys(("x", "y", "dy", "dx"), x) | dict.fromkeys(self.statistics, statistic)
        return activations | {"w": weight, "dw": gradient} | ({"b": weight, "db": gradient} if self.has_bias else {})

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("x", "w", *["b"] * self.has_bias, *(() if self.measures else self.statistics))
        return ("x", "w", "dy", *self.statistics, *["y"] * self.has_relu)

    def writes(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("y", *(self.statistics if self.measures else ()))
        return ("dx", "dw", *["db"] * self.has_bias)

    def flops(self, pass_: str) -> int:
        return self.elements * (3 + 3 * self.measures) * (1 if pass_ == "forward" else 2)

    def terms(self, pass_: str) -> int:
        return self.length if pass_ == "forward" else max(self.length, self.elements // self.features)

    def extra_roundings(self) -> float:
        return 8 + math.sqrt(self.length) / 2  # a sum of squares does not cancel its errors

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        return np.abs(noise) + np.float32(0.25) if name == "running_variance" else noise

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        far = np.float32(8 if precision.operand_roundoff else 1000)
        # Squares of the large values overflow float16, and eps outweighs those of the tiny ones.
        sizes = [scaled("large values", {"x": 9}), scaled("tiny values", {"x": -9})]
        return [HardData("a mean far from zero", lambda inputs: {"x": inputs["x"] + far}), *sizes[not self.measures :]]

    def settled(self, layer: Arrays) -> Arrays:
        """No gradient arrives where either side of the ReLU is right."""
        if not self.has_relu:
            return {}
        x, w, mean, rstd = self._grouped({name: layer[name].astype(float) for name in self.reads("forward")})
        sums = np.abs((x - mean) * rstd * w + layer["b"].reshape(w.shape))
        is_clear = sums > _NEAR_ZERO * (1 + np.abs(mean) * rstd / 64)
        return {"dy": layer["dy"] * is_clear.reshape(layer["dy"].shape)}

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.mean(self.grouping.axes, keepdims=True))

    def _grouped(self, inputs: Arrays) -> tuple[np.ndarray, ...]:
        """x, w, mean and rstd, shaped so that they broadcast."""
        shape, axes, weight_axes = self.grouping
        x, each = inputs["x"].reshape(shape), [1 if axis in axes else size for axis, size in enumerate(shape)]
        w = inputs["w"].reshape([size if axis in weight_axes else 1 for axis, size in enumerate(shape)])
        if not self.measures:
            mean, variance = (inputs[name].reshape(each) for name in self.statistics)
            return x, w, mean, (variance + self.eps) ** -0.5
        if "rstd" in inputs:
            return (
                x,
                w,
                inputs["mean"].reshape(each) if self.is_centred else x.dtype.type(0),
                inputs["rstd"].reshape(each),
            )
        mean = self._mean(x) if self.is_centred else np.zeros(each, x.dtype)
        return x, w, mean, (self._mean(np.square(x - mean)) + self.eps) ** -0.5

    def _arriving(self, inputs: Arrays) -> np.ndarray:
        return (inputs["dy"] * (inputs["y"] > 0) if self.has_relu else inputs["dy"]).reshape(self.grouping.shape)

    def _outputs(self, pass_: str, **values: np.ndarray) -> Arrays:
        shape, _, weight_axes = self.grouping
        others, tensors = tuple(axis for axis in range(len(shape)) if axis not in weight_axes), self.tensors()
        return {
            name: (values[name].sum(others) if name in ("dw", "db") else values[name]).reshape(tensors[name].shape)
            for name in self.writes(pass_)
        }

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        x, w, mean, rstd = self._grouped(inputs)
        normalised = (x - mean) * rstd
        if pass_ == "forward":
            y = normalised * w + (inputs["b"].reshape(w.shape) if self.has_bias else 0)
            return self._outputs(pass_, y=np.maximum(y, 0) if self.has_relu else y, mean=mean, rstd=rstd)
        dy = self._arriving(inputs)
        dx = dy * w
        if self.measures:
            dx = dx - self.is_centred * self._mean(dx) - normalised * self._mean(dx * normalised)
        return self._outputs(pass_, dx=dx * rstd, dw=dy * normalised, db=dy)

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        x, w, mean, rstd = self._grouped(inputs)
        size = self._mean(np.abs(x)) if self.measures else np.abs(mean)
        # A normalised value errs by the size of what was subtracted to make it.
        w, scale = np.abs(w), (np.abs(x) + size) * rstd
        if pass_ == "forward":
            y = scale * w + (np.abs(inputs["b"]).reshape(w.shape) if self.has_bias else 0)
            return self._outputs(pass_, y=y, mean=size, rstd=rstd * (1 + size * rstd))
        dy, normalised = np.abs(self._arriving(inputs)), np.abs(x - mean) * rstd
        dx = dy * w
        if self.measures:
            dx = dx + self._mean(dx) + scale * self._mean(dx * normalised) + normalised * self._mean(dx * scale)
        return self._outputs(pass_, dx=dx * rstd, dw=dy * scale, db=dy)


class _OverFeatures(Norm):
    input: Vector | Sequences

    @property
    def grouping(self) -> Grouping:
        shape = tensor_of(self.input, self.batch).shape
        return Grouping(shape, (len(shape) - 1,), (len(shape) - 1,))


class LayerNorm(_OverFeatures):
    name: ClassVar[str] = "layer_norm"

    bias: Switch = True

    @property
    def has_bias(self) -> bool:
        return self.bias


class RmsNorm(_OverFeatures):
    name: ClassVar[str] = "rms_norm"
    is_centred: ClassVar[bool] = False

    @property
    def has_bias(self) -> bool:
        return False


class GroupNorm(Norm):
    name: ClassVar[str] = "group_norm"

    input: Image | Vector
    groups: Count

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.features % self.groups:
            raise ValueError(f"groups: {self.groups} does not divide the {self.features} input channels")
        return self

    @property
    def grouping(self) -> Grouping:
        shape = self.batch, self.groups, self.features // self.groups, math.prod(self.input.shape[1:])
        return Grouping(shape, (2, 3), (1, 2))


class BatchNorm(Norm):
    """Updating the running statistics, two numbers a channel, is no part of it."""

    name: ClassVar[str] = "batch_norm"

    input: Image | Vector
    training: Switch = True
    relu: Switch = False

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.training and self.length < 2:
            raise ValueError("training: one value a channel has no variance; raise the batch, or set training = false")
        return self

    @property
    def grouping(self) -> Grouping:
        return Grouping((self.batch, self.features, math.prod(self.input.shape[1:])), (0, 2), (1,))

    @property
    def has_relu(self) -> bool:
        return self.relu

    @property
    def statistics(self) -> tuple[str, ...]:
        return ("mean", "rstd") if self.training else ("running_mean", "running_variance")

    def split(self) -> Split | None:
        axes = {name: int(tensor.batched) for name, tensor in self.tensors().items()}
        return Split(
            self.features, axes, lambda count: self.model_copy(update={"input": with_features(self.input, count)})
        )
