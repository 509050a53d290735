"""softmax_loss and CTC through PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.autograd import AutogradKernel
from gpubench.backends.torch.vendor import Tensors
from gpubench.ops import Ctc

_IGNORED = -100
# Past this relative error, a check could no longer tell a right gradient from a wrong one.
_MOST_ERROR = 0.05


class TorchSoftmaxLoss(AutogradKernel):
    def layer(self, tile: Tile, inputs: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        labels = inputs["labels"].long()
        if "lengths" in inputs:
            labels[torch.arange(len(labels), device=labels.device)[:, None] >= inputs["lengths"]] = _IGNORED

        def forward(x: Any) -> Any:
            losses = functional.cross_entropy(
                x.flatten(0, -2), labels.flatten(), ignore_index=_IGNORED, reduction="none"
            )
            return losses.view_as(labels)

        return forward, []


class TorchCtc(AutogradKernel):
    @property
    def op(self) -> Ctc:
        assert isinstance(self.case.op, Ctc)
        return self.case.op

    def extra_roundings(self) -> float:
        """In plain log space every frame rounds a number as large as the loss, and the gradient exponentiates it."""
        return 2 * math.sqrt(self.op.input.longest) * (1 if self.case.pass_ == "forward" else self.op.typical_loss)

    def unsupported(self) -> str | None:
        if self.extra_roundings() * 2.0**-24 > _MOST_ERROR:
            return "PyTorch's float32 CTC does not renormalise, so over so many frames its gradient is far off"
        return super().unsupported()

    def layer(self, tile: Tile, inputs: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        labels, lengths = inputs["labels"].long(), [inputs[name].tolist() for name in ("lengths", "label_lengths")]
        # An impossible label's gradient is NaN unless its loss is zeroed too.
        settings = {"blank": self.op.classes - 1, "reduction": "none", "zero_infinity": self.case.pass_ == "gradient"}
        return lambda x: functional.ctc_loss(x.log_softmax(2), labels, *lengths, **settings), []


KERNELS = {"softmax_loss": TorchSoftmaxLoss, "ctc": TorchCtc}
