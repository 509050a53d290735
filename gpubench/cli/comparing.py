"""Chooses between a comparison case by case and a summary of many devices."""

from collections.abc import Callable
from pathlib import Path

from gpubench.analysis.comparison import THRESHOLD, compare_sides
from gpubench.analysis.fleet import CardRuns, cards_of, survey
from gpubench.analysis.sides import Side, load_sides
from gpubench.report import Page
from gpubench.report.compare import comparison_page
from gpubench.report.fleet import fleet_page, outlier_blocks
from gpubench.results import Run
from gpubench.results.table import read_table, rows_of

MOST_IN_FULL = 6


def _in_full(sides: list[Side], cards: dict[str, CardRuns], best: bool, threshold: float) -> Page:
    page = comparison_page(compare_sides(sides, best, threshold))
    page.blocks += outlier_blocks(survey(cards, threshold))
    return page


def page_of(runs: dict[str, Run]) -> Page:
    """Of a fleet's runs, by their members' names."""
    cards = {name: CardRuns([rows_of(run)]) for name, run in runs.items()}
    if len(runs) > MOST_IN_FULL:
        return fleet_page(survey(cards, THRESHOLD))
    return _in_full([Side(name, [run]) for name, run in runs.items()], cards, False, THRESHOLD)


def page_of_files(sources: list[Path], best: bool, threshold: float, full: bool, warn: Callable[[str], None]) -> Page:
    remarks: list[str] = []
    cards = cards_of([read_table(source, remarks.append) for source in sources])
    if full or len(cards) <= MOST_IN_FULL:
        return _in_full(load_sides(sources, warn), cards, best, threshold)
    for remark in remarks:
        warn(remark)
    return fleet_page(survey(cards, threshold))
