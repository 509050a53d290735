"""The one rule that judges a case's newest times against its history: usable runs, baseline, limit, decision."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from gpubench.analysis.verdict import WIDEST, Evidence, verdict
from gpubench.units import counted

Verdict = Literal["regression", "improvement", "same", "inconclusive"]

THRESHOLD = 0.06
LEAST_HISTORY = 5
MOST_NEEDED = 5  # measurements that must agree, however unsteady the machine is
_WINDOW = 60  # runs from which noise and spikes are counted
_PRESENT = 20  # runs that give the present level
_SUSTAINED = 10  # runs that make a level the one to keep
_CHANCE = 0.03  # at most, that noise makes a measurement suspect. Two in a row then have about one chance in 1,000
_OUTLYING = 4  # medians; of the differences between runs, normal noise puts under 1% beyond this
_EFFICIENCY = 0.7  # the noise is known about as well as a standard deviation of this share of the runs
# Where spikes are likelier than this to come twice in a row, two measurements prove nothing.
_DOUBLE_SPIKE = 0.05
_WIDESPREAD = 1 / 3  # of the cases. Spikes in fewer are those cases' own, and not the machine's
# A run this much slower than the baseline is a large spike or a regression, and no part of the noise.
_LARGE = math.log(1.4)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    baseline_ms: float | None = None
    ratio: float | None = None  # the newest time over the baseline
    limit: float | None = None  # the ratio beyond which a time is suspect
    suspect: bool = False  # slower, and waiting for more measurements
    spike_share: float = 0.0  # of the history's runs, those that were far beyond the limit and soon came back
    is_blind: bool = False  # the history is so noisy that a large slowdown would be within the limit


@dataclass(frozen=True)
class _Usual:
    """What a case's history leads us to expect. The first three are logarithms."""

    level: float
    margin: float  # how far noise reaches from the level
    limit: float  # the least change from the level that counts
    spike_share: float
    large_spike_share: float

    def evidence(self, change: float, disturbed: bool = False) -> Evidence:
        return Evidence(math.exp(change), self.margin, disturbed)

    @property
    def threshold(self) -> float:
        return math.expm1(self.limit)


def judge(
    history: Iterable[float | None],
    recent: Iterable[float] | float,
    *,
    threshold: float = THRESHOLD,
    cases: int = 1,
    since: int = 0,
    disturbed: Sequence[bool] = (),
    floor_ms: float = 0.0,
    spike_share: float = 0.0,
) -> Judgement:
    """Judges the last of `recent` against `history`, both medians from the oldest on.

    `threshold` is the least change that counts, and `floor_ms` the least in milliseconds. `cases` is the number being
    judged together, and `spike_share` their `machine_spike_share`. The baseline comes from run `since` on. `disturbed`
    says of each time, the history's and then the recent, whether it was shared, throttled or wildly spread.
    """
    earlier, newest = list(history), list(recent) if isinstance(recent, Iterable) else [recent]
    times = np.array([*earlier, *newest], float)
    is_flagged, has_time = np.resize(np.array(disturbed, bool), len(times)), np.isfinite(times) & (times > 0)
    numbers, logarithms, is_flagged = np.flatnonzero(has_time), np.log(times[has_time]), is_flagged[has_time]
    is_old = numbers < len(earlier)
    if is_old.all():
        return Judgement("inconclusive", "there is no new time to judge")
    # Where most runs are flagged, as on a card that always runs at its power cap, the flags say nothing.
    is_flagged &= (is_old & ~is_flagged).sum() >= max(LEAST_HISTORY, is_old.sum() / 2)
    usable = is_old & ~is_flagged
    if usable.sum() < LEAST_HISTORY:
        runs = counted(usable.sum(), "earlier run")
        return Judgement("inconclusive", f"too little history: {runs}, and it takes {LEAST_HISTORY}")

    current = logarithms[usable & (numbers >= since)]
    current = current if len(current) else logarithms[is_old][-1:]
    usual = _usual(logarithms[usable][-_WINDOW:], current, threshold, floor_ms, cases)
    changes = logarithms - usual.level
    # The decision counts slow measurements and never looks at how slow, so a larger slowdown fails no later.
    least = np.minimum.accumulate(changes[::-1])  # of the last one, the last two, and so on
    if lasted := bisect(least, False, key=lambda change: verdict(usual.evidence(change), usual.threshold) != "slower"):
        is_spiky = max(usual.spike_share**2, cases * spike_share**2) > _DOUBLE_SPIKE
        found = _slower(is_flagged[-lasted:], is_spiky)
    else:
        found = _not_slower(changes[~is_old], bool(is_flagged[-1]), usual)
    return replace(
        found,
        baseline_ms=math.exp(usual.level),
        ratio=math.exp(changes[-1]),
        limit=math.exp(usual.limit),
        spike_share=usual.large_spike_share,
    )


def machine_spike_share(shares: Iterable[float], runs: int) -> float:
    """From each case's `Judgement.spike_share`. What has disturbed many of a machine's cases may disturb any.

    In a short history, of few `runs`, the machine's spikes have had time to reach fewer cases.
    """
    each = np.array(list(shares) or [0.0])
    return float(each.mean()) if (each > 0).mean() >= _WIDESPREAD * min(runs / _PRESENT, 1) else 0.0


def _slower(is_flagged: np.ndarray, is_spiky: bool) -> Judgement:
    """From the flag of each measurement since the case was last within its limit."""
    lasted = len(is_flagged)
    slower = "slower in " + {1: "one measurement", 2: "two measurements"}.get(lasted, f"{lasted} measurements")
    if lasted >= MOST_NEEDED or (not is_spiky and (~is_flagged).sum() >= 2):
        return Judgement("regression", slower)
    if is_flagged.any():
        wait = f"but it was shared, throttled or noisy; it fails after {MOST_NEEDED} at the latest"
    elif is_spiky:
        wait = f"but this machine has had spikes before; it fails after {MOST_NEEDED}, or with --confirm"
    else:
        wait = "and fails if a second agrees"
    return Judgement("inconclusive", f"{slower}, {wait}", suspect=True)


def _not_slower(changes: np.ndarray, is_flagged: bool, usual: _Usual) -> Judgement:
    """From the new measurements. If there are several, the last two must agree on an improvement."""
    is_improved = (changes[-2:] < -usual.limit).all()
    evidence = usual.evidence(changes[-1] if is_improved else max(changes[-1], 0), is_flagged)
    found = verdict(evidence, usual.threshold)
    if found == "faster":
        return Judgement("improvement", "faster")
    if found == "same":
        return Judgement("same", "within the limit")
    if evidence.is_blind:
        reason = f"its history is too noisy to judge by: the limit is {usual.threshold:+.0%}"
        return Judgement("inconclusive", reason, is_blind=True)
    return Judgement("inconclusive", "not slower, but it was shared, throttled or noisy")


def _usual(window: np.ndarray, current: np.ndarray, threshold: float, floor_ms: float, cases: int) -> _Usual:
    """From the logarithms of the latest usable runs, and of all since the case was last accepted."""
    width = min(len(current), max(LEAST_HISTORY, min(len(current) // 2, _SUSTAINED)))
    levels = np.median(sliding_window_view(current, width), axis=1)
    noise = _noise(window[window < levels.min() + _LARGE])
    # The best sustained level cannot rise, so an old regression keeps failing and a drift adds up.
    level = min(float(np.median(current[-_PRESENT:])), float(levels.min()) + _luck(levels, width, noise))
    margin = _deviations(len(window), cases) * noise
    limit = min(max(math.log1p(threshold), margin, math.log1p(floor_ms / math.exp(level))), WIDEST)
    spikes, large_spikes = (_spike_share(window - level > least) for least in (limit, max(limit, _LARGE)))
    return _Usual(level, margin, limit, spikes, large_spikes)


def _noise(logarithms: np.ndarray) -> float:
    """A standard deviation from the differences between nearby runs, without those that spikes and jumps make."""
    differences = np.abs(np.concatenate([logarithms[lag:] - logarithms[:-lag] for lag in (1, 2, 3)]))
    if not len(differences):
        return 0.0
    ordinary = differences[differences <= _OUTLYING * np.median(differences)]
    return float(ordinary.mean()) * math.sqrt(math.pi) / 2


def _deviations(runs: int, cases: int) -> float:
    """A prediction interval: how far above the median of this many runs one more may lie, in units of their noise.

    However many cases there are, noise is to make no more than one of them suspect in a night.
    """
    quantile = -float(scipy.special.stdtrit(_EFFICIENCY * (runs - 1), min(_CHANCE, 1 / cases)))
    return quantile * math.sqrt(1 + math.pi / 2 / runs)


def _luck(levels: np.ndarray, width: int, noise: float) -> float:
    """How far the least of these medians of `width` runs is expected to lie below the truth, by chance alone.

    The least of n normal draws is about sqrt(2 ln n) errors low. Levels that are plainly slower had no chance of
    being the least, so the nights of a regression add nothing.
    """
    draws = ((levels <= levels.min() + 2 * noise).sum() + width - 1) / width
    return noise * math.sqrt(math.pi / 2 / width) * math.sqrt(2 * math.log(draws))


def _spike_share(is_slow: np.ndarray) -> float:
    """Slow runs in stretches that ended by themselves before they could have been called lasting."""
    edges = np.flatnonzero(np.diff(is_slow, prepend=False))
    lengths = edges[1::2] - edges[::2][: len(edges) // 2]
    return float(lengths[lengths < MOST_NEEDED].sum()) / len(is_slow)
