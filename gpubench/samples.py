"""What a set of timed samples says of its own median."""

import math
import statistics
from collections.abc import Sequence

_NOISY = {"cuda": 0.02, "cpu": 0.10}  # the median's uncertainty, by the kind of device
_WILD = 5  # times that limit, in spread


def median_uncertainty(samples: Sequence[float]) -> float:
    """Half the width of the median's distribution-free 95% interval, over the median. Infinite under six samples."""
    count, median = len(samples), statistics.median(samples)
    if count < 6:
        return math.inf
    ordered = sorted(samples)
    rank = max(0, math.floor((count + 1 - 1.96 * math.sqrt(count)) / 2) - 1)
    width = ordered[-1 - rank] - ordered[rank]
    return width / (2 * median) if median else 0.0


def spread(samples: Sequence[float]) -> float | None:
    """Half the interquartile range, over the median."""
    if len(samples) < 2 or not statistics.median(samples):
        return None
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / (2 * middle)


def is_wild(samples: Sequence[float], kind: str) -> bool:
    """Whether they lie so far apart that their median says little of them."""
    return (spread(samples) or 0) > _WILD * _NOISY.get(kind, math.inf)


def is_noisy(samples: Sequence[float], kind: str) -> bool:
    return _NOISY[kind] < median_uncertainty(samples) < math.inf or is_wild(samples, kind)
