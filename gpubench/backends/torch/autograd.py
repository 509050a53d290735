"""For ops whose saved state PyTorch keeps to itself: a backward pass is timed on the graph of a forward one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Tensor


class AutogradKernel(TorchKernel):
    dtypes = ("float32",)

    @property
    def inputs(self) -> dict[str, Tensor]:
        op = self.case.op
        return {name: op.tensors()[name] for name in (*op.reads("forward"), *["dy"] * (self.case.pass_ != "forward"))}

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.case.outputs.items() if not tensor.internal}

    @abstractmethod
    def layer(self, tile: Tile, inputs: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        """The function from x to y, and its parameters, which need gradients if it `learns`."""

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        x = inputs["x"].detach().requires_grad_()
        forward, parameters = self.layer(tile, inputs, self.case.pass_ != "gradient")
        if self.case.pass_ == "forward":
            return lambda: (forward(x).detach(),)
        y = forward(x)
        if self.case.pass_ == "gradient":
            return lambda: tuple(torch.autograd.grad(y, x, inputs["dy"], retain_graph=True))
        outputs = len(self.outputs)

        def backward() -> tuple[Any, ...]:
            gradients = torch.autograd.grad(y, [*parameters, x], inputs["dy"], retain_graph=True)[:-1]
            return tuple(gradients[index::outputs] for index in range(outputs))

        return backward

    def export(self, name: str, result: Any) -> Any:
        return torch.cat(result) if isinstance(result, tuple) else result
