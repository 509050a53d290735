"""Gathers a mixture of experts, with its sorting, activation and weighted sum, into one layer."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

from gpubench.importers.found import Found
from gpubench.importers.graph import Node, as_rows
from gpubench.ops import Moe
from gpubench.ops.activation import FUNCTIONS
from gpubench.suite.schema import validate

_SPELT_WITH = {"erf": "gelu", "tanh": "gelu_tanh", "sigmoid": "silu"}  # an activation, by the function inside it


def join_experts(nodes: Sequence[Node], batch: int, skips_idle: bool, found: Found) -> None:
    """Experts are one module's products with stacks of weights.

    With `skips_idle`, a module that runs every expert on every token counts only for those that the router chose.
    """
    products = [at for at, node in enumerate(nodes) if node.counted]
    for (_, count), places in itertools.groupby(products, lambda at: (nodes[at].name, _stacked(nodes[at]))):
        if count and len(own := list(places)) > 1:
            _join(nodes, own, count, batch, skips_idle, found)


def _stacked(node: Node) -> int:
    """How many matrices of weights a product has, if it has a stack of them."""
    is_product = node.kind in ("grouped", "matmul")
    return next((one.weight.shape[0] for one in node.inputs if is_product and one.weight and one.weight.is_stack), 0)


def _join(nodes: Sequence[Node], products: list[int], experts: int, batch: int, skips_idle: bool, found: Found) -> None:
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
    has_bias = any(one.weight and one.weight.shape == (experts, features) for node in members for one in node.inputs)
    fields = as_rows((tokens, features), batch, has_steps=True) | {"experts": experts, "active": active, "units": units}
    fields |= {"function": function_of(members, found), "gated": matrices == 3, "bias": has_bias}
    down.share = Fraction(tokens * active, rows)
    down.become(validate(Moe, fields), [*members, *(_spreading(members, rows * features) if down.share < 1 else ())])


def function_of(members: Sequence[Node], found: Found) -> str:
    """The experts' activation. For one that the op lacks, the nearest: it is a sliver of their work."""
    kinds = {node.kind for node in members}
    spelt_out = (name for kind, name in _SPELT_WITH.items() if kind in kinds)
    name: str | None = next((name for name in FUNCTIONS if name in kinds - {*_SPELT_WITH}), None)
    if not name or "pow" in kinds:
        name = name or next(spelt_out, "silu")
        found.note(f"The experts have an activation of their own, which is timed as {name}.")
    return name


def _spreading(members: Sequence[Node], size: int) -> list[Node]:
    """What copies each token to every expert and sums their results, where all of them are run."""
    found = list(members)
    for node in found:
        makers = [one.producer for one in node.inputs if one.size == size and one.producer and not one.weight]
        readers = node.output.readers if node.output.size == size else []
        found += [one for one in dict.fromkeys([*makers, *readers]) if one not in found and one.product_flops is None]
    return found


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
