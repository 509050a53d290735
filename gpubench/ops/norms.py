"""y = (x - mean) / sqrt(variance + eps) * w + b, with the statistics taken over different axes."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from gpubench.ops.fields import Count, Option, Real, Switch
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Image, Sequences, Vector
from gpubench.ops.norm_data import hard_sets, in_two_terms
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of, with_features

_NEAR_ZERO = 0.05  # of a normalised value: well over its error in bfloat16


class Grouping(NamedTuple):
    shape: tuple[int, ...]  # to which x is reshaped
    axes: tuple[int, ...]  # over which the statistics are taken
    weight_axes: tuple[int, ...]  # along which the weights vary
    row_names: tuple[str, ...]  # of the axes that the statistics keep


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
        return math.prod(self.grouping.shape[axis] for axis in self.grouping.axes)

    @property
    def _feature_axis(self) -> str:
        return "channel" if isinstance(self.input, Image) else "feature"

    def tensors(self) -> dict[str, Tensor]:
        x, (shape, axes, _, row_names) = tensor_of(self.input, self.batch), self.grouping
        each = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        statistic = Tensor(each, "matrix", always_float32=self.measures, internal=self.measures, axes=row_names)
        weight = Tensor((self.features,), "bias", axes=(self._feature_axis,))
        gradient = replace(weight, always_float32=True)
        activations = dict.fromkeys(("x", "y", "dy", "dx"), x) | dict.fromkeys(self.statistics, statistic)
        return activations | {"w": weight, "dw": gradient} | ({"b": weight, "db": gradient} if self.has_bias else {})

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            operands = ("x", "w", "b") if self.has_bias else ("x", "w")
            return operands if self.measures else (*operands, *self.statistics)
        saved = (*self.statistics, "y") if self.has_relu else self.statistics
        return ("x", "w", "dy", *saved)

    def writes(self, pass_: str) -> tuple[str, ...]:
        if pass_ == "forward":
            return ("y", *(self.statistics if self.measures else ()))
        return ("dx", "dw", "db") if self.has_bias else ("dx", "dw")

    def flops(self, pass_: str) -> int:
        return self.elements * (6 if self.measures else 3) * (1 if pass_ == "forward" else 2)

    def terms(self, pass_: str) -> int:
        return self.length if pass_ == "forward" else max(self.length, self.elements // self.features)

    def extra_roundings(self) -> float:
        return 8 + math.sqrt(self.length) / 2  # a sum of squares does not cancel its errors

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        return np.abs(noise) + np.float32(0.25) if name == "running_variance" else noise

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return hard_sets(self, pass_, precision)

    def settled(self, layer: Arrays) -> Arrays:
        """No gradient arrives where either side of the ReLU is right."""
        if not self.has_relu:
            return {}
        x, w, mean, rstd = self.grouped({name: layer[name].astype(float) for name in self.reads("forward")})
        sums = np.abs((x - mean) * rstd * w + layer["b"].reshape(w.shape))
        is_clear = sums > _NEAR_ZERO * (1 + np.abs(mean) * rstd / 64)
        return {"dy": layer["dy"] * is_clear.reshape(layer["dy"].shape)}

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.mean(self.grouping.axes, keepdims=True))

    def grouped(self, inputs: Arrays) -> tuple[np.ndarray, ...]:
        """x, w, mean and rstd, shaped so that they broadcast."""
        shape, axes, weight_axes, _ = self.grouping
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
        shape, _, weight_axes, _ = self.grouping
        others, tensors = tuple(axis for axis in range(len(shape)) if axis not in weight_axes), self.tensors()
        return {
            name: (values[name].sum(others) if name in ("dw", "db") else values[name]).reshape(tensors[name].shape)
            for name in self.writes(pass_)
        }

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        x, w, mean, rstd = self.grouped(inputs)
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
        x, w, mean, rstd = self.grouped(inputs)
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
    residual: Option = None  # it normalises x + residual, and writes that sum too

    @property
    def grouping(self) -> Grouping:
        x = tensor_of(self.input, self.batch)
        return Grouping(x.shape, (len(x.shape) - 1,), (len(x.shape) - 1,), x.axes[:-1])

    @property
    def extras(self) -> tuple[str, ...]:
        return ("residual",) if self.residual else ()

    @property
    def forward_only(self) -> str | None:
        return "residual" if self.residual else None

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        return tensors | dict.fromkeys(("residual", "sum") if self.residual else (), tensors["x"])

    def reads(self, pass_: str) -> tuple[str, ...]:
        x, *others = super().reads(pass_)
        return (x, *self.extras, *others)

    def writes(self, pass_: str) -> tuple[str, ...]:
        first, *others = super().writes(pass_)
        return (first, "sum", *others) if self.residual else (first, *others)

    def flops(self, pass_: str) -> int:
        return super().flops(pass_) + (self.elements if self.residual else 0)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        sets = super().hard_data(pass_, precision)
        return [replace(one, change=partial(in_two_terms, one)) for one in sets] if self.residual else sets

    @property
    def _plain(self) -> Self:
        return self.model_copy(update={"residual": None})

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if not self.residual:
            return super().reference(pass_, inputs)
        total = inputs["x"] + inputs["residual"]
        return self._plain.reference(pass_, inputs | {"x": total}) | {"sum": total}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if not self.residual:
            return super().magnitude(pass_, inputs)
        total = inputs["x"] + inputs["residual"]
        return self._plain.magnitude(pass_, inputs | {"x": total}) | {"sum": np.abs(total)}

    def alternatives(self, pass_: str, inputs: Arrays, outputs: Arrays, expected: Arrays) -> Arrays:
        """Some engines normalise the sum as they store it, rounded, and others the exact one."""
        if not self.residual:
            return {}
        return self._plain.reference(pass_, inputs | {"x": outputs["sum"].astype(float)})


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
        return Grouping(shape, (2, 3), (1, 2), ("batch", "group"))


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
        shape = self.batch, self.features, math.prod(self.input.shape[1:])
        return Grouping(shape, (0, 2), (1,), (self._feature_axis,))

    @property
    def has_relu(self) -> bool:
        return self.relu

    @property
    def statistics(self) -> tuple[str, ...]:
        return ("mean", "rstd") if self.training else ("running_mean", "running_variance")

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return (self._feature_axis,)

    def resized(self, axis: str, length: int) -> Self:
        return self.model_copy(update={"input": with_features(self.input, length)})
