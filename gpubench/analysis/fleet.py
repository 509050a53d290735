"""Many devices at once: how each kind of device does, and which of a kind stand out."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpubench.analysis.choice import About, chosen
from gpubench.analysis.sides import POOLED_RUNS, current_rows, grouped, pooled_times
from gpubench.results import FAILED
from gpubench.results.table import Key, Row, RunFacts, runs_in
from gpubench.results.weights import JOINT
from gpubench.suite import Selection

LEAST_OUTLIER = 0.05
_DEVIATIONS = 3.5  # Iglewicz and Hoaglin's limit for a score that is scaled by the median deviation
# How far from its kind's median a card's clock, temperature or power has to be to explain its time.
_LOW_CLOCK, _HOTTER_C, _LOW_POWER = 0.97, 10, 0.96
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

    @cached_property
    def fastest(self) -> dict[str, Row]:
        """The fastest row for each work. A joint backward pass is used only where there is no other."""
        timed = (row for row in self.rows if row.key in self.medians)
        in_order = sorted(timed, key=lambda row: (JOINT in row.flags, self.medians[row.key]), reverse=True)
        return {row.key.work: row for row in in_order}

    def total(self, weights: dict[str, int], amount: Callable[[Row], float | None]) -> float:
        """Sums `amount` over the weighted work, each at its fastest backend. NaN if the card lacks any of it."""
        amounts = (amount(self.fastest[work]) if work in self.fastest else None for work in weights)
        return (
            sum(
                math.nan if one is None else one * weight for one, weight in zip(amounts, weights.values(), strict=True)
            )
            or math.nan
        )

    def step_ms(self, weights: dict[str, int]) -> float:
        return self.total(weights, lambda row: self.medians[row.key])

    @cached_property
    def readings(self) -> dict[str, float]:
        """Its median clock, temperature and power while it was timed, of those that were read."""
        seen = [
            one.conditions
            for rows in self.runs[-POOLED_RUNS:]
            for row in rows
            if (one := row.details) and one.conditions
        ]
        names = "clock_mhz", "temperature_c", "power_w"
        values = {name: [value for one in seen if (value := getattr(one, name)) is not None] for name in names}
        return {name: statistics.median(each) for name, each in values.items() if each}


@dataclass(frozen=True)
class Standing:
    """One device among those of its name and size."""

    name: str
    device: str
    card: CardRuns
    relative: float  # its times over its kind's medians, as a geometric mean
    worst: tuple[Key, float] | None  # the case where that ratio is highest
    verdict: str  # slow, fast, slow in part, typical, alone or unmatched
    causes: tuple[str, ...] = ()  # of its being slow

    @property
    def troubles(self) -> list[str]:
        card = self.card
        return [f"{card.failed} failed cases"] * bool(card.failed) + ["incomplete"] * (not card.latest.complete)


@dataclass(frozen=True)
class DeviceModel:
    device: str
    members: list[Standing]

    @cached_property
    def usual_work(self) -> dict[str, Row]:
        """What most of its devices have timed, with a row of each."""
        counts = Counter(work for one in self.members for work in one.card.fastest)
        rows = {work: row for one in self.members for work, row in one.card.fastest.items()}
        return {work: rows[work] for work, count in counts.items() if 2 * count > len(self.members)}


def _about(row: Row) -> About:
    facts = row.key.columns
    return About(row.layer, facts["pass"], facts["dtype"], row.key.work)


def cards_of(tables: Sequence[pd.DataFrame], selection: Selection | None = None) -> dict[str, CardRuns]:
    """Groups the tables' runs by device. A lone table is split by card, and several by device name and label."""

    def is_timed(rows: list[Row]) -> bool:
        return any(not math.isnan(row.median_ms) or row.status in FAILED for row in rows)

    runs = [(number, rows) for number, table in enumerate(tables) for rows in runs_in(table)]
    sources: list[list[list[Row]]] = [[] for _ in tables]
    for (number, _), rows in zip(
        runs, chosen([rows for _, rows in runs], _about, selection or Selection()), strict=True
    ):
        sources[number] += [rows] * is_timed(rows)
    sides = grouped(sources, lambda rows: (rows[0].run.card, rows[0].run.origin, rows[0].run), len(tables) == 1)
    return {name: CardRuns(runs) for name, runs in sides.items()}


def _limit(scores: np.ndarray, threshold: float) -> float:
    """The log ratio that makes a device an outlier: the threshold, or with five or more their scatter if larger."""
    scatter = 1.4826 * float(np.median(np.abs(scores - np.median(scores)))) if len(scores) >= 5 else 0.0
    return max(math.log1p(max(threshold, LEAST_OUTLIER)), _DEVIATIONS * scatter)


def _causes(card: CardRuns, cards: dict[str, CardRuns]) -> tuple[str, ...]:
    """The readings in which it differs from the others of its kind."""
    causes = []
    for name, is_odd, text in (
        ("clock_mhz", lambda own, usual: own < _LOW_CLOCK * usual, "low clock ({:.0f} MHz against {:.0f})"),
        ("temperature_c", lambda own, usual: own >= usual + _HOTTER_C, "hot ({:.0f} C against {:.0f})"),
        ("power_w", lambda own, usual: own < _LOW_POWER * usual, "low power ({:.0f} W against {:.0f})"),
    ):
        others = [one.readings[name] for one in cards.values() if one is not card and name in one.readings]
        if name in card.readings and others and is_odd(card.readings[name], statistics.median(others)):
            causes.append(text.format(card.readings[name], statistics.median(others)))
    return tuple(causes)


def _standings(device: str, cards: dict[str, CardRuns], threshold: float) -> list[Standing]:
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
        causes = _causes(card, cards) if verdict.startswith("slow") else ()
        standings.append(Standing(name, device, card, math.exp(score), worst, verdict, causes))
    return standings


def survey(cards: dict[str, CardRuns], threshold: float) -> list[DeviceModel]:
    by_device: dict[str, dict[str, CardRuns]] = defaultdict(dict)
    sizes = Counter(
        name for name, _ in {(card.latest.device.name, card.latest.device.units) for card in cards.values()}
    )
    for name, card in cards.items():
        info = card.latest.device
        size = f", {info.units} {'SMs' if info.kind == 'cuda' else 'threads'}"
        # One model of CPU may be in machines of two sizes.
        by_device[info.name + size * (sizes[info.name] > 1)][name] = card
    return [DeviceModel(device, _standings(device, own, threshold)) for device, own in by_device.items()]
