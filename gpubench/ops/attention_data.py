"""Attention's hard data. Among thousands of like keys, one too many or too few would be lost in the rounding.

The sets are written for a cache whose keys are in order, with values of their own. `_as_cached` fits them to others.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gpubench.ops.hard import Arrays, HardData, draws, scaled
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, few_terms, solid

if TYPE_CHECKING:
    from gpubench.ops.attention import Attention

# A function may round its scores to 16 bits. One of 11, which it takes to stand out, then moves its share by so much.
_OF_A_MATCH = 16
_OF_A_CAP = 32  # a cap that is written out rounds each score three times more, and at the cap's own size
_LEVEL = 64  # a key's last feature, where that alone sets its score: well over the length of the rest


def hard_sets(op: "Attention", pass_: str, precision: Precision) -> list[HardData]:
    """In 16 bits no set lets a share depend on the last bits of a large score."""
    is_narrow = bool(precision.output.roundoff)
    sets, edges = [], [_at_the_edge(op, "last", 1)]
    if not is_narrow:
        sets.append(scaled("large scores", {"q": 3, "k": 3}))
    elif not op.softcap:
        sets.append(_one_hot(op))
    if op.window:
        edges.append(_at_the_edge(op, "first", 0))
    sets += [replace(one, roundings=_OF_A_MATCH) for one in (*edges, *_picking_keys(op))]
    if op.softcap:
        sets += _capped(op, op.softcap)
    if pass_ != "forward":
        few_dy = few_terms("dy", op.tensors()["dy"], ["step"], 2)
        return [*sets, _far_below(op, is_narrow), *_few_queries_and_keys(op), *few_dy]
    sets += [_equal_and_far_below(op, precision), *_few_values(op)]
    if op.sinks:
        sets.append(_heavy_sinks(op))
    cached = [_as_cached(op, one) for one in sets]
    return [*cached, _rearranged(op)] if op.page or op.key_lengths else cached


def _as_cached(op: "Attention", hard: HardData) -> HardData:
    """Values that are shared become the keys' first features, but for the last of all, by which sets fix a score."""

    def change(inputs: Arrays) -> Arrays:
        table, shared = inputs.get("table"), min(op.value_features, op.head_size - 1)
        plain = inputs | {name: _in_order(inputs[name], table) for name in inputs.keys() & {"k", "v"}}
        changed = hard.change({"v": plain["k"][..., : op.value_features] / 2} | plain if op.shared_values else plain)
        if op.shared_values and "v" in changed:
            parts = changed.pop("v")[..., :shared], changed.get("k", plain["k"])[..., shared:]
            changed["k"] = np.concatenate(parts, -1)
        return changed | {name: _in_pages(changed[name], table) for name in changed.keys() & {"k", "v"}}

    return replace(hard, change=change)


def _in_order(cache: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    if table is None:
        return cache
    heads = np.arange(cache.shape[1])[:, None]
    return np.asarray(cache[table[:, None], heads].reshape(len(table), len(heads), -1, cache.shape[-1]))


def _in_pages(values: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    if table is None:
        return values
    samples, entries = np.divmod(np.argsort(table, None), table.shape[1])
    return np.asarray(values.reshape(*values.shape[:2], table.shape[1], -1, values.shape[-1])[samples, :, entries])


def _rearranged(op: "Attention") -> HardData:
    """Both change from one step of an engine to the next, so a kernel has to read them."""

    def change(inputs: Arrays) -> Arrays:
        lengths = {"key_lengths": np.roll(inputs["key_lengths"], 1)} if op.key_lengths else {}
        return lengths | ({"table": op.shuffled_table(1)} if op.page else {}) | {"q": 2 * inputs["q"]}

    return HardData("sequences that have changed places in the cache", change, roundings=_OF_A_MATCH)


def _seen(op: "Attention") -> tuple[np.ndarray, np.ndarray]:
    """Each query's first key, and the one after its last: [batch, 1, step, 1]."""
    return op.seen_by(np.arange(op.steps)[:, None], op.key_counts[:, None, None, None])


def _one_hot(op: "Attention") -> HardData:
    """Each query copies one row of v, by a score of some hundreds."""

    def change(inputs: Arrays) -> Arrays:
        first, end = _seen(op)
        picks = np.random.default_rng(0).integers(first, end, (op.batch, op.heads, op.steps, 1))
        return {"q": 12 * _matching(op, picks.repeat(2, -1), inputs["k"])["q"]}

    return HardData("large scores", change)


def _far_below(op: "Attention", are_equal: bool) -> HardData:
    def change(inputs: Arrays) -> Arrays:
        q, k = inputs["q"] * np.float32(not are_equal), inputs["k"].copy()
        q[..., 0], k[..., 0] = -16, 8 * math.sqrt(op.head_size)
        return {"q": q, "k": k}

    return HardData("far negative scores", change)


def _of_one_sign(v: np.ndarray) -> np.ndarray:
    """A feature's values have one sign, so that their mean is large."""
    return np.asarray(v / 2 + solid(v[:, :, :1]))


def _by_last_feature(inputs: Arrays, of_queries: float, of_keys: np.ndarray | float) -> Arrays:
    q, k = np.zeros_like(inputs["q"]), np.zeros_like(inputs["k"])
    q[..., -1], k[..., -1] = of_queries, of_keys
    return {"q": q, "k": k}


def _equal_and_far_below(op: "Attention", precision: Precision) -> HardData:
    """Under the numbers that kernels put in place of minus infinity. Equal scores stay equal however they are rounded.

    In float16 the products stay within its range. Every other head's sink is lower still, and the rest's take all.
    """
    is_wide = precision.largest_exponent > 30
    left, right = (-1024, 128 * math.sqrt(op.head_size)) if is_wide else (-240, 250)

    def change(inputs: Arrays) -> Arrays:
        changed = _by_last_feature(inputs, left, right) | {"v": _of_one_sign(inputs["v"])}
        if op.sinks:
            changed["sinks"] = np.where(np.arange(op.heads) % 2, inputs["sinks"], -(2.0**18) if is_wide else -65000)
        return changed

    return HardData("equal, far negative scores", change, is_coarse=True)


def _heavy_sinks(op: "Attention") -> HardData:
    """All scores are zero. One head's sink takes most of the softmax, and the next one's a fifth."""

    def change(inputs: Arrays) -> Arrays:
        first, end = _seen(op)
        sinks = math.log(np.median(end - first)) + 1.5 * (-1) ** np.arange(op.heads) + inputs["sinks"] / 4
        return {"q": np.zeros_like(inputs["q"]), "v": _of_one_sign(inputs["v"]), "sinks": sinks}

    return HardData("sinks that weigh as much as all keys", change, roundings=_OF_A_MATCH)


def _capped(op: "Attention", cap: float) -> list[HardData]:
    """A key has the lower of two scores and negative values, or the higher and positive ones."""

    def between(lower: float, higher: float, name: str, roundings: float) -> HardData:
        def change(inputs: Arrays) -> Arrays:
            is_high = draws(inputs["k"].shape[:-1], 2) > 0
            levels = np.where(is_high, higher, lower) / cap * _LEVEL
            changed = _by_last_feature(inputs, cap * math.sqrt(op.head_size) / _LEVEL, levels)
            changed["v"] = np.copysign(solid(inputs["v"]), is_high[..., None] - np.float32(0.5))
            return changed | ({"dy": np.abs(inputs["dy"])} if "dy" in inputs else {})

        return HardData(name, change, roundings=roundings)

    # The cap's slope at itself is 0.42, so the first pair ends up about 2 apart, and the second level.
    return [
        between(cap, cap + 5, "scores near the soft cap", _OF_A_CAP),
        between(3 * cap, 4 * cap, "scores far over the soft cap", _OF_A_MATCH),
    ]


def _matching(op: "Attention", keys: np.ndarray, k: np.ndarray) -> Arrays:
    """Queries that each match two keys: [batch, head, step, pick]."""
    samples, heads = np.arange(op.batch)[:, None, None], np.arange(op.heads)[:, None] // op.group
    q = k[samples, heads, keys[..., 0]] + k[samples, heads, keys[..., 1]]
    return {"q": q * np.float32(8 / math.sqrt(op.head_size))}


def _at_the_edge(op: "Attention", name: str, side: int) -> HardData:
    def change(inputs: Arrays) -> Arrays:
        return _matching(op, np.clip(_seen(op)[side] + [-1, 0], 0, op.room - 1), inputs["k"])

    return HardData(f"queries that match the keys on either side of the mask's {name} edge", change)


def _picking_keys(op: "Attention") -> list[HardData]:
    """Each query has two keys that make up most of its softmax's divisor."""
    first, end = _seen(op)
    light = Spotlight((op.batch, op.heads, op.steps, int((end - first).max())), (3,), 2)

    def change(turn: int, inputs: Arrays) -> Arrays:
        picks = light.positions(turn).reshape(*light.shape[:3], -1)
        return _matching(op, first + picks % (end - first), inputs["k"])

    return light.in_turns("queries that pick out single keys", change)


def _on_keys(op: "Attention", features: int) -> Spotlight:
    """Two of the keys that any query sees, for each feature."""
    first, end = _seen(op)
    return Spotlight((op.batch, op.key_heads, int((end[:, :, -1] - first[:, :, 0]).max()), features), (2,), 2)


def _lit_keys(op: "Attention", noise: np.ndarray, turn: int, limit: float = 1.0) -> np.ndarray:
    """Solid values where `_on_keys` picks, counted from each sequence's first key that is seen, and zeros elsewhere."""
    first, end = _seen(op)
    first, end = first[:, :, :1], end[:, :, -1:]
    picks = _on_keys(op, noise.shape[-1]).positions(turn).reshape(*noise.shape[:2], -1, 2).swapaxes(2, 3)
    keys, values = first + picks % (end - first), np.zeros(noise.shape, np.float32)
    np.put_along_axis(values, keys, solid(np.take_along_axis(noise, keys, 2), limit), 2)
    return values


def _few_values(op: "Attention") -> list[HardData]:
    """Each output shows two shares. Smaller scores keep either from being far the larger."""
    return _on_keys(op, op.value_features).in_turns(
        "few non-zero v", lambda turn, inputs: {"q": inputs["q"] / 2, "v": _lit_keys(op, inputs["v"], turn)}
    )


def _few_queries_and_keys(op: "Attention") -> list[HardData]:
    """Each element of dq and of dk shows the gradients of a few scores."""
    q, k = op.tensors()["q"], op.tensors()["k"]
    on_steps = Spotlight.on(q, ["step"], 2)

    def change(turn: int, inputs: Arrays) -> Arrays:
        return {"q": on_steps.lit(inputs["q"], turn, q.limit), "k": _lit_keys(op, inputs["k"], turn, k.limit)}

    lights = on_steps, _on_keys(op, op.head_size)
    return max((light.in_turns("few non-zero q and k", change) for light in lights), key=len)
