"""Inputs that break naive kernels, where uniform noise in a narrow range would not."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class HardData:
    name: str  # completes "on ..." in a failure
    # From the layer's seeded inputs, those to replace. What an earlier pass writes is worked out afterwards.
    change: Callable[[Arrays], Arrays]
    # It starts from the exact check's integers and keeps them so, and the result must be exact.
    is_exact: bool = False
    # The true result may be out of the output's range, in which case the set is left out.
    may_overflow: bool = False
    # It looks for errors of several percent, on values that no sum need be accurate on, and so has a wider bound.
    is_coarse: bool = False
    # What rounding an intermediate result to 16 bits may grow to on it, in roundings, where that is over the bound.
    roundings: float = 0.0
    turn: int = 0  # its place among the sets of its name, which together cover what one cannot


def scaled(name: str, powers: Mapping[str, int]) -> HardData:
    """Each named tensor times a power of two, which changes no rounding in floating point of enough range."""

    def change(inputs: Arrays) -> Arrays:
        return {key: inputs[key] * np.float32(2.0 ** powers[key]) for key in powers.keys() & inputs.keys()}

    return HardData(name, change)


def with_zeros(names: Iterable[str], is_exact: bool = False) -> HardData:
    """A third of each named tensor is zero."""
    chosen = tuple(names)

    def change(inputs: Arrays) -> Arrays:
        return {
            key: inputs[key] * (draws(inputs[key].shape, 3, seed) > 0)
            for seed, key in enumerate(chosen)
            if key in inputs
        }

    return HardData("data with exact zeros", change, is_exact)


def draws(shape: tuple[int, ...], choices: int, seed: int = 0) -> np.ndarray:
    """Seeded whole numbers below `choices`."""
    return np.random.default_rng([choices, seed]).integers(choices, size=shape, dtype=np.uint8)


def for_products(left: str, right: str, reach: int, added: Iterable[str] = ()) -> list[HardData]:
    """Finds clamped or fixed-point operands, and loops that stop at a zero. `added` are summed into the result.

    A tensor is scaled as a whole, since Strassen's and Winograd's algorithms are right only to its overall size.
    """

    def opposed(up: str, down: str, rise: int) -> HardData:
        powers = {up: reach, down: rise - reach} | dict.fromkeys(added, rise)
        return scaled(f"large {up} and tiny {down}", powers)

    # The result is larger than usual in one set and smaller in the other.
    swing = reach // 3
    return [opposed(left, right, swing), opposed(right, left, -swing), with_zeros((left, right), is_exact=True)]
