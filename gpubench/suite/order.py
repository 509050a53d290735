"""The order in which a step takes its cases, and whether each layer feeds the next."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from gpubench.errors import blaming
from gpubench.ops import CacheWrite
from gpubench.suite import limits
from gpubench.suite.model import Entry, Suite

# Each case with its layer's place in the network, forward and then backward. A repeated layer has several places.
OrderedCases = list[tuple[int, Entry]]
_Layers = list[dict[str, Entry]]  # each layer's cases by pass, once for each time that the step has it


def chains_of(suite: Suite, entries: list[Entry]) -> list[OrderedCases]:
    """One for each dtype and batch. InputError naming the layer where the chain breaks."""
    counted = [entry for entry in entries if entry.weight]
    groups: dict[tuple[str, int], list[Entry]] = defaultdict(list)
    for entry in counted:
        groups[entry.case.dtype, entry.case.op.batch].append(entry)
    with blaming(f"{suite.source}: --chain"):
        if not groups:
            raise ValueError("none of the selected layers is part of the step")
        _require_batches(counted)
        for (dtype, batch), group in groups.items():
            having = {entry.layer for entry in group}
            if missing := [entry.layer for entry in counted if entry.layer not in having]:
                raise ValueError(f"the layers are not a chain: {missing[0]} does not run in {dtype} at batch {batch}")
        return [_chain(group) for group in groups.values()]


def step_order(entries: list[Entry]) -> tuple[OrderedCases, bool]:
    """One step's launches, and whether its layers are a chain. ValueError if there are too many."""
    try:
        return _chain(entries), True
    except ValueError:
        return _there_and_back(_repeated(entries)), False


def _repeated(entries: Iterable[Entry]) -> _Layers:
    by_layer: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        by_layer[entry.layer][entry.case.pass_] = entry
    counts = [_any(passes).repeat for passes in by_layer.values()]
    limits.require_within(sum(counts), limits.STEP_LAYERS, "layers with their repeats")
    return [passes for passes, count in zip(by_layer.values(), counts, strict=True) for _ in range(count)]


def _any(passes: dict[str, Entry]) -> Entry:
    return next(iter(passes.values()))


def _there_and_back(layers: _Layers) -> OrderedCases:
    forward = [(place, "forward") for place in range(len(layers))]
    backward = [(place, name) for place, _ in reversed(forward) for name in ("gradient", "coefficient")]
    return [(place, layers[place][name]) for place, name in forward + backward if name in layers[place]]


def _require_batches(entries: list[Entry]) -> None:
    if alone := next((entry for entry in entries if entry.case.op.stands_alone), None):
        raise ValueError(f"the layers are not a chain: {alone.layer} is a {alone.case.op.name}, which stands alone")
    if spread := next((entry for entry in entries if entry.case.op.spans_devices), None):
        raise ValueError(f"the layers are not a chain: {spread.layer} needs the inputs of other ranks")
    if store := next((entry for entry in entries if isinstance(entry.case.op, CacheWrite)), None):
        raise ValueError(f"the layers are not a chain: {store.layer} writes to a cache, and feeds no layer")


def _chain(entries: list[Entry]) -> OrderedCases:
    _require_batches(entries)
    if len({(entry.case.dtype, entry.case.op.batch) for entry in entries}) > 1:
        raise ValueError("the layers are not a chain: they differ in dtype or batch")
    layers = _repeated(entries)
    for passes in layers:
        if "forward" not in passes:
            raise ValueError(f"{_any(passes).layer} does not run its forward pass, which a chain needs")
    for earlier, later in itertools.pairwise(layers):
        first, second = earlier["forward"], later["forward"]
        given, taken = first.case.op.output, vars(second.case.op)["input"]
        if given != taken:
            gives = f"{first.layer} gives {given or 'nothing'}"
            raise ValueError(f"the layers are not a chain: {gives}, but {second.layer} takes {taken}")
        if len(earlier) > 1 and "gradient" not in later:
            raise ValueError(f"{second.layer} does not run its gradient pass, which {first.layer} needs")
    return _there_and_back(layers)
