"""The sides of a comparison: a run, or the latest runs of one device pooled."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from scipy.special import stdtrit

from gpubench.results import CaseResult, Run
from gpubench.results.frames import roofline
from gpubench.results.store import Source, read_runs
from gpubench.results.table import Card, Key, Row, rows_of
from gpubench.samples import median_uncertainty

POOLED_RUNS = 10

Item = TypeVar("Item")


@dataclass(frozen=True)
class Reading:
    case: CaseResult  # from the latest run that has it
    weight: int  # how often it counts in the step
    median_ms: float | None = None
    uncertainty: float = math.nan  # half the 95% interval, as a share of the median
    roofline: float | None = None


@dataclass(frozen=True)
class Side:
    name: str
    runs: list[Run]  # oldest first

    @property
    def latest(self) -> Run:
        return self.runs[-1]

    def readings(self) -> list[Reading]:
        """A reading for each case that its suite still has."""
        runs = [rows_of(run) for run in self.runs]
        details = {
            id(row): (case, run)
            for run, rows in zip(self.runs, runs, strict=True)
            for case, row in zip(run.cases, rows, strict=False)  # the steps come last
        }
        times = pooled_times(runs)
        return [_reading(*details[id(row)], row.weight, times.get(row.key, [])) for row in current_rows(runs)]


def current_rows(runs: Sequence[list[Row]]) -> list[Row]:
    """The latest row of each case. A run of a whole suite ends the layers that have been renamed or removed."""
    suites: dict[str, dict[tuple[object, ...], Row]] = defaultdict(dict)
    for rows in filter(None, runs):
        run, layers = rows[0].run, {row.layer for row in rows}
        if run.has_every_layer:
            suites[run.suite] = {place: row for place, row in suites[run.suite].items() if row.layer in layers}
        suites[run.suite] |= {_place(row): row for row in rows if not row.key.is_step}
    return [row for cases in suites.values() for row in cases.values()]


def _place(row: Row) -> tuple[object, ...]:
    facts = row.key.columns
    return row.layer, facts["pass"], facts["dtype"], facts["batch"], row.key.backend, row.key.kernel


def pooled_times(runs: Sequence[list[Row]]) -> dict[Key, list[float]]:
    """Each case's times in the last runs that it passed in."""
    times: dict[Key, list[float]] = defaultdict(list)
    for rows in runs:
        for key, ms in {row.key: row.median_ms for row in rows if not math.isnan(row.median_ms)}.items():
            times[key].append(ms)
    return {key: series[-POOLED_RUNS:] for key, series in times.items()}


def _reading(case: CaseResult, run: Run, weight: int, medians: list[float]) -> Reading:
    if case.status != "ok" or not case.median_ms:
        return Reading(case, weight)
    ms, samples = statistics.median(medians), case.samples_ms
    if len(medians) >= 3:  # 1.25 turns a mean's standard error into a median's
        error = 1.25 * statistics.stdev(map(math.log, medians)) / math.sqrt(len(medians))
        uncertainty = float(stdtrit(len(medians) - 1, 0.975)) * error
    elif len(samples) < 2:
        uncertainty = math.nan
    else:
        within = median_uncertainty(samples) if len(samples) >= 6 else (max(samples) - min(samples)) / ms
        uncertainty = max(within, (max(medians) - min(medians)) / ms)
    least_ms, _ = roofline(case, run.ceilings)
    return Reading(case, weight, ms, uncertainty, least_ms and least_ms / ms)


def grouped(
    sources: list[list[Item]], about: Callable[[Item], tuple[Card, str, object]], by_card: bool = False
) -> dict[str, list[Item]]:
    """Makes sides of each source's runs, of which `about` gives the card, file's name and identity.

    A source has a side for each device name and label. Where that leaves nothing to compare, it has one for each card,
    or else for each run. Sides get the plainest names that tell them apart.
    """
    ways: list[Callable[[Item], object]] = [lambda run: about(run)[0].station, lambda run: about(run)[0], about]
    for way in ways[by_card:]:
        sides: dict[object, dict[object, Item]] = defaultdict(dict)
        for number, runs in enumerate(sources):
            for run in runs:
                sides[number, way(run)][about(run)[2]] = run
        if len(sides) > 1:
            break
    groups = [list(runs.values()) for runs in sides.values()]
    latest = [about(runs[-1]) for runs in groups]
    choices = [
        [str(card.station) for card, _, _ in latest],
        [card.host for card, _, _ in latest],
        [f"{card.host} {card.label}" for card, _, _ in latest],
        [origin for _, origin, _ in latest],
    ]
    counts = Counter(choices[0])
    numbered = [name if counts[name] == 1 else f"{name} #{index + 1}" for index, name in enumerate(choices[0])]
    return dict(
        zip(next((names for names in choices if len(set(names)) == len(groups)), numbered), groups, strict=True)
    )


def load_sides(sources: Sequence[Source], skipped: Callable[[str], object]) -> list[Side]:
    timed, origins = [], {}
    for source in sources:
        runs = sorted(read_runs([source], skipped), key=lambda run: run.started)
        timed.append([run for run in runs if not run.is_verify])
        if not timed[-1]:
            skipped(f"skipped {getattr(source, 'path', source)}: it is from gpubench verify, and has no times")
        for run in runs:
            origins[id(run)] = (
                run.id if isinstance(source, Run) else Path(source if len(sources) > 1 else str(run.path)).stem
            )
    sides = grouped(timed, lambda run: (Card.of(run), origins[id(run)], (run.id, run.started)))
    return [Side(name, runs) for name, runs in sides.items()]
