"""A mixture of experts' test data: which experts the tokens choose, and its hard sets."""

import itertools
import math
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from gpubench.ops.hard import Arrays, HardData, draws, scaled
from gpubench.ops.moe_reference import cycled
from gpubench.ops.quantised_data import lit_weights, rescaled
from gpubench.ops.spotlight import Spotlight, solid

if TYPE_CHECKING:
    from gpubench.ops.moe import Moe

_MOST_SCORES = 1 << 24  # that are drawn to choose experts. Further tokens repeat the choices
_DRAWN_WEIGHTS = 1 << 24  # of all experts together, unless that leaves each under _LEAST_PERIOD rows
_LEAST_PERIOD = 23  # with the two primes below it, it tells 7,429 rows apart
_LIT_FEATURES = 64  # of a token, of which one then makes an eighth of a projection


@lru_cache(maxsize=8)
def choices_of(tokens: int, experts: int, active: int, skew: float, seed: int = 0) -> np.ndarray:
    """[token, slot]: different experts for each token, of which the nth likeliest has a weight of n ** -skew."""
    ranks = np.random.default_rng(experts).permutation(experts) + 1
    noise = np.random.default_rng(seed).gumbel(size=(min(tokens, _MOST_SCORES // experts), experts))
    return np.argsort(skew * np.log(ranks) - noise, axis=1)[:, :active].astype(np.int32)


def _is_a_period(op: "Moe", rows: int) -> bool:
    """No tile's width is a multiple of a prime, and one that divided the units would make a gate equal its partner."""
    return op.units % rows != 0 and all(rows % factor for factor in range(2, math.isqrt(rows) + 1))


def period_of(op: "Moe") -> int | None:
    """After how many rows each expert's test weights repeat, if all of them would be too many for the host."""
    if op.experts * op.features * (op.projections + op.units) <= _DRAWN_WEIGHTS:
        return None
    rows = max(_LEAST_PERIOD, _DRAWN_WEIGHTS // (op.experts * (op.features + op.units)))
    while not _is_a_period(op, rows):
        rows += 1
    return rows


def _repeating_sooner(op: "Moe", inputs: Arrays, nth: int) -> Arrays:
    """Weights that repeat, cut to the nth period below their own. Rows that were alike then differ."""
    if not (period := period_of(op)):
        return {}
    shorter = [rows for rows in range(2, period) if _is_a_period(op, rows)][-nth:][0]
    return {name: inputs[name][:, :shorter] for name, tensor in op.tensors().items() if tensor.drawn and name in inputs}


def _all_on_the_same(op: "Moe", inputs: Arrays) -> Arrays:
    """The last expert and the first are among them, and each token lists them in an order of its own."""
    experts = (op.experts - 1 + np.arange(op.active, dtype=np.int32)) % op.experts
    choices = np.random.default_rng(0).permuted(np.broadcast_to(experts, inputs["choices"].shape), axis=-1)
    return {"choices": choices} | _repeating_sooner(op, inputs, 1)


def _blocks_apart(op: "Moe", inputs: Arrays) -> Arrays:
    """Where weights repeat, fp8_block's scales have been the same down an expert. Here a few blocks in a row differ.

    That takes the reference hundreds of rows an expert, so few experts are chosen.
    """
    changed, tensors = {"choices": _all_on_the_same(op, inputs)["choices"]}, op.tensors()
    period = next(count for count in itertools.count(3) if _is_a_period(op, count))
    for side, matrix in op.quantised.items():
        codes, scales = matrix.names
        if tensors[codes].drawn:
            blocks = cycled(inputs[scales], min(period, tensors[scales].shape[1]), 1)
            changed[scales] = blocks * np.exp2(draws(blocks.shape, 8) / np.float32(4) - 1)
            changed |= {name: inputs[name][:, :period] for name in (codes, f"b_{side}") if name in inputs}
    return changed


def _uneven(op: "Moe", inputs: Arrays) -> Arrays:
    """Shares do not add up to 1, as with a sigmoid router, and some are zero. So is every seventh token."""
    shape = inputs["choices"].shape
    choices = np.resize(choices_of(op.rows, op.experts, op.active, 3.0, seed=1), shape)
    factors = np.array([2.5, 0, 1.5, 0.75], np.float32)[np.arange(op.pairs).reshape(shape) % 5 % 4]
    x = inputs["x"] * (np.arange(op.rows).reshape(*shape[:-1], 1) % 7 != 3)
    return {"x": x, "choices": choices, "shares": inputs["shares"] * factors} | _repeating_sooner(op, inputs, 2)


def _light(op: "Moe", side: str, count: int) -> Spotlight:
    """On one expert's weights."""
    depth = op.features if side == "up" else op.units
    return Spotlight((op.tensors()[f"w_{side}"].as_drawn.shape[1], depth), (1,), min(count, depth))


def _lit(op: "Moe", inputs: Arrays, side: str, light: Spotlight, turn: int) -> Arrays:
    """Weights near 1 where the light picks, and zeros elsewhere. The chosen experts take its turns one by one."""
    name, matrix, chosen = f"w_{side}", op.quantised.get(side), np.unique(inputs["choices"])
    weights = inputs[name].copy()
    for own_turn, expert in enumerate(chosen.tolist(), turn * len(chosen)):
        if matrix:
            code = matrix.format.code
            large = code.values[np.abs(code.values) >= code.largest / 2]
            one = matrix.of(matrix.format.name, matrix.group, name, light.shape, matrix.axes[1:])
            weights[expert] = lit_weights(one, light, own_turn, large)
        else:
            weights[expert] = light.lit(weights[expert], own_turn, op.tensors()[name].limit)
    if not matrix:
        return {name: weights}
    return {name: weights} | rescaled(matrix, inputs, round(math.log2(matrix.features) / 2) - 3 * (side == "up"))


def _few_weights(op: "Moe") -> list[HardData]:
    """Each feature of an expert's output shows two hidden values, and each of those a few features of x."""
    lights = {"up": _light(op, "up", 4), "down": _light(op, "down", 2)}

    def change(turn: int, inputs: Arrays) -> Arrays:
        changed = {"x": solid(inputs["x"])}
        for name in op.biases:  # neighbours get opposite signs
            signs = np.resize(np.array([1, -1], np.float32), inputs[name].shape[1])
            changed[name] = solid(np.abs(inputs[name]), op.tensors()[name].limit) * signs
        return changed | _lit(op, inputs, "up", lights["up"], turn) | _lit(op, inputs, "down", lights["down"], turn)

    sets = max((light.in_turns("few non-zero weights", change) for light in lights.values()), key=len)
    return sets[: math.ceil(len(sets) / op.chosen)]


def _few_features(op: "Moe") -> list[HardData]:
    light = Spotlight.on(op.tensors()["x"], ["feature"], min(_LIT_FEATURES, math.ceil(op.features / 4)))
    size = np.float32(2 ** round(math.log2(op.features / light.count) / 2 - 1))  # keeps the projections' spread
    return light.in_turns("few non-zero x", lambda turn, inputs: {"x": size * light.lit(inputs["x"], turn)})


def hard_sets(op: "Moe") -> list[HardData]:
    blocks = HardData("scales that differ from block to block", partial(_blocks_apart, op))
    return [
        HardData("tokens that all choose the same experts", partial(_all_on_the_same, op)),
        HardData("experts with very uneven numbers of tokens", partial(_uneven, op)),
        scaled("large values", {"x": 4}),
        *([blocks] if op.weights == "fp8_block" and period_of(op) else []),
        *_few_weights(op),
        *_few_features(op),
    ]
