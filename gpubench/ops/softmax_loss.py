"""Cross-entropy of logits against one label a row: a loss for each vector, or for each step of a sequence."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.hard import HardData
from gpubench.ops.inputs import Image, Sequences, Vector, within_lengths
from gpubench.ops.op import Arrays, Op, Split, Tensor
from gpubench.ops.precision import Precision

LOGIT_LIMIT = 2.0


def log_sum_exp(x: np.ndarray) -> np.ndarray:
    peak = x.max(-1)
    return np.asarray(peak + np.log(np.exp(x - peak[..., None]).sum(-1)))


def sensitivity(inputs: Arrays) -> np.ndarray:
    """An exponential magnifies the rounding of its argument, and of the normaliser in it. The bound allows for 16."""
    normaliser = inputs["normaliser"][..., None]
    return np.maximum(np.maximum(np.abs(inputs["x"] - normaliser), np.abs(normaliser)) / 16, 1)


def shifted_logits(spread: float, near: float, far: float) -> list[HardData]:
    """Rows far above zero and far below it, by two distances in turn, so that no one maximum serves them all."""

    def shifted(name: str, sign: int) -> HardData:
        def change(inputs: Arrays) -> Arrays:
            x = inputs["x"]
            offsets = np.resize(np.array([near, far], np.float32), x.shape[:-1])[..., None]
            # The largest stays clear of the next, which the shift would otherwise round to the same value.
            return {"x": spread * (x + (x == x.max(-1, keepdims=True)) / np.float32(4)) + sign * offsets}

        return HardData(name, change)

    return [shifted("large logits", 1), shifted("far negative logits", -1)]


def _peaked(inputs: Arrays) -> Arrays:
    """Makes three logits of each row dominate, since among many equal ones an exponential's errors average out."""
    x = inputs["x"]
    order = np.random.default_rng(0).random(x.shape, np.float32)
    leads = order <= np.partition(order, min(2, x.shape[-1] - 1), -1)[..., :3].max(-1, keepdims=True)
    return {"x": np.where(leads, x / 2, x - 40)}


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
        rows = (self.sequences.steps, self.batch) if self.sequences else (self.batch,)
        x = Tensor((*rows, self.classes), "sequence" if self.sequences else "activation", LOGIT_LIMIT)
        return {
            "x": x,
            "labels": Tensor(rows, "integers"),
            "lengths": Tensor((self.batch,), "integers"),
            "y": Tensor(rows, "matrix"),
            "normaliser": Tensor(rows, "matrix", always_float32=True, internal=True),
            "dy": Tensor(rows, "matrix"),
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

    def split(self) -> Split | None:
        return self.split_by("batch", self.with_batch)

    def other_splits(self, pass_: str) -> list[Split | None]:
        """A part does not know where its steps begin, so it could not tell which are padding."""
        return [self.split_by_steps()] if self.sequences and not self.sequences.lengths else []

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        return [*shifted_logits(40, 200, 2000), HardData("a few dominant logits", _peaked)]

    def metrics(self, inputs: Arrays, outputs: Arrays) -> dict[str, float]:
        loss = float(outputs["y"][self._live(inputs)].mean(dtype=np.float64))
        return {"loss": loss, "perplexity": math.exp(loss) if loss < 700 else math.inf}
