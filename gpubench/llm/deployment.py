"""A language model in one precision on some number of devices: what it takes of their memory, and a device's steps."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpubench.errors import InputError, blaming
from gpubench.importers.weights import NONE, stored_as, usual_group, weights_name
from gpubench.llm.parts import Part
from gpubench.llm.shapes import Shapes
from gpubench.llm.sharding import shard
from gpubench.ops import DTYPES, Attention, CacheWrite, Case, Matmul, Op
from gpubench.ops.quantised import DEFAULT_GROUP
from gpubench.suite import limits
from gpubench.suite.schema import Omission
from gpubench.suite.writer import Draft, merged

PAGE = 16  # keys
MOST_GPUS = 64


class Work(NamedTuple):
    layers: list[Draft]
    omissions: list[Omission]


class _Steps(NamedTuple):
    prefill: list[Part]
    decode: list[Part]


@dataclass(frozen=True)
class Deployment:
    dtype: str
    weights: str | None  # the format in use
    weight_bytes: int  # of the whole model as it is stored
    cache_bytes: int  # of one sequence, with its prompt and all that it generates, before rounding to pages
    rank_weight_bytes: int  # on one device
    rank_cache_bytes: int
    notes: list[str]  # on the format and the sharding
    _steps: _Steps
    _widening: float  # of an element, from the config's dtype to this

    def prefill(self) -> Work:
        """One device's work in reading a prompt, with logits for its last token only."""
        return self._work(self._steps.prefill, 1, decodes=False)

    def decode(self, batch: int) -> Work:
        """One device's work in adding a token to so many sequences, half-way through what they generate."""
        return self._work(self._steps.decode, batch, decodes=True)

    def _work(self, parts: list[Part], batch: int, decodes: bool) -> Work:
        layers, omissions = defaultdict[str, list[Draft]](list), dict[object, Omission]()
        for part in parts:
            if part.op:
                op = _served(_at_batch(part, batch), decodes)
                with blaming(f"{part.name} at batch {batch}"):
                    limits.require_sane(op)
                name = f"window_{part.name}" if isinstance(op, Attention) and op.window else part.name
                layers[name].append(Draft(name, op, part.repeat, ("forward",), self.dtype, part.tied))
            elif lack := part.omission:
                kind = part.name, lack.products, lack.is_unknown
                held = omissions.get(kind) or Omission(what=part.name, count=0, products=lack.products)
                work = {"count": held.count + lack.count, "flops": held.flops + batch * lack.flops}
                moved = held.bytes + round(batch * lack.bytes * self._widening)
                omissions[kind] = held.model_copy(update=work | {"bytes": moved})
        return Work([draft for alike in layers.values() for draft in merged(alike)], list(omissions.values()))


def _at_batch(part: Part, batch: int) -> Op:
    op = part.op
    assert op
    if isinstance(op, Matmul):
        return op.model_copy(update={"m": batch * op.m} if part.by_weights else {"count": batch * op.count})
    return op.with_batch(batch * op.batch)


def _served(op: Op, decodes: bool) -> Op:
    """On a paged cache. A prompt's attention reads the keys that it has just made."""
    if isinstance(op, Attention):
        window = op.window if op.window and op.window < op.key_count else None
        return op.model_copy(update={"window": window, "causal": True, "page": PAGE if decodes else None})
    return op.model_copy(update={"page": PAGE}) if isinstance(op, CacheWrite) else op


def deploy(shapes: Shapes, dtype: str, weights: str | None, gpus: int) -> Deployment:
    """`weights` is a format, "none", or None for the config's. InputError if the model cannot be stored or cut so."""
    chosen = _format(shapes, weights)
    whole = _whole(shapes, chosen)
    try:
        rank = _on_one_of(shapes, chosen, gpus)
    except ValueError as error:
        counts = ", ".join(map(str, gpu_counts(shapes, weights)))
        raise InputError(f"--gpus: {error}; for {shapes.name} it can be {counts}") from None
    itemsize, tokens = DTYPES[dtype].itemsize, shapes.prompt + shapes.generate
    # The parameters that are in no layer, less those that a layer has and the model has not, as a bare norm's.
    in_layers = sum(part.repeat * part.op.parameters for part in whole.prefill if part.op and not part.tied)
    rest = (shapes.parameters - in_layers) * itemsize
    return Deployment(
        dtype,
        chosen.weights,
        rest + _weight_bytes(whole.prefill, dtype),
        _cache_bytes(whole.decode, tokens, itemsize),
        rest + _weight_bytes(rank.prefill, dtype),
        _cache_bytes(rank.decode, tokens, itemsize),
        [*chosen.notes, *_repeats(whole.prefill if gpus > 1 else [])],
        rank,
        itemsize / DTYPES[shapes.dtype].itemsize,
    )


def gpu_counts(shapes: Shapes, weights: str | None) -> list[int]:
    """Those among which the model divides, up to 64. InputError if it cannot be stored in that format."""
    chosen = _format(shapes, weights)
    _whole(shapes, chosen)

    def divides(gpus: int) -> bool:
        try:
            return bool(_on_one_of(shapes, chosen, gpus))
        except ValueError:
            return False

    return list(filter(divides, range(1, MOST_GPUS + 1)))


class _Format(NamedTuple):
    weights: str | None = None
    group: int | None = None
    is_published: bool = False
    notes: tuple[str, ...] = ()


def _format(shapes: Shapes, weights: str | None) -> _Format:
    published, asked = shapes.published, weights and weights_name(weights)
    if not asked and published.refusal:
        raise InputError(published.refusal)
    if not asked or asked == published.weights:
        return _Format(published.weights, published.group, True, published.notes)
    if asked == NONE:
        return _Format()
    group = usual_group(asked, (part.op for part in shapes.prefill if part.op and part.is_quantisable))
    note = f"The weights have a scale for every {group} features, as {DEFAULT_GROUP} does not divide the model's sizes."
    return _Format(asked, group, False, () if group in (None, DEFAULT_GROUP) else (note,))


def _whole(shapes: Shapes, chosen: _Format) -> _Steps:
    with blaming(f"{shapes.name} cannot be stored as {chosen.weights}"):
        return _on_one_of(shapes, chosen, 1)


def _on_one_of(shapes: Shapes, chosen: _Format, gpus: int) -> _Steps:
    def stored(part: Part) -> Part:
        if not (part.op and chosen.weights and (part.is_quantised if chosen.is_published else part.is_quantisable)):
            return part
        try:
            return replace(part, op=stored_as(part.op, chosen.weights, chosen.group))
        except ValueError as error:
            where = f"{part.name} on one of {gpus} devices" if gpus > 1 else part.name
            raise ValueError(f"{where}: {error}") from None

    steps = shard(shapes.prefill, gpus, shapes.prompt), shard(shapes.decode, gpus, 1)
    return _Steps(*([*map(stored, parts)] for parts in steps))


def _weight_bytes(parts: list[Part], dtype: str) -> int:
    return sum(
        part.repeat * Case(part.op, "forward", dtype).weight_bytes for part in parts if part.op and not part.tied
    )


def _cache_bytes(parts: list[Part], tokens: int, itemsize: int) -> int:
    def held(part: Part) -> int:
        cached = part.op.token_elements * min(tokens, part.kept or tokens) if isinstance(part.op, CacheWrite) else 0
        return (cached + part.state) * itemsize + part.wide_state * DTYPES["float32"].itemsize

    return sum(part.repeat * held(part) for part in parts)


def _repeats(parts: list[Part]) -> list[str]:
    """A note, if the model has products with no known way to divide them."""
    count = sum(part.repeat for part in parts if part.name == "dense")
    return [f"{count} of the model's dense layers are not divided, so every device repeats them."] if count else []
