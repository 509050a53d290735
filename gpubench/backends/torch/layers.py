"""Norms, activations and the like through PyTorch's own functions, and their autograd."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Kernel, Tile
from gpubench.backends.registry import KernelMaker
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.function import FunctionKernel
from gpubench.backends.torch.product import lacks_16_bit_convolution
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.devices import DeviceInfo
from gpubench.ops import Activation, Case, ConvTranspose
from gpubench.ops.activation import FUNCTIONS

FUNCTION_OF: dict[str, Callable[[Any], Any]] = {
    name: partial(functional.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(functional, name)
    for name in FUNCTIONS
}


def _gated(x: Any, function: str) -> Any:
    first, second = x.chunk(2, 1 if x.ndim == 4 else -1)
    return FUNCTION_OF[function](first) * second


def _batch_norm(
    x: Any,
    w: Any,
    b: Any,
    training: bool,
    eps: float,
    relu: bool,
    running_mean: Any = None,
    running_variance: Any = None,
) -> Any:
    y = functional.batch_norm(x, running_mean, running_variance, w, b, training, eps=eps)
    return y.relu_() if relu else y


def _layer_norm(x: Any, w: Any, eps: float, b: Any = None) -> Any:
    return functional.layer_norm(x, w.shape, w, b, eps)


def _rms_norm(x: Any, w: Any, eps: float) -> Any:
    return functional.rms_norm(x, w.shape, w, eps)


def _sum_and_layer_norm(x: Any, residual: Any, w: Any, eps: float, b: Any = None) -> Any:
    total = x + residual
    return _layer_norm(total, w, eps, b), total


def _sum_and_rms_norm(x: Any, residual: Any, w: Any, eps: float) -> Any:
    total = x + residual
    return _rms_norm(total, w, eps), total


def _rotary(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.view(len(x), -1, 2, cos.shape[1]).unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], 2).view(x.shape)


class _FusableLayer(Fusable, FunctionKernel):
    """Its function takes the op's fields rather than the op, so that `torch.compile` meets only plain values."""


class _ResidualNorm(_FusableLayer):
    extras = ("residual",)

    def notes(self) -> list[str]:
        return ["PyTorch has no norm with a residual, so this is a sum and then the norm, or both under torch.compile"]


class _GroupNormKernel(_FusableLayer):
    @staticmethod
    def function(x: Any, w: Any, b: Any, groups: int, eps: float) -> Any:
        return functional.group_norm(x, groups, w, b, eps)

    def space(self) -> dict[str, list[int]]:
        """On a CPU its channels-last kernel takes E[x^2] - E[x]^2, which fails where the mean is far from zero."""
        space = super().space()
        return {name: space[name] for name in space if name != "channels_last" or self.device.kind != "cpu"}


class _AddKernel(TorchKernel):
    prepares = False

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        if self.case.pass_ == "forward":
            return lambda: (tensors["x"] + tensors["w"],)
        return lambda: (tensors["dy"].clone(),)


class _TransposedKernel(FunctionKernel):
    may_be_inexact = True  # as a convolution may

    @staticmethod
    def function(op: ConvTranspose, x: Any, w: Any, b: Any = None) -> Any:
        (top, bottom), (left, right) = op.padding
        padding = [min(top, bottom), min(left, right)]  # PyTorch takes as much off both sides
        y = functional.conv_transpose2d(x, w, b, op.stride, padding, op.output_padding, op.groups, op.dilation)
        y = y[..., top - padding[0] :, left - padding[1] :][..., : op.output.height, : op.output.width]
        return y.relu() if op.relu else y

    def unsupported(self) -> str | None:
        return lacks_16_bit_convolution(self) or super().unsupported()


def _kernel(base: type[FunctionKernel], formula: Callable[..., Any]) -> type[Kernel]:
    return type(base.__name__, (base,), {"function": staticmethod(formula), "__module__": __name__})


_GATED, _UNGATED = _kernel(_FusableLayer, _gated), _kernel(FunctionKernel, lambda x, function: FUNCTION_OF[function](x))


def _activation(case: Case, device: DeviceInfo) -> Kernel:
    assert isinstance(case.op, Activation)
    return (_GATED if case.op.gated else _UNGATED)(case, device)


def _row_norm(plain: Callable[..., Any], with_residual: Callable[..., Any]) -> KernelMaker:
    kinds = _kernel(_FusableLayer, plain), _kernel(_ResidualNorm, with_residual)
    return lambda case, device: kinds["residual" in case.op.extras](case, device)


KERNELS = {
    "activation": _activation,
    "add": _AddKernel,
    "batch_norm": _kernel(_FusableLayer, _batch_norm),
    "conv_transpose": _TransposedKernel,
    "group_norm": _GroupNormKernel,
    "layer_norm": _row_norm(_layer_norm, _sum_and_layer_norm),
    "multiply": _kernel(FunctionKernel, lambda x, w: x * w),
    "rms_norm": _row_norm(_rms_norm, _sum_and_rms_norm),
    "rotary": _kernel(_FusableLayer, _rotary),
    "softmax": _kernel(FunctionKernel, lambda x: x.softmax(-1)),
}
