"""For ops whose saved state PyTorch keeps to itself: a backward pass is timed on the graph of a forward one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.autograd.graph import get_gradient_edge

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Tensor


def graph_of(result: Any) -> Any:
    """What `autograd.grad` needs of a result, without its memory. The view's node owns the rest of the graph."""
    return get_gradient_edge(result.view_as(result))


class AutogradKernel(TorchKernel):
    dtypes: ClassVar[tuple[str, ...]] = ("float32",)

    @property
    def inputs(self) -> dict[str, Tensor]:
        op, arriving = self.case.op, [] if self.case.pass_ == "forward" else ["dy"]
        return {name: op.tensors()[name] for name in (*op.reads("forward"), *arriving)}

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.case.outputs.items() if not tensor.internal}

    @abstractmethod
    def layer(self, tile: Tile, tensors: Tensors, learns: bool) -> tuple[Callable[[Any], Any], list[Any]]:
        """The function from x to y, and its parameters, which need gradients if it `learns`."""

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        x = tensors["x"].detach().requires_grad_()
        forward, parameters = self.layer(tile, tensors, self.case.pass_ != "gradient")
        if self.case.pass_ == "forward":
            return lambda: (forward(x).detach(),)
        y = [graph_of(forward(x))]
        if self.case.pass_ == "gradient":
            return lambda: tuple(torch.autograd.grad(y, x, tensors["dy"], retain_graph=True))
        outputs = len(self.outputs)

        def backward() -> tuple[Any, ...]:
            gradients = torch.autograd.grad(y, [*parameters, x], tensors["dy"], retain_graph=True)[:-1]
            return tuple(gradients[index::outputs] for index in range(outputs))

        return backward

    def export(self, name: str, result: Any) -> Any:
        return torch.cat(result) if isinstance(result, tuple) else result
