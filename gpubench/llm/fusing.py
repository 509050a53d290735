"""Joins the parts that engines run as one kernel."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.graph import Node
from gpubench.llm.naming import down_projection
from gpubench.llm.parts import Cut, Part
from gpubench.llm.splitting import Stretch, is_whole
from gpubench.ops import Add, LayerNorm, RmsNorm, Rotary


def fuse(flow: Flow, parts: dict[Node, Part], stretches: list[Stretch]) -> None:
    """One node of each family gets the part that stands for them all, and the others lose theirs."""
    _fuse_projections(flow, parts, stretches)
    _fuse_rotaries(parts, stretches)
    _fuse_residuals(flow, parts)


def _families(keyed: Iterable[tuple[Hashable, Node]]) -> list[list[Node]]:
    families = defaultdict(list)
    for key, node in keyed:
        families[key].append(node)
    return [family for family in families.values() if len(family) > 1]


def _join(parts: dict[Node, Part], family: list[Node], name: str, **fields: object) -> None:
    first, cuts = parts[family[0]], tuple(cut for node in family for cut in parts[node].cuts)
    assert first.op
    parts[family[0]] = replace(first, name=name, op=first.op.model_copy(update=fields), cuts=cuts)
    for node in family[1:]:
        del parts[node]


def _fuse_projections(flow: Flow, parts: dict[Node, Part], stretches: list[Stretch]) -> None:
    """Those of one stretch that read the same tensor, and are stored and divided alike."""
    owners = {node: one for one in stretches for node in one.cuts if has_a_matrix(node)}
    owners |= {down: one for node, one in owners.items() if one.attention and (down := down_projection(flow, node))}

    def likeness(node: Node) -> Hashable:
        part, op = parts[node], vars(parts[node].op)
        stored = part.is_quantisable, part.is_quantised, part.tied
        return owners[node], tuple(flow.sources[node]), op["input"], op["relu"], stored

    for family in _families((likeness(node), node) for node in flow.nodes if node in owners):
        ops, name = [vars(parts[node].op) for node in family], _joint_name([parts[node].name for node in family])
        for node, op in zip(family, ops, strict=True):  # a down-projection is repeated, as one head of keys is
            parts[node] = replace(parts[node], cuts=parts[node].cuts or (Cut("heads of keys", 1, op["units"]),))
        _join(parts, family, name, units=sum(op["units"] for op in ops), bias=any(op["bias"] for op in ops))
        if is_whole(parts[family[0]].cuts):
            parts[family[0]] = replace(parts[family[0]], cuts=())


def _joint_name(names: list[str]) -> str:
    if len({*names}) == 1:
        return names[0]
    return "latent_down" if all(name.endswith("_down") for name in names) else "qkv"


def _fuse_rotaries(parts: dict[Node, Part], stretches: list[Stretch]) -> None:
    turning = ((one, node) for one in stretches for node in parts.keys() & one.cuts if isinstance(node.op, Rotary))
    order = {node: at for at, node in enumerate(parts)}
    for family in _families(((one, vars(node.op)["input"].steps, _pairs(node)), node) for one, node in turning):
        family.sort(key=order.__getitem__)
        heads, source = sum(vars(node.op)["heads"] for node in family), vars(family[0].op)["input"]
        _join(parts, family, "rotary", heads=heads, input=source.of(2 * heads * _pairs(family[0])))


def _pairs(node: Node) -> int:
    assert isinstance(node.op, Rotary)
    return node.op.pairs


def _fuse_residuals(flow: Flow, parts: dict[Node, Part]) -> None:
    for norm in (node for node in flow.nodes if isinstance(node.op, RmsNorm | LayerNorm)):
        part, (total, *others) = parts[norm], flow.sources[norm] or [norm]
        is_sum = isinstance(total.op, Add) and total in parts and total.output.size == norm.output.size
        if part.op and is_sum and not others and not part.cuts:
            parts[norm] = replace(part, name="add_norm", op=part.op.model_copy(update={"residual": True}))
            del parts[total]
