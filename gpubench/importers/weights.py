"""Which of a model's products have quantised weights, and what such a layer is."""

import math
from collections.abc import Iterable
from typing import TypeVar

from gpubench.errors import blaming
from gpubench.importers.flow import Flow, has_a_matrix
from gpubench.importers.graph import Node
from gpubench.ops import Dense, Moe, Op
from gpubench.ops.quantised import DEFAULT_GROUP, FORMATS, format_name
from gpubench.suite.schema import validate

NONE = "none"  # as --weights, for a model as it was before quantising
WHOLE_ROW = -1  # as a group, which is how configs spell it
_LEAST_GROUP = 32
Product = TypeVar("Product", bound=Op)


def weights_name(word: str) -> str:
    """What --weights names; InputError if no format."""
    with blaming("--weights"):
        return NONE if word.strip().lower() == NONE else format_name(word)


def head_of(flow: Flow) -> Node | None:
    """The dense layer that gives a score to each token of an embedding's vocabulary."""
    last = next(filter(has_a_matrix, reversed(flow.nodes)), None)
    vocabularies = {node.op.sequences.vocabulary for node in flow.nodes if node.op and node.op.sequences}
    return last if last and isinstance(last.op, Dense) and last.op.units in vocabularies else None


def usually_quantised(flow: Flow) -> list[Node]:
    """Quantisers spare the head, the routers and any gate of one unit, which are small or sensitive."""
    spared = {head_of(flow), *flow.routers()}
    return [node for node in flow.nodes if has_a_matrix(node) and node not in spared and vars(node.op)["units"] > 1]


def row_lengths(op: Op) -> tuple[int, ...]:
    """Of its matrices of weights."""
    assert isinstance(op, Dense | Moe)
    return op.input_shape if isinstance(op, Dense) else (op.features, op.units)


def usual_group(weights: str, ops: Iterable[Op]) -> int | None:
    """For integers: 128 features a scale, or 64 or 32 where that does not divide every row."""
    if not FORMATS[weights].is_integer:
        return None
    return max(math.gcd(DEFAULT_GROUP, *(length for op in ops for length in row_lengths(op))), _LEAST_GROUP)


def stored_as(op: Product, weights: str, group: int | None) -> Product:
    """ValueError if its rows cannot be stored so. An expert's two matrices have one group, so both must fit it."""
    group = math.gcd(*row_lengths(op)) if group == WHOLE_ROW else group
    return validate(type(op), vars(op) | {"weights": weights, "group": group})
