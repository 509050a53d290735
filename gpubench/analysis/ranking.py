"""How the kinds of device in a fleet rank, by the same totals that a comparison has."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from gpubench.analysis.comparison import at_their_best
from gpubench.analysis.totals import Totals, by_step, step_totals
from gpubench.analysis.worth import with_worth
from gpubench.results.steps import counted_in


class Ranking(NamedTuple):
    step: str
    total: Totals  # whose sides are the kinds, with `count`, `least`, `most` and `speedup`
    own_ms: pd.Series  # of each card
    dtypes: pd.Series  # of each card


def _is_unsound(cards: pd.DataFrame) -> pd.Series:
    return ~cards["complete"] | (cards["failed"] > 0)


def typical_cards(cards: pd.DataFrame) -> pd.DataFrame:
    """For each kind of a survey, the sound card that is nearest to its typical time."""
    doubts = cards.assign(unsound=_is_unsound(cards), distance=(cards["relative"] - 1).abs())
    nearest = doubts.sort_values(["unsound", "distance"], kind="stable").drop_duplicates("kind")
    return cards[cards.index.isin(nearest.index)]


def prices_by_kind(cards: pd.DataFrame, prices: Mapping[str, float]) -> dict[str, float]:
    """That of each kind's first card that has one."""
    return {cards["kind"][side]: price for side, price in reversed(list(prices.items()))}


def _by_kind(totals: pd.DataFrame, cards: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind of device, at the median of its soundest cards' totals."""
    own = totals.join(cards[["kind", "complete", "failed"]]).dropna(subset="median_ms")
    doubt = 2 * _is_unsound(own) + own["disturbed"]
    by_kind = own[doubt == doubt.groupby(own["kind"]).transform("min")].groupby("kind", sort=False)
    medians = {name: (name, "median") for name in ("median_ms", "uncertainty", "flops", "joules")}
    firsts = {name: (name, "first") for name in ("header", "disturbed", "too_low")}
    kinds = by_kind.agg(**medians, **firsts, least=("median_ms", "min"), most=("median_ms", "max"))
    return kinds.assign(count=cards["kind"].value_counts().reindex(kinds.index))


def _timed_as_usual(rows: pd.DataFrame) -> pd.DataFrame:
    """One card that was timed with a warm cache must not leave the rest of its kind with nothing in common."""
    is_warm = rows["flush"].eq(False)
    is_usually_warm = is_warm.groupby([rows["kind"], rows["is_step"]]).transform("mean") > 0.5
    return rows[rows["flush"].isna() | (is_warm == is_usually_warm)]


def rankings(
    sides: pd.DataFrame, cards: pd.DataFrame, prices: Mapping[str, float], first_is_base: bool
) -> list[Ranking]:
    """One for each step, the broadest first. The base is the first kind that has the step, or else the slowest."""
    best, found = at_their_best(sides), []
    for step, title, rows in by_step(_timed_as_usual(best.assign(kind=best["side"].map(cards["kind"])))):
        if counted_in(rows[~rows["is_step"]]).empty:
            continue
        total, *_ = step_totals(title, rows, {}, "kind")
        kinds = _by_kind(total.sides, cards)
        kinds = kinds if first_is_base else kinds.sort_values("median_ms", ascending=False, kind="stable")
        kinds["speedup"] = next(iter(kinds["median_ms"]), math.nan) / kinds["median_ms"]
        dtypes = rows.drop_duplicates(["side", "dtype"]).groupby("side")["dtype"].agg(", ".join)
        ranked = replace(total, sides=with_worth(kinds, prices_by_kind(cards, prices)))
        found.append(Ranking(step, ranked, total.sides["median_ms"], dtypes))
    return sorted(found, key=lambda one: one.total.breadth, reverse=True)
