"""Chooses between a comparison case by case and a summary of many devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpubench.analysis.comparison import THRESHOLD, compare_sides
from gpubench.analysis.fleet import CardRuns, DeviceModel, cards_of, survey
from gpubench.analysis.health import is_health
from gpubench.analysis.ranking import rankings
from gpubench.analysis.sides import Side, load_sides
from gpubench.analysis.worth import prices_of
from gpubench.report import Page
from gpubench.report.compare import comparison_page
from gpubench.report.fleet import fleet_page, outlier_blocks
from gpubench.report.health import health_page
from gpubench.report.page import Cell
from gpubench.report.sweeps import sweeps_by_device
from gpubench.report.wording import imported_note, peak_warnings
from gpubench.results import Run, read_run
from gpubench.results.table import read_table, rows_of
from gpubench.suite import Selection

MOST_IN_FULL = 6


@dataclass(frozen=True)
class Question:
    best: bool = False
    threshold: float = THRESHOLD
    by_case: bool = False  # however many devices there are
    selection: Selection = field(default_factory=Selection)
    prices: Sequence[str] = ()


def _by_case(sides: list[Side], cards: dict[str, CardRuns], question: Question) -> Page:
    prices = prices_of(question.prices, {side.name: side.latest.device.name for side in sides})
    page = comparison_page(compare_sides(sides, question.best, question.threshold, question.selection), prices)
    page.blocks += outlier_blocks(survey(cards, question.threshold))
    return page


def _summary(kinds: list[DeviceModel], samples: list[Run], question: Question, first_is_base: bool) -> Page:
    """The summary page of many devices. `samples` has one run of each kind, for the cautions and the curves."""
    prices = prices_of(
        question.prices, {one.name: one.card.latest.device.name for kind in kinds for one in kind.members}
    )
    cautions: list[Cell] = [imported_note(samples)] if any(run.imported for run in samples) else []
    cautions += [warning for run in samples for warning in peak_warnings(run)]
    is_whole = question.selection == Selection()
    sweeps = sweeps_by_device({run.device.name: run for run in samples}) if samples and is_whole else []
    return fleet_page(kinds, rankings(kinds, prices, first_is_base), cautions, sweeps)


def page_of(runs: dict[str, Run], full: bool = False) -> Page:
    """The page for a fleet's runs by member: their health, a comparison by case, or a summary."""
    cards = {name: CardRuns([rows_of(run, in_detail=True)]) for name, run in runs.items()}
    if all(map(is_health, runs.values())):
        page = health_page(runs, full)
        page.blocks += outlier_blocks(survey(cards, THRESHOLD))
        return page
    if len(runs) <= MOST_IN_FULL or full:
        return _by_case([Side(name, [run]) for name, run in runs.items()], cards, Question())
    kinds = survey(cards, THRESHOLD)
    return _summary(kinds, [runs[kind.members[0].name] for kind in kinds], Question(), first_is_base=False)


def page_of_files(sources: list[Path], question: Question, warn: Callable[[str], None]) -> Page:
    remarks: list[str] = []
    cards = cards_of([read_table(source, remarks.append, in_detail=True) for source in sources], question.selection)
    if question.by_case or len(cards) <= MOST_IN_FULL:
        return _by_case(load_sides(sources, warn), cards, question)
    for remark in remarks:
        warn(remark)
    kinds = survey(cards, question.threshold)
    samples = [read_run(path) for kind in kinds if (path := kind.members[0].card.latest.path)]
    return _summary(kinds, samples, question, first_is_base=len(sources) > 1)
