"""The one rule that judges a case's newest times against its history: usable runs, baseline, limit, decision."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri, stdtrit

from gpubench.analysis.verdict import Evidence, verdict
from gpubench.units import counted

Verdict = Literal["regression", "improvement", "same", "inconclusive"]

THRESHOLD = 0.06
LEAST_HISTORY = 5
MOST_NEEDED = 5  # measurements that must agree, however unsteady the machine is
_WINDOW = 60  # runs from which noise and spikes are counted
_PRESENT = 20  # runs that give the present level
_SUSTAINED = 10  # runs that make a level the one to keep
_CHANCE = 0.025  # that noise makes one measurement of a lone case suspect
# Where spikes are likelier than this to come twice in a row, two measurements prove nothing.
_DOUBLE_SPIKE = 0.05
# A run this much slower than the baseline is a spike or a regression, and no part of the noise.
_SPIKE = 1.4


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    baseline_ms: float | None = None
    ratio: float | None = None  # the newest time over the baseline
    limit: float | None = None  # the ratio beyond which a time is suspect
    suspect: bool = False  # slower, and waiting for more measurements
    spike_share: float = 0.0  # of the history's runs, those that were beyond the limit and soon came back
    is_blind: bool = False  # the history is so noisy that a large slowdown would be within the limit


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
    judged together, and `spike_share` their mean share of spikes. The baseline comes from run `since` on. `disturbed`
    says of each time, the history's and then the recent, whether it was shared, throttled or wildly spread.
    """
    earlier, newest = list(history), list(recent) if isinstance(recent, Iterable) else [recent]
    times = np.array([*earlier, *newest], float)
    has_time, is_new = np.isfinite(times) & (times > 0), np.arange(len(times)) >= len(earlier)
    logarithms, is_flagged = np.log(np.where(has_time, times, 1)), np.resize(np.array(disturbed, bool), len(times))
    if not (has_time & is_new).any():
        return Judgement("inconclusive", "there is no new time to judge")

    # Usable runs. Where most are flagged, as on a card that always runs at its power cap, the flags say nothing.
    usable = has_time & ~is_new
    is_flagged &= (usable & ~is_flagged).sum() >= max(LEAST_HISTORY, usable.sum() / 2)
    usable &= ~is_flagged
    if usable.sum() < LEAST_HISTORY:
        return Judgement(
            "inconclusive", f"too little history: {counted(usable.sum(), 'earlier run')}, and it takes {LEAST_HISTORY}"
        )

    current = logarithms[since : len(earlier)][usable[since : len(earlier)]]
    window = logarithms[usable][-_WINDOW:]
    current = current if len(current) else logarithms[has_time & ~is_new][-1:]
    best = _best_level(current)
    noise = _noise(window[window < best + math.log(_SPIKE)])
    # The best of many levels is a lucky one, by about half the noise.
    level = min(float(np.median(current[-_PRESENT:])), best + noise / 2)
    changes, past = logarithms - level, window - level
    # Two measurements must agree, so the chance for each need fall only with the root of the number of cases.
    deviations = -float(stdtrit(len(past) - 1, _CHANCE / math.sqrt(cases)))
    margin = deviations * noise
    limit = max(math.log1p(threshold), margin, math.log1p(floor_ms / math.exp(level)))

    # The decision counts slow measurements and never looks at how slow, so a larger slowdown fails no later.
    own_share = _spike_share(past > limit)
    latest, least = changes[has_time][-1], math.expm1(min(limit, 50))
    verdicts = (verdict(Evidence(math.exp(change), margin), least) for change in changes[has_time][::-1])
    lasted = sum(1 for _ in takewhile(lambda one: one == "slower", verdicts))
    needed = MOST_NEEDED if max(own_share**2, cases * spike_share**2) > _DOUBLE_SPIKE else 2
    figures = math.exp(level), math.exp(latest), math.exp(min(limit, 50))
    if lasted:
        steady = int((~is_flagged[has_time][-lasted:]).sum())
        if steady >= needed or lasted >= MOST_NEEDED:
            return Judgement("regression", f"slower in {_count(lasted)}", *figures, spike_share=own_share)
        if steady < lasted:
            wait = f"but it was shared, throttled or noisy; it fails after {MOST_NEEDED} at the latest"
        elif needed > 2:
            wait = f"but this machine has had spikes before; it fails after {needed}, or with --confirm"
        else:
            wait = "and fails if a second agrees"
        return Judgement("inconclusive", f"slower in {_count(lasted)}, {wait}", *figures, True, own_share)
    is_improved = (changes[has_time & is_new][-2:] < -limit).all()
    evidence = Evidence(math.exp(latest if is_improved else max(latest, 0)), margin, bool(is_flagged[has_time][-1]))
    if (found := verdict(evidence, least)) != "unclear":
        words: tuple[Verdict, str] = ("improvement", "faster") if found == "faster" else ("same", "within the limit")
        return Judgement(*words, *figures, spike_share=own_share)
    why = f"its history is too noisy to judge by: the limit is {least:+.0%}"
    why = why if evidence.is_blind else "not slower, but it was shared, throttled or noisy"
    return Judgement("inconclusive", why, *figures, spike_share=own_share, is_blind=evidence.is_blind)


def _best_level(logarithms: np.ndarray) -> float:
    """The best level that was sustained. It cannot rise, so an old regression keeps failing and a drift adds up."""
    width = min(len(logarithms), max(LEAST_HISTORY, min(len(logarithms) // 2, _SUSTAINED)))
    return float(np.median(sliding_window_view(logarithms, width), axis=1).min())


def _noise(logarithms: np.ndarray) -> float:
    """A standard deviation from the median difference between nearby runs, which spikes and jumps hardly inflate."""
    differences = np.abs(np.concatenate([logarithms[lag:] - logarithms[:-lag] for lag in (1, 2, 3)]))
    return float(np.median(differences) / (math.sqrt(2) * ndtri(0.75))) if len(differences) else 0.0


def _spike_share(is_slow: np.ndarray) -> float:
    """Slow runs in stretches that ended by themselves before they could have been called lasting."""
    edges = np.flatnonzero(np.diff(is_slow, prepend=False))
    lengths = edges[1::2] - edges[::2][: len(edges) // 2]
    return float(lengths[lengths < MOST_NEEDED].sum()) / len(is_slow)


def _count(measurements: int) -> str:
    return {1: "one measurement", 2: "two measurements"}.get(measurements, f"{measurements} measurements")
