"""Hard data for a product with quantised weights."""

import math
from functools import partial

import numpy as np

from gpubench.ops.hard import Arrays, HardData, draws
from gpubench.ops.precision import Precision
from gpubench.ops.quantised import Quantised
from gpubench.ops.spotlight import Spotlight, solid

# Engines put a floor under an activation's scale, so activations that are to be quantised are never made tiny.
_LEAST_QUANTISED_POWER = -4


def rescaled(matrix: Quantised, inputs: Arrays, power: int) -> Arrays:
    """The one of its scales that makes every weight 2^power times as large."""
    name = matrix.names[-1]
    code, factor = matrix.tensors()[name].code, np.float32(2.0**power)
    return {name: code.encode(code.decode(inputs[name]) * factor) if code else inputs[name] * factor}


def by_group(matrix: Quantised, x: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Activations with each row's groups multiplied by factors that are drawn from these."""
    picks = draws((*x.shape[:-1], matrix.groups), len(factors))
    return np.asarray(x * np.repeat(factors.astype(np.float32)[picks], matrix.group, -1)[..., : matrix.features])


def lit_weights(matrix: Quantised, light: Spotlight, turn: int, values: np.ndarray) -> np.ndarray:
    """Stored weights that are zero, but for those that the light picks, which are drawn from these values."""
    code, places = matrix.format.code, light.positions(turn)
    weights = np.zeros((len(places), matrix.features), np.float32)
    np.put_along_axis(weights, places, np.random.default_rng(turn).choice(values, places.shape), 1)
    return code.encode(weights).reshape(*matrix.shape[:-1], -1)


def for_quantised(matrix: Quantised, precision: Precision, left: str = "x", bias: str = "b") -> list[HardData]:
    """The sets for `left` times the matrix, plus `bias` if the inputs have one."""
    code, reach, is_fp8 = matrix.format.code, precision.reach_for(matrix.features), matrix.format.quantises_activations
    levels = code.values[np.abs(code.values) > 0]

    def biased(inputs: Arrays, factor: float) -> Arrays:
        return {bias: inputs[bias] * np.float32(factor)} if bias in inputs else {}

    def opposed(power: int, rise: int, inputs: Arrays) -> Arrays:
        changed = {left: inputs[left] * np.float32(2.0**power)}
        return changed | rescaled(matrix, inputs, rise - power) | biased(inputs, 2.0**rise)

    def with_zeros(inputs: Arrays) -> Arrays:
        stored = code.decode(inputs[matrix.name])
        return {
            left: by_group(matrix, inputs[left], np.array([1, 0, 1])) * (draws(inputs[left].shape, 3, 1) > 0),
            matrix.name: code.encode(stored * (draws(stored.shape, 3, 2) > 0)),
        }

    def with_a_zero_row(inputs: Arrays) -> Arrays:
        rows = inputs[left].reshape(-1, matrix.features).copy()
        rows[0] = 0
        return {left: rows.reshape(inputs[left].shape)}

    def lit(light: Spotlight, values: np.ndarray, factors: np.ndarray, turn: int, inputs: Arrays) -> Arrays:
        """The scales come near 1, so that float16 holds the least of the weights."""
        noise = np.clip(inputs[left], -1, 1)
        changed = {left: by_group(matrix, solid(noise), factors), matrix.name: lit_weights(matrix, light, turn, values)}
        power = round(math.log2(code.largest * math.sqrt(matrix.features))) if len(factors) == 1 else 0
        return changed | rescaled(matrix, inputs, power) | biased(inputs, 0)

    last, large, even = (len(matrix.shape) - 1,), levels[np.abs(levels) >= code.largest / 2], np.ones(1)
    one, few = Spotlight(matrix.shape, last, 1), Spotlight(matrix.shape, last, min(4, matrix.features))
    tiny = max(-reach, _LEAST_QUANTISED_POWER) if is_fp8 else -reach
    sets = [
        HardData(f"large {left} and tiny scales", partial(opposed, reach, reach // 3)),
        HardData(f"large scales and tiny {left}", partial(opposed, tiny, tiny // 3)),
        HardData("data with exact zeros", with_zeros, is_exact=True),
        *few.in_turns("few non-zero weights", partial(lit, few, large, even)),
        HardData("one weight a unit, of any code", partial(lit, one, levels, even, 0), is_coarse=True),
    ]
    if is_fp8:  # one scale for them all would flush the smaller to zero
        apart = partial(lit, one, large, 2.0 ** np.array([0, reach // 2, reach]), 0)
        sets.append(HardData(f"parts of {left} far apart in size", apart, is_coarse=True))
        sets.append(HardData(f"a row of zeros in {left}", with_a_zero_row, is_exact=True))
    return sets
