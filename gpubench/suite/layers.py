"""Turns a suite's tables into layers, each taking its input from the one before."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from gpubench.errors import blaming
from gpubench.ops import OPS, PASSES, Attention, Dense, Image, Input, Matmul, Op, Sequences, Vector
from gpubench.suite import limits, sweeps, variants
from gpubench.suite.model import Layer, Variant
from gpubench.suite.names import choose
from gpubench.suite.schema import Buckets, LayerKeys, SuiteKeys, listed, refuse_unknown, validate

_KINDS: dict[type[Input], str] = {Image: "an image", Vector: "a vector", Sequences: "a sequence"}
_INPUT_KEYS = [*(name for kind in _KINDS for name in kind.model_fields), "buckets"]
_LAYER_KEYS = LayerKeys.model_fields


@dataclass(frozen=True)
class _Source:
    input: Input
    buckets: Any = None
    nonzeros: list[Any] = field(default_factory=list)  # when they are swept


# What a layer receives at each point of the sweeps before it, the first values first.
_Sources = list[tuple[sweeps.Point, _Source | None]]


def _source(table: dict[str, Any]) -> _Source:
    with blaming("input"):
        refuse_unknown(table, _INPUT_KEYS)
        keys = {key: value for key, value in table.items() if key != "buckets"}
        is_sequence = table.keys() & {"steps", "vocabulary", "lengths", "buckets"}
        kind: type[Input] = Sequences if is_sequence else Vector if keys.keys() & Vector.model_fields else Image
        if stray := [key for key in keys if key not in kind.model_fields]:
            raise ValueError(f"{stray[0]}: {_KINDS[kind]} takes only {', '.join(kind.model_fields)}")
        swept = _swept(keys, "nonzeros")
        return _Source(validate(kind, keys | ({"nonzeros": swept[0]} if swept else {})), table.get("buckets"), swept)


def _sources(table: dict[str, Any], owner: str) -> _Sources:
    with blaming("input"):
        tables = sweeps.points(table, owner)
    return [(point, _source(filled)) for point, filled in tables]


def _swept(table: dict[str, Any], key: str) -> list[Any]:
    with blaming(key):
        return listed(table[key]) if isinstance(table.get(key), list) else []


def read_layers(suite: SuiteKeys) -> Iterator[Layer]:
    previous: _Sources = []
    numbers: dict[str, int] = {}
    has_sequences = False
    for number, table in enumerate(suite.layer, 1):
        with blaming(f"layer {table['name']!r:.80}" if "name" in table else f"layer {number}"):
            layer, previous = _layer(table, number, suite, previous)
            for name in (layer.name, *(variant.name(layer.name) for variant in layer.variants)):
                if numbers.setdefault(name, number) != number:
                    raise ValueError(f"name: layers {numbers[name]} and {number} are both called '{name}'")
        has_sequences |= layer.op.sequences is not None
        yield layer
    if suite.input is not None:  # a mistake in it is one even if no layer takes it
        _sources(suite.input, "input")
    if suite.buckets is not None and not has_sequences:
        raise ValueError("buckets: no layer has a sequence as its input")


def _kind(table: dict[str, Any]) -> type[Op]:
    if "op" not in table:
        refuse_unknown(table, [*_LAYER_KEYS, *(name for op in OPS.values() for name in op.model_fields)])
        raise ValueError(f"op: this key is required; choose from {', '.join(OPS)}")
    with blaming("op"):
        kind = OPS[choose("op", table["op"], OPS)]
    refuse_unknown(table, kind.model_fields | _LAYER_KEYS)
    return kind


def _layer(table: dict[str, Any], number: int, suite: SuiteKeys, previous: _Sources) -> tuple[Layer, _Sources]:
    """The layer, and what the next one receives. Past their first values, its sweeps and its input's are variants."""
    kind = _kind(table)
    keys = validate(LayerKeys, {key: value for key, value in table.items() if key in _LAYER_KEYS})
    name = keys.name or f"{kind.name}{number}"
    own = sweeps.points({key: value for key, value in table.items() if key not in _LAYER_KEYS}, name)
    sources = _inputs_of(kind, keys, suite, previous, name)
    limits.require_within(len(own) * len(sources), limits.LISTED_VALUES, "combinations of swept sizes")
    forms: list[tuple[sweeps.Point, Layer, _Source | None]] = []
    for (before, source), (here, fields) in itertools.product(sources, own):
        point = before | here
        with blaming(f"at {sweeps.label(point)}") if forms else nullcontext():
            forms.append((point, _form(kind, name, keys, fields, source, suite), source))
    (first, layer, _), others = forms[0], forms[1:]
    if others:
        swept = (Variant(sweeps.label(point), other.op, sweep=point) for point, other, _ in others)
        layer = replace(layer, sweep=first, variants=(*layer.variants, *swept))
    if not (output := layer.op.output) or keys.aside:
        return layer, previous
    outputs = [
        (point, _Source(one.op.output or output, source.buckets if source else None)) for point, one, source in forms
    ]
    return layer, sweeps.without_idle(outputs)


def _form(
    kind: type[Op], name: str, keys: LayerKeys, fields: dict[str, Any], source: _Source | None, suite: SuiteKeys
) -> Layer:
    """The layer at one point of its sweeps."""
    batches = [1] if kind.stands_alone else keys.batch or suite.batch
    if not batches:
        raise ValueError("batch: set it at the top of the suite or in this layer")
    for key, named in (("passes", keys.passes or ()), ("tile", keys.tile), ("search", keys.search)):
        if missing := [pass_ for pass_ in named if pass_ not in kind.all_passes()]:
            raise ValueError(f"{key}: {kind.name} has no {missing[0]} pass, only {' and '.join(kind.all_passes())}")
    # A suite's ranges speak of matrix products: x, y and z mean something else to a pool.
    inherited = suite.search if kind.is_product and not issubclass(kind, Attention) else {}
    search = {
        pass_: inherited.get(pass_, {}) | keys.search.get(pass_, {})
        for pass_ in kind.all_passes()
        if pass_ in (*kind.passes, *(keys.passes or ()))
    }
    for pass_, ranges in search.items():
        with blaming(f"search.{pass_}"):
            limits.require_within(math.prod(map(len, ranges.values())), limits.SEARCH_SPACE, "combinations")
    densities = {key: values for key in variants.DENSITIES if kind is Matmul and (values := _swept(fields, key))}
    fields = fields | {key: values[0] for key, values in densities.items()} | {"batch": batches[0]}
    op = validate(kind, fields | {"input": source.input} if source else fields)
    if kind is Matmul and (op.density or densities) and {*(keys.passes or ())} & {*kind.optional_passes}:
        raise ValueError("passes: a sparse matmul has only its forward pass")
    if op.forward_only and (other := next((one for one in keys.passes or () if one != "forward"), None)):
        raise ValueError(f"passes: {kind.name} with {op.forward_only} has no {other} pass, only forward")
    limits.require_sane(op if len(batches) == 1 else op.model_copy(update={"batch": max(batches)}))
    passes = keys.passes or (["forward"] if op.forward_only else kind.passes)
    return Layer(
        name=name,
        op=op,
        batches=tuple(batches),
        dtypes=tuple(keys.dtype or suite.dtype or ["float32"]),
        passes=tuple(pass_ for pass_ in PASSES if pass_ in passes),
        tiles=keys.tile,
        search={pass_: ranges for pass_, ranges in search.items() if ranges},
        repeat=0 if keys.aside else keys.repeat,
        tied=keys.tied,
        variants=tuple(variants.by_density(op, densities) if densities else _variants(op, source, keys, suite)),
    )


def _variants(op: Op, source: _Source | None, keys: LayerKeys, suite: SuiteKeys) -> list[Variant]:
    if source and op.sequences:
        bounds = next((given for given in (keys.buckets, source.buckets, suite.buckets) if given is not None), None)
        return [] if bounds is None else list(variants.bucketed(op, validate(Buckets, {"buckets": bounds}).buckets))
    if keys.buckets is not None:
        raise ValueError("buckets: the layer's input is not a sequence")
    if source and source.nonzeros:
        with blaming("input"):
            return list(variants.by_nonzeros(op, source.input.shape[0], source.nonzeros))
    return []


def _inputs_of(kind: type[Op], keys: LayerKeys, suite: SuiteKeys, previous: _Sources, name: str) -> _Sources:
    if kind.stands_alone:
        for key in ("input", "batch"):
            if getattr(keys, key) is not None:
                raise ValueError(f"{key}: {kind.name} stands alone and takes no {key}")
        return [({}, None)]
    table = keys.input if keys.input is not None or previous else suite.input
    sources = previous if table is None else _sources(table, "input" if keys.input is None else name)
    source = sources[0][1] if sources else None
    if source is None:
        raise ValueError("input: set it at the top of the suite or in this layer")
    annotation = kind.model_fields["input"].annotation
    accepted = [each for each in get_args(annotation) or [annotation] if each in _KINDS]
    is_sparse = isinstance(source.input, Vector) and source.input.nonzeros is not None
    if accepted and type(source.input) not in accepted:
        raise ValueError(
            f"input: {kind.name} needs {' or '.join(map(_KINDS.__getitem__, accepted))}, but gets {source.input}"
        )
    if is_sparse and not issubclass(kind, Dense):
        raise ValueError(f"input: nonzeros: only dense takes a sparse input, not {kind.name}")
    return sources
