"""A verdict on two kernels that were timed in turn, from one ratio for each pair of fresh workers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

THRESHOLD = 0.05
LEAST_PAIRS, MOST_PAIRS = 4, 12
# The interval is looked at after every pair, which would make 95% too easy to meet by chance.
_CONFIDENCE = 0.99


@dataclass(frozen=True)
class Paired:
    verdict: Literal["slower", "faster", "same", "unclear"]
    ratio: float  # the new time over the base's
    low: float
    high: float
    is_settled: bool  # more pairs are unlikely to change the verdict


def paired(ratios: Sequence[float], threshold: float = THRESHOLD) -> Paired:
    """Judges the pairs' ratios. A difference counts if it is past the threshold and its interval excludes 1."""
    logarithms, least = sorted(map(math.log, ratios)), math.log1p(threshold)
    # Yuen's trimmed mean, since a disturbance that hits one side of one pair must not hide a difference.
    cut = len(logarithms) // 5
    kept = logarithms[cut : len(logarithms) - cut]
    centre, margin = statistics.mean(kept), math.inf
    if len(kept) > 1:
        spread = statistics.stdev([*kept[:1] * cut, *kept, *kept[-1:] * cut]) * math.sqrt(len(logarithms)) / len(kept)
        margin = float(stdtrit(len(kept) - 1, (1 + _CONFIDENCE) / 2)) * spread
    verdict: Literal["slower", "faster", "same", "unclear"] = "same"
    if abs(centre) > least:
        verdict = "unclear" if abs(centre) <= margin else "slower" if centre > 0 else "faster"
    is_clear = abs(centre) + margin < 2 * least if verdict == "same" else abs(centre) - margin > least / 2
    low, high = (math.exp(centre + sign * min(margin, 50)) for sign in (-1, 1))
    return Paired(verdict, math.exp(centre), low, high, len(ratios) >= LEAST_PAIRS and is_clear)
