"""Recognises activations and norms that a model spells out, by what they do to a row of numbers.

There are too many ways to write GELU or an RMS norm to match each by its nodes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erf

from gpubench.importers.graph import Node, Value
from gpubench.ops.activation import FUNCTIONS, value_and_slope

_ROW = np.linspace(-7, 9, 33) + 0.1
_TOLERANCE = 5e-3  # constants may be in 16 bits
_MOST_NODES = 16


def _function(name: Any) -> Callable[[Any], Any]:
    return lambda x: value_and_slope(name, x)[0]


ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in FUNCTIONS},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power, "neg": np.negative},
    **{"sqrt": np.sqrt, "exp": np.exp, "erf": erf, "clip": np.clip, "mean": np.mean, "reciprocal": np.reciprocal},
    "rsqrt": lambda x: x**-0.5,
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
}


class Formula(NamedTuple):
    name: str  # an activation's function, layer_norm or rms_norm
    source: Value
    last: Node
    nodes: frozenset[Node]


class _Response(NamedTuple):
    values: Any
    nodes: frozenset[Node]


@cache
def _known() -> dict[str, np.ndarray]:
    norms = {"layer_norm": (_ROW - _ROW.mean()) / _ROW.std(), "rms_norm": _ROW / np.sqrt(np.mean(_ROW**2))}
    return {name: ARITHMETIC[name](_ROW) for name in FUNCTIONS} | norms


def _name_of(values: Any) -> str | None:
    error, name = min((float(np.abs(values - known).max()), name) for name, known in _known().items())
    return name if error < _TOLERANCE else None


def _probes(node: Node, earlier: dict[Value, dict[Value, _Response]]) -> dict[Value, _Response]:
    """For each value that the node's output alone depends on, what the output is if that value is the row."""
    keeps_values = node.kind in ("view", "copy") and node.inputs[0].shape == node.output.shape
    function = (lambda x, *rest: x) if keeps_values else ARITHMETIC.get(node.kind)
    inputs = node.inputs[:1] if keeps_values else node.inputs
    given = {one: earlier.get(one, {}) | {one: _Response(_ROW, frozenset())} for one in inputs if one.scalar is None}
    if function is None or not given or not node.output.is_data:
        return {}
    probes = {}
    for source in set.intersection(*map(set, given.values())):
        nodes = frozenset([node]).union(*(each[source].nodes for each in given.values()))
        with suppress(TypeError, ValueError), np.errstate(all="ignore"):
            if len(nodes) <= _MOST_NODES:
                probes[source] = _Response(
                    function(*(given[one][source].values if one in given else one.scalar for one in inputs)), nodes
                )
    return probes


def formulas(nodes: Sequence[Node]) -> Iterator[Formula]:
    """From the last on, each as large as it can be. No two share a node, and nothing else reads their insides."""
    probes: dict[Value, dict[Value, _Response]] = {}
    for node in nodes:
        probes[node.output] = _probes(node, probes)
    taken: set[Node] = set()
    for node in (node for node in reversed(nodes) if node.kind != "view"):
        for source, probe in sorted(probes[node.output].items(), key=lambda pair: -len(pair[1].nodes)):
            readers = {
                reader for inner in probe.nodes - {node} for reader in inner.output.readers if reader.kind != "shape"
            }
            is_whole = readers <= probe.nodes and taken.isdisjoint(probe.nodes) and source.shape == node.output.shape
            if is_whole and (name := _name_of(probe.values)):
                taken |= probe.nodes
                yield Formula(name, source, node, probe.nodes)
                break
