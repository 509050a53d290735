"""What a comparison says of money and energy."""

import math
from collections.abc import Mapping

from gpubench.analysis.worth import Worth
from gpubench.report import charts
from gpubench.report.page import Cell, Chart, number, ratio

WORTH_HEADERS = [">price", ">work/price", ">GFLOP/J"]


def value_for_money(worths: Mapping[str, Worth]) -> dict[str, float]:
    """Each priced device's work for the money, over that of the first of them."""
    costs = {name: worth.cost for name, worth in worths.items() if not math.isnan(worth.cost)}
    return {name: next(iter(costs.values())) / cost for name, cost in costs.items()}


def worth_cells(worth: Worth, value: float | None) -> list[Cell]:
    price = Cell(
        "" if math.isnan(worth.price) else f"{worth.price:,.10g}",
        value=None if math.isnan(worth.price) else worth.price,
    )
    rated = " rated" * (worth.energy_source == "rated")
    return [price, ratio(value, "strong"), number(worth.gflop_a_joule or None, rated)]


def worth_legend(worths: list[Worth]) -> str:
    money = "work/price is speed over price, relative to the device that shows 1.00x."
    energy = 'A figure marked "rated" assumes the datasheet\'s power; run with --energy to measure it.'
    has_price, is_rated = (
        any(worth.price > 0 for worth in worths),
        any(worth.energy_source == "rated" for worth in worths),
    )
    return " ".join([money] * has_price + [energy] * is_rated)


def money_conclusion(worths: Mapping[str, Worth]) -> str:
    values = value_for_money(worths)
    if len(values) < 2:
        return ""
    best, second = sorted(values, key=lambda name: -values[name])[:2]
    return f" {best} does the most work for the money, {values[best] / values[second]:.2f}x that of {second}."


def worth_charts(groups: Mapping[str, Mapping[str, Worth]]) -> list[Chart]:
    values = {title: found for title, worths in groups.items() if len(found := value_for_money(worths)) > 1}
    return charts.ranking("Work for the money", "relative speed over price", values, "x")
