"""What a run's steps come to: as the sum of their cases, and as one launch."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from gpubench.ops import PASSES
from gpubench.report.cautions import check_cell, flag_words, mixes_methods, rests_on_doubt
from gpubench.report.figures import doubted, is_missing, number, percent, ratio
from gpubench.report.page import Cell, Table, Tone
from gpubench.report.wording import joined, status_tone, time_text
from gpubench.results import Run
from gpubench.results.format import BEST, MODULE
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, is_doubted, leading
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, figure_text, listing

_CLOSE = 0.1  # a module and the step of its layers need no explaining within this
_ADDED = "Collectives are no part of the launch. Their own times are added to it in ms, as if nothing overlapped."


def by_kernel(cases: pd.DataFrame, apart: str = "step") -> Iterator[tuple[str, pd.DataFrame]]:
    """The cases of each backend or plugin's kernel, and of each step or each dtype that is swept."""
    is_swept = apart == "step" or cases.groupby("layer")[apart].nunique().max() > 1
    for names, part in cases.groupby(["implementation", apart] if is_swept else ["implementation"], sort=False):
        yield joined(*names), part


def left_out_notes(runs: Iterable[Run]) -> list[Cell]:
    """Notes on what the suites leave out of their models, to show beside any total."""
    notes = {str(one): one.products for run in runs if (one := run.suite.left_out)}
    return [Cell(note, "bad" if has_products else "warn") for note, has_products in notes.items()]


def _sum_cell(rows: pd.DataFrame, tone: Tone = "") -> Cell:
    """With the vendor's sum over this one, where both have times."""
    has_doubts = is_doubted(rows["step_ms"], rows["disturbed"])
    cell = doubted(number(rows["step_ms"].sum() if len(rows) else None, tone=tone), has_doubts)
    is_vendors_too = (rows["implementation"] == VENDOR) | rows["is_collective"]
    vendor_ms = rows["vendor_ms"].mask(is_vendors_too, rows["median_ms"]) * rows["weight"]
    if rows["vendor_ms"].isna().all() or not (own_ms := rows["step_ms"][vendor_ms.notna()].sum()):
        return cell
    has_doubts |= is_doubted(vendor_ms, rows["vendor_usable"].eq(False))
    marks = ("*" if any(map(mixes_methods, rows_in(rows))) else "") + ("?" if has_doubts else "")
    return cell._replace(text=f"{cell.text} ({vendor_ms.sum() / own_ms:.2f}x{marks})")


def sums(totals: Sequence[Total]) -> list[Table | Cell]:
    """A step that was measured has its rate there, and not here too."""
    measured = {total.step for total in leading(totals) if total.measured_ms}
    covered = {total.step for total in leading(totals) if total.is_whole}  # by one backend or another
    rows: list[list[Cell | str]] = []
    for total in totals:
        timed, rate = total.timed, None if total.step in measured else total.rate(total.sum_ms)
        passes = (_sum_cell(timed[timed["pass"] == name]) for name in PASSES)
        speed = doubted(number(rate, tone="strong"), is_doubted(timed["step_ms"], timed["disturbed"]))
        tone: Tone = "dim" if total.step in covered else "warn"
        count = "" if len(timed) == total.wanted else Cell(f"{len(timed)} of {total.wanted}", tone)
        rows.append([total.title, *passes, _sum_cell(timed, "strong"), speed, count])
    name = "selection" if all(total.lacking for total in totals) else "sum"
    headers = ["backend", *(f">{one}" for one in PASSES), f">{name}", f">{totals[0].unit}/s", ">cases"]
    caption = f"{BEST} has each case at its fastest backend." if any(total.backend == BEST for total in totals) else ""
    notes = left_out_notes([totals[0].run])
    if any(total.collectives_ms is None for total in totals):
        notes.append(Cell("Communication is left out of the step: not every collective has a time.", "warn"))
    return [Table("sums of the cases, in ms", headers, rows, caption), *notes]


def _rate_text(total: Total) -> str:
    return f"{figure_text(rate)} {total.unit}/s" if (rate := total.rate(total.ms)) else ""


def _doubts(total: Total) -> str:
    """The flags that bear on its time, in brackets."""
    flags = list(total.whole["flags"]) if total.measured_ms and total.whole else []
    flags += [flag for flag in ("shared", "noisy") if any(flag in each for each in total.disturbing["flags"])]
    return f" ({', '.join(words)})" if (words := flag_words(flags)) else ""


def _costliest(total: Total) -> str:
    by_layer = total.timed.groupby("layer").agg(ms=("step_ms", "sum"), repeat=("repeat", "max"))
    name, ms, repeat = next(by_layer.nlargest(1, "ms").itertuples())
    subject = f"The {repeat:,.0f} layers like {name} take" if repeat > 1 else f"{name} takes"
    return f" {subject} the most, {ms / total.sum_ms:.0%}." if len(by_layer) > 1 else ""


def _what_it_takes(total: Total, names_kernels: bool) -> str:
    # A step may have been measured on single backends only, while the sum has each case at its fastest.
    lone = total.whole["backend"] if total.whole and total.measured_ms and total.whole["backend"] != BEST else None
    kernels = lone or listing(list(total.timed.query("not is_collective")["implementation"].unique()))
    where = (f" on {kernels}" if names_kernels else "") + (f" at {total.step}" if total.step else "")
    is_whole = total.is_whole or total.lacks_only_collectives
    if total.measured_ms:
        subject = "One step" if is_whole else "The selection"
        text = f"{subject} takes {time_text(total.ms)}{where}, measured as one launch"
        text += f" with {time_text(added)} of collectives added" if (added := total.collectives_ms) else ""
    else:
        subject = "One step's cases" if is_whole else f"The {counted(len(total.timed), 'timed case')}"
        text = f"{subject} {'sums' if subject.endswith('case') else 'sum'} to {time_text(total.ms)}{where}"
    text += _doubts(total) + (f": {rate}" if (rate := _rate_text(total)) else "")
    text += ", without what the suite leaves out." if total.run.suite.left_out else "."
    text += " Communication is left out." if total.collectives_ms is None else ""
    cases = "At their fastest, its cases" if lone and total.backend == BEST else "Its cases"
    return f"{text} {cases} sum to {time_text(total.sum_ms)}." if total.measured_ms else text


def step_conclusion(totals: Sequence[Total]) -> str:
    """The fullest step with the best rate, where its time goes, and the others' rates. Measured ones come first."""
    if not (firsts := [total for total in leading(totals) if total.sum_ms > 0]):
        return "No case of the step has a usable time." if totals else "None of these cases is part of the step."
    total = max(firsts, key=lambda one: (len(one.timed), bool(one.measured_ms), one.rate(one.ms) or 0, -one.ms))

    def aside(one: Total) -> str:
        basis = " by the sum" if total.measured_ms and not one.measured_ms else ""
        return f"{_rate_text(one)}{basis} at {one.step}{_doubts(one)}"

    text = _what_it_takes(total, len(totals) > len(firsts)) + _costliest(total)
    if others := [aside(one) for one in firsts if one is not total and _rate_text(one)]:
        text += f" It is {listing(others, 5)}."
    for one in [one for one in firsts if one.misfit][:2]:
        text += f" {one.misfit}{f' at {one.step}' if one.step else ''}, so there is no rate."
    return text


def _module_note(module: Row, layers: Total | None) -> Cell:
    """Sets it against its layers only if they were measured as one launch too, and in the same way."""
    text, left_out = "The module's output was checked only for NaNs.", module["header"].suite.left_out
    omitted = "the extra operators of any norm or activation that it spells out, changes of layout, and its Python "
    omitted += "between the layers."
    if left_out:
        share = f"{left_out.bytes_share:.0%} of its traffic"
        omitted = f"what the suite leaves out ({listing(left_out.what)}: {share}), {omitted}"
    if not (layers and layers.measured_ms) or mixes_methods(module) or rests_on_doubt(module) or module["too_low"]:
        text += f" Its layers leave out {omitted}"
    elif abs((times := module["median_ms"] / layers.measured_ms) - 1) > _CLOSE:
        text += f" It takes {times:.2f}x as long as its layers in PyTorch"
        fuses = ": it may fuse layers, and each reads what the one before left in the cache."
        text += f", which leave out {omitted}" if times > 1 else fuses
    return Cell(text, "dim")


def _step_notes(step: Row, name: str, total: Total | None) -> Iterator[Cell]:
    if not is_missing(step["reason"]):
        yield Cell(f"The step on {name} is {step['status']}: {step['reason']}", status_tone(step["status"]))
    if step["too_low"]:
        yield Cell(f"Some work of the step on {name} escaped the clock, so its time is too low.", "warn")
    if mixes_methods(step):
        yield Cell(f"Of {name} and {VENDOR}, only one could be recorded as a graph, so they have no ratio.", "warn")
    if step["backend"] == MODULE and step["median_ms"] > 0:
        yield _module_note(step, total)


def _step_cells(step: Row, total: Total | None) -> list[Cell | str]:
    added = total.collectives_ms if total else 0
    ms, vendor_ms = (step[name] + (added or 0) for name in ("median_ms", "vendor_ms"))
    rate = total.rate(step["honest_ms"] + (added or 0)) if total else None
    is_disturbed = step["disturbed"] or (total and total.measured_ms and len(total.disturbing))
    return [
        number(ms, tone="strong"),
        Cell("left out", "warn") if added is None else number(added or None),
        percent(step["spread"], 1, "dim"),
        doubted(number(rate, tone="strong"), is_disturbed),
        doubted(ratio(None if mixes_methods(step) else vendor_ms / ms), rests_on_doubt(step)),
        number(total.sum_ms if total and len(total.timed) == len(total.cases) else None),
        listing([f"{count:,} {kernel}" for kernel, count in (step["tile"] or {}).items()]),
        "" if step["method"] == "clock" else step["method"] or "",
        check_cell(step),
    ]


def whole_steps(table: pd.DataFrame, totals: Sequence[Total]) -> list[Table | Cell]:
    if not (steps := rows_in(table[table["is_step"]])) or not totals:
        return []
    parts, rows, notes = {(total.step, total.backend): total for total in totals}, [], list[Cell]()
    for step in steps:
        name = joined(step["backend"], step["step"])
        total = parts.get((step["step"], VENDOR if step["backend"] == MODULE else step["backend"]))
        rows.append([name, *_step_cells(step, total)])
        notes += _step_notes(step, name, total)
    figures = [">ms", ">collectives", ">±", f">{totals[0].unit}/s", ">/torch", ">sum ms"]
    headers = ["backend", *figures, "cases run", "timed by", "check"]
    caption = _ADDED if any(total.collectives_ms for total in totals) else ""
    return [Table("the step as one launch", headers, rows, caption, spare=("cases run", "±")), *notes]
