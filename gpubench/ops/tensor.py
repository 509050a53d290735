"""What an op says of each of its arrays."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from gpubench.ops.codes import Code


@dataclass(frozen=True)
class Tensor:
    """An array that a pass reads or writes, in PyTorch's layout.

    An activation or index has the batch first, and a sequence is [step, batch, feature]. A matrix and integers (int32)
    have one layout in every backend. An index holds integers below `limit`; test values of real tensors lie within
    plus and minus `limit`. A pass that both reads and writes a tensor updates it in place.

    Axes of one name run together in all of an op's tensors. Layouts, splits and test data go by those names.
    """

    shape: tuple[int, ...]
    role: Literal["activation", "index", "sequence", "weight", "bias", "matrix", "integers"] = "activation"
    limit: float = 1.0
    always_float32: bool = False
    # Not PyTorch's to show, such as what one pass saves for the next. A pass that reads it gets its true values.
    internal: bool = False
    # A sparse gradient: only about this share of it is written, and the rest counts as zero.
    touched: float | None = None
    # Where its test values come from: the pass that writes it, or noise if none does. A ReLU's output, of which only
    # the sign is read, can be rectified noise instead, which saves a forward pass.
    source: Literal["layer", "rectified"] = "layer"
    # A table of which the reference only picks rows, and so gets as it is stored, and not in its own precision.
    looked_up: bool = False
    only_stored_to: bool = False  # it is updated in place, and none of its old values is read
    axes: tuple[str, ...] = ()  # a name for each, which a plugin's op may leave out
    # Its elements are bytes in this format, which the host and the reference get as uint8. `limit` is for their values.
    code: Code | None = None
    # A scale of quantised weights. Its test values are positive, and it has 16 bits even beside float32 activations.
    is_scale: bool = False
    # For weights too vast for the host: the shape of their test values, which repeat along the one shorter axis.
    # The reference gets them so.
    drawn: tuple[int, ...] | None = None
    may_repeat: bool = False  # integers that each concern only their own row, and so can repeat with a large case's

    def __post_init__(self) -> None:
        if self.axes and not len({*self.axes}) == len(self.axes) == len(self.shape):
            raise ValueError(f"axes: a tensor of shape {self.shape} needs {len(self.shape)} names, got {self.axes}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def as_drawn(self) -> "Tensor":
        """What the host holds of it."""
        return replace(self, shape=self.drawn, drawn=None) if self.drawn else self

    @property
    def is_integer(self) -> bool:
        return self.role in ("index", "integers")
