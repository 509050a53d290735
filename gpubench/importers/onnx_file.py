"""Reads an ONNX model without its weights.

The protobuf library would copy every inline tensor into memory, so the file is first walked field by field, and the
data of large tensors is stepped over.
"""

import mmap
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from gpubench.suite import limits

SMALL_BYTES = 4096  # shapes, axes and the like are far under this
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

    def stripped(self, at: int, end: int, message: str) -> bytes:
        parts = []
        while at < end:
            start, (tag, after_tag) = at, self._varint(at)
            if tag & 7 not in (0, 1, 2, 5) or tag < 8:
                raise DecodeError
            length, body = self._varint(after_tag) if tag & 7 in (0, 2) else (8 if tag & 7 == 1 else 4, after_tag)
            at, self._fields = body + (length if tag & 7 else 0), self._fields + 1
            if at > end:
                raise DecodeError
            limits.require_within(self._fields, _MOST_FIELDS, "or more entries in the graph")
            if at - body > SMALL_BYTES and (inner := _INSIDE.get(message, {}).get(tag >> 3)):
                content = self.stripped(body, at, inner)
                size = bytes(len(content) >> shift & 127 | 128 for shift in (0, 7, 14, 21)) + b"\0"
                parts += [self._content[start:after_tag], size, content]
            elif message != "tensor" or tag >> 3 not in _TENSOR_DATA:
                self._kept += at - start
                limits.require_within(self._kept, limits.GRAPH_BYTES, "or more bytes of graph, apart from its weights,")
                parts.append(self._content[start:at])
        return b"".join(parts)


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
