"""Finds in a traced step what tensor parallelism divides, and where the devices then have to add their results.

A stretch runs from dense layers that read the whole of a token, through attention or an activation, to a dense layer
that ends it. Each device takes some of its heads or hidden units, and the last layer gives a term of a sum.
"""

from dataclasses import dataclass

from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.graph import Node
from gpubench.llm.parts import Cut
from gpubench.ops import Add, Attention, CacheWrite, Dense, Embedding, Moe


@dataclass(eq=False)
class Stretch:
    last: Node
    cuts: dict[Node, tuple[Cut, ...]]  # for each node before the last
    attention: Node | None
    keyed: set[Node]  # those that lead to the cache
    queried: set[Node]  # those that lead to the queries

    @property
    def last_cut(self) -> Cut:
        assert isinstance(self.last.op, Dense)
        return _cut(self.attention, self.last.op.input_shape[0], self.last.op.input_shape[0])


def stretches_in(flow: Flow, tokens: int, spared: set[Node]) -> list[Stretch]:
    """`spared` are the dense layers that end none, whatever they read."""
    stream: set[Node] = set()  # what the embedding reaches by no product: the residual stream and its norms
    for node in flow.nodes:
        if isinstance(node.op, Embedding) or (not has_a_matrix(node) and not stream.isdisjoint(flow.sources[node])):
            stream.add(node)
    found, taken = [], set(spared)
    for node in reversed(flow.nodes):
        if isinstance(node.op, Dense) and node not in taken and stream.isdisjoint(flow.sources[node]):
            inside = flow.upstream(node)
            inside += [end for one in inside for end in flow.readers[one] if not (end.op or flow.readers[end])]
            if spared.isdisjoint(inside) and not any(isinstance(one.op, Moe) for one in inside):
                found.append(_stretch(flow, node, inside, tokens))
                taken.update(inside)
    return _closed(flow, [one for one in reversed(found) if not all(map(_is_linear, one.cuts))])


def _is_linear(node: Node) -> bool:
    return isinstance(node.op, Dense) and not node.op.relu


def _cut(attention: Node | None, units: int, width: int) -> Cut:
    if attention and isinstance(attention.op, Attention):
        return Cut("heads", attention.op.heads, width)
    return Cut("hidden units", units, width)


def _stretch(flow: Flow, last: Node, inside: list[Node], tokens: int) -> Stretch:
    assert isinstance(last.op, Dense)
    attention = next((node for node in inside if isinstance(node.op, Attention)), None)
    write = next((node for node in inside if isinstance(node.op, CacheWrite)), None)
    keyed = {write, *flow.upstream(write)} if write else set()
    before = flow.upstream(attention, lambda one: one is write or has_a_matrix(one)) if attention else []
    queried, cuts = set(before) - {write}, dict[Node, tuple[Cut, ...]]()
    for node in inside:
        width = max(node.output.size // tokens, 1)
        rest = _cut(attention, last.op.input_shape[0], width)
        cuts[node] = (rest,)
        if write and attention and node in keyed:
            cuts[node] = _with_keys(write, rest, is_shared=node in queried)
    return Stretch(last, cuts, attention, keyed, queried)


def _with_keys(write: Node, whole: Cut, is_shared: bool) -> tuple[Cut, ...]:
    """A node that `is_shared` gives queries as well as keys and values."""
    assert isinstance(write.op, CacheWrite)
    heads, cached = write.op.key_heads, write.op.token_elements
    if is_shared and whole.width > cached:
        return Cut(whole.what, whole.count, whole.width - cached), Cut("heads of keys", heads, cached)
    return (Cut("heads of keys", heads, whole.width),)


def is_whole(cuts: tuple[Cut, ...]) -> bool:
    """Whether every device has all of it, as it has a single head of keys."""
    return all(cut.count == 1 for cut in cuts)


def _closed(flow: Flow, stretches: list[Stretch]) -> list[Stretch]:
    """Without those of which something needs the whole of a tensor that would be divided."""
    while True:
        divided = {node for one in stretches for node, cuts in one.cuts.items() if not is_whole(cuts)}
        takers = {node for one in stretches for node in one.cuts if not has_a_matrix(node)}
        takers.update(one.last for one in stretches)
        closed = [
            one
            for one in stretches
            if all(takers.issuperset(flow.readers[node]) for node in one.cuts if node in divided)
        ]
        if len(closed) == len(stretches):
            return closed
        stretches = closed


def reduced_after(flow: Flow, terms: set[Node]) -> set[Node]:
    """The nodes that an all-reduce follows, where each device gives a term of the outputs of `terms`.

    A sum of terms is still a term, and so is a term times a gate. So shared and routed experts need one all-reduce.
    """
    pending = set(terms)
    for node in flow.nodes:
        sources = flow.sources[node]
        held = [one for one in sources if one in pending and flow.readers[one] == [node]]
        is_sum = isinstance(node.op, Add) and len(held) == len(sources) == 2
        if is_sum or (node.kind == "mul" and len(held) == 1):
            pending.difference_update(held)
            pending.add(node)
    return pending
