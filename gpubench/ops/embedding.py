"""Looks up a row of weights for each token. Padding gives zeros, and takes no part in the gradient."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.bounds import Bounds
from gpubench.ops.fields import Count
from gpubench.ops.hard import HardData, draws, scaled
from gpubench.ops.inputs import Sequences, within_lengths
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.sparse import share_hit
from gpubench.ops.spotlight import few_terms


class Embedding(Op):
    name: ClassVar[str] = "embedding"
    passes: ClassVar[tuple[str, ...]] = ("forward", "coefficient")

    input: Sequences
    units: Count

    @model_validator(mode="after")
    def _has_tokens(self) -> Self:
        if not self.input.vocabulary:
            raise ValueError(f"input: embedding needs steps and a vocabulary, but gets {self.input}")
        return self

    @property
    def vocabulary(self) -> int:
        return self.input.vocabulary or 0

    @property
    def output(self) -> Sequences:
        return self.input.of(self.units)

    @property
    def _present(self) -> float:
        lengths = self.input.lengths_for(min(self.batch, 1024))
        return share_hit(self.vocabulary, self.batch * float(lengths.mean()))

    def tensors(self) -> dict[str, Tensor]:
        y = Tensor((self.input.steps, self.batch, self.units), "sequence", axes=("step", "batch", "unit"))
        table = Tensor((self.vocabulary, self.units), "matrix", axes=("token", "unit"))
        return {
            "x": Tensor(y.shape[:2], "integers", axes=y.axes[:2]),
            "lengths": Tensor((self.batch,), "integers", axes=("batch",)),
            "w": replace(table, looked_up=True),
            "y": y,
            "dy": y,
            "dw": replace(table, always_float32=True, touched=self._present),
        }

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x", "lengths", "w" if pass_ == "forward" else "dy")

    def read_share(self, pass_: str, name: str) -> float | None:
        return self._present if name == "w" else None

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y",) if pass_ == "forward" else ("dw",)

    def flops(self, pass_: str) -> int:
        return 0 if pass_ == "forward" else self.input.steps * self.batch * self.units

    def terms(self, pass_: str) -> int:
        return 1 if pass_ == "forward" else self.input.steps * self.batch

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """A row of the gradient may have any number of terms, and a library adds each of them in its dtype."""
        bounds = super().error_bounds(pass_, precision, inexact, roundings)
        return replace(bounds, worst=max(bounds.worst, 4 * precision.output.roundoff)) if inexact else bounds

    def integers(self) -> Arrays:
        tokens = np.random.default_rng(1).integers(self.vocabulary, size=(self.input.steps, self.batch), dtype=np.int32)
        return super().integers() | {"x": tokens}

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("unit",)

    def resized(self, axis: str, length: int) -> Self:
        return self.model_copy(update={"units": length})

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        few = np.array([0, self.vocabulary - 1, self.vocabulary // 2], np.int32)
        repeated = HardData("repeated tokens", lambda inputs: {"x": few[draws(inputs["x"].shape, len(few))]})
        large = scaled("large values", dict.fromkeys(("w", "dy"), precision.reach))
        # A token that comes thousands of times has a long sum.
        terms = few_terms("dy", self.tensors()["dy"], ("step", "batch"), 8) if pass_ == "coefficient" else []
        return [repeated, large, *terms]

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        live = within_lengths(self.input.steps, inputs["lengths"])
        if pass_ == "forward":
            return {"y": inputs["w"][inputs["x"]] * live[..., None].astype(np.float32)}
        dw = np.zeros((self.vocabulary, self.units), inputs["dy"].dtype)
        np.add.at(dw, inputs["x"][live], inputs["dy"][live])
        return {"dw": dw}

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            return {"y": np.abs(self.reference(pass_, inputs)["y"])}
        return super().magnitude(pass_, inputs)
