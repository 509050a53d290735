"""Reads an ONNX model without its weights.

The protobuf library would copy every inline tensor into memory, so the file is first walked field by field, and the
data of large tensors is stepped over. Each is given its place in the file instead, should its numbers be needed.
"""

import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gpubench.suite import limits

_SMALL_BYTES = 4096  # shapes, axes and the like are far under this
# By message, the fields that can hold tensors, and their messages.
_INSIDE = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_TENSOR_DATA = (4, 5, 6, 7, 9, 10, 11)
_MOST_FIELDS = 500_000
_PLACE = "stripped from bytes {} to {}"  # as a tensor's doc_string
# Protobuf's wire types, which are a tag's low three bits.
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


class _Walk:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self._fields, self._kept = content, 0, 0

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (self._content[at] & 127) << shift, at + 1
            if self._content[at - 1] < 128:
                return value, at
        raise DecodeError

    def _field(self, at: int) -> tuple[int, int, int, int]:
        """The field's number, and where its tag ends, its body starts and its body ends."""
        tag, after_tag = self._varint(at)
        number, wire_type = tag >> 3, tag & 7
        if not number or wire_type not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise DecodeError
        if wire_type in (_FIXED_64, _FIXED_32):
            return number, after_tag, after_tag, after_tag + (8 if wire_type == _FIXED_64 else 4)
        value, after_value = self._varint(after_tag)
        return number, after_tag, after_value, after_value + (value if wire_type == _SIZED else 0)

    def stripped(self, start: int, end: int, message: str) -> bytes:
        parts, at = [], start
        while at < end:
            number, after_tag, body, after = self._field(at)
            if after > end:
                raise DecodeError
            self._fields += 1
            limits.require_within(self._fields, _MOST_FIELDS, "or more entries in the graph")
            if after - body > _SMALL_BYTES and (inner := _INSIDE.get(message, {}).get(number)):
                content = self.stripped(body, after, inner)
                parts += [self._content[at:after_tag], _as_varint(len(content)), content]
            elif message != "tensor" or number not in _TENSOR_DATA:
                self._kept += after - at
                limits.require_within(self._kept, limits.GRAPH_BYTES, "or more bytes of graph, apart from its weights,")
                parts.append(self._content[at:after])
            at = after
        if message == "tensor":
            parts.append(onnx.TensorProto(doc_string=_PLACE.format(start, end)).SerializeToString())
        return b"".join(parts)


def _as_varint(size: int) -> bytes:
    """Always in five bytes, which protobuf allows. Each has seven bits, and the eighth says that more follow."""
    return bytes(size >> shift & 127 | 128 for shift in (0, 7, 14, 21)) + b"\0"


def numbers_of(tensor: Any, path: Path) -> np.ndarray | None:
    """Those of one tensor of the model in this file, or None if they are absent."""
    try:
        if place := re.fullmatch(_PLACE.format("([0-9]+)", "([0-9]+)"), tensor.doc_string):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                tensor = onnx.TensorProto.FromString(content[int(place[1]) : int(place[2])])
        return onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError):
        return None


def load_graph(path: Path) -> Any:
    """A ModelProto whose large tensors have a shape but no data. ValueError if the file is not one."""
    try:
        if not path.stat().st_size:
            raise DecodeError
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            model = onnx.ModelProto.FromString(_Walk(content).stripped(0, len(content), "model"))
        axes = [dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim]
        names = [*axes, *(value.name for value in model.graph.input)]
        names += [name for node in model.graph.node for name in (node.op_type, node.domain, *node.input, *node.output)]
        if any(isinstance(name, bytes) for name in names):  # as protobuf gives what is not text
            raise DecodeError
    except (DecodeError, IndexError):
        raise ValueError("not an ONNX model, or cut short. One kept in Git LFS has to be fetched first") from None
    limits.require_within(len(model.graph.node), limits.GRAPH_NODES, "nodes")
    return model
