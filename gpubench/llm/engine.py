"""Makes a traced step into the parts that an engine runs: named for what they do, fused, and with their collectives."""

from msgspec.structs import replace

from gpubench.errors import Refusal
from gpubench.importers.flow import Flow
from gpubench.importers.found import Found
from gpubench.importers.graph import Node
from gpubench.importers.hugging_face.quantisation import Scheme, quantised_by
from gpubench.importers.tally import gap_of, tied_nodes
from gpubench.importers.weights import head_of, usually_quantised
from gpubench.llm.fusing import fuse
from gpubench.llm.naming import names_in
from gpubench.llm.parts import Cut, Part
from gpubench.llm.splitting import Stretch, reduced_after, stretches_in
from gpubench.ops import (
    Activation,
    Add,
    Attention,
    CacheWrite,
    Dense,
    Embedding,
    Image,
    LayerNorm,
    Matmul,
    Moe,
    Multiply,
    Op,
    RmsNorm,
    Sequences,
    Softmax,
    Vector,
)  # fmt: skip
from gpubench.ops.collectives import FEWEST_RANKS, AllGather, AllReduce
from gpubench.suite.schema import Omission
from gpubench.suite.writer import clean


def parts_of(found: Found, tokens: int, scheme: Scheme | None) -> list[Part]:
    """For a step of one sequence with so many tokens. Equal parts are one, at the place of the first."""
    flow = Flow(found.graph)
    if not (head := head_of(flow)):
        raise Refusal("it has no layer that scores its vocabulary, so it does not generate text")
    routers = flow.routers()
    for node in (node for router in routers for node in flow.downstream(router)):
        if isinstance(node.op, Add | Multiply) and not all(one.is_data for one in node.inputs):
            node.kind, node.op = node.label, None  # a bias, which only at one token has the shape of a layer's operand
    stretches = stretches_in(flow, tokens, {head, *routers})
    parts = _unfused(flow, found, tokens, scheme)
    _divide(parts, stretches, head)
    names = names_in(flow, stretches, head, routers)
    parts = {node: replace(part, name=names.get(node, part.name)) for node, part in parts.items()}
    terms = {node for node, part in parts.items() if part.cuts and (part.sums or isinstance(part.op, Moe | Embedding))}
    reduced = reduced_after(flow, terms)
    fuse(flow, parts, stretches)
    listed = []
    for node in flow.nodes:
        listed += [parts[node]] if node in parts else []
        if node in reduced:
            source = Sequences(steps=tokens, features=(node.output.shape or (1,))[-1])
            listed.append(Part(name="all_reduce", op=AllReduce(batch=1, input=source, ranks=FEWEST_RANKS)))
        if node is head:
            gather = AllGather(batch=1, input=Sequences(steps=1, features=vars(head.op)["units"]), ranks=FEWEST_RANKS)
            listed.append(Part(name="all_gather", op=gather, cuts=parts[head].cuts, is_last=True))
    return _merged(listed)


def _unfused(flow: Flow, found: Found, tokens: int, scheme: Scheme | None) -> dict[Node, Part]:
    tied, usual = tied_nodes(flow.nodes), set(usually_quantised(flow))
    published = set(quantised_by(scheme, flow) if scheme else ())
    head, parts, held = head_of(flow), {}, set()
    last = {head, *flow.downstream(head)} if head else set()
    for node in flow.nodes:
        if node.op:
            part = Part(name=node.op.name, op=_by_tokens(node.op, 1 if node in last else tokens), tied=node in tied)
            part = replace(part, by_weights=isinstance(node.op, Matmul) and any(one.weight for one in node.inputs))
        elif gap := gap_of(node):
            work = {"flops": gap.flops, "bytes": gap.moved_bytes, "products": gap.is_product}
            part = Part(name=clean(gap.what), omission=Omission(what=clean(gap.what), **work))
        else:
            continue
        if isinstance(node.op, CacheWrite):
            part = replace(part, kept=found.cache_windows.get(node.name) or _widest_window(flow, node))
        elif states := [
            one for one in flow.given[node] if one.dtype and one not in held and not isinstance(node.op, Attention)
        ]:
            held.update(states)
            wide = sum(one.size for one in states if one.itemsize > flow.nodes[0].output.itemsize)
            part = replace(part, state=sum(one.size for one in states) - wide, wide_state=wide)
        parts[node] = replace(part, is_last=node in last, is_quantisable=node in usual, is_quantised=node in published)
    return parts


def _widest_window(flow: Flow, write: Node) -> int | None:
    windows = [node.op.window or 0 for node in flow.downstream(write) if isinstance(node.op, Attention)]
    return max(windows) if windows and all(windows) else None


def _by_tokens(op: Op, tokens: int) -> Op:
    """With a step for each token, however the model arranged them."""
    source = vars(op).get("input")
    if isinstance(source, Vector) and isinstance(
        op, Dense | RmsNorm | LayerNorm | Activation | Softmax | Add | Multiply
    ):
        return op.model_copy(update={"input": Sequences(steps=op.batch, features=source.features), "batch": 1})
    if isinstance(source, Image) and isinstance(op, Activation | Add | Multiply) and not op.elements % tokens:
        return op.model_copy(update={"input": Sequences(steps=tokens, features=op.elements // tokens), "batch": 1})
    return op


def _divide(parts: dict[Node, Part], stretches: list[Stretch], head: Node) -> None:
    for stretch in stretches:
        parts[stretch.last] = replace(parts[stretch.last], cuts=(stretch.last_cut,), sums=True)
        parts |= {node: replace(parts[node], cuts=cuts) for node, cuts in stretch.cuts.items() if node in parts}
    vocabulary = vars(head.op)["units"]
    for node, part in parts.items():
        if node is head or (isinstance(part.op, Embedding) and part.op.vocabulary == vocabulary):
            parts[node] = replace(part, cuts=(Cut("vocabulary", vocabulary, vocabulary),))
        elif isinstance(part.op, Moe):
            parts[node] = replace(part, cuts=(Cut("hidden units", part.op.units, part.op.units),))


def _merged(parts: list[Part]) -> list[Part]:
    """Equal layers are counted. What is left out under one name is added up."""
    distinct: dict[object, Part] = {}
    for part in parts:
        if lack := part.omission:
            kind: object = part.name, lack.products, lack.is_unknown, part.cuts, part.is_last
            distinct[kind] = _added(distinct[kind], part) if kind in distinct else part
        else:
            distinct[part] = replace(part, repeat=distinct[part].repeat + 1) if part in distinct else part
    return list(distinct.values())


def _added(held: Part, more: Part) -> Part:
    assert held.omission and more.omission
    sums = {name: getattr(held.omission, name) + getattr(more.omission, name) for name in ("count", "flops", "bytes")}
    states = {"state": held.state + more.state, "wide_state": held.wide_state + more.wide_state}
    return replace(held, omission=held.omission.model_copy(update=sums), **states)
