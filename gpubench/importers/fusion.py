"""Turns a graph's nodes into layers: joins those that spell one op out, and weighs what is left."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpubench.importers.found import Found
from gpubench.importers.graph import Node, Value, as_any, as_attention, as_rows, moves_before
from gpubench.importers.probing import formulas
from gpubench.ops import OPS, Activation, Add, Attention, BatchNorm, Dense, Multiply, Norm, Op, Rotary, Softmax
from gpubench.ops.shaped import with_features
from gpubench.ops.weighted import Weighted
from gpubench.suite.schema import validate

_AROUND_SOFTMAX = ("view", "copy", "expand", "mul", "div", "add", "where")
_LONGEST_PATH = 10


def fuse(nodes: Sequence[Node], batch: int, found: Found, passes: tuple[str, ...] | None = None) -> None:
    """Adds the layers to `found`, and the work of the other nodes to what it leaves out."""

    def live() -> Iterator[Node]:
        return (
            node
            for node in nodes
            if not node.is_absorbed and node.output.dtype and node.output.shape and node.output.is_data
        )

    for node in live():
        with suppress(ValueError):  # it is no such layer after all
            if node.kind == "softmax":
                _attention(node, batch, found)
            elif node.kind == "add":
                _rotary(node, batch)
    for name, last, parts in formulas(list(live())):
        with suppress(ValueError):
            last.become(_formula(name, last.output, parts, batch), set(parts))
    for node in live():
        with suppress(ValueError):
            _lone(node, batch)
        if node.op:
            _absorb_followers(node)
    _collect([node for node in nodes if not node.is_absorbed], found, passes)


def _collect(nodes: list[Node], found: Found, passes: tuple[str, ...] | None) -> None:
    kinds = Counter(name for name, _ in {(node.name, node.op.name) for node in nodes if node.op})
    for node in nodes:
        if node.op:
            name = f"{node.name}.{node.op.name}".lstrip(".") if kinds[node.name] > 1 else node.name
            found.add(name, node.op, passes=passes or _training_passes(node.op), dtype=node.output.dtype or "float32")
        elif node.kind not in ("view", "shape", "expand") and (node.output.is_data or node.output.size != 1):
            moved = sum(
                min(one.size, node.output.size or one.size) * one.itemsize for one in (*node.operands, node.output)
            )
            is_arithmetic = node.kind not in ("copy", "cat", "constant")
            flops = node.output.size * is_arithmetic if node.product_flops is None else node.product_flops
            found.leave(node.label, flops, moved * (node.kind != "constant"), node.product_flops is not None)


def _training_passes(op: Op) -> tuple[str, ...] | None:
    return op.all_passes() if op.optional_passes else None


def _formula(name: str, output: Value, parts: frozenset[Node], batch: int) -> Op:
    assert output.shape
    if name not in OPS:
        return validate(Activation, as_any(output.shape, batch) | {"function": name})
    added = [one.scalar for node in parts if node.kind == "add" for one in node.inputs if one.scalar]
    fields: dict[str, Any] = {"eps": float(f"{added[0]:.6g}")} if added else {}
    return validate(
        OPS[name], as_rows(output.shape, batch) | fields | ({"bias": False} if name == "layer_norm" else {})
    )


def _back_to_product(value: Value, size: int, depth: int = 0) -> list[Node] | None:
    node = value.producer
    if node is None or value.size != size or depth > _LONGEST_PATH or node.is_absorbed:
        return None
    if node.kind == "matmul":
        return [node]
    paths = (_back_to_product(one, size, depth + 1) for one in node.inputs if node.kind in _AROUND_SOFTMAX)
    return next(([*path, node] for path in paths if path), None)


def _on_to_product(value: Value, depth: int = 0) -> list[Node] | None:
    for node in value.readers if depth <= _LONGEST_PATH else ():
        if node.kind == "matmul" and node.inputs[0] is value:
            return [node]
        if node.kind in (*_AROUND_SOFTMAX, "dropout") and (path := _on_to_product(node.output, depth + 1)):
            return [node, *path]
    return None


def _attention(softmax: Node, batch: int, found: Found) -> None:
    """A product, any scale and mask, a softmax, and another product."""
    before, after = _back_to_product(softmax.inputs[0], softmax.output.size), _on_to_product(softmax.output)
    if not before or not after:
        return
    (q, k), v = before[0].inputs[-2:], after[-1].inputs[1]
    if not (q.shape and k.shape and v.shape and len(k.shape) > 1) or q.shape[-1] != v.shape[-1]:
        return
    masks = [
        one for node in before if node.kind in ("add", "where") for one in node.operands if one.producer not in before
    ]
    mask = next((one.mask for one in masks if one.mask), None)
    fields = as_attention(q.shape, (*k.shape[:-2], k.shape[-1], k.shape[-2]), batch, mask)
    scales = [node for one in (q, k) for node in moves_before(one) if node.kind in ("mul", "div")]
    checks = [node for node in softmax.output.readers if node.kind == "isnan"]
    after[-1].become(validate(Attention, fields), [*before, softmax, *after, *scales, *checks])
    share_keys(after[-1], k, v)
    note = "Attention's mask could not be read as a causal one, so every query sees every key."
    if masks and mask is None and note not in found.notes:
        found.notes.append(note)


def share_keys(attention: Node, k: Value, v: Value) -> None:
    """Keys that were repeated for a group of heads are one head of keys."""
    op = attention.op
    assert isinstance(op, Attention)
    for value in (k, v):
        moves = list(moves_before(value))
        for count, node in enumerate(moves, 1):
            group = node.output.size // max(node.inputs[0].size, 1)
            if node.kind == "expand" and group > 1 and op.key_heads % group == 0:
                attention.become(op.model_copy(update={"kv_heads": op.key_heads // group}), moves[:count])
                break


def _rotary(total: Node, batch: int) -> None:
    """x cos + cat(-second half, first half) sin."""
    products = [one.producer for one in total.inputs if one.producer and one.producer.kind == "mul"]
    for product in products if len(products) == 2 else ():
        turned, table = sorted(product.inputs, key=lambda one: not (one.producer and one.producer.kind == "cat"))
        join = turned.producer
        if not (join and join.kind == "cat" and turned.shape and table.shape):
            continue
        halves = [one.producer for one in join.inputs if one.producer]
        if negated := [node for node in halves if node.kind == "neg"]:
            steps = table.size // table.shape[-1] // (table.shape[0] if len(table.shape) > 2 else 1)
            heads = turned.size // (turned.shape[0] * steps * turned.shape[-1])
            fields = as_rows((turned.shape[0], steps, heads * turned.shape[-1]), turned.shape[0]) | {"heads": heads}
            slices = [
                node for node in (*halves, negated[0].inputs[0].producer) if node and node.kind in ("copy", "neg")
            ]
            total.become(validate(Rotary, fields), [*products, join, *slices])


def _lone(node: Node, batch: int) -> None:
    shape = node.output.shape
    assert shape
    if node.kind == "softmax":
        node.become(validate(Softmax, as_rows(shape, batch)), [])
    if node.kind not in ("add", "mul") or [one.size for one in node.inputs] != [node.output.size] * 2:
        return
    fields = as_any(shape, batch)
    for gate in (one.producer for one in node.inputs if node.kind == "mul" and one.only_reader is node):
        if gate and isinstance(gate.op, Activation) and not gate.op.gated:
            doubled = with_features(gate.op.input, 2 * gate.op.features)
            node.become(gate.op.model_copy(update={"input": doubled, "gated": True}), [gate])
            return
    node.become(validate(Add if node.kind == "add" else Multiply, fields), [])


def _absorb_followers(node: Node) -> None:
    """A norm's weights, a bias and a ReLU, where nothing else reads what comes before them."""
    assert node.op is not None
    value = node.output
    while follower := value.only_reader:
        op = node.op
        width = op.features if isinstance(op, Norm) else op.units if isinstance(op, Dense) else None
        by_weights = [one.size for one in follower.inputs if not one.is_data] == [width] and not getattr(
            op, "relu", False
        )
        is_relu = isinstance(follower.op, Activation) and follower.op.function == "relu" and not follower.op.gated
        if is_relu and isinstance(op, Weighted | BatchNorm) and not op.relu:
            node.become(op.model_copy(update={"relu": True}), [follower])
        elif by_weights and follower.kind == "add" and op.name != "rms_norm":
            node.become(op.model_copy(update={"bias": True} if "bias" in type(op).model_fields else {}), [follower])
        elif isinstance(op, Norm) and (follower.kind == "view" or (by_weights and follower.kind == "mul")):
            follower.is_absorbed = True
        else:
            return
        value = follower.output
