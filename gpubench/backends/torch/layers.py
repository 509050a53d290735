"""Attention, norms, activations and the like through PyTorch's own functions, and their autograd."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.function import FunctionKernel
from gpubench.backends.torch.product import lacks_16_bit_convolution
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Activation, Attention, BatchNorm, ConvTranspose, GroupNorm, Rotary

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {"gelu_tanh": partial(functional.gelu, approximate="tanh")}


def _activation(op: Activation, x: Any) -> Any:
    function = _FUNCTIONS.get(op.function) or getattr(functional, op.function)
    if not op.gated:
        return function(x)
    first, second = x.chunk(2, -1 if op.sequences else 1)
    return function(first) * second


def _batch_norm(op: BatchNorm, x: Any, w: Any, b: Any, running_mean: Any = None, running_variance: Any = None) -> Any:
    y = functional.batch_norm(x, running_mean, running_variance, w, b, op.training, eps=op.eps)
    return y.relu_() if op.relu else y


def _rotary(op: Rotary, x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.view(len(x), -1, 2, op.pairs).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], 2).view(x.shape)


@lru_cache(maxsize=1)
def _mask(op: Attention, device: Any) -> dict[str, Any]:
    """A mask in memory only where it is needed, since it rules out the fastest kernels."""
    if op.pairs == op.steps * op.key_count:
        return {}
    if op.key_count == op.steps and op.causal and op.reach[0] >= op.steps - 1:
        return {"is_causal": True}
    (before, after), shift = op.reach, op.key_count - op.steps
    every = torch.ones(op.steps, op.key_count, dtype=torch.bool, device=device)
    return {"attn_mask": every.tril(shift + after).triu(shift - before)}


def _attention(op: Attention, q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=op.group > 1, **_mask(op, q.device))


class _Layer(FunctionKernel):
    is_vendor = takes_op = True


class _AttentionKernel(_Layer):
    function = _attention

    def space(self) -> dict[str, list[int]]:
        return {}


class _GroupNormKernel(_Layer):
    @staticmethod
    def function(op: GroupNorm, x: Any, w: Any, b: Any) -> Any:
        return functional.group_norm(x, op.groups, w, b, op.eps)

    def space(self) -> dict[str, list[int]]:
        """On a CPU its channels-last kernel takes E[x^2] - E[x]^2, which fails where the mean is far from zero."""
        return {} if self.device.kind == "cpu" else super().space()


class _AddKernel(TorchKernel):
    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        if self.case.pass_ == "forward":
            return lambda: (inputs["x"] + inputs["w"],)
        return lambda: (inputs["dy"].clone(),)


class _TransposedKernel(_Layer):
    @staticmethod
    def function(op: ConvTranspose, x: Any, w: Any, b: Any = None) -> Any:
        (top, bottom), (left, right) = op.padding
        padding = [min(top, bottom), min(left, right)]  # PyTorch takes as much off both sides
        y = functional.conv_transpose2d(x, w, b, op.stride, padding, op.output_padding, op.groups, op.dilation)
        y = y[..., top - padding[0] :, left - padding[1] :][..., : op.output.height, : op.output.width]
        return y.relu() if op.relu else y

    def unsupported(self) -> str | None:
        return lacks_16_bit_convolution(self) or super().unsupported()


_FORMULAS: dict[str, Callable[..., Any]] = {
    "activation": _activation,
    "batch_norm": _batch_norm,
    "layer_norm": lambda op, x, w, b=None: functional.layer_norm(x, w.shape, w, b, op.eps),
    "multiply": lambda op, x, w: x * w,
    "rms_norm": lambda op, x, w: functional.rms_norm(x, w.shape, w, op.eps),
    "rotary": _rotary,
    "softmax": lambda op, x: x.softmax(-1),
}
KERNELS = {
    name: type(name, (_Layer,), {"function": formula, "__module__": __name__}) for name, formula in _FORMULAS.items()
} | {
    "add": _AddKernel,
    "attention": _AttentionKernel,
    "group_norm": _GroupNormKernel,
    "conv_transpose": _TransposedKernel,
}
