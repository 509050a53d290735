"""A model as nodes and values, in the same terms whether it came from ONNX or from PyTorch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpubench.ops import Image, Op, Sequences, Vector
from gpubench.suite.schema import validate


class Mask(NamedTuple):
    causal: bool = False
    window: int | None = None


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...] | None
    dtype: str | None = None  # None unless a layer can run in it
    itemsize: int = 4
    is_data: bool = False  # it depends on the model's input
    scalar: float | None = None  # if it is one known number
    mask: Mask | None = None  # if it is known to hide keys in this way
    producer: "Node | None" = None
    readers: list["Node"] = field(default_factory=list)
    is_result: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.shape is not None else 0

    @property
    def only_reader(self) -> "Node | None":
        readers = {node for node in self.readers if node.kind != "shape"}
        return readers.pop() if len(readers) == 1 and not self.is_result else None


@dataclass(eq=False)
class Node:
    """Its kind is one of these, or any other word for what is left out.

    - layer, matmul: it has its op. A matmul is a product of two activations.
    - view, shape: free. copy, expand: the same numbers elsewhere.
    - softmax, mean: over the last axis. cat, where, and the arithmetic of `probing.ARITHMETIC`.
    """

    kind: str
    label: str  # what its source calls it, with any reason for leaving it out
    name: str
    inputs: list[Value]
    output: Value
    op: Op | None = None
    product_flops: int | None = None  # for a product that has no layer; 0 if unknown
    is_absorbed: bool = False  # into another node's layer
    seconds: float = 0.0  # that it took when it was traced

    def __post_init__(self) -> None:
        self.output.producer = self
        for value in self.inputs:
            value.readers.append(self)

    @property
    def operands(self) -> list[Value]:
        """Its inputs but for plain numbers."""
        return [value for value in self.inputs if value.scalar is None]

    def become(self, op: Op, parts: "list[Node] | set[Node]") -> None:
        for part in parts:
            part.is_absorbed = part is not self
        self.kind, self.op = "layer", op


def moves_before(value: Value) -> Iterator[Node]:
    """The nodes that only moved or scaled this value on its way here, latest first."""
    while (node := value.producer) and (node.kind in ("view", "copy", "expand") or _only_scales(node)):
        yield node
        value = (node.operands or node.inputs)[0]


def _only_scales(node: Node) -> bool:
    return node.kind in ("mul", "div") and sum(value.size > 1 for value in node.inputs) == 1 and node.inputs[0].size > 1


def as_rows(shape: tuple[int, ...], batch: int, has_steps: bool = False) -> dict[str, Any]:
    """A layer's batch and input, for a tensor whose last axis is its features. Tokens stay steps, flattened or not."""
    rows, features = math.prod(shape[:-1]), shape[-1]
    if rows % batch:
        batch = shape[0] if len(shape) > 1 else 1
    if rows == batch and len(shape) < 3 and not has_steps:
        return {"batch": batch, "input": validate(Vector, {"features": features})}
    return {"batch": batch, "input": validate(Sequences, {"steps": rows // batch, "features": features})}


def as_image(shape: tuple[int, ...]) -> dict[str, Any]:
    """For a tensor whose second axis is its channels. Any axes past two more are folded into its height."""
    batch, channels, *extents = shape
    if not extents:
        return {"batch": batch, "input": validate(Vector, {"features": channels})}
    sizes = {"channels": channels, "height": math.prod(extents[:-1]), "width": extents[-1]}
    return {"batch": batch, "input": validate(Image, sizes)}


def as_any(shape: tuple[int, ...], batch: int) -> dict[str, Any]:
    return as_image(shape) if len(shape) == 4 and shape[0] == batch else as_rows(shape, batch)


def as_attention(q: tuple[int, ...], k: tuple[int, ...], batch: int, mask: Mask | None) -> dict[str, Any]:
    """From the shapes [..., step, head size]."""
    heads = math.prod(q[:-2])
    batch = q[0] if len(q) > 3 or (heads % batch and len(q) == 3) else math.gcd(batch, heads)
    heads, key_heads, mask = heads // batch, max(math.prod(k[:-2]) // batch, 1), mask or Mask()
    source = validate(Sequences, {"steps": q[-2], "features": heads * q[-1]})
    counts = {
        "heads": heads,
        "kv_heads": None if key_heads == heads else key_heads,
        "keys": None if k[-2] == q[-2] else k[-2],
    }
    return {"batch": batch, "input": source, **counts, **mask._asdict()}
