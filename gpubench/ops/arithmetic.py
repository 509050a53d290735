"""The sum and the product of the input, x, and a second activation of its shape, w."""

from typing import ClassVar

from gpubench.ops.hard import HardData, scaled, with_zeros
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.shaped import Shaped, tensor_of


class _OfTwo(Shaped):
    def tensors(self) -> dict[str, Tensor]:
        return dict.fromkeys(("x", "w", "y", "dy", *self.writes("gradient")), tensor_of(self.input, self.batch))

    def flops(self, pass_: str) -> int:
        return self.elements * len(self.writes(pass_))

    def terms(self, pass_: str) -> int:
        return 1

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        powers = {"x": precision.reach, "w": -precision.reach, "dy": precision.reach // 2}
        return [scaled("large x and tiny w", powers), with_zeros(("x", "dy"))]


class Add(_OfTwo):
    """Both operands have the same gradient, so that pass is one copy."""

    name: ClassVar[str] = "add"

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x", "w") if pass_ == "forward" else ("dy",)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        return {"y": inputs["x"] + inputs["w"]} if pass_ == "forward" else {"dx": inputs["dy"].copy()}


class Multiply(_OfTwo):
    name: ClassVar[str] = "multiply"

    def reads(self, pass_: str) -> tuple[str, ...]:
        return ("x", "w") if pass_ == "forward" else ("x", "w", "dy")

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y",) if pass_ == "forward" else ("dx", "dw")

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ == "forward":
            return {"y": inputs["x"] * inputs["w"]}
        return {"dx": inputs["dy"] * inputs["w"], "dw": inputs["dy"] * inputs["x"]}
