"""Makes one layer of attention, whether a model has it as one node or spells it out."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from gpubench.importers.found import Found
from gpubench.importers.graph import Gap, Node, Value, as_attention, moves_before
from gpubench.importers.masks import Mask
from gpubench.ops import Attention
from gpubench.suite.schema import validate

_MASKING = ("add", "sub", "where")
_BEFORE_SOFTMAX = (*_MASKING, "view", "copy", "expand", "mul", "div", "tanh", "clip")
_AFTER_SOFTMAX = ("view", "copy", "expand", "mul", "where", "dropout")
_LONGEST_PATH = 16
_UNREAD = "Attention has a mask or a bias whose values are not known, which was taken to hide no key."
_INEXACT = (
    "An attention mask is no plain window or causal mask, or differs between heads or sequences. "
    "Its layer has the tightest such pattern that covers it, and so does more work than the mask needs."
)


def join_fused(node: Node, batch: int, found: Found) -> None:
    """A node whose inputs are the queries, keys and values."""
    q, k, v = node.inputs[:3]
    assert q.shape and k.shape and node.output.shape
    queries = (*node.output.shape[:-1], q.shape[-1])
    mask = _mask_of([node], (q.shape[-2], k.shape[-2]), found) if node.output.mask else Mask()
    _become(node, _unpacked(q, k) or queries, k.shape, v, batch, mask, [])
    share_keys(node, k, v)


def join_spelt_out(softmax: Node, batch: int, found: Found) -> None:
    """A product, any scale, soft cap, mask and sinks, a softmax, and another product."""
    before, after = _back_to_product(softmax.inputs[0]), _on_to_product(softmax.output)
    if not before or not after:
        return
    (q, k), v, scores, last = before[0].inputs[-2:], after[-1].inputs[1], before[0].output, after[-1]
    if not (q.shape and k.shape and v.shape and scores.shape) or min(map(len, (q.shape, k.shape, v.shape))) < 2:
        return
    if v.shape[-2] != k.shape[-1] or last.output.size * v.shape[-2] != scores.size * v.shape[-1]:
        return
    masking = [node for node in before if node.kind in _MASKING or (node.kind == "matmul" and len(node.inputs) > 2)]
    mask = _mask_of(masking, scores.shape[-2:], found)
    scales = [node for one in (q, k) for node in moves_before(one) if node.kind in ("mul", "div")]
    asides = [
        reader for node in (*before, softmax) for reader in node.output.readers if reader.kind in ("isnan", "max")
    ]
    queries, keys = (*scores.shape[:-1], q.shape[-1]), (*k.shape[:-2], k.shape[-1], k.shape[-2])
    _become(last, queries, keys, v, batch, mask, [*before, softmax, *after, *scales, *asides, *_layout_after(last)])
    share_keys(last, k, v)


def share_keys(attention: Node, k: Value, v: Value) -> None:
    """Keys that were repeated for a group of heads are one head of keys."""
    op = attention.op
    assert isinstance(op, Attention)
    key_heads = op.key_heads
    for value in (k, v):
        moves = list(moves_before(value))
        for count, node in enumerate(moves, 1):
            group = node.output.size // max(node.inputs[0].size, 1)
            if node.kind == "expand" and group > 1 and key_heads % group == 0:
                attention.op = op.model_copy(update={"kv_heads": key_heads // group})
                attention.absorb(moves[:count])
                break


def note_doubts(mask: Mask, found: Found) -> None:
    """Says so if a layer may do more work than the model's own mask leaves."""
    if mask.has_unknowns:
        found.note(_UNREAD)
    if not mask.is_exact:
        found.note(_INEXACT)


def _become(
    node: Node, q: tuple[int, ...], k: tuple[int, ...], v: Value, batch: int, mask: Mask, parts: list[Node]
) -> None:
    """Attention with sinks has no backward pass, so where there may be one the sinks alone are left out."""
    assert v.shape
    fields = as_attention(q, k, batch, mask) | _extras(parts)
    if v.shape[-1] != q[-1]:
        fields["value_size"] = v.shape[-1]
    if (node.counted is None or node.backward) and fields.pop("sinks", None):
        node.gap = Gap("attention's sinks", math.prod(q[:-1]), 0, False)
    op = validate(Attention, fields)
    node.become(op, parts)
    node.share = Fraction(op.pairs, q[-2] * k[-2])


def _extras(path: list[Node]) -> dict[str, Any]:
    """A soft cap is a tanh times a number. Sinks are a column that is joined to the scores."""
    scaled = [reader for node in path if node.kind == "tanh" for reader in node.output.readers if reader in path]
    caps = [one.scalar for node in scaled if node.kind == "mul" for one in node.inputs if one.scalar]
    extras: dict[str, Any] = {"softcap": float(caps[0]) if caps else 1.0} if scaled else {}
    if any(node.kind == "cat" for node in path):
        extras["sinks"] = True
    return extras


def _mask_of(masking: Sequence[Node], plane: tuple[int, ...], found: Found) -> Mask:
    """Each node's output has the masks of those before it, so the last that can be read is the whole."""
    for node in reversed(masking):
        if node.output.mask and (mask := node.output.mask(plane)):
            note_doubts(mask, found)
            return mask
        if node.kind not in ("add", "sub") or not all(_is_a_score(one, masking) for one in node.operands):
            found.note(_UNREAD)
    return Mask()


def _is_a_score(term: Value, masking: Sequence[Node]) -> bool:
    """Whether it is the scores so far or their peak, or comes from a product or a learnt bias with no mask added."""
    while not term.weight:
        node = term.producer
        if node and (node.op or node.kind == "max" or node in masking):
            return True
        if node is None or not node.inputs or node.kind in _MASKING:
            return False
        term = node.inputs[0]
    return True


def _layout_after(product: Node) -> list[Node]:
    """The copy that puts a step's heads side by side again, as a fused kernel writes them."""
    node = product.output.only_reader
    while node and node.kind == "view":
        node = node.output.only_reader
    return [node] if node and node.kind == "copy" and node.output.size == product.output.size else []


def _unpacked(q: Value, k: Value) -> tuple[int, ...] | None:
    """The shape of one query a head, where those of a group of heads were stacked as if they were steps."""
    source = q.producer.inputs[0].shape if q.producer and q.producer.kind == "view" else None
    if not (source and q.shape and k.shape and len(source) == len(q.shape) == 4):
        return None
    return source if source == (q.shape[0], k.shape[1] * q.shape[2], 1, q.shape[3]) else None


def _back_to_product(value: Value, depth: int = 0) -> list[Node] | None:
    node = value.producer
    if node is None or depth > _LONGEST_PATH or node.is_absorbed:
        return None
    if node.kind == "matmul":
        return [node]
    if node.kind == "cat" and len(node.inputs) == 2 and (node.inputs[1].shape or ())[-1:] == (1,):
        sources = node.inputs[:1]
    else:
        sources = [one for one in node.inputs if one.size == value.size and node.kind in _BEFORE_SOFTMAX]
    return next(([*path, node] for one in sources if (path := _back_to_product(one, depth + 1))), None)


def _on_to_product(value: Value, depth: int = 0) -> list[Node] | None:
    for node in value.readers if depth <= _LONGEST_PATH else ():
        if node.kind == "matmul" and node.inputs[0] is value and not node.is_absorbed:
            return [node]
        if node.kind in _AFTER_SOFTMAX and (path := _on_to_product(node.output, depth + 1)):
            return [node, *path]
    return None
