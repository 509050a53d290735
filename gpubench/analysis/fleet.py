"""Many devices at once: how each kind of device does, and which of a kind stand out."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpubench.analysis.sides import current_rows, grouped, pooled_times
from gpubench.results import FAILED
from gpubench.results.table import Key, Row, RunFacts, runs_in
from gpubench.results.weights import JOINT

LEAST_OUTLIER = 0.05
_DEVIATIONS = 4.0
_TROUBLE = ("throttled", "shared", "noisy")


@dataclass(frozen=True)
class CardRuns:
    """One device's runs, each as its rows, from the oldest on."""

    runs: list[list[Row]]

    @property
    def latest(self) -> RunFacts:
        return self.runs[-1][0].run

    @property
    def failed(self) -> int:
        return sum(row.status in FAILED for row in self.runs[-1])

    @property
    def conditions(self) -> list[str]:
        return [flag for flag in _TROUBLE if any(flag in row.flags for row in self.runs[-1])]

    @cached_property
    def rows(self) -> list[Row]:
        return current_rows(self.runs)

    @cached_property
    def medians(self) -> dict[Key, float]:
        times = pooled_times(self.runs)
        return {row.key: statistics.median(times[row.key]) for row in self.rows if row.key in times}

    def step_ms(self, common: set[str]) -> float:
        """The sum of that work, each at its fastest backend."""
        fastest = _fastest(self.medians, {row.key for row in self.rows if JOINT in row.flags})
        if not common or not common <= fastest.keys():
            return math.nan
        chosen = {fastest[work] for work in common}
        return sum(self.medians[row.key] * row.weight for row in self.rows if row.key in chosen)


@dataclass(frozen=True)
class Standing:
    """One device among those of its name and size."""

    name: str
    device: str
    card: CardRuns
    step_ms: float  # of the work that every kind of device has
    relative: float  # its times over its kind's medians, as a geometric mean
    worst: tuple[Key, float] | None  # the case where that ratio is highest
    verdict: str  # slow, fast, slow in part, typical, alone or unmatched

    @property
    def troubles(self) -> list[str]:
        card = self.card
        return [f"{card.failed} failed cases"] * bool(card.failed) + ["incomplete"] * (not card.latest.complete)


@dataclass(frozen=True)
class Kind:
    device: str
    members: list[Standing]
    speedup: float  # over the first kind, on the work that both have, each at its fastest backend
    shared: int


def cards_of(tables: Sequence[pd.DataFrame]) -> dict[str, CardRuns]:
    """A lone folder is a fleet, with a side for each card."""

    def is_timed(rows: list[Row]) -> bool:
        return any(not math.isnan(row.median_ms) or row.status in FAILED for row in rows)

    sources = [list(filter(is_timed, runs_in(table))) for table in tables]
    sides = grouped(sources, lambda rows: (rows[0].run.card, rows[0].run.origin, rows[0].run), len(tables) == 1)
    return {name: CardRuns(runs) for name, runs in sides.items()}


def _limit(scores: np.ndarray, threshold: float) -> float:
    """Beyond both the least size and the scatter among the devices. Under five, there is no telling the scatter."""
    scatter = 1.4826 * float(np.median(np.abs(scores - np.median(scores)))) if len(scores) >= 5 else 0.0
    return max(math.log1p(max(threshold, LEAST_OUTLIER)), _DEVIATIONS * scatter)


def _standings(
    device: str, cards: dict[str, CardRuns], threshold: float, common: set[str]
) -> tuple[list[Standing], dict[Key, float]]:
    medians = [card.medians for card in cards.values()]
    keys = [key for key, count in Counter(key for each in medians for key in each).items() if 2 * count > len(medians)]
    logs = np.log([[each.get(key, math.nan) for key in keys] for each in medians])
    # Of two devices, the faster is taken as the sound one.
    typical = np.nanmin(logs, 0) if len(cards) == 2 else np.nanmedian(logs, 0)
    excess, has_cases = logs - typical, ~np.isnan(logs).all(1)
    scores, parts = np.full((2, len(cards)), math.nan)
    if keys:
        scores[has_cases] = np.nanmean(excess[has_cases], 1)
        scores -= np.nanmin(scores) if len(cards) == 2 else 0
        parts[has_cases] = np.nanquantile(excess[has_cases], 0.85, axis=1)
    limit = _limit(scores[has_cases], threshold)
    # Slow memory shows in only some of the cases.
    part_limit = float(np.median(parts[has_cases])) + 2 * _limit(parts[has_cases], threshold) if keys else 0.0
    standings = []
    for (name, card), score, part, row in zip(cards.items(), scores, parts, excess, strict=True):
        verdict = "slow" if score > limit else "fast" if score < -limit else "typical"
        verdict = "slow in part" if verdict == "typical" and part > part_limit and len(keys) >= 10 else verdict
        verdict = "alone" if len(cards) == 1 else "unmatched" if math.isnan(score) else verdict
        worst = None if math.isnan(score) else (keys[int(np.nanargmax(row))], math.exp(np.nanmax(row)))
        standings.append(Standing(name, device, card, card.step_ms(common), math.exp(score), worst, verdict))
    return standings, dict(zip(keys, np.exp(typical).tolist(), strict=True))


def _fastest(times: dict[Key, float], joint: Collection[Key] = ()) -> dict[str, Key]:
    """A joint backward pass is the time of two cases, so it stands in only where there is no other."""
    return {key.work: key for key in sorted(times, key=lambda key: (key in joint, times[key]), reverse=True)}


def _usual_work(cards: dict[str, CardRuns]) -> set[str]:
    counts = Counter(work for card in cards.values() for work in {key.work for key in card.medians})
    return {work for work, count in counts.items() if 2 * count > len(cards)}


def survey(cards: dict[str, CardRuns], threshold: float) -> list[Kind]:
    by_device: dict[str, dict[str, CardRuns]] = defaultdict(dict)
    sizes = Counter(
        name for name, _ in {(card.latest.device.name, card.latest.device.units) for card in cards.values()}
    )
    for name, card in cards.items():
        info = card.latest.device
        size = f", {info.units} {'SMs' if info.kind == 'cuda' else 'threads'}"
        # One model of CPU may be in machines of two sizes.
        by_device[info.name + size * (sizes[info.name] > 1)][name] = card
    kinds: list[Kind] = []
    common = set.intersection(*map(_usual_work, by_device.values())) if by_device else set()
    for device, own in by_device.items():
        standings, typical = _standings(device, own, threshold, common)
        best = {work: (typical[key], key.flush) for work, key in _fastest(typical).items()}
        kind = standings[0].card.latest.device.kind
        if not kinds:
            base, base_kind = best, kind
        # Flushed and warm times of two GPUs are never compared.
        shared = [work for work in best.keys() & base.keys() if kind != base_kind or best[work][1] == base[work][1]]
        speedup = statistics.geometric_mean(base[work][0] / best[work][0] for work in shared) if shared else math.nan
        kinds.append(Kind(device, standings, speedup, len(shared)))
    return kinds
