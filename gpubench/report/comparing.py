"""Chooses between a comparison case by case, a summary of many devices, and their health."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from gpubench.analysis.choice import chosen
from gpubench.analysis.comparison import THRESHOLD, TOO_FEW, needs_best
from gpubench.analysis.fleet import survey
from gpubench.analysis.health import is_health
from gpubench.analysis.precisions import aligned
from gpubench.analysis.sides import pooled, with_sides
from gpubench.analysis.worth import prices_of
from gpubench.errors import InputError, MachineError
from gpubench.report.compare import comparison_page
from gpubench.report.fleet import fleet_page, outlier_blocks
from gpubench.report.health import health_page
from gpubench.report.page import Cell, CiCase, Page
from gpubench.results import Run
from gpubench.results.format import gravest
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


def checkup_page(runs: Mapping[str, Run], errors: Sequence[str], full: bool) -> Page:
    """The page of `health`, with its exit code. `errors` say which devices did not finish."""
    page = page_of(runs, full) if len(runs) > 1 else health_page(runs)
    page.blocks[1:1] = [Cell(error, "bad") for error in errors]
    page.outcomes = [*(page.outcomes or ()), *(CiCase("health", "finished", "failure", one) for one in errors)]
    unsaved = [MachineError.exit_code for run in runs.values() if not run.path]
    page.exit_code = 1 if errors else gravest([page.exit_code, *(run.exit_code for run in runs.values()), *unsaved])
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
        return _summary(cards, found, prices, question.threshold, first_is_base)
    # Whether a case has become slower is asked only of the very same work.
    sides, precisions = (sides, {}) if question.judges else aligned(sides)
    best = question.best or bool(precisions) or needs_best(sides)
    page = comparison_page(sides, best, question.threshold, prices, question.judges)
    if precisions:
        page.blocks.insert(1, _precisions_note(precisions))
        frame = pd.DataFrame(page.frame)
        page.frame = frame.assign(**{f"{side}_precision": frame[side].map(precisions) for side in ("base", "other")})
    page.blocks += outlier_blocks(found)
    return page


def _summary(
    sides: pd.DataFrame, cards: pd.DataFrame, prices: Mapping[str, float], threshold: float, first_is_base: bool
) -> Page:
    """Precisions are matched only if each kind of device has one, since a kind's cards are ranked together."""
    by_shape, precisions = aligned(sides)
    by_kind = {cards["kind"][side]: precision for side, precision in precisions.items()}
    if not precisions or any(by_kind[cards["kind"][side]] != precision for side, precision in precisions.items()):
        return fleet_page(sides, cards, prices, threshold, first_is_base)
    page = fleet_page(by_shape, cards, prices, threshold, first_is_base)
    page.blocks.insert(1, _precisions_note(by_kind))
    page.frame = pd.DataFrame(page.frame).assign(precision=lambda frame: frame["name"].map(precisions))
    return page


def _precisions_note(precisions: Mapping[str, str]) -> Cell:
    each = ", ".join(f"{side} is in {precision}" for side, precision in precisions.items())
    return Cell(f"These are unlike precisions of one model, matched by shape: {each}.", "warn")
