"""A model as nodes and values, in the same terms whether it came from ONNX or from PyTorch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from gpubench.importers.masks import Mask, MaskReader
from gpubench.ops import Image, Op, Sequences, Vector
from gpubench.suite.schema import validate

FREE = ("view", "expand", "alias", "shape")  # the kinds of node that do no work


class Weight(NamedTuple):
    """Which of a model's weights a value is. It is the same for every view of the same numbers."""

    memory: int
    offset: int
    size: int
    shape: tuple[int, ...]  # of the first parameter in that memory

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...] | None
    dtype: str | None = None  # None unless a layer can run in it
    itemsize: int = 4
    # An activation, and not a weight or a constant. This chooses between layers, and never whether work counts.
    is_data: bool = False
    scalar: float | None = None  # if it is one known number
    mask: MaskReader | None = None
    weight: Weight | None = None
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


class Gap(NamedTuple):
    """Forward work that no layer stands for."""

    what: str
    flops: int
    moved_bytes: int
    is_product: bool


@dataclass
class Backward:
    """What autograd did for a node that it recorded."""

    passes: frozenset[str]  # gradient, coefficient or both: those that its operands ask for
    has_run: bool = False
    counted: int = 0  # as for a node
    moved_bytes: int = 0
    is_unknown: bool = False


@dataclass(eq=False)
class Node:
    """Its kind is one of these, or any other word for what is left out.

    - layer, matmul: it has its op. A matmul is a product of two activations. gap: it has its gap.
    - view, shape, alias (a tensor whose memory was written through another): free.
    - copy, expand: the same numbers elsewhere.
    - softmax, mean: over the last axis.
    - attention, grouped (a product for each group of rows), cat, where, max, topk, dropout, isnan, and the
      arithmetic of `probing.ARITHMETIC`.
    """

    kind: str
    label: str  # what its source calls it, with any reason for leaving it out
    name: str
    inputs: list[Value]
    output: Value
    op: Op | None = None
    stacked: tuple[Op, ...] = ()  # the layers that it runs before its op
    gap: Gap | None = None
    dtype: str | None = None  # of its layer, if not its output's
    product_flops: int | None = None  # for a product, should it have no layer; 0 if unknown
    parts: "list[Node]" = field(default_factory=list)  # the other nodes that its op or gap stands for
    is_absorbed: bool = False  # it is such a part
    share: Fraction = Fraction(1)  # of its and its parts' products that a mask or a router leaves to do
    # Only a traced node has these.
    counted: int | None = None  # the FLOPs of its products, by a count that knows nothing of layers
    backward: Backward | None = None
    is_in_backward: bool = False  # it ran during the backward pass, as a recomputation does
    seconds: float = 0.0

    def __post_init__(self) -> None:
        self.output.producer = self
        for value in self.inputs:
            value.readers.append(self)

    @property
    def operands(self) -> list[Value]:
        """Its inputs but for plain numbers."""
        return [value for value in self.inputs if value.scalar is None]

    @property
    def group(self) -> "list[Node]":
        return [self, *self.parts]

    @property
    def flops(self) -> int:
        """Without its parts."""
        if self.product_flops is not None:
            return self.product_flops
        return 0 if self.kind in (*FREE, "copy", "cat", "constant") else self.output.size

    @property
    def moved_bytes(self) -> int:
        """Without its parts. Only a product is taken to read more of an operand than it writes."""
        most = math.inf if self.product_flops is not None else self.output.size or math.inf
        sizes = (min(one.size, most) * one.itemsize for one in (*self.operands, self.output))
        return 0 if self.kind in FREE else int(sum(sizes))

    def is_inside(self, module: str) -> bool:
        return self.name == module or self.name.startswith(f"{module}.")

    def absorb(self, nodes: "Iterable[Node]") -> None:
        for node in nodes:
            if node is not self and not node.is_absorbed:
                node.is_absorbed = True
                self.parts += node.group

    def become(self, op: Op, parts: "Iterable[Node]") -> None:
        self.absorb(parts)
        self.kind, self.op = "layer", op

    def become_gap(self, gap: Gap, parts: "Iterable[Node]") -> None:
        self.absorb(parts)
        self.kind, self.op, self.gap = "gap", None, gap


def is_forward_only(op: Op) -> bool:
    return op.forward_only is not None or op.all_passes() == ("forward",)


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


def as_attention(q: tuple[int, ...], k: tuple[int, ...], batch: int, mask: Mask) -> dict[str, Any]:
    """From the shapes [..., step, head size]."""
    heads = math.prod(q[:-2])
    batch = q[0] if len(q) > 3 or (heads % batch and len(q) == 3) else math.gcd(batch, heads)
    heads, key_heads = heads // batch, max(math.prod(k[:-2]) // batch, 1)
    source = validate(Sequences, {"steps": q[-2], "features": heads * q[-1]})
    keys = mask.keys or k[-2]
    counts = {"heads": heads, "kv_heads": None if key_heads == heads else key_heads}
    pattern = {"keys": None if keys == q[-2] else keys, "causal": mask.causal, "window": mask.window}
    return {"batch": batch, "input": source, **counts, **pattern}
