"""A comparison's totals, and the conclusion that they lead to."""

from collections.abc import Mapping

import pandas as pd

from gpubench.analysis.comparison import at_their_best, evidence_of
from gpubench.analysis.totals import Totals, measured, summed
from gpubench.analysis.verdict import Evidence, verdict
from gpubench.report.figures import doubted, number, ratio
from gpubench.report.page import Cell, Table
from gpubench.report.wording import joined, time_text
from gpubench.report.worth import WORTH_HEADERS, money_conclusion, worth_cells, worth_legend
from gpubench.results.format import BEST
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, listing


def _title(name: str, step: str) -> str:
    return joined("" if name == "published" else name, step) or name


def totals_of(sides: pd.DataFrame, best: bool, prices: Mapping[str, float]) -> dict[str, list[Totals]]:
    """For each step: its one total, as measured if it was and as a sum, and then each backend's own sum."""
    found = {}
    for key, rows in at_their_best(sides).groupby("step", sort=False):
        if (cases := rows[~rows["is_step"]]).empty:
            continue
        step, own = str(key), sides[(sides["step"] == key) & ~sides["is_step"]]
        kernels = [] if best else own.loc[own["median_ms"].notna(), "implementation"].unique().tolist()
        name = kernels[0] if len(kernels) == 1 else BEST
        title = (step or listing(cases["dtype"].unique().tolist())) if best else _title(name, step)
        sums = summed(title, cases, prices)
        whole = measured(sums, rows[rows["is_step"]], prices)
        found[step] = [whole, sums] if whole else [sums]
        if len(kernels) > 1:
            found[step] += [summed(_title(one, step), own[own["implementation"] == one], prices) for one in kernels]
    return found


def _speed_cells(base: Row, side: Row) -> list[Cell]:
    if side is base:
        return [Cell("base"), Cell("")]
    cells = ratio(base["median_ms"] / side["median_ms"], "strong"), ratio(side["geomean"])
    return [doubted(cell, base["disturbed"] or side["disturbed"]) for cell in cells]


def totals_table(totals: list[Totals]) -> Table:
    rows: list[list[Cell | str]] = []
    for one in totals:
        kind = f"{one.title} {'step' if one.is_measured else 'sum'}"
        cases, sides = Cell(f"{one.cases} of {one.of}", "warn" if one.cases < one.of else ""), rows_in(one.sides)
        for name, side in zip(one.sides.index, sides, strict=True):
            speeds = _speed_cells(sides[0], side) if len(sides) > 1 else [Cell(""), Cell("")]
            rows.append([name, kind, cases, number(side["median_ms"]), *speeds, *worth_cells(side)])
        rows += [] if sides else [["", kind, cases, *[""] * 6]]
    caption = "A step was measured as one launch. " * any(one.is_measured for one in totals)
    caption += "Its collectives' own times are added. " * any(one.is_measured and one.has_collectives for one in totals)
    caption += "A sum covers the cases that passed on every side. geomean weighs those alike, whatever their times."
    headers = ["result", "total", ">cases", ">ms", ">speed-up", ">geomean", *WORTH_HEADERS]
    return Table("totals", headers, rows, caption + worth_legend(totals), spare=("geomean", "price"))


def _evidence(total: Totals, base: str, other: str) -> Evidence:
    return evidence_of(*rows_in(total.sides.loc[[base, other]]))


def _relation(evidence: Evidence, threshold: float) -> str:
    return {
        "same": "is about as fast as",
        "faster": f"is {1 / evidence.ratio:.2f}x as fast as",
        "slower": f"is {evidence.ratio:.2f}x slower than",
        "unclear": "is too noisy to set against",
    }[verdict(evidence, threshold)]


def _context(total: Totals, known: list[Totals], base: str, other: str) -> str:
    """The speed-ups in the other steps, or else their range in this one's cases."""
    rest = []
    for one in known:
        if one is not total and {base, other} <= {*one.sides.index}:
            evidence = _evidence(one, base, other)
            figure = "unclear" if evidence.disturbed else f"{1 / evidence.ratio:.2f}x"
            basis = "" if one.is_measured == total.is_measured else " measured" if one.is_measured else " by the sum"
            rest.append(f"{figure}{basis} in {one.title}")
    if rest:
        return f" ({listing(rest)})"
    speedups = total.speedups(base, other)
    return f" (from {speedups.min():.2f}x to {speedups.max():.2f}x by case)" if len(speedups) > 1 else ""


def conclusion(firsts: list[Totals], frame: pd.DataFrame, threshold: float) -> Cell:
    """`firsts` has each step's one total."""
    failures = frame.loc[frame["verdict"] == "failed", "case"].nunique()
    failed = f"{counted(failures, 'case')} FAILED. " if failures else ""
    if not (known := [one for one in firsts if len(one.sides) > 1]):
        return Cell(f"{failed}No case can be compared: these results have no usable time of the same work.", "bad")
    total = max(known, key=lambda one: (len(one.sides), one.cases, one.is_measured))
    (base, *others), ms = total.sides.index, total.sides["median_ms"]
    best = total.sides.loc[others].sort_values(["disturbed", "median_ms"], kind="stable").index[0]
    evidence = _evidence(total, base, best)
    subject = f"The best of the {len(others)} others, {best}," if len(others) > 1 else best
    text = f"{failed}{subject} {_relation(evidence, threshold)} {base}"
    text += f" in {total.title}" if len(firsts) > 1 else ""
    text += f" over {total.cases} of {total.of} cases" if total.cases < total.of else ""
    text += ": a measured step takes" if total.is_measured else ": the cases sum to"
    text += f" {time_text(ms[best])} against {time_text(ms[base])}"
    text += ", without communication" * bool(total.lacking_collectives and not total.has_collectives)
    if verdict(evidence, threshold) == "unclear":
        return Cell(f"{text}, but times were shared or noisy." if evidence.disturbed else f"{text}.", "warn")
    slower, lagging = int((frame["verdict"] == "slower").sum()), ""
    if 0 < slower < len(frame) and len(others) == 1:
        lagging = f" {counted(slower, 'case')} {'is' if slower == 1 else 'are'} slower."
    text += f"{_context(total, known, base, best)}.{money_conclusion(total) or lagging}"
    return Cell(text, "bad" if failed else "lead")
