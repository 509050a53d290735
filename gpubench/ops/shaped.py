"""What ops share whose tensors have their input's shape: norms, activations and the like."""

from typing import Self

from pydantic import model_validator

from gpubench.ops.bounds import Bounds
from gpubench.ops.inputs import IMAGE_AXES, SEQUENCE_AXES, Image, Input, Sequences
from gpubench.ops.op import Op, Tensor
from gpubench.ops.precision import Precision


def tensor_of(source: Input, batch: int, limit: float = 1.0) -> Tensor:
    if isinstance(source, Sequences):
        return Tensor((source.steps, batch, source.features or 0), "sequence", limit, axes=SEQUENCE_AXES)
    return Tensor(
        (batch, *source.shape), limit=limit, axes=IMAGE_AXES if isinstance(source, Image) else ("batch", "feature")
    )


def with_features(source: Input, features: int) -> Input:
    """An image's features are its channels."""
    return source.model_copy(update={"channels" if isinstance(source, Image) else "features": features})


class Shaped(Op):
    """A sequence's padding is computed like any other step."""

    input: Input

    @model_validator(mode="after")
    def _has_features(self) -> Self:
        return self._require_features()

    @property
    def output(self) -> Input:
        return self.input

    @property
    def features(self) -> int:
        return self.input.shape[-1 if self.sequences else 0]

    @property
    def elements(self) -> int:
        return tensor_of(self.input, self.batch).size

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return ("batch", "step") if self.sequences else ("batch",)

    def resized(self, axis: str, length: int) -> Op:
        return self.with_steps(length) if axis == "step" else self.with_batch(length)

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """A library rounds a few intermediate results to its dtype, and nothing here averages those errors out."""
        worst = super().error_bounds(pass_, precision, False, roundings).worst
        return Bounds(64 * worst + 4 * precision.operand_roundoff if inexact else worst)
