"""Looks up a row of weights for each token. Padding gives zeros, and takes no part in the gradient."""

from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.fields import Count
from gpubench.ops.hard import HardData, draws, scaled
from gpubench.ops.inputs import Sequences, within_lengths
from gpubench.ops.op import Arrays, Op, Split, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.sparse import share_hit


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
        y, table = Tensor((self.input.steps, self.batch, self.units), "sequence"), (self.vocabulary, self.units)
        return {
            "x": Tensor(y.shape[:2], "integers"),
            "lengths": Tensor((self.batch,), "integers"),
            "w": Tensor(table, "matrix", looked_up=True),
            "y": y,
            "dy": y,
            "dw": Tensor(table, "matrix", always_float32=True, touched=self._present),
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

    def integers(self) -> Arrays:
        tokens = np.random.default_rng(1).integers(self.vocabulary, size=(self.input.steps, self.batch), dtype=np.int32)
        return super().integers() | {"x": tokens}

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split(self) -> Split | None:
        return self.split_by("units", lambda count: self.model_copy(update={"units": count}))

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        few = np.array([0, self.vocabulary - 1, self.vocabulary // 2], np.int32)
        repeated = HardData("repeated tokens", lambda inputs: {"x": few[draws(inputs["x"].shape, len(few))]})
        return [repeated, scaled("large values", dict.fromkeys(("w", "dy"), precision.reach))]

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
