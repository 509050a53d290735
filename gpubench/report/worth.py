"""What a comparison says of money and energy."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gpubench.analysis.totals import Totals
from gpubench.analysis.verdict import verdict
from gpubench.report import charts
from gpubench.report.figures import doubted, is_missing, number, ratio
from gpubench.report.page import Cell, Chart
from gpubench.results.table import Row

WORTH_HEADERS = [">price", ">work/price", ">GFLOP/J"]


def worth_cells(side: Row) -> list[Cell]:
    price = Cell("") if is_missing(side["price"]) else Cell(f"{side['price']:,.10g}", value=side["price"])
    rated = " rated" if side["energy_source"] == "rated" else ""
    value = doubted(ratio(side["value"], "strong"), side["disturbed"])
    return [price, value, number(side["gflop_a_joule"] or None, rated)]


def worth_legend(totals: Sequence[Totals]) -> list[str]:
    sides, lines = pd.concat([one.sides for one in totals]), []
    if sides["price"].notna().any():
        lines.append("work/price is speed over price, relative to the device that shows 1.00x.")
    if ((sides["energy_source"] == "rated") & (sides["gflop_a_joule"] > 0)).any():
        lines.append('A figure marked "rated" assumes the datasheet\'s power; run with --energy to measure it.')
    return lines


def money_conclusion(totals: Totals, threshold: float) -> str:
    """Whether the runner-up costs more for the same work is decided as whether it is slower would be."""
    if len(values := totals.sides["value"].dropna().nlargest(2)) < 2 or totals.sides["disturbed"].any():
        return ""
    if any(run.serving for run in totals.sides["header"]):  # the cost of its tokens says that, and no one step does
        return ""
    (best, most), (second, less) = values.items()
    found = verdict(replace(totals.evidence(str(best), str(second)), ratio=most / less), threshold)
    if found == "slower":
        return f" {best} does the most work for the money, {most / less:.2f}x that of {second}."
    return f" {best} and {second} do about as much work for the money." if found == "same" else ""


def bars_of(totals: Totals, values: pd.Series) -> pd.Series:
    """The sides' values, under names that say which are disturbed."""
    names = [f"{name} (shared or noisy)" if is_so else name for name, is_so in totals.sides["disturbed"].items()]
    return values.set_axis(names).dropna()


def worth_charts(totals: Sequence[Totals]) -> list[Chart]:
    priced = [one for one in reversed(totals) if one.sides["value"].count() > 1]
    values = {one.title: bars_of(one, one.sides["value"]) for one in priced}
    return charts.ranking("Work for the money", "relative speed over price", values, "x")
