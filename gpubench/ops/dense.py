"""A fully connected layer. An image is flattened channel first, as PyTorch does, and a sequence's steps are rows."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.bounds import Bounds
from gpubench.ops.fields import Count
from gpubench.ops.hard import HardData, for_products
from gpubench.ops.inputs import Image, Sequences, Vector, within_lengths
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.quantised import FormatName, Quantised, require_storable, with_default_group
from gpubench.ops.quantised_data import by_group, for_quantised
from gpubench.ops.shaped import tensor_of
from gpubench.ops.sparse import Csr, share_hit
from gpubench.ops.weighted import Weighted


class Dense(Weighted):
    name: ClassVar[str] = "dense"
    input_axes: ClassVar[tuple[str, ...]] = ("batch", "feature")
    weight_axes: ClassVar[tuple[str, ...]] = ("unit", "feature")
    output_axes: ClassVar[tuple[str, ...]] = ("batch", "unit")

    input: Image | Vector | Sequences
    units: Count
    weights: FormatName | None = None
    group: Count | None = None

    _has_a_group = model_validator(mode="before")(with_default_group)

    @model_validator(mode="after")
    def _has_features(self) -> Self:
        return self._require_features()

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        require_storable(self.weights, self.group, self.input_shape[0])
        if self.weights and self.density:
            raise ValueError(f"weights: {self.weights} cannot go with a sparse input")
        return self

    @property
    def weight_format(self) -> str | None:
        return self.weights

    @property
    def quantised(self) -> Quantised | None:
        if not self.weights:
            return None
        return Quantised.of(self.weights, self.group, "w", self.weight_shape, self.weight_axes)

    @property
    def parameters(self) -> int:
        return math.prod(self.weight_shape) + self.bias * self.units if self.weights else super().parameters

    @property
    def output(self) -> Vector | Sequences:
        return self.sequences.of(self.units) if self.sequences else Vector(features=self.units)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.input.shape[1:] if self.sequences else (math.prod(self.input.shape),)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return (self.units, *self.input_shape)

    @property
    def rows(self) -> int:
        return self.batch * (self.sequences.steps if self.sequences else 1)

    @property
    def density(self) -> float | None:
        return (
            self.input.nonzeros / self.input.features
            if isinstance(self.input, Vector) and self.input.nonzeros
            else None
        )

    def sparse(self, pass_: str = "forward") -> Csr | None:
        """The input, where the pass reads it as a sparse matrix. The input's gradient is dense."""
        return Csr("x", self.batch, self.input_shape[0], self.density) if self.density and pass_ != "gradient" else None

    def activations(self) -> tuple[Tensor, Tensor]:
        if not self.sequences:
            return super().activations()
        y = replace(tensor_of(self.output, self.batch), axes=("step", "batch", "unit"))
        return tensor_of(self.input, self.batch), y

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        if matrix := self.quantised:
            return {name: tensors[name] for name in "xby"} | matrix.tensors()
        if x_rows := self.sparse():
            present = share_hit(x_rows.columns, x_rows.count)
            return tensors | x_rows.tensors() | {"dw": replace(tensors["dw"], touched=present)}
        return tensors

    def read_share(self, pass_: str, name: str) -> float | None:
        x = self.sparse(pass_)
        return share_hit(x.columns, x.count) if x and name == "w" else None

    def reads(self, pass_: str) -> tuple[str, ...]:
        names, x = super().reads(pass_), self.sparse(pass_)
        if matrix := self.quantised:
            return "x", *matrix.names, *names[2:]
        return (*x.names, *names[1:]) if x else names

    def scaled_operands(self, pass_: str) -> tuple[str, ...]:
        return () if self.density or self.weights else self.reads(pass_)[:2]

    def flops(self, pass_: str) -> int:
        x = self.sparse(pass_)
        return 2 * self.units * (x.count if x else self.rows * self.input_shape[0])

    def terms(self, pass_: str) -> int:
        # A sparse row can repeat its indices.
        return (self.rows if pass_ == "coefficient" else super().terms(pass_)) * (3 if self.sparse(pass_) else 1)

    def integers(self) -> Arrays:
        x = self.sparse()
        return x.pattern(untidy=True) if x else super().integers()

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        if name == "dy" and self.sequences:  # as every layer that knows of padding leaves it
            return noise * within_lengths(len(noise), self.integers()["lengths"])[..., None]
        if name == "x" and (matrix := self.quantised) and matrix.format.quantises_activations:
            return by_group(matrix, noise, np.array([1, 0.5]))  # so that a neighbour's scale is a wrong one
        return np.ones_like(noise) if name == "x_values" else noise

    def quantisable(self, inputs: Arrays) -> Arrays:
        return {"x": matrix.quantisable(inputs["x"])} if (matrix := self.quantised) else {}

    def _with_quantised(self, matrix: Quantised, inputs: Arrays, absolute: bool = False) -> Arrays:
        x = inputs["x"]
        y = matrix.product(x.reshape(-1, matrix.features), inputs, absolute=absolute).reshape(*x.shape[:-1], -1)
        y = y + inputs["b"] if self.bias else y
        return {"y": np.maximum(y, 0) if self.relu else y}

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if matrix := self.quantised:
            return self._with_quantised(matrix, inputs)
        if x := self.sparse(pass_):
            return super().reference(pass_, inputs | {"x": x.matrix(inputs)})
        if not self.sequences:
            return super().reference(pass_, inputs)
        rows = {name: v.reshape(-1, v.shape[2]) if v.ndim == 3 else v for name, v in inputs.items()}
        tensors = self.tensors()
        return {name: v.reshape(tensors[name].shape) for name, v in super().reference(pass_, rows).items()}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if not (matrix := self.quantised):
            return super().magnitude(pass_, inputs)
        sizes = {name: np.abs(values) for name, values in inputs.items() if name not in matrix.names}
        return self._with_quantised(matrix, inputs | sizes, absolute=True)

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        plain = super().error_bounds(pass_, precision, inexact, roundings)
        return matrix.error_bounds(plain, precision) if (matrix := self.quantised) else plain

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        if self.density:
            return ()
        can_split = {
            "batch": True,
            "step": self.sequences is not None,
            "unit": not self.quantised or self.quantised.has_whole_blocks,
            "feature": pass_ == "gradient",
        }
        return tuple(axis for axis, can in can_split.items() if can)

    def resized(self, axis: str, length: int) -> Self:
        if axis == "feature":
            source = self.sequences.of(length) if self.sequences else Vector(features=length)
            return self.model_copy(update={"input": source})
        if axis == "unit":
            each = self.quantised.format.block_units if self.quantised else 1
            return self.model_copy(update={"units": length * each})
        return self.with_steps(length) if axis == "step" else self.with_batch(length)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        if matrix := self.quantised:
            return for_quantised(matrix, precision)
        if x := self.sparse(pass_):
            other, added = ("w", ["b"]) if pass_ == "forward" else ("dy", [])
            return for_products(x.names[2], other, precision.reach, added)
        return super().hard_data(pass_, precision)

    def dumped(self, arrays: Arrays) -> Arrays:
        x = self.sparse()
        return {"x": x.matrix(arrays).toarray()} if x else super().integers()

    def apply(self, x: Any, w: np.ndarray) -> np.ndarray:
        return np.asarray(x @ w.T)

    def weight_gradient(self, x: Any, dy: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(dy.T @ x)

    def input_gradient(self, w: np.ndarray, dy: np.ndarray) -> np.ndarray:
        return dy @ w
