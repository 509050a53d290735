"""Local response normalisation through PyTorch, which composes it from elementwise kernels and a pool."""

from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Lrn


class TorchLrn(TorchKernel):
    def hidden_bytes(self) -> int:
        return 12 * self.case.bytes

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        op = self.case.op
        assert isinstance(op, Lrn)

        def normalised(x: Any) -> Any:
            # In float32 whatever the dtype, since 16-bit squares overflow.
            groups = x.float().reshape(op.batch * op.groups, -1, op.input.height, op.input.width)
            return functional.local_response_norm(groups, op.size, op.alpha, op.beta, op.k).reshape(x.shape).to(x.dtype)

        if self.case.pass_ == "forward":
            return lambda: (normalised(inputs["x"]),)
        x = inputs["x"].detach().requires_grad_()
        y = normalised(x)
        return lambda: torch.autograd.grad(y, x, inputs["dy"], retain_graph=True)


KERNELS = {"lrn": TorchLrn}
