"""Gives an imported model the weights and the dtype that its config or the command line asks for."""

import statistics
from dataclasses import replace
from pathlib import Path

from gpubench.errors import Refusal, blaming
from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.found import Found
from gpubench.importers.graph import Node
from gpubench.importers.hugging_face.quantisation import Scheme, published_scheme, quantised_by
from gpubench.importers.hugging_face.reader import table_in
from gpubench.importers.weights import NONE, stored_as, usual_group, usually_quantised
from gpubench.ops import PRECISIONS, Case
from gpubench.suite.selection import in_a_model


def scheme_for(config: Path, weights: str | None) -> Scheme | None:
    """The config's own, unless --weights names another format. Only then may its own be one that is not supported."""
    table = table_in(config)
    try:
        scheme = published_scheme(table, config.parent)
    except Refusal:
        if weights:
            return None
        raise
    return scheme if scheme and weights in (None, scheme.weights) else None


def set_weights(found: Found, scheme: Scheme | None, weights: str | None) -> None:
    """As the scheme has them, or else as --weights does."""
    if weights and not found.graph:
        raise ValueError("--weights is for models; for a list of shapes, set weights in the suite's layers")
    trains = any(name != "forward" for draft in found.layers for name in draft.passes or draft.op.passes)
    if weights not in (None, NONE) and trains:
        raise ValueError("--weights: quantised layers have no backward pass; add --mode inference")
    if scheme and trains:
        found.note(f"The published model has {scheme.weights} weights. This trains it as it was before quantising.")
    elif scheme:
        _store(found, quantised_by(scheme, Flow(found.graph)), scheme.weights, scheme.group)
        found.notes += scheme.notes
    elif weights == NONE:
        plain = {"weights": None, "group": None}
        found.layers = [
            replace(draft, op=draft.op.model_copy(update=plain)) if draft.op.weight_format else draft
            for draft in found.layers
        ]
    elif weights:
        nodes = usually_quantised(Flow(found.graph))
        if not nodes:
            raise ValueError("--weights: the model has no dense or moe layer to quantise")
        _store(found, nodes, weights, usual_group(weights, (node.op for node in nodes if node.op)))


def _store(found: Found, nodes: list[Node], weights: str, group: int | None) -> None:
    for node in nodes:
        draft = found.layers[place := found.places[node]]
        with blaming(f"{node.name or node.label} cannot be stored as {weights}"):
            found.layers[place] = replace(draft, op=stored_as(draft.op, weights, group))
    products = sum(map(has_a_matrix, found.places))
    found.note(f"{len(nodes)} of its {products} dense and moe layers have {weights} weights; --weights changes that.")


def set_dtype(found: Found, dtype: str) -> None:
    """What is left out changes its size too, or its share of the traffic would."""
    before = statistics.mode(draft.dtype for draft in found.layers)
    growth = PRECISIONS[dtype].output.itemsize / PRECISIONS[before].output.itemsize
    for kind, one in found.omissions.items():
        found.omissions[kind] = one.model_copy(update={"bytes": round(one.bytes * growth)})
    for place, draft in enumerate(found.layers):
        case = Case(draft.op, "forward", dtype)
        case = in_a_model(case) if found.is_model else case
        found.layers[place] = replace(draft, op=case.op, dtype=case.dtype)
    found.fallback_dtype = None
