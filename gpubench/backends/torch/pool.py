"""Pooling through PyTorch."""

from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel, layout_of, placeholder
from gpubench.ops import MaxPool, Pool


class TorchPool(TorchKernel):
    @property
    def op(self) -> Pool:
        assert isinstance(self.case.op, Pool)
        return self.case.op

    def unsupported(self) -> str | None:
        if any(slide.before != slide.after or 2 * slide.before > slide.kernel for slide in self.op.slides):
            return "PyTorch's pools pad both sides alike, and by at most half the kernel"
        return super().unsupported()

    def _corners(self, device: Any) -> tuple[Any, Any]:
        """Each window's first row and column. PyTorch's indices count an image's pixels, and ours a window's taps."""
        top, left = (torch.arange(s.outputs, device=device) * s.stride - s.before for s in self.op.slides)
        return top[:, None], left

    def export(self, name: str, result: Any) -> Any:
        if name != "argmax":
            return result
        (top, left), width = self._corners(result.device), self.op.input.width
        return (result // width - top) * self.op.kernel[1] + result % width - left

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op = self.op
        window = list(op.kernel), list(op.stride), [slide.before for slide in op.slides]
        if self.case.pass_ == "forward":
            if isinstance(op, MaxPool):
                return lambda: functional.max_pool2d(tensors["x"], *window, ceil_mode=op.ceil_mode, return_indices=True)
            return lambda: (functional.avg_pool2d(tensors["x"], *window, op.ceil_mode, count_include_pad=False),)
        dy, shape = tensors["dy"], tensors["dx"].shape
        if not isinstance(op, MaxPool):
            spread = torch.ops.aten.avg_pool2d_backward.default
            return lambda: (spread(dy, placeholder(tile, shape, dy), *window, op.ceil_mode, False, None),)
        (top, left), taps = self._corners(dy.device), tensors["argmax"].long()
        pixels = (top + taps // op.kernel[1]) * op.input.width + left + taps % op.kernel[1]
        indices = pixels.contiguous(memory_format=layout_of(tile))
        route = torch.ops.aten.max_pool2d_with_indices_backward.default
        return lambda: (route(dy, placeholder(tile, shape, dy), *window, [1, 1], op.ceil_mode, indices),)


KERNELS = dict.fromkeys(("max_pool", "avg_pool"), TorchPool)
