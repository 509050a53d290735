"""Local response normalisation through PyTorch, which composes it from elementwise kernels and a pool."""

from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.autograd import graph_of
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.vendor import PassFunction, Tensors
from gpubench.ops import Lrn


def _normalised(x: Any, groups: int, size: int, alpha: float, beta: float, k: float) -> Any:
    """In float32 whatever the dtype, since 16-bit squares overflow."""
    grouped = x.float().reshape(len(x) * groups, -1, *x.shape[2:])
    return functional.local_response_norm(grouped, size, alpha, beta, k).reshape(x.shape).to(x.dtype)


class TorchLrn(Fusable):
    def hidden_bytes(self) -> int:
        return 12 * self.case.bytes

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op = self.case.op
        assert isinstance(op, Lrn)
        normalised, fields = self.form(tile, _normalised), (op.groups, op.size, op.alpha, op.beta, op.k)
        if self.case.pass_ == "forward":
            return lambda: (normalised(tensors["x"], *fields),)
        x = tensors["x"].detach().requires_grad_()
        y = [graph_of(normalised(x, *fields))]
        return lambda: torch.autograd.grad(y, x, tensors["dy"], retain_graph=True)


KERNELS = {"lrn": TorchLrn}
