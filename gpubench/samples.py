"""What a set of timed samples says of its own median."""

import math
from collections.abc import Sequence

NOISY = {"cuda": 0.02, "cpu": 0.10}  # the median's uncertainty, by the kind of device
WILD = 5  # times that limit: a spread at which the median says little of the samples


def scatter(samples: Sequence[float]) -> tuple[float, float]:
    """Half the interquartile range, and half the median's distribution-free 95% interval, both over the median.

    Under six samples have no such interval, so their whole range stands in. One sample gives NaNs.
    """
    ordered, last = sorted(samples), len(samples) - 1
    if last < 1 or not (twice_median := ordered[last // 2] + ordered[-1 - last // 2]):
        return (math.nan, math.nan) if last < 1 else (0.0, 0.0)
    at, part = last // 4, last % 4 / 4
    middle_half = (ordered[-1 - at] - ordered[at]) * (1 - part) + (ordered[-2 - at] - ordered[at + 1]) * part
    rank = max(0, int((last + 2 - 1.96 * math.sqrt(last + 1)) / 2) - 1)
    return middle_half / twice_median, (ordered[-1 - rank] - ordered[rank]) * (1 + (last < 5)) / twice_median


def median_uncertainty(samples: Sequence[float]) -> float:
    """Infinite under six samples."""
    return scatter(samples)[1] if len(samples) >= 6 else math.inf


def is_noisy(samples: Sequence[float], kind: str) -> bool:
    return NOISY[kind] < median_uncertainty(samples) < math.inf or scatter(samples)[0] > WILD * NOISY[kind]
