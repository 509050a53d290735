"""Names a step's nodes for what they do, so that every model's layers are called alike."""

from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.graph import Node
from gpubench.llm.splitting import Stretch
from gpubench.ops import Activation, Attention, CacheWrite, Dense, Matmul, Moe, Norm


def names_in(flow: Flow, stretches: list[Stretch], head: Node, routers: list[Node]) -> dict[Node, str]:
    """A node that is not among them is called as its op is."""
    names = {node: "norm" for node in flow.nodes if isinstance(node.op, Norm)}
    names |= {node: "experts" for node in flow.nodes if isinstance(node.op, Moe)}
    names |= {node: "gate" for node in flow.nodes if isinstance(node.op, Dense) and node.op.units == 1}
    names |= {node: f"head_{node.op.name}" for node in flow.downstream(head) if node.op}
    for router in routers:
        after = flow.downstream(router)
        names |= {node: f"router_{node.op.name}" if node.op else "routing" for node in after if not has_a_matrix(node)}
    for stretch in stretches:
        names |= _of_attention(flow, stretch) if stretch.attention else _of_hidden_units(flow, stretch)
    return names | dict.fromkeys(routers, "router") | {head: "head"}


def _of_attention(flow: Flow, stretch: Stretch) -> dict[Node, str]:
    names = {stretch.last: "o"}
    for node in stretch.cuts:
        side = ("qkv" if node in stretch.queried else "kv") if node in stretch.keyed else "q"
        if isinstance(node.op, Norm):
            names[node] = f"{side}_norm"
        elif isinstance(node.op, Dense):
            names |= _of_projection(flow, node, side)
        elif isinstance(node.op, Matmul):
            names[node] = "absorb_v" if any(isinstance(one.op, Attention) for one in flow.sources[node]) else "absorb_k"
    return names


def _of_projection(flow: Flow, node: Node, side: str) -> dict[Node, str]:
    """With a latent vector on the way, there is one down to it and one up from it."""
    if any(isinstance(one.op, CacheWrite) for one in flow.sources[node]):
        return {node: "kv_up"}
    if any(isinstance(one.op, CacheWrite) and one.op.shared_values for one in flow.downstream(node)):
        return {node: "kv_down"}
    if down := down_projection(flow, node):
        return {node: f"{side}_up", down: f"{side}_down"} | dict.fromkeys(flow.sources[node], f"{side}_norm")
    return {node: side}


def down_projection(flow: Flow, node: Node) -> Node | None:
    """The dense layer whose output alone this one reads, through a norm."""
    if len(norms := flow.sources[node]) != 1 or not isinstance(norms[0].op, Norm):
        return None
    sources = flow.sources[norms[0]]
    return sources[0] if len(sources) == 1 and isinstance(sources[0].op, Dense) else None


def _of_hidden_units(flow: Flow, stretch: Stretch) -> dict[Node, str]:
    firsts = [node for node in stretch.cuts if has_a_matrix(node)]
    if any(node.gap and node.gap.is_product for node in stretch.cuts):
        names = {node: f"scan_{node.op.name}" for node in stretch.cuts if node.op}
        return names | dict.fromkeys(firsts, "scan_in") | {stretch.last: "scan_out"}
    beside = (other for node in firsts for source in flow.sources[node] for other in flow.readers[source])
    kind = "shared_" if any(isinstance(other.op, Moe) for other in beside) else ""
    activations = {node: node.op for node in stretch.cuts if isinstance(node.op, Activation)}
    up = "gate_up" if any(op.gated for op in activations.values()) else "up"
    names = dict.fromkeys(firsts, up) | dict.fromkeys(activations, "activation") | {stretch.last: "down"}
    return {node: kind + name for node, name in names.items()}
