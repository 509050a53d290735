"""Elementary functions of a vector, to within a few float32 roundings."""

from typing import Any

from gpubench.backends.cpu.simd import LANES, fma, lane_numbers, power_of_two, rounded, splat, where_greater
from gpubench.backends.cpu.tasks import inline


@inline
def split_exp(x: Any) -> tuple[Any, Any]:
    """exp(x) as a mantissa and a whole power of two, which cannot overflow."""
    power = rounded(x * splat(1.44269504))
    # ln 2 in two parts, the first of few bits, so that the remainder is exact.
    r = fma(power, splat(2.12194440e-4), fma(power, splat(-0.693359375), x))
    series = fma(fma(fma(splat(1 / 5040), r, splat(1 / 720)), r, splat(1 / 120)), r, splat(1 / 24))
    return fma(fma(fma(fma(series, r, splat(1 / 6)), r, splat(1 / 2)), r, splat(1)), r, splat(1)), power


@inline
def exp(x: Any) -> Any:
    x = where_greater(x, splat(87), splat(87), x)
    mantissa, power = split_exp(where_greater(splat(-100), x, splat(-100), x))
    return mantissa * power_of_two(power)


@inline
def sigmoid(x: Any) -> Any:
    return splat(1) / (splat(1) + exp(splat(0) - x))


@inline
def tanh(x: Any) -> Any:
    return splat(1) - splat(2) / (splat(1) + exp(x + x))


@inline
def larger(first: Any, second: Any) -> Any:
    return where_greater(first, second, first, second)


@inline
def first_lanes(values: Any, count: int, otherwise: float) -> Any:
    """With `otherwise` in place of all but the first `count` lanes."""
    return values if count >= LANES else where_greater(splat(count), lane_numbers(), values, splat(otherwise))


@inline
def normal(x: Any) -> tuple[Any, Any]:
    """The normal distribution's share below x, and its density there, by Abramowitz and Stegun's 26.2.17."""
    zero, one = splat(0), splat(1)
    mantissa, power = split_exp(larger(splat(-100), splat(-0.5) * x * x))
    density = splat(0.398942280) * mantissa * power_of_two(power)
    t = one / fma(splat(0.2316419), larger(x, zero - x), one)
    series = fma(fma(fma(splat(1.330274429), t, splat(-1.821255978)), t, splat(1.781477937)), t, splat(-0.356563782))
    tail = density * t * fma(series, t, splat(0.319381530))
    return where_greater(x, zero, one - tail, tail), density
