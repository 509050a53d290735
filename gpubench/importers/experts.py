"""Gathers a mixture of experts, with its sorting, activation and weighted sum, into one node."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

from gpubench.importers.graph import Gap, Node, as_rows
from gpubench.ops.activation import FUNCTIONS


def join_experts(nodes: Sequence[Node], batch: int, skips_idle: bool) -> None:
    """Experts are one module's products with stacks of weights.

    With `skips_idle`, a module that runs every expert on every token counts only for those that the router chose.
    """
    products = [at for at, node in enumerate(nodes) if node.counted]
    for (_, count), places in itertools.groupby(products, lambda at: (nodes[at].name, _stacked(nodes[at]))):
        if count and len(own := list(places)) > 1:
            _join(nodes, own, count, batch, skips_idle)


def _stacked(node: Node) -> int:
    """How many matrices of weights a product has, if it has a stack of them."""
    is_product = node.kind in ("grouped", "matmul")
    return next((one.weight.shape[0] for one in node.inputs if is_product and one.weight and one.weight.is_stack), 0)


def _join(nodes: Sequence[Node], products: list[int], experts: int, batch: int, skips_idle: bool) -> None:
    down, members = nodes[products[-1]], _module_around(nodes, products)
    if not (down.output.shape and down.inputs[0].shape):
        return
    features, units = down.output.shape[-1], down.inputs[0].shape[-1]
    rows, counted = down.output.size // features, sum(node.counted or 0 for node in members)
    if down.kind == "grouped":
        tokens = members[-1].output.size // features
        active = rows // max(tokens, 1)
    else:
        tokens, active = rows // experts, _chosen(nodes, products[0], experts) if skips_idle else 0
    matrices = Fraction(counted, 2 * rows * features * units)
    if matrices not in (2, 3) or not active or rows != tokens * (active if down.kind == "grouped" else experts):
        return
    fields = as_rows((tokens, features), batch, has_steps=True) | {"experts": experts, "active": active, "units": units}
    fields |= {
        "function": next((node.kind for node in members if node.kind in FUNCTIONS), None),
        "gated": matrices == 3,
        "bias": any(one.weight and one.weight.shape == (experts, features) for node in members for one in node.inputs),
    }
    weights = int(matrices) * features * units  # of one expert
    moved = (2 * tokens * features + min(experts, tokens * active) * weights) * down.output.itemsize
    down.share = Fraction(tokens * active, rows)
    down.become_gap(Gap("experts", 2 * tokens * active * weights, moved, True, "moe", fields), members)


def _module_around(nodes: Sequence[Node], products: list[int]) -> Sequence[Node]:
    """All of the products' module if it does nothing else, and otherwise the nodes from the first to the last."""
    first, last, name = products[0], products[-1], nodes[products[0]].name
    while first and nodes[first - 1].is_inside(name):
        first -= 1
    while last + 1 < len(nodes) and nodes[last + 1].is_inside(name):
        last += 1
    has_more = sum(node.product_flops is not None for node in nodes[first : last + 1]) > len(products)
    return nodes[products[0] : products[-1] + 1] if has_more else nodes[first : last + 1]


def _chosen(nodes: Sequence[Node], before: int, experts: int) -> int:
    """How many experts the nearest router picks for a token, or 0 if there is none."""
    for node in (nodes[at] for at in reversed(range(before))):
        if node.kind == "topk" and node.output.shape and (node.inputs[0].shape or ())[-1:] == (experts,):
            return node.output.shape[-1]
    return 0
