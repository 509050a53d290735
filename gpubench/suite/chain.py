"""Orders a suite's cases as a training step takes them, if each layer feeds the next."""

import itertools
from collections import defaultdict

from gpubench.errors import blaming
from gpubench.suite import limits
from gpubench.suite.model import Entry, Suite

# Each case with its layer's place in the network, forward and then backward. A repeated layer has several places.
OrderedCases = list[tuple[int, Entry]]


def chains_of(suite: Suite, entries: list[Entry], option: str) -> list[OrderedCases]:
    """One for each dtype and batch. InputError naming the layer where the chain breaks."""
    with blaming(f"{suite.source}: {option}"):
        return _chains(entries)


def _chains(entries: list[Entry]) -> list[OrderedCases]:
    counted = [entry for entry in entries if entry.repeat and entry.variant_of is None]
    names = list(dict.fromkeys(entry.layer for entry in counted))
    groups: dict[tuple[str, int], dict[str, dict[str, Entry]]] = defaultdict(lambda: defaultdict(dict))
    for entry in counted:
        if entry.case.op.stands_alone:
            raise ValueError(f"the layers are not a chain: {entry.layer} is a {entry.case.op.name}, which stands alone")
        groups[entry.case.dtype, entry.case.op.batch][entry.layer][entry.case.pass_] = entry
    if not groups:
        raise ValueError("none of the selected layers is part of the step")
    for (dtype, batch), layers in groups.items():
        if missing := [name for name in names if name not in layers]:
            raise ValueError(f"the layers are not a chain: {missing[0]} does not run in {dtype} at batch {batch}")
    return [_network(list(layers.values())) for layers in groups.values()]


def _any(passes: dict[str, Entry]) -> Entry:
    return next(iter(passes.values()))


def _network(layers: list[dict[str, Entry]]) -> OrderedCases:
    limits.require_within(sum(_any(passes).repeat for passes in layers), limits.LAYERS, "layers with their repeats")
    layers = [passes for passes in layers for _ in range(_any(passes).repeat)]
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
    forward = [(place, passes["forward"]) for place, passes in enumerate(layers)]
    backward = [(place, name) for place, _ in reversed(forward) for name in ("gradient", "coefficient")]
    return forward + [(place, layers[place][name]) for place, name in backward if name in layers[place]]
