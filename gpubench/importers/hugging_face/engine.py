"""Where transformers spells out in many operators what an engine runs as one kernel, gathers them into one node."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from gpubench.importers.graph import Gap, Node, as_rows
from gpubench.ops import CacheWrite
from gpubench.suite.schema import validate

# By how their classes' names end.
SCANS = {
    "linear attention": re.compile(r"(DeltaNet|(Delta|Linear|Lightning|RwkvSelf)Attention)$"),
    "a state-space scan": re.compile(r"(Mixer|MambaLayer|Rglru)$"),
}


def join_scans(nodes: Sequence[Node], model: Any) -> None:
    """All that such a module does itself, but for its projections and its convolution.

    Its size is that of its matrix products, as PyTorch counts them, or of its arithmetic if it has none.
    """
    for name, module in model.named_modules():
        for what in (what for what, ending in SCANS.items() if ending.search(type(module).__name__)):
            own = [node for node in nodes if node.name == name and node.kind != "layer" and not node.is_absorbed]
            # One with a softmax is plain attention, and one that calls a custom operator stays unknown.
            if own and not any(node.kind == "softmax" or "::" in node.label for node in own):
                flops = sum(node.counted or 0 for node in own) or sum(node.flops for node in own)
                inside = set(own)
                read = {one for node in own for one in node.operands if one.producer not in inside}
                moved = sum(one.size * one.itemsize for one in (*read, own[-1].output))
                own[-1].become_gap(Gap(what, flops, moved, True), own)


def join_cache_writes(nodes: Sequence[Node], batch: int) -> None:
    """transformers copies its whole cache to add a step to it. An engine writes the new keys and values alone."""
    for _, pair in itertools.groupby(filter(_extends_a_cache, nodes), lambda node: node.name):
        writes = list(pair)
        keys, values = (node.inputs[1].shape or () for node in (writes[0], writes[-1]))
        _, heads, steps, size = keys
        cached = writes[0].inputs[0].size // (keys[0] * heads * size)
        fields = as_rows((keys[0], steps, heads * size), batch) | {"heads": heads}
        fields["keys"] = steps + cached if cached else None
        fields["value_size"] = values[-1] if values[-1] != size else None
        writes[-1].become(validate(CacheWrite, fields), writes)


def _extends_a_cache(node: Node) -> bool:
    """Whether it joins new steps to an empty tensor, or to one that the model was given."""
    if node.kind != "cat" or node.is_absorbed or len(node.inputs) != 2 or len(node.inputs[1].shape or ()) != 4:
        return False
    old = node.inputs[0]
    return not old.size or (old.is_data and old.producer is None)
