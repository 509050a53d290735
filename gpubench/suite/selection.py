"""Expands a suite to its cases, narrowed or overridden from the command line."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from gpubench.errors import InputError, blaming, suggest
from gpubench.ops import Attention, Case, Moe, Op
from gpubench.suite import limits
from gpubench.suite.model import Entry, Layer, Suite
from gpubench.suite.names import dtype_name, pass_name
from gpubench.suite.schema import validate
from gpubench.units import listing


@dataclass(frozen=True)
class Selection:
    """Layers (globs) and passes narrow a suite; dtypes and batches replace the suite's own."""

    layers: Sequence[str] = ()
    passes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    batches: Sequence[int] = ()


def named_passes(selection: Selection) -> list[str]:
    return _normalised("--pass", selection.passes, pass_name)


def named_dtypes(selection: Selection) -> list[str]:
    return _normalised("--dtype", selection.dtypes, dtype_name)


def expand(suite: Suite, selection: Selection | None = None) -> list[Entry]:
    selection = selection or Selection()
    passes, dtypes = named_passes(selection), named_dtypes(selection)
    batches = list(dict.fromkeys(selection.batches))
    for batch in batches:
        if not 1 <= batch < 2**31:
            raise InputError(f"--batch: must be at least 1 and under 2^31, got {batch}")
    layers = _matching(suite, selection.layers)
    for name in passes:
        if not any(name in layer.passes for layer in layers):
            raise InputError(f"{suite.source}: --pass: none of the selected layers runs a {name} pass")
    if suite.is_model and (doubt := _batch_doubt(suite, selection)):
        raise InputError(
            f"{suite.source}: {doubt}. Import the model again at that batch, or choose layers with --layer"
        )
    with blaming(suite.source):
        entries = (entry for layer in layers for entry in _entries(layer, batches, dtypes, passes))
        if suite.is_model and len(dtypes) == 1:
            entries = (replace(entry, case=in_a_model(entry.case)) for entry in entries)
        if suite.fallback_dtype and not dtypes:
            entries = (replace(entry, fallback_dtype=suite.fallback_dtype) for entry in entries)
        chosen = list(itertools.islice(entries, limits.CASES + 1))
        limits.require_within(len(chosen), limits.CASES, "or more cases after sweeps")
    return chosen


def in_a_model(case: Case) -> Case:
    """A model in fp8 has its products in that, and the rest in the dtype that those products write."""
    if not case.precision.scaled or case.scales:
        return case
    op = case.op
    if isinstance(op, Moe) and not op.weights and case.dtype == "float8_e4m3":
        op = op.model_copy(update={"weights": "fp8"})
    return Case(op, case.pass_, case.precision.output.name)


def _batch_doubt(suite: Suite, selection: Selection) -> str | None:
    """Why --batch would not scale every selected layer alike, if it would not."""
    layers = [layer for layer in _matching(suite, selection.layers) if layer.repeat] if selection.batches else []
    if fixed := [layer.name for layer in layers if layer.op.stands_alone]:
        return f"--batch cannot change {listing(fixed)}, as a matmul has no batch"
    usual = statistics.mode(layer.batches for layer in layers) if layers else ()
    if others := [layer.name for layer in layers if layer.batches != usual]:
        return f"--batch would not scale {listing(others)} as it does the rest, whose batch is {usual[0]}"
    return None


def doubts(suite: Suite, selection: Selection) -> list[str]:
    """Warnings of what will not be measured as the suite or the options seem to ask."""
    found = []
    if doubt := _batch_doubt(suite, selection):
        found.append(f"{doubt}.")
    if padded := [layer.name for layer in _matching(suite, selection.layers) if _attends_to_padding(layer.op)]:
        found.append(
            f"lengths masks nothing in {listing(padded)}, whose time and FLOPs are those of the padded batch. "
            "key_lengths gives each sequence its own count of keys."
        )
    return found


def _attends_to_padding(op: Op) -> bool:
    is_self_attention = isinstance(op, Attention) and not op.keys and not op.key_lengths
    return is_self_attention and bool(op.sequences and op.sequences.lengths)


def _entries(layer: Layer, batches: list[int], dtypes: list[str], passes: list[str]) -> Iterator[Entry]:
    batches = [] if layer.op.stands_alone else batches
    if batches:
        with blaming(f"layer '{layer.name}': --batch"):
            limits.require_sane(layer.op.model_copy(update={"batch": max(batches)}))
    for variant, batch in itertools.product([None, *layer.variants], batches or layer.batches):
        name, op = (variant.name(layer.name), variant.op) if variant else (layer.name, layer.op)
        if batch != op.batch:
            with blaming(f"layer '{name}': at batch {batch}"):
                op = validate(type(op), vars(op.with_batch(batch)))
        for dtype, pass_ in itertools.product(dtypes or layer.dtypes, layer.passes):
            if not passes or pass_ in passes:
                yield Entry(
                    layer=name,
                    case=Case(op, pass_, dtype),
                    tile=layer.tiles.get(pass_, {}),
                    search=layer.search.get(pass_, {}),
                    repeat=layer.repeat,
                    variant_of=layer.name if variant else None,
                    share=variant.share if variant else None,
                    sweep=variant.sweep if variant else layer.sweep,
                    tied=layer.tied,
                    step_name=layer.step_name,
                )


def _normalised(option: str, words: Sequence[str], name: Callable[[str], str]) -> list[str]:
    try:
        return list(dict.fromkeys(name(word) for word in words))
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def _matching(suite: Suite, patterns: Sequence[str]) -> list[Layer]:
    names = [layer.name for layer in suite.layers]
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        matches = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f"{suite.source}: --layer: no layer matches '{pattern}'; {suggest(pattern, names)}")
        chosen |= matches
    return [layer for layer in suite.layers if layer.name in chosen]
