"""Enters each node of a fused graph as a layer, or as left out with its size."""

from collections import Counter
from collections.abc import Callable, Sequence

from gpubench.importers.found import Found
from gpubench.importers.graph import FREE, Gap, Node, Weight, is_forward_only
from gpubench.ops import Op

Passes = Callable[[Node, Op], tuple[str, ...] | None]  # those that a layer runs; None for its op's usual ones


def tally(nodes: Sequence[Node], found: Found, passes: Passes) -> None:
    whole = [node for node in nodes if not node.is_absorbed]
    kinds = Counter(name for name, _ in {(node.name, node.op.name) for node in whole if node.op})
    tied, found.graph = tied_nodes(whole), nodes
    for node in whole:
        if node.op:
            name = f"{node.name}.{node.op.name}".lstrip(".") if kinds[node.name] > 1 else node.name
            for op in (*node.stacked, node.op):
                found.add(name, op, 1, passes(node, op), node.dtype or node.output.dtype or "float32", node in tied)
            found.places[node] = len(found.layers) - 1
        if gap := gap_of(node):
            found.leave(gap.what, gap.flops, gap.moved_bytes, gap.is_product, node.is_in_backward)
        if not node.op or is_forward_only(node.op):
            _leave_backward(node, found)


def tied_nodes(whole: Sequence[Node]) -> set[Node]:
    """The layers whose weights an earlier one has."""
    held, tied = set[Weight](), set()
    for node in (node for node in whole if node.op):
        weights = {one.weight for part in node.group for one in part.inputs if one.weight}
        if weights and max(weights, key=lambda one: one.size) in held and node.op and node.op.parameters:
            tied.add(node)
        held |= weights
    return tied


def gap_of(node: Node) -> Gap | None:
    """What is left out of a node's forward work."""
    return node.gap or (None if node.op else _plain_gap(node))


def _plain_gap(node: Node) -> Gap | None:
    """The work of a node that is no layer. One that only rearranges or makes a single number has none."""
    is_product = node.product_flops is not None
    if not is_product and (node.kind in FREE or (node.output.size == 1 and not node.output.is_data)):
        return None
    return Gap(node.label, node.flops, 0 if node.kind == "constant" else node.moved_bytes, is_product)


def _leave_backward(node: Node, found: Found) -> None:
    runs = [part.backward for part in node.group if part.backward and part.backward.has_run]
    what = node.gap.what if node.gap else node.op.name if node.op else node.label
    counted = sum(run.counted for run in runs)
    # The backward pass of a fused kernel moves the gradient of each tensor too, and none of what its parts spell out.
    moved = 2 * node.gap.moved_bytes if node.gap and runs else sum(run.moved_bytes for run in runs)
    if any(run.is_unknown for run in runs) or (runs and node.product_flops == 0):
        found.leave(what, 0, moved, is_product=True, is_backward=True)
    elif counted or moved:
        found.leave(what, round(counted * node.share), moved, is_product=counted > 0, is_backward=True)
