"""Joins the nodes of a graph that spell one op out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpubench.importers.attention import join_fused, join_spelt_out
from gpubench.importers.found import Found
from gpubench.importers.graph import Node, Value, as_any, as_rows, moves_before
from gpubench.importers.probing import formulas
from gpubench.ops import OPS, Activation, Add, BatchNorm, Dense, Multiply, Norm, Op, Rotary, Softmax
from gpubench.ops.shaped import with_features
from gpubench.ops.weighted import Weighted
from gpubench.suite.schema import validate


def fuse(nodes: Sequence[Node], batch: int, found: Found) -> None:
    """Gives each node that ends a layer its op, and has it absorb the rest. Any notes go to `found`."""

    def live() -> Iterator[Node]:
        return (
            node
            for node in nodes
            if not node.is_absorbed and node.output.dtype and node.output.shape and node.output.is_data
        )

    for node in live():
        with suppress(ValueError):  # it is no such layer after all
            if node.kind == "attention":
                join_fused(node, batch, found)
            elif node.kind == "softmax":
                join_spelt_out(node, batch, found)
            elif node.kind == "add":
                _rotary(node)
            elif node.kind == "cat":
                _rotary_by_halves(node)
            elif node.label == "view_as_real":
                _rotary_of_complex(node)
    for name, source, last, parts in formulas(list(live())):
        with suppress(ValueError):
            last.become(_formula(name, last.output, parts, batch), parts)
            last.dtype = source.dtype  # a norm of 16 bits is often spelt out in 32
    for node in live():
        with suppress(ValueError):
            _lone(node, batch)
        if node.op:
            _absorb_followers(node)


def _formula(name: str, output: Value, parts: frozenset[Node], batch: int) -> Op:
    assert output.shape
    if name not in OPS:
        return validate(Activation, as_any(output.shape, batch) | {"function": name})
    fields = as_rows(output.shape, batch)
    if added := [one.scalar for node in parts if node.kind == "add" for one in node.inputs if one.scalar]:
        fields["eps"] = float(f"{added[0]:.6g}")  # without the digits that float32 adds
    if name == "layer_norm":
        fields["bias"] = False  # until an addition is found after it
    return validate(OPS[name], fields)


def _made_by(value: Value, *kinds: str) -> list[Node]:
    """Its producer, if that is of such a kind."""
    return [value.producer] if value.producer and value.producer.kind in kinds else []


def _turning(turned: Value, table: Value) -> Op:
    """The rotary layer that gives this value from a table of sines. The table has no axis for the heads."""
    if not (turned.shape and table.shape and table.size):
        raise ValueError("its shapes are not known")
    batch, steps = turned.shape[0], table.size // table.shape[-1] // (table.shape[0] if len(table.shape) > 2 else 1)
    heads, rest = divmod(turned.size, batch * steps * turned.shape[-1])
    if rest:
        raise ValueError("the table is not one of steps")
    return validate(Rotary, as_rows((batch, steps, heads * turned.shape[-1]), batch) | {"heads": heads})


def _joined(value: Value) -> list[Node]:
    """The concatenation that gives it, or the stack of pairs that it is a view of."""
    pairs = [view.inputs[0].producer for view in _made_by(value, "view")]
    return _made_by(value, "cat") + [node for node in pairs if node and node.label == "stack"]


def _rotary(total: Node) -> None:
    """x cos + cat(-second half, first half) sin, or the same with neighbours as pairs."""
    products = [node for one in total.inputs for node in _made_by(one, "mul")]
    for product in products if len(products) == 2 else ():
        turned, table = sorted(product.inputs, key=lambda one: not _joined(one))
        for join in _joined(turned):
            halves = [node for one in join.inputs for node in _made_by(one, "copy", "neg")]
            if negated := [node for node in halves if node.kind == "neg"]:
                slices = [*halves, *_made_by(negated[0].inputs[0], "copy")]
                total.become(_turning(turned, table), [*products, join, *slices])


def _rotary_of_complex(real: Node) -> None:
    """Pairs of features as complex numbers, times a table of turns."""
    for product in _made_by(real.inputs[0], "mul"):
        for pairs, table in (product.inputs, product.inputs[::-1]):
            if pairs.producer and pairs.producer.label == "view_as_complex" and not table.is_data:
                op = _turning(*(Value(one.shape and (*one.shape[:-1], 2 * one.shape[-1])) for one in (pairs, table)))
                casts = [node for node in moves_before(pairs) if node.kind == "copy"]
                real.become(op, [product, *casts])
                real.dtype = casts[-1].inputs[0].dtype if casts else None


def _rotary_by_halves(join: Node) -> None:
    """cat(a cos - b sin, b cos + a sin)."""
    sums = [node for one in join.inputs for node in _made_by(one, "add", "sub")]
    products = [node for total in sums for one in total.inputs for node in _made_by(one, "mul")]
    factors = {one for node in products for one in node.inputs}
    tables = [one for one in factors if not one.is_data]
    if sorted(node.kind for node in sums) == ["add", "sub"] and (len(products), len(factors), len(tables)) == (4, 4, 2):
        join.become(_turning(join.output, tables[0]), [*sums, *products])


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


def _keeps_values(node: Node) -> bool:
    is_cast = node.kind == "copy" and node.output.dtype not in (None, node.inputs[0].dtype)
    return is_cast or node.kind == "view"


def _absorb_followers(node: Node) -> None:
    """A norm's weights, a bias and a ReLU, where nothing else reads what comes before them."""
    assert node.op is not None
    value = node.output
    while (follower := value.only_reader) and not (follower.is_absorbed or follower.gap):
        op = node.op
        width = op.features if isinstance(op, Norm) else op.units if isinstance(op, Dense) else None
        weight_sizes = [one.size for one in follower.inputs if not one.is_data]
        by_weights = weight_sizes == [width] and not getattr(op, "relu", False)
        is_relu = isinstance(follower.op, Activation) and follower.op.function == "relu" and not follower.op.gated
        if is_relu and isinstance(op, Weighted | BatchNorm) and not op.relu:
            node.become(op.model_copy(update={"relu": True}), [follower])
        elif by_weights and follower.kind == "add" and op.name != "rms_norm":
            node.become(op.model_copy(update={"bias": True} if "bias" in type(op).model_fields else {}), [follower])
        elif isinstance(op, Norm) and (_keeps_values(follower) or (by_weights and follower.kind == "mul")):
            node.absorb([follower])
        else:
            return
        value = follower.output
