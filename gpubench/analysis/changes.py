"""Finds where a series of times moved to a new level and stayed there."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LEAST_CHANGE = 0.03
_LEAST_RUNS = 2  # at a level
_NEAR = 6  # runs on either side in the local test, which finds a short episode inside a long history
_DEVIATIONS = 6.0  # standard errors that make a step real; so many, since every run is tried as its place
_SHARE, _ITS_QUANTILE = 0.6, 0.8416  # that share of normal draws is within so many standard deviations of their mean


def _run_to_run_noise(logarithms: np.ndarray) -> float:
    """A standard deviation from the steps between neighbouring runs, which neither a jump nor a drift inflates."""
    return float(np.quantile(np.abs(np.diff(logarithms)), _SHARE)) / (_ITS_QUANTILE * math.sqrt(2))


def _best_split(values: np.ndarray) -> tuple[int, float]:
    """The likeliest step, and its size in standard errors of unit noise."""
    count, sums = len(values), np.concatenate([[0], np.cumsum(values - values.mean())])
    at = np.arange(_LEAST_RUNS, count - _LEAST_RUNS + 1)
    scores = []
    for reach in (count, _NEAR):
        first, end = np.maximum(at - reach, 0), np.minimum(at + reach, count)
        step = (sums[end] - sums[at]) / (end - at) - (sums[at] - sums[first]) / (at - first)
        scores.append(np.abs(step) / np.sqrt(1 / (at - first) + 1 / (end - at)))
    best = np.maximum(*scores)
    return int(at[best.argmax()]), float(best.max())


def change_points(times: Sequence[float] | np.ndarray, least_change: float = LEAST_CHANGE) -> list[int]:
    """The index of the first run at each new level. One odd run is no change."""
    logarithms, least = np.log(np.asarray(times, float)), math.log1p(least_change)
    if len(logarithms) < 3 * _LEAST_RUNS:
        return []
    noise = max(_run_to_run_noise(logarithms), least / 10)
    smooth = np.median(sliding_window_view(np.pad(logarithms, 1, "reflect"), 3), axis=1)
    cuts, pending = [0, len(smooth)], [(0, len(smooth))]
    while pending:
        first, end = pending.pop()
        if end - first >= 2 * _LEAST_RUNS:
            at, score = _best_split(smooth[first:end])
            if score > _DEVIATIONS * noise:
                cuts.append(first + at)
                pending += [(first, first + at), (first + at, end)]
    cuts.sort()
    # Splitting also finds steps too small to matter, and halves of a step. Merge the weakest until all are real.
    levels = [float(np.median(logarithms[first:end])) for first, end in pairwise(cuts)]
    while len(levels) > 1:
        lengths = np.diff(cuts)
        needed = np.maximum(least, _DEVIATIONS * noise * np.sqrt(1 / lengths[:-1] + 1 / lengths[1:]))
        strengths = np.abs(np.diff(levels)) / needed
        weakest = int(strengths.argmin())
        if strengths[weakest] >= 1:
            break
        del cuts[weakest + 1]
        levels[weakest : weakest + 2] = [float(np.median(logarithms[cuts[weakest] : cuts[weakest + 1]]))]
    return cuts[1:-1]
