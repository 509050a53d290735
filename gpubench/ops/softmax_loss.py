"""Cross-entropy of logits against one label a row: a loss for each vector, or for each step of a sequence."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.bounds import Bounds
from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Image, Sequences, Vector, within_lengths
from gpubench.ops.logits import LOGIT_LIMIT, leading_logits, log_sum_exp, sensitivity, shifted_logits
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision

# In roundings to 16 bits. A library rounds the normaliser, and saves logarithms of up to 16, which exp magnifies.
_OF_LOGARITHMS = {"forward": 0.75, "gradient": 24}


class SoftmaxLoss(Op):
    name: ClassVar[str] = "softmax_loss"

    input: Image | Vector | Sequences

    @model_validator(mode="after")
    def _has_classes(self) -> Self:
        if self.classes < 2 or (isinstance(self.input, Vector) and self.input.nonzeros):
            raise ValueError(
                f"input: features: softmax_loss needs dense logits of 2 classes or more, but gets {self.input}"
            )
        return self

    @property
    def classes(self) -> int:
        return (self.sequences.features or 0) if self.sequences else math.prod(self.input.shape)

    @property
    def output(self) -> None:
        return None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.sequences.steps if self.sequences else 1,)

    def tensors(self) -> dict[str, Tensor]:
        shape, axes = (
            ((self.sequences.steps, self.batch), ("step", "batch")) if self.sequences else ((self.batch,), ("batch",))
        )
        x = Tensor(
            (*shape, self.classes), "sequence" if self.sequences else "activation", LOGIT_LIMIT, axes=(*axes, "class")
        )
        each = Tensor(shape, "matrix", axes=axes)
        return {
            "x": x,
            "labels": replace(each, role="integers"),
            "lengths": Tensor((self.batch,), "integers", axes=("batch",)),
            "y": each,
            "normaliser": replace(each, always_float32=True, internal=True),
            "dy": each,
            "dx": x,
        }

    def reads(self, pass_: str) -> tuple[str, ...]:
        names = ("x", "labels", "lengths") if self.sequences else ("x", "labels")
        return names if pass_ == "forward" else (*names, "normaliser", "dy")

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y", "normaliser") if pass_ == "forward" else ("dx",)

    def flops(self, pass_: str) -> int:
        return (4 if pass_ == "forward" else 3) * self.tensors()["x"].size

    def terms(self, pass_: str) -> int:
        return self.classes

    def extra_roundings(self) -> float:
        # An exponential magnifies its argument's rounding, and a sum of positive terms does not cancel its errors.
        return 16 + math.sqrt(self.classes) / 16

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        bounds = super().error_bounds(pass_, precision, inexact, roundings)
        rounded = _OF_LOGARITHMS[pass_] * precision.output.roundoff if inexact else 0
        return replace(bounds, worst=max(bounds.worst, rounded))

    def integers(self) -> Arrays:
        labels = np.random.default_rng(2).integers(self.classes, size=self.tensors()["labels"].shape, dtype=np.int32)
        return super().integers() | {"labels": labels}

    def _live(self, inputs: Arrays) -> np.ndarray:
        if self.sequences:
            return within_lengths(self.sequences.steps, inputs["lengths"])
        return np.ones(self.batch, bool)

    def _gradient(self, inputs: Arrays, sign: int) -> np.ndarray:
        live, labels = self._live(inputs), inputs["labels"]
        dx = np.zeros_like(inputs["x"])
        dx[live] = np.exp(inputs["x"][live] - inputs["normaliser"][live, None])
        dx[(*np.nonzero(live), labels[live])] += sign
        return np.asarray(dx * inputs["dy"][..., None])

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "gradient":
            return {"dx": self._gradient(inputs, -1)}
        live, normaliser = self._live(inputs), log_sum_exp(inputs["x"])
        chosen = np.take_along_axis(inputs["x"], inputs["labels"][..., None], -1)[..., 0]
        return {"y": (normaliser - chosen) * live, "normaliser": normaliser * live}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "gradient":
            return {"dx": np.abs(self._gradient(inputs, 1)) * sensitivity(inputs)}
        scale = (1 + np.abs(inputs["normaliser"])) * self._live(inputs)
        return {"y": scale + inputs["y"], "normaliser": scale}

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        """A part does not know where its steps begin, so it could not tell which are padding."""
        return ("batch", "step") if self.sequences and not self.sequences.lengths else ("batch",)

    def resized(self, axis: str, length: int) -> Self:
        return self.with_steps(length) if axis == "step" else self.with_batch(length)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        leads = 16 if pass_ == "forward" else 4  # so that one is well over the pass's widest bound
        return [*shifted_logits(40, 200, 2000), *leading_logits(self.tensors()["x"], precision, leads)]

    def metrics(self, inputs: Arrays, outputs: Arrays) -> dict[str, float]:
        loss = float(outputs["y"][self._live(inputs)].mean(dtype=np.float64))
        return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
