"""Gathers experts that a model runs one after another, each on the tokens that chose it, into one layer."""

from collections.abc import Sequence
from fractions import Fraction

from gpubench.importers.experts import function_of
from gpubench.importers.found import Found
from gpubench.importers.graph import Node, Value, as_rows
from gpubench.ops import Dense, Moe
from gpubench.suite.schema import validate

_COMBINING = ("index_add", "index_put", "index_copy", "scatter_add", "scatter_reduce", "sum")
_DOWN = 2  # the products that lie on a token's way through an expert


def join_expert_loops(nodes: Sequence[Node], batch: int, found: Found) -> None:
    """In training they stay dense layers, which have the backward passes that moe lacks."""
    for at, node in enumerate(nodes):
        if node.kind == "shape" and node.label == "topk" and (choice := node.inputs[0].producer):
            depths = _following(node.output, nodes, at)
            if not any(one.backward for one in depths):
                _join(choice, depths, batch, found)


def _following(choices: Value, nodes: Sequence[Node], at: int) -> dict[Node, int]:
    """What depends on the choices, up to the first product after the experts, with the products on the way to each."""
    depths: dict[Node, int] = {}
    for node in (nodes[later] for later in range(at + 1, len(nodes))):
        before = [depths[one.producer] for one in node.inputs if one.producer in depths]
        if before or choices in node.inputs:
            depth = max(before, default=0) + (node.product_flops is not None)
            if depth > _DOWN or node.is_absorbed or node.kind == "topk":
                break
            depths[node] = depth
    return depths


def _join(choice: Node, depths: dict[Node, int], batch: int, found: Found) -> None:
    products = [node for node in depths if node.product_flops is not None]
    layers = {node: node.op for node in products if isinstance(node.op, Dense)}
    downs = [op for node, op in layers.items() if depths[node] == _DOWN]
    scores, chosen = choice.inputs[0].shape, choice.output.shape
    if not (scores and chosen and len(layers) == len(products) and len({op.weight_shape for op in downs}) == 1):
        return
    (features, units), tokens, active = downs[0].weight_shape, choice.output.size // chosen[-1], chosen[-1]
    matrices = Fraction(sum(node.counted or 0 for node in products), 2 * tokens * active * features * units)
    members = list(depths)
    while members and not (members[-1].label in _COMBINING and members[-1].output.size == tokens * features):
        members.pop()
    if matrices in (2, 3) and sum(op.rows for op in downs) == tokens * active and products[-1] in members:
        fields = as_rows((tokens, features), batch, has_steps=True) | {"experts": scores[-1], "active": active}
        fields |= {"units": units, "gated": matrices == 3, "bias": downs[0].bias}
        members[-1].become(validate(Moe, fields | {"function": function_of(members, found)}), members)
