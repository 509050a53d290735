"""PyTorch's own count of the FLOPs in products, with the formulas that it lacks. It knows nothing of layers."""

import math
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

Shape = tuple[int, ...]

# The ATen operators that do more than a little work for each element, by the words in their names.
_HEAVY = re.compile(
    r"(^|_)(\w{0,6}mm|(add)?mv|v?dot|(tri)?linear|conv(olution|\dd)?|attention|transformer|rnn|lstm|gru|fft|"
    r"(euclidean_|c|p)dist|linalg(?!_vector_norm|_cross)|cholesky|(sp)?solve|or[gm]qr|geqrf)(_|$)"
)
_LIGHT = re.compile(r"_thnn_(fused|differentiable)_|_flatten_weight")  # a recurrent cell's gates, and a copy
_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler")


def _rows_by_weights(x: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    """It does not matter how the weights are packed."""
    return 2 * math.prod(out_shape) * x[-1]


def _added_product(_: Shape, a: Shape, b: Shape, *__: Any, **___: Any) -> int:
    return 2 * math.prod(a) * (b[-1] if len(b) > 1 else 1)


def _grouped(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    """An operand with two axes is cut up among the groups, so each of its rows or columns meets one matrix."""
    return 2 * a[-2] * a[-1] * b[-1] * (a[0] if len(a) == len(b) == 3 else 1)


def _attention(q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def _attention_backward(_: Shape, q: Shape, k: Shape, v: Shape, *__: Any, **___: Any) -> int:
    """It works the scores out again."""
    return 2 * math.prod(q[:-1]) * k[-2] * (3 * q[-1] + 2 * v[-1])


def _convolution_backward(dy: Shape, x: Shape, w: Shape, *settings: Any, **_: Any) -> int:
    """PyTorch's formula counts the weights' gradient as if there were one group."""
    is_transposed, wanted = settings[4], settings[7]
    return 2 * x[0] * math.prod((x if is_transposed else dy)[2:]) * math.prod(w) * sum(wanted[:2])


def _recurrent(x: Shape, weights: list[Shape], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x[:-1]) * sum(math.prod(shape) for shape in weights if len(shape) == 2)


_FORMULAS: dict[Callable[..., int], str] = {
    _rows_by_weights: "mv dot vdot _int_mm _scaled_mm_v2 _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
    "_weight_int4pack_mm_with_scales_and_zeros _weight_int8pack_mm _dyn_quant_matmul_4bit _mixed_dtypes_linear "
    "mkldnn_linear quantized.linear quantized.linear_relu quantized.linear_dynamic quantized.linear_relu_dynamic "
    "quantized.linear_dynamic_fp16",
    _added_product: "addmv addmv_ addbmm addbmm_ addmm_ baddbmm_ _addmm_activation",
    _grouped: "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2",
    _attention: "_scaled_dot_product_flash_attention_for_cpu",
    _attention_backward: "_scaled_dot_product_flash_attention_for_cpu_backward",
    _convolution_backward: "convolution_backward",
    _recurrent: "_cudnn_rnn",
    lambda *given, **_: 2 * _recurrent(*given): "_cudnn_rnn_backward",
    lambda x, *weights, **_: _recurrent(x, list(weights[:2])): "mkldnn_rnn_layer",
    lambda x, *weights, **_: 2 * _recurrent(x, list(weights[:2])): "mkldnn_rnn_layer_backward",
}


class _NoModules(nullcontext[None]):
    """In place of the counter's tracker of modules, whose hooks fail on a parameter's view under no_grad."""

    parents = frozenset({"Global"})

    def __exit__(self, *_: object) -> None:
        pass


def new_counter() -> Any:
    mapping = {}
    for formula, names in _FORMULAS.items():
        for namespace, _, name in (name.rpartition(".") for name in names.split()):
            if operator := getattr(getattr(torch.ops, namespace or "aten"), name, None):
                mapping[operator] = formula
    counter = FlopCounterMode(display=False, custom_mapping=mapping)
    counter.mod_tracker = _NoModules()
    return counter


@cache
def may_hide_products(function: Any) -> bool:
    """Whether an operator's work is unknown without a formula. So it is for any that is not PyTorch's own."""
    name = function.overloadpacket.__name__
    is_heavy = _HEAVY.search(name) and not _LIGHT.search(name) and not name.startswith(("upsample", "_upsample"))
    return function.namespace not in _OWN_NAMESPACES or bool(is_heavy)
