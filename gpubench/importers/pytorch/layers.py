"""The ATen operators that are layers as they stand. Each function raises ValueError for a call that is none."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpubench.importers.graph import as_image, as_rows
from gpubench.importers.pytorch.calls import Call
from gpubench.ops import OPS, BatchNorm, Dense, Embedding, GroupNorm, Matmul, Op, Sequences
from gpubench.suite.schema import validate

_RMS_EPS = 2.0**-23  # float32's epsilon, which rms_norm takes if it is given none


class AtenCall:
    """A call, with what the graph knows of it."""

    def __init__(self, call: Call, batch: int, is_data: Callable[[Any], bool]) -> None:
        self.name, self.arguments, self.tensors = call.name, call.arguments, call.inputs
        self.batch, self.is_data, self.shape = batch, is_data, tuple(call.inputs[0].shape)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def pair(self, name: str, fill: int) -> list[int]:
        """A one-dimensional window is one row."""
        values, axes = list(self[name]), len(self.shape) - 2
        if axes not in (1, 2):
            raise ValueError(f"{axes}D")
        values = values * axes if len(values) == 1 else values
        if len(values) != axes:
            raise ValueError("no batch")
        return [fill, *values][-2:]


def backward_passes(call: Call) -> frozenset[str]:
    """Those that the call's operands ask for. A product's first has the gradient pass, its second the coefficient."""
    if call.name in RECURRENT:  # whose gradient pass goes back through the steps, as its weights need too
        has_learning = any(one.requires_grad for one in call["params"])
        return frozenset(["gradient", "coefficient"] if has_learning else ["gradient"])
    maker = MAKERS.get(call.name)
    if maker not in (_linear, _product, _convolution):
        return frozenset(["coefficient" if maker is _embedding else "gradient"])
    operands = zip(("gradient", "coefficient"), call.inputs[-2:] if maker is _product else call.inputs, strict=False)
    return frozenset(name for name, tensor in operands if tensor.requires_grad)


def _linear(call: AtenCall) -> Op:
    n, k = (1, *call["weight"].shape)[-2:]
    if call.is_data(call["weight"]):
        return validate(Matmul, {"m": math.prod(call.shape[:-1]), "n": n, "k": k, "transpose_b": True})
    return validate(Dense, as_rows(call.shape, call.batch) | {"units": n, "bias": call["bias"] is not None})


def _product(call: AtenCall) -> Op:
    *bias, left, right = call.tensors
    a = (1, *left.shape) if left.ndim == 1 else tuple(left.shape)
    b = (*right.shape, 1) if right.ndim == 1 else tuple(right.shape)
    if len(b) == 2 and not call.is_data(right):
        return validate(Dense, as_rows(a, call.batch) | {"units": b[1], "bias": bool(bias)})
    return validate(
        Matmul, {"m": a[-2], "n": b[-1], "k": a[-1], "count": math.prod(np.broadcast_shapes(a[:-2], b[:-2]))}
    )


def _convolution(call: AtenCall) -> Op:
    first, second, *kernel = call["weight"].shape
    window = {name: call.pair(name, fill) for name, fill in (("stride", 1), ("padding", 0), ("dilation", 1))}
    fields = (
        as_image(call.shape)
        | window
        | {"kernel": [1, *kernel][-2:], "groups": call["groups"], "bias": call["bias"] is not None}
    )
    if call["transposed"]:
        return validate(
            OPS["conv_transpose"],
            fields | {"filters": second * call["groups"], "output_padding": call.pair("output_padding", 0)},
        )
    return validate(OPS["conv"], fields | {"filters": first})


def _pool(call: AtenCall) -> Op:
    if any(one != 1 for one in call.arguments.get("dilation", ())):
        raise ValueError("dilated")
    kernel = call.pair("kernel_size", 1)
    window = {
        "kernel": kernel,
        "stride": call.pair("stride", 1) if call["stride"] else kernel,
        "padding": call.pair("padding", 0),
    }
    kind = OPS["max_pool" if call.name.startswith("max") else "avg_pool"]
    return validate(kind, as_image(call.shape) | window | {"ceil_mode": call["ceil_mode"]})


def _global_pool(call: AtenCall) -> Op:
    is_mean = call.name == "mean"
    if len(call.shape) != 4 or (is_mean and sorted(axis % 4 for axis in call.arguments.get("dim") or ()) != [2, 3]):
        raise ValueError("")
    parts = list(zip(call.shape[2:], (1, 1) if is_mean else call.pair("output_size", 1), strict=True))
    if any(size % count for size, count in parts):
        raise ValueError("uneven windows")
    return validate(OPS["avg_pool"], as_image(call.shape) | {"kernel": [size // count for size, count in parts]})


def _row_norm(call: AtenCall) -> Op:
    axes = len(call["normalized_shape"])
    fields = as_rows((*call.shape[:-axes], math.prod(call.shape[-axes:])), call.batch)
    fields["eps"] = call["eps"] or _RMS_EPS
    if "rms" in call.name:
        return validate(OPS["rms_norm"], fields)
    return validate(OPS["layer_norm"], fields | {"bias": call["bias"] is not None})


def _batch_norm(call: AtenCall) -> Op:
    return validate(
        BatchNorm, as_image(call.shape) | {"eps": call["eps"], "training": bool(call.arguments.get("training"))}
    )


def _group_norm(call: AtenCall) -> Op:
    groups = call.arguments.get("num_groups") or call.arguments.get("group") or call.shape[1]
    return validate(GroupNorm, as_image(call.shape) | {"eps": call["eps"], "groups": groups})


def _loss(call: AtenCall) -> Op:
    if len(call.shape) != 2 or call["target"].is_floating_point():
        raise ValueError("")
    return validate(OPS["softmax_loss"], as_rows(call.shape, call.batch))


def _embedding(call: AtenCall) -> Op:
    if not call.is_data(call["indices"]) and call["indices"].shape[:1] != (call.batch,):
        raise ValueError("once for the batch")
    rows = as_rows((*call["indices"].shape, 1), call.batch, has_steps=True)
    source = validate(Sequences, {"steps": rows["input"].steps, "vocabulary": call.shape[0]})
    return validate(Embedding, rows | {"input": source, "units": call.shape[1]})


def recurrent_layers(call: AtenCall) -> list[Op]:
    if "batch_first" not in call.arguments or len(call.shape) != 3:
        raise ValueError("packed")
    steps, batch = call.shape[1::-1] if call["batch_first"] else call.shape[:2]
    units, both, kind = call["params"][1].shape[1], call["bidirectional"], OPS[call.name.partition("_")[0]]
    if call.name == "lstm" and len(call["params"][1]) != 4 * units:
        raise ValueError("projected")
    fields = {"batch": batch, "units": units, "direction": "both" if both else "forward"}
    widths = [call.shape[2]] + [2 * units if both else units] * (call["num_layers"] - 1)
    return [validate(kind, fields | {"input": Sequences(steps=steps, features=width)}) for width in widths]


RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
MAKERS: dict[str, Callable[[AtenCall], Op]] = {
    "linear": _linear,
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "embedding": _embedding,
    "cross_entropy_loss": _loss,
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "vdot"), _product),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool2d_with_indices", "avg_pool1d", "avg_pool2d"), _pool),
    **dict.fromkeys(("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "mean"), _global_pool),
    **dict.fromkeys(("layer_norm", "native_layer_norm", "rms_norm"), _row_norm),
    **dict.fromkeys(("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(("group_norm", "native_group_norm", "instance_norm"), _group_norm),
}
