"""Works out the shape of every value in an ONNX graph.

ONNX's own inference goes a node at a time here, with small integer tensors computed along the way, because exporters
build the arguments of Reshape and Expand from other values' shapes.
"""

import math
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from gpubench.errors import suggest

_MOST_COMPUTED = 64  # elements
# Early versions of these have no inference of their own.
_KEEP_SHAPE = (
    "Add BatchNormalization Cast Clip Div Dropout Elu InstanceNormalization LeakyRelu Mul PRelu Relu Selu Sigmoid Sub "
    "Sum Tanh Gelu FastGelu SimplifiedLayerNormalization GroupNormalization"
)


def attributes(node: Any) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in values.items()
    }


def _dimensions(kind: Any) -> tuple[int, ...] | None:
    tensor = kind.tensor_type
    known = tensor.HasField("shape") and all(
        dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim
    )
    return tuple(dim.dim_value for dim in tensor.shape.dim) if known else None


class Shapes:
    def __init__(self, model: Any, batch: int | None, sizes: dict[str, int]) -> None:
        graph, self._model, self._sizes = model.graph, model, dict(sizes)
        self._versions = {entry.domain.replace("ai.onnx", "", 1): entry.version for entry in model.opset_import}
        self._types: dict[str, Any] = {}
        self.values: dict[str, np.ndarray] = {}  # of small tensors
        self.stored: dict[str, Any] = {}  # the tensors that the file holds, large or small
        self.batch_symbol: str | None = None
        self._reshaped = {
            n.output[0]: n.input[0] for n in graph.node if n.op_type == "Reshape" and n.input and n.output
        }
        self.symbolic_inputs: set[str] = set()
        for tensor in graph.initializer:
            self._constant(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self._types[sparse.values.name] = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
        self.inputs = [value for value in graph.input if value.name not in self._types]
        self._settle_inputs(batch)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            # Inference raises errors of every type on a graph that it does not like. Those values stay unknown.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._infer(node)
                self._drop_windows_past_the_image(node)
            self._require_same_size(node)
            if node.op_type in _KEEP_SHAPE.split() and node.input and node.output and self.of(node.output[0]) is None:
                self._types[node.output[0]] = self._types.get(node.input[0], onnx.TypeProto())
            for name in node.output:
                if self.of(name) is None and name in declared:
                    self._types[name] = self._sized(declared[name])

    def of(self, name: str) -> tuple[int, ...] | None:
        return _dimensions(self._types[name]) if name in self._types else None

    def before_reshape(self, name: str) -> tuple[int, ...] | None:
        """The shape that this value had, if a Reshape made it."""
        return self.of(self._reshaped.get(name, ""))

    @property
    def symbolic_batch(self) -> int | None:
        return self._sizes[self.batch_symbol] if self.batch_symbol else None

    def element_type(self, name: str) -> str:
        """In ONNX's words, such as float16."""
        number = self._types[name].tensor_type.elem_type if name in self._types else 0
        return str(onnx.TensorProto.DataType.Name(number)).lower() if number else "float"

    def dtype_of(self, name: str) -> np.dtype:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type))

    @property
    def opset(self) -> int:
        return int(self._versions.get("", 1))

    def axes_of(self, node: Any) -> list[int]:
        """A reduction's, which later opsets give as its second input."""
        given = self.values.get(node.input[1], ()) if len(node.input) > 1 else ()
        return list(attributes(node).get("axes", given))

    def evaluate(self, node: Any, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """The node's outputs. It goes into a graph, as for a bare node the evaluator would take the latest opset."""
        ends = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, node.output))
        evaluator = ReferenceEvaluator(helper.make_graph([node], "one", *ends), opsets=self._versions)
        return [np.asarray(result) for result in evaluator.run(None, inputs)]

    def _drop_windows_past_the_image(self, node: Any) -> None:
        """In ceil mode, inference before opset 22 counts a window that starts in the padding. No runtime does."""
        settings = attributes(node)
        if node.op_type not in ("MaxPool", "AveragePool", "LpPool") or not settings.get("ceil_mode"):
            return
        sizes, axes = (self.of(node.input[0]) or ())[2:], len(settings["kernel_shape"])
        strides, pads = settings.get("strides", [1] * axes), settings.get("pads", [0] * axes)
        for name in filter(None, node.output):
            dims = self._types[name].tensor_type.shape.dim[2:]
            for dim, size, stride, before in zip(dims, sizes, strides, pads, strict=False):
                if (dim.dim_value - 1) * stride >= size + before:
                    dim.dim_value -= 1

    def _require_same_size(self, node: Any) -> None:
        """Inference takes a Reshape at its word, though the batch at which it was exported may be frozen into it."""
        if node.op_type != "Reshape" or not (node.input and node.output):
            return
        before, after = self.of(node.input[0]), self.of(node.output[0])
        if before is not None and after is not None and math.prod(before) != math.prod(after):
            raise ValueError(
                f"the Reshape {node.name or node.output[0]!r:.80} makes {list(after)} of {list(before)}: a size is "
                "frozen into it. Import it at the sizes that it was exported with, or export it with that axis dynamic"
            )

    def _sized(self, kind: Any) -> Any:
        for dim in kind.tensor_type.shape.dim:
            if dim.dim_param in self._sizes:
                dim.dim_value = self._sizes[dim.dim_param]
        return kind

    def _settle_inputs(self, batch: int | None) -> None:
        open_axes: dict[str, int] = {}
        for value in self.inputs:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                # An empty cache has an axis of 0, but a batch of 0 is some exporters' way to leave it open.
                if not dim.HasField("dim_value") or dim.dim_value < (1 if axis == 0 else 0):
                    self.symbolic_inputs.add(value.name)
                    dim.dim_param = dim.dim_param.strip("?") or ("batch" if axis == 0 else f"{value.name}.{axis}")
                    open_axes.setdefault(dim.dim_param, axis)
        if unknown := [name for name in self._sizes if name not in open_axes]:
            advice = suggest(unknown[0], open_axes) if open_axes else "it has none"
            raise ValueError(f"--dim: the model has no symbolic dimension '{unknown[0]}'; {advice}")
        left = [name for name in open_axes if name not in self._sizes]
        named = [name for name in left if "batch" in name.lower() or name.upper() in ("N", "B")]
        leading = [
            name
            for name in left
            if open_axes[name] == 0 and not any(word in name.lower() for word in ("seq", "time", "step"))
        ]
        self.batch_symbol = next(iter(named or leading), None)
        if unsized := [name for name in left if name != self.batch_symbol]:
            flags = " ".join(f"--dim {name}=N" for name in unsized)
            raise ValueError(f"its input has symbolic dimensions other than the batch; give their sizes with {flags}")
        if self.batch_symbol:
            self._sizes[self.batch_symbol] = batch or 1
        self._types |= {value.name: self._sized(value.type) for value in self.inputs}

    def _constant(self, name: str, tensor: Any) -> None:
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.stored[name] = tensor
        if math.prod(tensor.dims) <= _MOST_COMPUTED and tensor.data_location != onnx.TensorProto.EXTERNAL:
            with suppress(ValueError, TypeError, KeyError):  # its data is absent
                self.values[name] = numpy_helper.to_array(tensor)

    def _infer(self, node: Any) -> None:
        given, domain = [name for name in node.input if name], node.domain.replace("ai.onnx", "", 1)
        if node.op_type == "Constant" and "value" in attributes(node):
            self._constant(node.output[0], attributes(node)["value"])
            return
        schema = onnx.defs.get_schema(node.op_type, self._versions.get(domain, 1), domain)
        known = {name: self.values[name] for name in given if name in self.values}
        data = {name: numpy_helper.from_array(values, name) for name, values in known.items()}
        types = {name: self._types[name] for name in given} | {"": onnx.TypeProto()}
        self._types |= onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, None, list(self._model.opset_import)
        )
        shapes = [self.of(name) for name in node.output]
        if node.op_type == "Shape" and (shape := self.of(given[0])) is not None:
            limits = attributes(node)
            self.values[node.output[0]] = np.array(shape[limits.get("start") : limits.get("end")], np.int64)
            return
        is_small = all(shape is not None and math.prod(shape) <= _MOST_COMPUTED for shape in shapes)
        may_loop = any(attribute.HasField("g") for attribute in node.attribute)
        if is_small and not may_loop and known.keys() == set(given):
            self.values |= dict(zip(node.output, self.evaluate(node, known), strict=True))
