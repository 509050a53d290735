"""A comparison's totals, and the conclusion that they lead to."""

from collections.abc import Mapping, Sequence

import pandas as pd

from gpubench.analysis.comparison import at_their_best
from gpubench.analysis.totals import Totals, by_step, step_totals, summed
from gpubench.analysis.verdict import Evidence, verdict
from gpubench.report.figures import doubted, number, ratio
from gpubench.report.page import Cell, Table
from gpubench.report.wording import joined, time_text
from gpubench.report.worth import WORTH_HEADERS, money_conclusion, worth_cells, worth_legend
from gpubench.results.format import BEST, MODULE
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, listing

_SUMS = "A sum covers the cases that passed on every side. geomean weighs those alike, whatever their times."


def _title(name: str, step: str) -> str:
    return joined("" if name == "published" else name, step) or name


def totals_of(sides: pd.DataFrame, best: bool, prices: Mapping[str, float]) -> dict[str, list[Totals]]:
    """For each step: its one total, as measured if it was and as a sum, and then each backend's own sum."""
    found = {}
    for step, title, rows in by_step(at_their_best(sides)):
        own = sides[(sides["step"] == step) & ~sides["is_step"]]
        kernels = [] if best else own.loc[own["median_ms"].notna(), "implementation"].unique().tolist()
        name = kernels[0] if len(kernels) == 1 else BEST
        found[step] = step_totals(title if best else _title(name, step), rows, prices)
        if len(kernels) > 1:
            found[step] += [summed(_title(one, step), own[own["implementation"] == one], prices) for one in kernels]
    return found


def _speed_cells(base: Row, side: Row) -> list[Cell]:
    if side is base:
        return [Cell("base"), Cell("")]
    cells = ratio(base["median_ms"] / side["median_ms"], "strong"), ratio(side["geomean"])
    return [doubted(cell, base["disturbed"] or side["disturbed"]) for cell in cells]


def measured_legend(totals: Sequence[Totals]) -> list[str]:
    measured = [one for one in totals if one.is_measured]
    lines = ["A step was measured as one launch."] if measured else []
    if any(one.has_collectives for one in measured):
        lines.append("Its collectives' own times are added.")
    return lines


def basis_notes(sides: pd.DataFrame, firsts: Sequence[Totals]) -> list[Cell]:
    """Why the totals are not the figures that each side's own report leads with, if they are not."""
    lines, launches = [], sides["is_step"] & (sides["backend"] != MODULE)
    if sides.loc[launches, "median_ms"].notna().any() and not any(one.is_measured for one in firsts):
        lines.append("Not every side measured the same step, whole and in the same way, so the totals are sums.")
    if silent := [one.title for one in firsts if one.lacking_collectives]:
        why = "not every side has a time for the same collectives"
        lines.append(f"Communication is left out of every side's total for {listing(silent)}: {why}.")
    return [Cell(line, "warn") for line in lines]


def totals_table(totals: list[Totals]) -> Table:
    rows: list[list[Cell | str]] = []
    for one in totals:
        kind = f"{one.title} {'step' if one.is_measured else 'sum'}"
        cases, sides = Cell(f"{one.cases} of {one.of}", "warn" if one.cases < one.of else ""), rows_in(one.sides)
        for name, side in zip(one.sides.index, sides, strict=True):
            speeds = _speed_cells(sides[0], side) if len(sides) > 1 else [Cell(""), Cell("")]
            rows.append([name, kind, cases, number(side["median_ms"]), *speeds, *worth_cells(side)])
        rows += [] if sides else [["", kind, cases, *[""] * 6]]
    headers = ["result", "total", ">cases", ">ms", ">speed-up", ">geomean", *WORTH_HEADERS]
    caption = [*measured_legend(totals), _SUMS, *worth_legend(totals)]
    return Table("totals", headers, rows, " ".join(caption), spare=("geomean", "price"))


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
            evidence = one.evidence(base, other)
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
    total = max(known, key=lambda one: one.breadth)
    (base, *others), ms = total.sides.index, total.sides["median_ms"]
    best = total.sides.loc[others].sort_values(["disturbed", "median_ms"], kind="stable").index[0]
    evidence = total.evidence(base, best)
    subject = f"The best of the {len(others)} others, {best}," if len(others) > 1 else best
    text = f"{failed}{subject} {_relation(evidence, threshold)} {base}"
    text += f" in {total.title}" if len(firsts) > 1 else ""
    text += f" over {total.cases} of {total.of} cases" if total.cases < total.of else ""
    text += ": a measured step takes" if total.is_measured else ": the cases sum to"
    text += f" {time_text(ms[best])} against {time_text(ms[base])}"
    text += ", without communication" if total.lacking_collectives else ""
    if verdict(evidence, threshold) == "unclear":
        return Cell(f"{text}, but times were shared or noisy." if evidence.disturbed else f"{text}.", "warn")
    slower, lagging = int((frame["verdict"] == "slower").sum()), ""
    if 0 < slower < len(frame) and len(others) == 1:
        lagging = f" {counted(slower, 'case')} {'is' if slower == 1 else 'are'} slower."
    text += f"{_context(total, known, base, best)}.{money_conclusion(total, threshold) or lagging}"
    return Cell(text, "bad" if failed else "lead")
