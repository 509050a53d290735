"""A fused graph as its working nodes alone, each with those that it reads through any views and absorbed parts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from gpubench.importers.graph import FREE, Node, Value
from gpubench.ops import Dense, Moe, Norm


def has_a_matrix(node: Node) -> bool:
    return isinstance(node.op, Dense | Moe)


class Flow:
    """It has only what depends on the model's inputs, and so no mask and no table of positions."""

    def __init__(self, graph: Sequence[Node]) -> None:
        self.nodes = [node for node in graph if not node.is_absorbed and node.kind not in FREE and _works(node)]
        owners = {part: node for node in self.nodes for part in node.group}
        origins: dict[Value, list[Value]] = {}
        for node in graph:
            if node.kind in FREE and node not in owners:
                origins[node.output] = [origin for one in node.inputs for origin in origins.get(one, [one])]
        self.sources: dict[Node, list[Node]] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.given: dict[Node, list[Value]] = {}  # the model's inputs that a node reads, its cache among them
        for node in self.nodes:
            read = dict.fromkeys(each for part in node.group for one in part.inputs for each in origins.get(one, [one]))
            makers = dict.fromkeys(owners[one.producer] for one in read if one.producer in owners)
            self.sources[node] = [maker for maker in makers if maker is not node]
            self.given[node] = [one for one in read if one.is_data and not one.producer]
            for source in self.sources[node]:
                self.readers[source].append(node)

    def upstream(self, node: Node, ends: Callable[[Node], bool] = has_a_matrix) -> list[Node]:
        """All that leads to it, nearest first, as far back as the nodes that end the search, and with those."""
        return _reached(self.sources[node], lambda one: () if ends(one) else self.sources[one])

    def downstream(self, node: Node) -> list[Node]:
        """All that follows from it, as far as the next products with weights, and with those."""
        return _reached(self.readers[node], lambda one: () if has_a_matrix(one) else self.readers[one])

    def routers(self) -> list[Node]:
        """The dense layers from whose scores a few are chosen, or that give experts a score each."""
        choices = [node for node in self.nodes if node.kind == "topk"]
        found = [next(filter(has_a_matrix, self.upstream(choice)), None) for choice in choices]
        for node in self.nodes:
            if isinstance(op := node.op, Moe) and op.experts != op.features:
                before = self.upstream(node, lambda one: has_a_matrix(one) or isinstance(one.op, Norm))
                found += [one for one in before if isinstance(one.op, Dense) and one.op.units == op.experts]
        return list(dict.fromkeys(node for node in found if node and isinstance(node.op, Dense)))


def _works(node: Node) -> bool:
    return node.output.is_data or node.product_flops is not None


def _reached(first: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = list(first)
    seen = set(found)
    for node in found:
        fresh = [one for one in onward(node) if one not in seen]
        seen.update(fresh)
        found += fresh
    return found
