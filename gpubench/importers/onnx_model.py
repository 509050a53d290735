"""Reads an ONNX model as a graph, and that as layers."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx.inliner

from gpubench.importers.attention import share_keys
from gpubench.importers.found import Found
from gpubench.importers.fusion import fuse
from gpubench.importers.graph import Node, Value
from gpubench.importers.onnx_file import load_graph, numbers_of
from gpubench.importers.onnx_layers import Layers, Mismatch, NoLayer
from gpubench.importers.onnx_masks import Masks
from gpubench.importers.onnx_recipes import Recipes
from gpubench.importers.onnx_shapes import Shapes, attributes
from gpubench.importers.probing import ARITHMETIC
from gpubench.importers.tally import tally
from gpubench.ops import Attention

_DTYPES = {"float": "float32", "float16": "float16", "bfloat16": "bfloat16"}
_WHOLE_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
_WEIGHTS_NAME = re.compile(r"weight|bias|kernel|^onnx::|^p_|(^|[_./])[wb](_?\d+)?$", re.IGNORECASE)
# What may hold products that have no layer here: quantised and fused nodes, and the insides of branches and loops.
_PRODUCT = re.compile(r"MatMul|Gemm|Conv(?!ert)|Attention|Einsum|LSTM|GRU|RNN|MoE|^(If|Loop|Scan)$")
_KINDS = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"), "view"),
    **dict.fromkeys(("Transpose", "Cast", "CastLike", "Slice", "Split"), "copy"),
    **{"Shape": "shape", "Size": "shape", "Expand": "expand", "Concat": "cat", "Where": "where", "IsNaN": "isnan"},
    **{"Swish": "silu", "FastGelu": "gelu_tanh"},
}


def _name(node: Any) -> str:
    """PyTorch's /layer1/layer1.0/conv1/Conv is layer1.0.conv1."""
    parts = [part for part in str(node.name).removeprefix("node_").split("/") if part]
    parts = parts[:-1] if len(parts) > 1 and parts[-1].startswith(node.op_type) else parts
    return ".".join(
        part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")
    )


def _data_inputs(model: Any, shapes: Shapes) -> set[str]:
    """An export without its weights has them as inputs. They have fixed sizes, and names that say what they are."""
    names = [value.name for value in shapes.inputs]
    if any(len(tensor.dims) > 1 and tensor.data_type not in _WHOLE_TYPES for tensor in model.graph.initializer):
        return set(names)
    return {*names[:1], *(name for name in names if name in shapes.symbolic_inputs or not _WEIGHTS_NAME.search(name))}


def _batch_of(model: Any, shapes: Shapes) -> int:
    """A recurrent layer says where its batch is. Otherwise it is the symbolic one, or the input's first axis."""
    for node in model.graph.node:
        if node.op_type in ("LSTM", "GRU", "RNN") and node.input and len(shape := shapes.of(node.input[0]) or ()) == 3:
            is_batch_first = any(one.name == "layout" and one.i for one in node.attribute)
            return max(shape[0 if is_batch_first else 1], 1)
    first = shapes.of(shapes.inputs[0].name) if shapes.inputs else None
    return shapes.symbolic_batch or (first[0] if first else 0) or 1


class _Graph:
    def __init__(self, model: Any, path: Path, shapes: Shapes, batch: int, found: Found) -> None:
        self._shapes, self._data, self._values = shapes, _data_inputs(model, shapes), dict[str, Value]()
        for node in model.graph.node:
            if self._data.intersection(node.input) and _KINDS.get(node.op_type) != "shape":
                self._data.update(filter(None, node.output))
        self._masks = Masks(Recipes(model, shapes, self._data, partial(numbers_of, path=path)), shapes)
        self._layers = Layers(shapes, self._masks, self._data, batch, found)
        self.nodes = [self._node(node) for node in model.graph.node if any(node.output) and node.op_type != "Constant"]
        for result in model.graph.output:
            self._value(result.name).is_result = True

    def _value(self, name: str) -> Value:
        if name not in self._values:
            element, known = self._shapes.element_type(name), self._shapes.values.get(name)
            value = Value(self._shapes.of(name), _DTYPES.get(element), _itemsize(element), name in self._data)
            if known is not None and known.size == 1 and known.dtype.kind in "fiu":
                value.scalar = float(known.item())
            self._values[name] = value
        return self._values[name]

    def _node(self, source: Any) -> Node:
        inputs = [self._value(name) for name in source.input if name]
        output = self._value(next(filter(None, source.output)))
        node = Node(_KINDS.get(source.op_type, "other"), str(source.op_type), _name(source), inputs, output)
        if not output.is_data:
            node.label += " (of constants)"
            node.kind = "constant" if _PRODUCT.search(source.op_type) else "shape"
        elif output.shape is None and node.kind == "other" and not self._layers.has(source):
            node.label += " (shape unknown)"
        else:
            with suppress(ValueError, TypeError, LookupError):  # its attributes are malformed
                self._classify(node, source)
        is_foreign = not re.match(r"ai\.onnx|com\.microsoft|$", source.domain) and node.kind == "other"
        if node.op is None and output.is_data and (is_foreign or _PRODUCT.search(source.op_type)):
            node.product_flops = 0 if is_foreign else _product_flops(node, source)
        if node.kind in ("add", "sub", "where"):
            output.mask = partial(self._masks.of_scores, source.output[0])
        return node

    def _classify(self, node: Node, source: Any) -> None:
        settings, kind, rank = attributes(source), source.op_type.lower(), len(node.inputs[0].shape or ())
        usual_axis = -1 if self._shapes.opset >= 13 else 1  # a softmax's
        if kind == "reducemean" and self._shapes.axes_of(source) in ([-1], [rank - 1]):
            node.kind, node.inputs = "mean", node.inputs[:1]
        elif kind == "softmax" and settings.get("axis", usual_axis) in (-1, rank - 1):
            node.kind = kind
        elif kind == "gelu" and settings.get("approximate") == "tanh":
            node.kind = "gelu_tanh"
        elif kind in ARITHMETIC and kind != "mean":
            node.kind = kind
            node.inputs += [Value((), scalar=settings[name]) for name in ("min", "max") if name in settings]
        elif self._layers.has(source):
            self._as_layer(node, source)

    def _as_layer(self, node: Node, source: Any) -> None:
        try:
            if (element := self._shapes.element_type(source.input[0])) not in _DTYPES:
                raise NoLayer("" if source.op_type == "Gather" else element)
            node.op, node.output.dtype = self._layers.op_of(source), _DTYPES[element]
        except Mismatch as mismatch:
            raise Mismatch(f"the {node.label} {node.name or source.output[0]!r:.80} {mismatch}") from None
        except NoLayer as reason:
            node.label += f" ({reason})" if str(reason) else ""
            return
        node.kind = "matmul" if node.op.stands_alone else "layer"
        if isinstance(node.op, Attention):
            share_keys(node, *node.inputs[1:3])


def _itemsize(element: str) -> int:
    """Most types have their bits in their names, as float16 and float8e4m3fn do."""
    bits = re.search(r"\d+", {"bool": "8", "double": "64"}.get(element, element))
    return max(int(bits[0]) // 8, 1) if bits else 4


def _product_flops(node: Node, source: Any) -> int:
    """The FLOPs of a product that has no layer, or 0 if its shapes do not tell."""
    first = node.inputs[0]
    if "Conv" in source.op_type:
        weights = next((one.shape for one in node.inputs[1:] if one.shape and len(one.shape) > 2), None)
        # Each of these elements meets one row of the weights.
        elements = first.size if "Transpose" in source.op_type else node.output.size
        return 2 * elements * math.prod(weights[1:]) if weights else 0
    if not (first.shape and re.search("MatMul|Gemm", source.op_type)):
        return 0
    is_transposed = len(first.shape) > 1 and any(one.name == "transA" and one.i for one in source.attribute)
    return 2 * node.output.size * first.shape[-2 if is_transposed else -1]


def _rescale(found: Found, nodes: list[Node], fixed: int, batch: int) -> None:
    """A fixed batch may be written into the graph's constants, so the layers are scaled rather than the input."""
    for node in nodes:
        if node.kind == "matmul" and not node.is_absorbed and all(len(one.shape or ()) < 3 for one in node.inputs):
            raise ValueError(
                f"--batch: the product '{node.name or node.label}' may have the batch in its rows or its columns; "
                "export the model with a symbolic batch"
            )
    found.note(f"The model's fixed batch, {fixed}, was scaled to {batch}.")
    for index, draft in enumerate(found.layers):
        name = "count" if draft.op.stands_alone else "batch"
        if (size := getattr(draft.op, name)) % fixed:
            raise ValueError(
                f"--batch: cannot tell where the batch is in '{draft.name}'; export it with a symbolic batch"
            )
        found.layers[index] = replace(draft, op=draft.op.model_copy(update={name: size // fixed * batch}))
    found.omissions = {what: one.scaled(batch / fixed) for what, one in found.omissions.items()}


def read_model(path: Path, batch: int | None, sizes: dict[str, int], passes: tuple[str, ...] | None = None) -> Found:
    model, found = load_graph(path), Found(is_model=True)
    if model.functions:
        with suppress(RuntimeError, onnx.checker.ValidationError):  # they are then listed as left out
            model = onnx.inliner.inline_local_functions(model)
    shapes = Shapes(model, batch, sizes)
    own_batch = _batch_of(model, shapes)
    try:
        nodes = _Graph(model, path, shapes, own_batch, found).nodes
    except Mismatch as mismatch:
        cause = "A Reshape before it may have a size frozen into it; export the model with that axis dynamic"
        raise ValueError(f"{mismatch}. {cause}") from None
    fuse(nodes, own_batch, found)
    tally(nodes, found, lambda _, op: passes or (op.all_passes() if op.optional_passes else None))
    if shapes.batch_symbol and not batch:
        found.note(f"The batch, '{shapes.batch_symbol}', is symbolic and was taken as 1; --batch sets it.")
    elif batch and batch != own_batch and not shapes.batch_symbol and found.layers:
        _rescale(found, nodes, own_batch, batch)
    return found
