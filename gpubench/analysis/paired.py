"""The evidence on two kernels that were timed in turn: one ratio for each pair of fresh workers."""

import math
import statistics
from collections.abc import Sequence

import scipy

from gpubench.analysis.verdict import Evidence, verdict

THRESHOLD = 0.05
LEAST_PAIRS, MOST_PAIRS = 4, 12
# The interval is looked at after every pair, which would make 95% too easy to meet by chance.
_CONFIDENCE = 0.99


def paired(ratios: Sequence[float]) -> Evidence:
    """By Yuen's trimmed mean, since a disturbance that hits one side of one pair must not hide a difference."""
    logarithms, cut = sorted(map(math.log, ratios)), len(ratios) // 5
    kept, margin = logarithms[cut : len(logarithms) - cut], math.inf
    if len(kept) > 1:
        spread = statistics.stdev([*kept[:1] * cut, *kept, *kept[-1:] * cut]) * math.sqrt(len(logarithms)) / len(kept)
        margin = float(scipy.special.stdtrit(len(kept) - 1, (1 + _CONFIDENCE) / 2)) * spread
    return Evidence(math.exp(statistics.mean(kept)), margin)


def is_settled(ratios: Sequence[float], threshold: float) -> bool:
    """Whether more pairs are unlikely to change the verdict, or there have been enough."""
    if not LEAST_PAIRS <= len(ratios) < MOST_PAIRS:
        return len(ratios) >= MOST_PAIRS
    evidence, least = paired(ratios), math.log1p(threshold)
    size, margin = abs(math.log(evidence.ratio)), evidence.margin
    return size + margin < 2 * least if verdict(evidence, threshold) == "same" else size - margin > least / 2
