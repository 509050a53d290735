"""Turns an ONNX graph's nodes into layers."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx.inliner

from gpubench.importers.found import Found
from gpubench.importers.onnx_file import load_graph
from gpubench.importers.onnx_shapes import Shapes, attributes
from gpubench.ops import OPS, AvgPool, Conv, Dense, Image, Lrn, Matmul, MaxPool, Op, Recurrent, Sequences, Vector
from gpubench.suite.schema import validate

_DTYPES = {"float": "float32", "float16": "float16", "bfloat16": "bfloat16"}
_WHOLE_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_WEIGHTS_NAME = re.compile(r"weight|bias|kernel|^onnx::|^p_|(^|[_./])[wb](_?\d+)?$", re.IGNORECASE)


class _Mismatch(Exception):
    """A node's input does not fit its weights, so some shape before it cannot be trusted."""


class _LeftOut(Exception):
    """A node has no layer, for this reason if one needs saying."""


def _name(node: Any) -> str:
    """PyTorch's /layer1/layer1.0/conv1/Conv is layer1.0.conv1."""
    parts = [part for part in str(node.name).removeprefix("node_").split("/") if part]
    parts = parts[:-1] if len(parts) > 1 and parts[-1].startswith(node.op_type) else parts
    return ".".join(
        part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")
    )


def _planar(values: Any, fill: int) -> list[int]:
    """A one-dimensional window or image is one row."""
    if len(values) not in (1, 2):
        raise _LeftOut(f"{len(values)}D")
    return [fill, *values][-2:]


def _window(settings: dict[str, Any], image: Image, kernel: Any) -> dict[str, Any]:
    axes = len(kernel)
    kernel, stride, dilation = (
        _planar(v, 1) for v in (kernel, settings.get("strides", [1]), settings.get("dilations", [1]))
    )
    pads, mode = settings.get("pads", [0] * 2 * axes), settings.get("auto_pad", "NOTSET")
    padding = [list(sides) for sides in zip(_planar(pads[:axes], 0), _planar(pads[axes:], 0), strict=True)]
    for axis, size in enumerate(image.shape[1:] if mode.startswith("SAME") else ()):
        total = max((-(-size // stride[axis]) - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1 - size, 0)
        padding[axis] = [total // 2, total - total // 2][:: 1 if mode == "SAME_UPPER" else -1]
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": 0 if mode == "VALID" else padding}


def _require_fit(given: int, taken: int, what: str) -> None:
    if given != taken:
        raise _Mismatch(f"gets {given:,} {what}, but its weights take {taken:,}")


def _data_inputs(model: Any, shapes: Shapes) -> set[str]:
    """An export without its weights has them as inputs. They have fixed sizes, and names that say what they are."""
    names = [value.name for value in shapes.inputs]
    if any(len(tensor.dims) > 1 and tensor.data_type not in _WHOLE_TYPES for tensor in model.graph.initializer):
        return set(names)
    return {*names[:1], *(name for name in names if name in shapes.symbolic_inputs or not _WEIGHTS_NAME.search(name))}


class _Graph:
    def __init__(self, model: Any, shapes: Shapes) -> None:
        self._shapes, self._outputs = shapes, {value.name for value in model.graph.output}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        names = [value.name for value in shapes.inputs]
        self._from_inputs, self._from_data = set(names), _data_inputs(model, shapes)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
            for reached in (self._from_inputs, self._from_data):
                reached.update(filter(None, node.output) if reached.intersection(node.input) else ())
        self.folded: set[str] = set()  # the outputs of nodes that became part of a layer
        self.flat_products: list[str] = []  # of two activations with no axis but their rows and columns
        self._first_batch: int | None = None

    def _shape(self, name: str) -> tuple[int, ...]:
        if (shape := self._shapes.of(name)) is None:
            raise _LeftOut("shape unknown")
        return shape

    def _image(self, node: Any) -> dict[str, Any]:
        batch, channels, *extents = self._shape(node.input[0])
        height, width = _planar(extents, 1)
        return {"batch": batch, "input": validate(Image, {"channels": channels, "height": height, "width": width})}

    def _only_reader(self, name: str, op_type: str) -> Any:
        readers = self._readers[name]
        return readers[0] if len(readers) == 1 and readers[0].op_type == op_type and name not in self._outputs else None

    def _weighted(self, kind: type[Op], node: Any, fields: dict[str, Any], add: Any = None) -> Op:
        relu = self._only_reader((add or node).output[0], "Relu")
        op = validate(kind, fields | {"bias": bool(add or "".join(node.input[2:])), "relu": relu is not None})
        self.folded |= {one.output[0] for one in (add, relu) if one}
        return op

    def _conv(self, node: Any, settings: dict[str, Any]) -> Op:
        fields, (filters, channels, *kernel) = self._image(node), self._shape(node.input[1])
        _require_fit(fields["input"].channels, channels * settings.get("group", 1), "channels")
        fields |= _window(settings, fields["input"], kernel) | {"filters": filters, "groups": settings.get("group", 1)}
        return self._weighted(Conv, node, fields)

    def _pool(self, node: Any, settings: dict[str, Any]) -> Op:
        fields, kind = self._image(node), MaxPool if "Max" in node.op_type else AvgPool
        if node.op_type.startswith(("Global", "Reduce")):
            return validate(kind, fields | {"kernel": fields["input"].shape[1:]})
        window = _window(settings, fields["input"], settings["kernel_shape"])
        if window.pop("dilation") != [1, 1]:
            raise _LeftOut("dilated")
        return validate(kind, fields | window | {"ceil_mode": bool(settings.get("ceil_mode"))})

    def _mean(self, node: Any, settings: dict[str, Any]) -> Op:
        axes = settings.get("axes", self._shapes.values.get("".join(node.input[1:]), ()))
        if len(self._shapes.of(node.input[0]) or ()) != 4 or sorted(axis % 4 for axis in axes) != [2, 3]:
            raise _LeftOut
        return self._pool(node, settings)

    def _lrn(self, node: Any, settings: dict[str, Any]) -> Op:
        names = {"alpha": "alpha", "beta": "beta", "bias": "k"}
        factors = {
            ours: float(str(np.float32(settings[theirs]))) for theirs, ours in names.items() if theirs in settings
        }
        return validate(Lrn, self._image(node) | factors | {"size": settings["size"]})

    def _gemm(self, node: Any, settings: dict[str, Any]) -> Op:
        a, b = self._shape(node.input[0]), self._shape(node.input[1])
        flips = {"transpose_a": bool(settings.get("transA")), "transpose_b": bool(settings.get("transB"))}
        n, k = (b[0], math.prod(b[1:])) if flips["transpose_b"] else (b[-1], math.prod(b[:-1]))
        # An input of more axes is flattened: after its first by old exporters, and before its last by runtimes.
        features = a[0] if flips["transpose_a"] else k if k == a[-1] else math.prod(a[1:])
        _require_fit(features, k, "features")
        m = math.prod(a) // k
        if node.input[1] in self._from_data:
            return validate(Matmul, {"m": m, "n": n, "k": k, **flips})
        return self._weighted(Dense, node, {"batch": m, "input": validate(Vector, {"features": k}), "units": n})

    def _matmul(self, node: Any, settings: dict[str, Any]) -> Op:
        a, b = (self._shape(name) for name in node.input)
        a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        _require_fit(a[-1], b[-2], "features")
        if len(b) > 2 or node.input[1] in self._from_data:
            return validate(
                Matmul, {"m": a[-2], "n": b[-1], "k": a[-1], "count": math.prod(np.broadcast_shapes(a[:-2], b[:-2]))}
            )
        batch = a[1] if len(a) == 3 and a[1] == self._first_batch else a[0]  # time may come first
        steps = {"steps": math.prod(a[:-1]) // batch} if len(a) > 2 else {}
        source = validate(Sequences if steps else Vector, steps | {"features": a[-1]})
        add = self._only_reader(node.output[0], "Add")
        bias = [name for name in (add.input if add else ()) if name not in self._from_data and name != node.output[0]]
        is_bias = bias and (shape := self._shapes.of(bias[0])) and math.prod(shape) == shape[-1] == b[1]
        return self._weighted(Dense, node, {"batch": batch, "input": source, "units": b[1]}, add if is_bias else None)

    def _recurrent(self, node: Any, settings: dict[str, Any]) -> Op:
        *lead, features = self._shape(node.input[0])
        steps, batch = lead[::-1] if settings.get("layout") else lead
        _require_fit(features, (self._shapes.of(node.input[1]) or (features,))[-1], "features")
        units = settings.get("hidden_size") or self._shape(node.input[2])[-1]
        source = validate(Sequences, {"steps": steps, "features": features})
        fields = {"input": source, "batch": batch, "units": units, "direction": settings.get("direction", "forward")}
        return validate(OPS[node.op_type.lower()], fields)

    def layer(self, node: Any) -> tuple[Op, str]:
        """The node's op and dtype."""
        makers = {
            "Conv": self._conv,
            "Gemm": self._gemm,
            "MatMul": self._matmul,
            "LRN": self._lrn,
            "ReduceMean": self._mean,
            **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), self._pool),
            **dict.fromkeys(("LSTM", "GRU", "RNN"), self._recurrent),
        }
        if node.op_type not in makers or node.domain not in ("", "ai.onnx"):
            raise _LeftOut
        if not self._from_inputs.intersection(node.input):
            raise _LeftOut("of constants")
        try:
            self._shape(node.input[0])
            if (element := self._shapes.element_type(node.input[0])) not in _DTYPES:
                raise _LeftOut(element)
            op = makers[node.op_type](node, attributes(node))
        except _Mismatch as mismatch:
            cause = "A Reshape before it may have a size frozen into it; export the model with that axis dynamic"
            raise ValueError(f"the {node.op_type} {_name(node) or node.output[0]!r:.80} {mismatch}. {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise _LeftOut(str(error) if isinstance(error, ValueError) else "malformed") from None
        if op.stands_alone and (node.op_type == "Gemm" or all(len(self._shape(name)) < 3 for name in node.input)):
            self.flat_products.append(_name(node) or node.output[0])
        self._first_batch = self._first_batch or (None if op.stands_alone else op.batch)
        return op, _DTYPES[element]


def _rescaled(found: Found, shape: tuple[int, ...], batch: int) -> None:
    """A fixed batch may be written into the graph's constants, so the layers are scaled rather than the input."""
    # A recurrent layer says where its batch is. Otherwise it is the input's first axis.
    fixed = next(
        (draft.op.batch for draft in found.layers if isinstance(draft.op, Recurrent)), shape[0] if shape else 0
    )
    found.notes.append(f"The model's fixed batch, {fixed}, was scaled to {batch}.")
    for index, draft in enumerate(found.layers):
        name = "count" if draft.op.stands_alone else "batch"
        if not fixed or (size := getattr(draft.op, name)) % fixed:
            raise ValueError(
                f"--batch: cannot tell where the batch is in '{draft.name}'; export it with a symbolic batch"
            )
        found.layers[index] = replace(draft, op=draft.op.model_copy(update={name: size // fixed * batch}))


def read_model(path: Path, batch: int | None, sizes: dict[str, int]) -> Found:
    model, found = load_graph(path), Found()
    if model.functions:
        with suppress(RuntimeError, onnx.checker.ValidationError):  # they are then listed as left out
            model = onnx.inliner.inline_local_functions(model)
    shapes = Shapes(model, batch, sizes)
    graph = _Graph(model, shapes)
    for node in model.graph.node:
        if node.op_type != "Constant" and not graph.folded.intersection(node.output):
            try:
                op, dtype = graph.layer(node)
                found.add(_name(node), op, dtype=dtype)
            except _LeftOut as reason:
                found.left_out[f"{node.op_type} ({reason})" if str(reason) else str(node.op_type)] += 1
    if shapes.batch_symbol and not batch:
        found.notes.append(f"The batch, '{shapes.batch_symbol}', is symbolic and was taken as 1; --batch sets it.")
    elif batch and not shapes.batch_symbol and found.layers:
        if graph.flat_products:
            raise ValueError(
                f"--batch: the product '{graph.flat_products[0]}' may have the batch in its rows, its columns or both; "
                "export the model with a symbolic batch"
            )
        _rescaled(found, shapes.of(shapes.inputs[0].name) or (), batch)
    return found
