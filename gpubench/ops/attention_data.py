"""Attention's hard data. Among thousands of like keys, one too many or too few would be lost in the rounding."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gpubench.ops.hard import Arrays, HardData, scaled
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, few_terms, solid

if TYPE_CHECKING:
    from gpubench.ops.attention import Attention

# A function may round its scores to 16 bits. One of 11, which it takes to stand out, then moves its share by so much.
_OF_A_MATCH = 16


def hard_sets(op: "Attention", pass_: str, precision: Precision) -> list[HardData]:
    """In 16 bits no set lets a share depend on the last bits of a large score."""
    is_narrow = bool(precision.output.roundoff)
    edges = [_at_the_edge(op, "last", 1), *[_at_the_edge(op, "first", 0)] * bool(op.window)]
    sets = [_one_hot(op) if is_narrow else scaled("large scores", {"q": 3, "k": 3})]
    sets += [replace(one, roundings=_OF_A_MATCH) for one in (*edges, *_picking_keys(op))]
    if pass_ == "forward":
        return [*sets, _equal_and_far_below(op, precision), *_few_values(op)]
    few_dy = few_terms("dy", op.tensors()["dy"], ["step"], 2)
    return [*sets, _far_below(op, is_narrow), *_few_queries_and_keys(op), *few_dy]


def _one_hot(op: "Attention") -> HardData:
    """Each query copies one row of v, by a score of some hundreds."""

    def change(inputs: Arrays) -> Arrays:
        first, end = op.seen_by(np.arange(op.steps)[:, None])
        picks = np.random.default_rng(0).integers(first, end, (op.batch, op.heads, op.steps, 1))
        return {"q": 12 * _matching(op, picks.repeat(2, -1), inputs["k"])["q"]}

    return HardData("large scores", change)


def _far_below(op: "Attention", are_equal: bool) -> HardData:
    def change(inputs: Arrays) -> Arrays:
        q, k = inputs["q"] * np.float32(not are_equal), inputs["k"].copy()
        q[..., 0], k[..., 0] = -16, 8 * math.sqrt(op.head_size)
        return {"q": q, "k": k}

    return HardData("far negative scores", change)


def _equal_and_far_below(op: "Attention", precision: Precision) -> HardData:
    """Under the numbers that kernels put in place of minus infinity. Equal scores stay equal however they are rounded.

    In float16 the products stay within its range. A feature's values have one sign, so that their mean is large.
    """
    left, right = (-1024, 128 * math.sqrt(op.head_size)) if precision.largest_exponent > 30 else (-240, 250)

    def change(inputs: Arrays) -> Arrays:
        q, k, v = np.zeros_like(inputs["q"]), np.zeros_like(inputs["k"]), inputs["v"]
        q[..., 0], k[..., 0] = left, right
        return {"q": q, "k": k, "v": v / 2 + solid(v[:, :, :1])}

    return HardData("equal, far negative scores", change, is_coarse=True)


def _matching(op: "Attention", keys: np.ndarray, k: np.ndarray) -> Arrays:
    """Queries that each match two keys: [batch, head, step, pick]."""
    samples, heads = np.arange(op.batch)[:, None, None], np.arange(op.heads)[:, None] // op.group
    q = k[samples, heads, keys[..., 0]] + k[samples, heads, keys[..., 1]]
    return {"q": q * np.float32(8 / math.sqrt(op.head_size))}


def _at_the_edge(op: "Attention", name: str, side: int) -> HardData:
    def change(inputs: Arrays) -> Arrays:
        edge = op.seen_by(np.arange(op.steps))[side]
        return _matching(op, np.clip(edge[:, None] + [-1, 0], 0, op.key_count - 1), inputs["k"])

    return HardData(f"queries that match the keys on either side of the mask's {name} edge", change)


def _picking_keys(op: "Attention") -> list[HardData]:
    """Each query has two keys that make up most of its softmax's divisor."""
    first, end = op.seen_by(np.arange(op.steps)[:, None])
    light = Spotlight((op.batch, op.heads, op.steps, int((end - first).max())), (3,), 2)

    def change(turn: int, inputs: Arrays) -> Arrays:
        picks = light.positions(turn).reshape(*light.shape[:3], -1)
        return _matching(op, first + picks % (end - first), inputs["k"])

    return light.in_turns("queries that pick out single keys", change)


def _on_keys(op: "Attention", name: str) -> Spotlight:
    """Two of the keys that any query sees, for each feature."""
    return Spotlight.on(op.tensors()[name], ["key"], 2, start=int(op.seen_by(np.array(0))[0]))


def _few_values(op: "Attention") -> list[HardData]:
    """Each output shows two shares. Smaller scores keep either from being far the larger."""
    light = _on_keys(op, "v")
    return light.in_turns(
        "few non-zero v", lambda turn, inputs: {"q": inputs["q"] / 2, "v": light.lit(inputs["v"], turn)}
    )


def _few_queries_and_keys(op: "Attention") -> list[HardData]:
    """Each element of dq and of dk shows the gradients of a few scores."""
    tensors = op.tensors()
    lights = {"q": Spotlight.on(tensors["q"], ["step"], 2), "k": _on_keys(op, "k")}

    def change(turn: int, inputs: Arrays) -> Arrays:
        return {name: light.lit(inputs[name], turn, tensors[name].limit) for name, light in lights.items()}

    return max((light.in_turns("few non-zero q and k", change) for light in lights.values()), key=len)
