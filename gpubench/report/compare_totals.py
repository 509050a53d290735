"""A comparison's totals, and the conclusion that they lead to."""

from collections.abc import Iterator, Mapping

import pandas as pd

from gpubench.analysis.comparison import at_their_best, evidence_of
from gpubench.analysis.totals import Totals, measured, summed
from gpubench.analysis.verdict import verdict
from gpubench.report.page import Cell, Table, number, ratio
from gpubench.report.wording import time_text
from gpubench.report.worth import WORTH_HEADERS, money_conclusion, worth_cells, worth_legend
from gpubench.results.format import BEST
from gpubench.results.table import rows_in
from gpubench.units import counted, listing


def totals_of(sides: pd.DataFrame, best: bool, prices: Mapping[str, float]) -> Iterator[list[Totals]]:
    """For each step: its one total, as measured if it was and as a sum, and then each backend's own sum."""
    for step, rows in at_their_best(sides).groupby("step", sort=False):
        if (cases := rows[~rows["is_step"]]).empty:
            continue
        own = sides[(sides["step"] == step) & ~sides["is_step"]]
        kernels = [] if best else own.loc[own["median_ms"].notna(), "implementation"].unique().tolist()
        name = (
            listing(cases["dtype"].unique().tolist()) * (not step)
            if best
            else kernels[0]
            if len(kernels) == 1
            else BEST
        )

        def titled(name: str, step: object = step) -> str:
            return ", ".join(filter(None, (name * (name != "published"), str(step)))) or name

        sums = summed(titled(name), cases, prices)
        whole = measured(sums, rows[rows["is_step"]], prices)
        each = [summed(titled(one), own[own["implementation"] == one], prices) for one in kernels * (len(kernels) > 1)]
        yield [*filter(None, [whole]), sums, *each]


def totals_table(totals: list[Totals]) -> Table:
    rows: list[list[Cell | str]] = []
    for one in totals:
        kind = f"{one.title} {'step' if one.is_measured else 'sum'}"
        cases, sides = Cell(f"{one.cases} of {one.of}", "warn" if one.cases < one.of else ""), rows_in(one.sides)
        for name, side in zip(one.sides.index, sides, strict=True):
            speeds = [ratio(sides[0]["median_ms"] / side["median_ms"], "strong"), ratio(side["geomean"])]
            speeds = [Cell("base"), Cell("")] if side is sides[0] else speeds
            rows.append([name, kind, cases, number(side["median_ms"]), *speeds, *worth_cells(side)])
        rows += [] if sides else [["", kind, cases, *[""] * 6]]
    caption = "A step was measured as one launch. " * any(one.is_measured for one in totals)
    caption += "A sum covers the cases that passed on every side. geomean weighs those alike, whatever their times."
    headers = ["result", "total", ">cases", ">ms", ">speed-up", ">geomean", *WORTH_HEADERS]
    return Table("totals", headers, rows, caption + worth_legend(totals), spare=("geomean", "price"))


def conclusion(firsts: list[Totals], frame: pd.DataFrame, threshold: float) -> Cell:
    """`firsts` has each step's one total."""
    failures = frame.loc[frame["verdict"] == "failed", "case"].nunique()
    failed = f"{counted(failures, 'case')} FAILED. " * bool(failures)
    if not (known := [one for one in firsts if len(one.sides) > 1]):
        return Cell(f"{failed}No case can be compared: these results have no usable time of the same work.", "bad")
    total = max(known, key=lambda one: (len(one.sides), one.cases))
    (base, *others), ms = total.sides.index, total.sides["median_ms"]
    best = str(ms[others].idxmin())
    evidence = evidence_of(*rows_in(total.sides.loc[[base, best]]))
    found, speedup = verdict(evidence, threshold), 1 / evidence.ratio
    words = {
        "same": "is about as fast as",
        "faster": f"is {speedup:.2f}x as fast as",
        "unclear": "is too noisy to set against",
    }
    scope = f" in {total.title}" * (len(firsts) > 1) + f" over {total.cases} of {total.of} cases" * (
        total.cases < total.of
    )
    subject = f"The best of the {len(others)} others, {best}," if len(others) > 1 else best
    text = f"{subject} {words.get(found, f'is {evidence.ratio:.2f}x slower than')} {base}{scope}: "
    text += "a measured step takes" if total.is_measured else "the cases sum to"
    text += f" {time_text(ms[best])} against {time_text(ms[base])}"
    if found == "unclear":
        return Cell(f"{failed}{text}{', but times were shared or noisy' * evidence.disturbed}.", "warn")
    rest = [
        f"{one.sides['median_ms'][base] / one.sides['median_ms'][best]:.2f}x in {one.title}"
        for one in known
        if one is not total and {base, best} <= {*one.sides.index}
    ]
    speedups = frame.loc[frame["shared"] & frame["judged"] & (frame["other"] == best), "speedup"]
    span = f" (from {speedups.min():.2f}x to {speedups.max():.2f}x by case)." if len(speedups) > 1 else "."
    text += f" ({listing(rest)})." if rest else span
    slower = int((frame["verdict"] == "slower").sum())
    lagging = f" {counted(slower, 'case')} {'is' if slower == 1 else 'are'} slower."
    follows = money_conclusion(total) or lagging * (0 < slower < len(frame) and len(others) == 1)
    return Cell(failed + text + follows, "bad" if failed else "lead")
