"""softmax_loss and CTC through PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.autograd import AutogradKernel
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.vendor import Tensors
from gpubench.ops import PLAIN_DTYPES, Ctc

_IGNORED = -100
# Past this relative error, a check could no longer tell a right gradient from a wrong one.
_MOST_ERROR = 0.05


def _cross_entropy(x: Any, labels: Any) -> Any:
    """In float32 whatever the dtype: the gradient exponentiates the logarithms, which 16 bits hold too coarsely."""
    logarithms = x.flatten(0, -2).log_softmax(1, dtype=torch.float32)
    return functional.nll_loss(logarithms, labels.flatten(), ignore_index=_IGNORED, reduction="none").view_as(labels)


class TorchSoftmaxLoss(Fusable, AutogradKernel):
    dtypes = PLAIN_DTYPES

    def hidden_bytes(self) -> int:
        """The logarithms, their gradient and the logits' gradient."""
        return super().hidden_bytes() + 3 * 4 * self.case.tensors["x"].size

    def layer(self, tile: Tile, tensors: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        labels = tensors["labels"].long()
        if "lengths" in tensors:
            labels[torch.arange(len(labels), device=labels.device)[:, None] >= tensors["lengths"]] = _IGNORED
        cross_entropy = self.form(tile, _cross_entropy)
        return lambda x: cross_entropy(x, labels), []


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

    def layer(self, tile: Tile, tensors: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        labels, lengths = tensors["labels"].long(), [tensors[name].tolist() for name in ("lengths", "label_lengths")]
        # An impossible label's gradient is NaN unless its loss is zeroed too.
        settings = {"blank": self.op.classes - 1, "reduction": "none", "zero_infinity": self.case.pass_ == "gradient"}
        return lambda x: functional.ctc_loss(x.log_softmax(2), labels, *lengths, **settings), []


KERNELS = {"softmax_loss": TorchSoftmaxLoss, "ctc": TorchCtc}
