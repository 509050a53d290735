"""A comparison's totals, and the conclusion that they lead to."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from gpubench.analysis.comparison import THRESHOLD
from gpubench.analysis.sides import Side
from gpubench.analysis.worth import Worth
from gpubench.report.page import (
    Cell,
    Table,
    number,
    ratio,
)
from gpubench.report.wording import time_text
from gpubench.report.worth import (
    WORTH_HEADERS,
    money_conclusion,
    value_for_money,
    worth_cells,
    worth_legend,
)
from gpubench.units import counted, listing


@dataclass(frozen=True)
class Total:
    """One step, over the cases that passed on every side that has its dtype."""

    title: str
    cases: int
    of: int
    worths: dict[str, Worth]  # by side, the base first
    means: dict[str, float]  # the geometric mean of each other side's speed-ups

    def speedup(self, name: str) -> float:
        return next(iter(self.worths.values())).ms / self.worths[name].ms


def step_title(title: str, part: pd.DataFrame) -> str:
    """A step's title, with its dtype in place of "best" or "published", which name no backend."""
    name, _, rest = title.partition(", ")
    return title if name not in ("best", "published") else rest or listing(list(part["dtype"].unique()))


def total_of(title: str, part: pd.DataFrame, sides: list[Side], prices: Mapping[str, float]) -> Total:
    if part["variant_of"].fillna(part["layer"]).nunique() == 1 and part["sweep"].map(bool).all():
        part = part.assign(repeat=1)  # one swept layer is no step, so each of its points counts
    counted_rows = part[part["shared"] & (part["repeat"] > 0)]
    counted_rows = counted_rows if len(counted_rows) else part[part["shared"]].assign(repeat=1)  # asides were chosen
    on_sides = counted_rows.groupby("case")["other"].transform("nunique")
    counted_rows = counted_rows[on_sides == counted_rows["other"].nunique()]
    devices, worths, means = {side.name: side.latest.device for side in sides}, {}, {}
    for other, rows in counted_rows.groupby("other", sort=False):
        for name, side in ((rows["base"].iloc[0], "base"), (str(other), "other")):
            ms, flops, joules = (
                (rows[column].astype(float) * rows["repeat"]).sum(skipna=False)
                for column in (f"{side}_ms", "flops", f"{side}_energy_j")
            )
            worths[name] = Worth.of(devices[name], ms, flops, joules, prices.get(name))
        means[str(other)] = statistics.geometric_mean(rows.drop_duplicates("work")["speedup"])
    wanted = part[(part["repeat"] > 0) | part["case"].isin(counted_rows["case"])]
    return Total(title, counted_rows["case"].nunique(), wanted["case"].nunique(), worths, means)


def totals_table(totals: list[Total]) -> Table:
    rows: list[list[Cell | str]] = []
    for total in totals:
        values = value_for_money(total.worths)
        cases = Cell(f"{total.cases} of {total.of}", "warn" if total.cases < total.of else "")
        for name, worth in total.worths.items():
            speeds = (
                [ratio(total.speedup(name), "strong"), ratio(total.means[name])]
                if name in total.means
                else [Cell("base"), Cell("")]
            )
            rows.append([name, total.title, cases, number(worth.ms), *speeds, *worth_cells(worth, values.get(name))])
        rows += [["", total.title, cases, *[""] * 6]] if not total.worths else []
    caption = "A total covers the cases that passed on every side. geomean weighs those alike, whatever their times."
    caption += f" {worth_legend([worth for total in totals for worth in total.worths.values()])}"
    headers = ["result", "step", ">cases", ">ms", ">speed-up", ">geomean", *WORTH_HEADERS]
    return Table("totals", headers, rows, caption.strip(), spare=("geomean", "price"))


def _relative(speedup: float) -> str:
    if abs(math.log(speedup)) <= math.log1p(THRESHOLD):
        return "about as fast as"
    return f"{speedup:.2f}x as fast as" if speedup > 1 else f"{1 / speedup:.2f}x slower than"


def conclusion(totals: list[Total], frame: pd.DataFrame) -> Cell:
    counts, known = Counter(frame["verdict"]), [total for total in totals if total.worths]
    failures = frame.loc[frame["verdict"] == "failed", "case"].nunique()
    failed = f"{counted(failures, 'case')} FAILED. " * bool(failures)
    if not known:
        return Cell(f"{failed}No case can be compared: these results have no work in common that passed.", "bad")
    total = max(known, key=lambda one: (len(one.worths), one.cases))
    base, *others = total.worths
    best = min(others, key=lambda name: total.worths[name].ms)
    times = f"{time_text(total.worths[best].ms)} against {time_text(total.worths[base].ms)}"
    scope = f" in {total.title}" * (len(totals) > 1) + f" over {total.cases} of {total.of} cases" * (
        total.cases < total.of
    )
    subject = f"The best of the {len(others)} others, {best}," if len(others) > 1 else best
    text = f"{subject} is {_relative(total.speedup(best))} {base}{scope}: {times}"
    rest = [
        f"{one.speedup(best):.2f}x in {one.title}"
        for one in known
        if one is not total and {base, best} <= {*one.worths}
    ]
    speedups = frame.loc[frame["shared"] & (frame["other"] == best), "speedup"]
    span = f" (from {speedups.min():.2f}x to {speedups.max():.2f}x by case)." if len(speedups) > 1 else "."
    text += f" ({listing(rest)})." if rest else span
    slower = f" {counted(counts['slower'], 'case')} {'is' if counts['slower'] == 1 else 'are'} slower."
    follows = money_conclusion(total.worths) or slower * (0 < counts["slower"] < len(frame) and len(others) == 1)
    return Cell(failed + text + follows, "bad" if failed else "lead")
