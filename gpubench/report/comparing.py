"""Chooses between a comparison case by case, a summary of many devices, and their health."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from gpubench.analysis.choice import chosen
from gpubench.analysis.comparison import THRESHOLD, TOO_FEW, needs_best
from gpubench.analysis.fleet import rankings, survey
from gpubench.analysis.health import is_health
from gpubench.analysis.precisions import aligned
from gpubench.analysis.sides import pooled, with_sides
from gpubench.analysis.worth import prices_of
from gpubench.errors import InputError
from gpubench.report.compare import comparison_page
from gpubench.report.fleet import fleet_page, outlier_blocks
from gpubench.report.health import health_page
from gpubench.report.page import Cell, Page
from gpubench.results import Run
from gpubench.results.table import read_table
from gpubench.suite import Selection

MOST_IN_FULL = 6


@dataclass(frozen=True)
class Question:
    best: bool = False
    threshold: float = THRESHOLD
    by_case: bool = False  # however many devices there are
    judges: bool = False  # whether any case is slower
    selection: Selection = field(default_factory=Selection)
    prices: Sequence[str] = ()


def page_of(runs: Mapping[str, Run], full: bool = False) -> Page:
    """The page for a fleet's runs by member."""
    table = read_table(*runs.values()).sort_values("source", kind="stable")
    sides = pooled(table.assign(side=table["source"].map(dict(enumerate(runs)))))
    if not is_health(table):
        return _page(sides, sides, Question(by_case=full), first_is_base=False)
    page = health_page(runs, full)
    page.blocks += outlier_blocks(survey(sides, THRESHOLD))
    return page


def page_of_table(table: pd.DataFrame, question: Question) -> Page:
    """A lone source's devices are its cards. Several sources' are their device names and labels."""
    if table["number"].nunique() < 2:
        raise InputError(TOO_FEW)
    is_lone = table["source"].nunique() == 1
    cards = sides = chosen(pooled(with_sides(table, by_card=is_lone)), question.selection)
    if is_lone and (question.by_case or cards["side"].nunique() <= MOST_IN_FULL):
        sides = chosen(pooled(with_sides(table)), question.selection)
    return _page(sides, cards, question, first_is_base=not is_lone)


def _page(sides: pd.DataFrame, cards: pd.DataFrame, question: Question, first_is_base: bool) -> Page:
    prices, found = prices_of(question.prices, sides), survey(cards, question.threshold)
    if not question.by_case and len(found) > MOST_IN_FULL:
        return fleet_page(cards, found, rankings(cards, found, prices, first_is_base))
    # Whether a case has become slower is asked only of the very same work.
    sides, precisions = (sides, {}) if question.judges else aligned(sides)
    best = question.best or bool(precisions) or needs_best(sides)
    page = comparison_page(sides, best, question.threshold, prices, question.judges)
    if precisions:
        each = ", ".join(f"{side} is in {precision}" for side, precision in precisions.items())
        page.blocks.insert(1, Cell(f"These are unlike precisions of one model, matched by shape: {each}.", "warn"))
        page.frame = page.frame.assign(**{f"{n}_precision": page.frame[n].map(precisions) for n in ("base", "other")})
    page.blocks += outlier_blocks(found)
    return page
