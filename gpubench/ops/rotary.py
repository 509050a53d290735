"""Rotary position embedding: feature i of a head turns with feature i + size / 2, further at each step."""

from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops.fields import Count
from gpubench.ops.hard import HardData, scaled
from gpubench.ops.inputs import Sequences
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of

_BASE = 10_000.0  # which changes the tables' values, and none of the work


class Rotary(Shaped):
    name: ClassVar[str] = "rotary"

    input: Sequences
    heads: Count = 1

    @model_validator(mode="after")
    def _has_pairs(self) -> Self:
        if self.features % (2 * self.heads):
            raise ValueError(f"heads: {self.heads} heads of an even size do not make up the {self.features} features")
        return self

    @property
    def pairs(self) -> int:
        """In a head."""
        return self.features // self.heads // 2

    def tensors(self) -> dict[str, Tensor]:
        tables = dict.fromkeys(("cos", "sin"), Tensor((self.input.steps, self.pairs), "matrix", axes=("step", "pair")))
        return dict.fromkeys(("x", "y", "dy", "dx"), tensor_of(self.input, self.batch)) | tables

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x" if pass_ == "forward" else "dy", "cos", "sin")

    def flops(self, pass_: str) -> int:
        return 3 * self.elements

    def terms(self, pass_: str) -> int:
        return 2

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        if name not in ("cos", "sin"):
            return noise
        # Positions count from 1, or a lone step would not turn at all.
        angles = np.outer(np.arange(1, self.input.steps + 1), _BASE ** -(np.arange(self.pairs) / self.pairs))
        return np.asarray(getattr(np, name)(angles), np.float32)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        def any_angles(inputs: Arrays) -> Arrays:
            """At early steps most pairs hardly turn, which hides their sines."""
            angles = np.random.default_rng(0).uniform(0, 2 * np.pi, inputs["cos"].shape).astype(np.float32)
            return {"cos": np.cos(angles), "sin": np.sin(angles)}

        large = scaled("large values", dict.fromkeys(("x", "dy"), precision.reach))
        return [large, HardData("tables of any angles", any_angles)]

    def _turned(self, pass_: str, inputs: Arrays, signs: tuple[int, int]) -> Arrays:
        source = inputs[self.reads(pass_)[0]]
        first, second = np.moveaxis(source.reshape(len(source), -1, 2, self.pairs), 2, 0)
        cos, sin = inputs["cos"][:, None], inputs["sin"][:, None]
        turned = np.stack([first * cos + signs[0] * second * sin, second * cos + signs[1] * first * sin], 2)
        return {self.writes(pass_)[0]: turned.reshape(source.shape)}

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        return self._turned(pass_, inputs, (-1, 1) if pass_ == "forward" else (1, -1))

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        return self._turned(pass_, {name: np.abs(values) for name, values in inputs.items()}, (1, 1))
