"""What a run's steps come to: as the sum of their cases, and as one launch."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from gpubench.ops import PASSES
from gpubench.report.page import Cell, Table, is_missing, number, percent, ratio
from gpubench.report.wording import check_cell, flag_words, mixes_methods, time_text
from gpubench.results import FAILED, Run
from gpubench.results.format import BEST, MODULE
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, leading
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, figure_text, listing

_CLOSE = 0.1  # a module and the step of its layers need no explaining within this


def by_kernel(cases: pd.DataFrame, apart: str = "step") -> Iterator[tuple[str, pd.DataFrame]]:
    """The cases of each backend or plugin's kernel, and of each step or each dtype that is swept."""
    is_swept = apart == "step" or cases.groupby("layer")[apart].nunique().max() > 1
    for (name, value), part in cases.groupby(
        ["implementation", cases[apart] if is_swept else cases[apart].str[:0]], sort=False
    ):
        yield ", ".join(filter(None, (str(name), str(value)))), part


def left_out_notes(runs: Iterable[Run]) -> list[Cell]:
    """Notes on what the suites leave out of their models, to show beside any total."""
    notes = {str(one): one.products for run in runs if (one := run.suite.left_out)}
    return [Cell(note, "bad" if has_products else "warn") for note, has_products in notes.items()]


def _sum_cell(rows: pd.DataFrame, tone: str = "") -> Cell:
    """With the vendor's sum over this one, where both have times."""
    cell = number(rows["step_ms"].sum() if len(rows) else None, tone="strong" if tone else "")
    own_ms = rows["vendor_ms"].mask(rows["implementation"] == VENDOR, rows["median_ms"])
    if rows["vendor_ms"].isna().all() or not (paired := rows[own_ms.notna()])["step_ms"].sum():
        return cell
    speed = (own_ms * rows["weight"]).sum() / paired["step_ms"].sum()
    return cell._replace(text=f"{cell.text} ({speed:.2f}x{'*' * any(map(mixes_methods, rows_in(rows)))})")


def sums(totals: Sequence[Total]) -> list[Table | Cell]:
    """A step that was measured has its rate there, and not here too."""
    measured = {total.step for total in leading(totals) if total.measured_ms}
    rows: list[list[Cell | str]] = [
        [
            total.title,
            *(_sum_cell(total.timed[total.timed["pass"] == name]) for name in PASSES),
            _sum_cell(total.timed, "strong"),
            number(None if total.step in measured else total.rate(total.sum_ms), tone="strong"),
            "" if len(total.timed) == total.wanted else Cell(f"{len(total.timed)} of {total.wanted}", "warn"),
        ]
        for total in totals
    ]
    name = "selection" if all(total.lacking for total in totals) else "sum"
    headers = ["backend", *(f">{one}" for one in PASSES), f">{name}", f">{totals[0].unit}/s", ">cases"]
    caption = f"{BEST} has each case at its fastest backend." * any(total.backend == BEST for total in totals)
    return [Table("sums of the cases, in ms", headers, rows, caption), *left_out_notes([totals[0].run])]


def _rate_text(total: Total) -> str:
    rate = total.rate(total.measured_ms or total.sum_ms)
    return f"{figure_text(rate)} {total.unit}/s" if rate else ""


def _costliest(total: Total) -> str:
    by_layer = total.timed.groupby("layer").agg(ms=("step_ms", "sum"), repeat=("repeat", "max"))
    name, ms, repeat = next(by_layer.nlargest(1, "ms").itertuples())
    subject = f"The {repeat:,.0f} layers like {name} take" if repeat > 1 else f"{name} takes"
    return f" {subject} the most, {ms / total.sum_ms:.0%}." * (len(by_layer) > 1)


def step_conclusion(totals: Sequence[Total]) -> str:
    """The step with the most cases and the best rate, where its time goes, and the other steps' rates."""
    if not (firsts := [total for total in leading(totals) if total.sum_ms > 0]):
        return "No case of the step was timed."
    total = min(firsts, key=lambda one: (-len(one.timed), -(one.rate(one.measured_ms or one.sum_ms) or 0), one.sum_ms))
    kernels = listing(list(total.timed["implementation"].unique()))
    where = f" on {kernels}" * (len(totals) > len(firsts)) + f" at {total.step}" * bool(total.step)
    if total.measured_ms and total.whole:
        subject, doubts = "One step" if total.is_whole else "The selection", flag_words(total.whole["flags"])
        text = f"{subject} takes {time_text(total.measured_ms)}{where}, measured as one launch"
    else:
        subject = "One step's cases" if total.is_whole else f"The {counted(len(total.timed), 'timed case')}"
        text = f"{subject} sum{'s' * (subject.endswith('case'))} to {time_text(total.sum_ms)}{where}"
        doubts = flag_words(
            flag
            for flags in total.timed.loc[total.timed["disturbed"], "flags"]
            for flag in flags
            if flag in ("shared", "noisy")
        )
    text += f" ({', '.join(doubts)})" * bool(doubts) + f": {_rate_text(total)}" * bool(_rate_text(total))
    text += ", without what the suite leaves out." if total.run.suite.left_out else "."
    text += f" Its cases sum to {time_text(total.sum_ms)}." * bool(total.measured_ms) + _costliest(total)
    others = [f"{_rate_text(one)} at {one.step}" for one in firsts if one is not total and _rate_text(one)]
    misfits = [
        f" {one.misfit}{f' at {one.step}' * bool(one.step)}, so there is no rate." for one in firsts if one.misfit
    ]
    return text + f" It is {listing(others, 5)}." * bool(others) + "".join(misfits[:2])


def _module_note(module: Row, layers: Total | None) -> Cell:
    text = "The module's output was checked only for NaNs."
    ms = layers and (layers.measured_ms or layers.sum_ms)
    if layers and ms and len(layers.timed) == len(layers.cases) and abs(module["median_ms"] / ms - 1) > _CLOSE:
        left_out = layers.run.suite.left_out
        lacks = (
            f"what the suite leaves out ({listing(left_out.what)}: {left_out.bytes_share:.0%} of its traffic), "
            if left_out
            else ""
        )
        text += f" It takes {module['median_ms'] / ms:.2f}x as long as its layers in PyTorch" + (
            f", which leave out {lacks}the extra operators of any norm or activation that it spells out, "
            "changes of layout, and its Python between the layers."
            if module["median_ms"] > ms
            else ": it may fuse layers, and each reads what the one before left in the cache."
        )
    return Cell(text, "dim")


def whole_steps(table: pd.DataFrame, totals: Sequence[Total]) -> list[Table | Cell]:
    if not (steps := rows_in(table[table["is_step"]])) or not totals:
        return []
    parts, rows, notes = {(total.step, total.backend): total for total in totals}, [], []
    for step in steps:
        is_module, ms = step["backend"] == MODULE, step["median_ms"]
        total = parts.get((step["step"], VENDOR if is_module else step["backend"]))
        sum_ms = total.sum_ms if total and len(total.timed) == len(total.cases) else None
        is_unlike = mixes_methods(step)
        name = ", ".join(filter(None, (step["backend"], step["step"])))
        cells: list[Cell | str] = [name, number(ms, tone="strong"), percent(step["spread"], 1, "dim")]
        cells += [number(total.rate(ms) if total and not step["too_low"] else None, tone="strong")]
        cells += [ratio(None if is_unlike else step["vs_vendor"]), number(sum_ms), ratio(sum_ms and ms / sum_ms)]
        launches = listing([f"{count:,} {kernel}" for kernel, count in (step["tile"] or {}).items()])
        rows.append([*cells, launches, "" if step["method"] == "clock" else step["method"] or "", check_cell(step)])
        if not is_missing(step["reason"]):
            notes.append(
                Cell(
                    f"The step on {name} is {step['status']}: {step['reason']}",
                    "bad" if step["status"] in FAILED else "warn",
                )
            )
        if is_unlike:
            notes.append(
                Cell(f"Of {name} and {VENDOR}, only one could be recorded as a graph, so they have no ratio.", "warn")
            )
        if is_module and ms > 0:
            notes.append(_module_note(step, total))
    headers = [
        "backend",
        ">ms",
        ">±",
        f">{totals[0].unit}/s",
        ">/torch",
        ">sum ms",
        ">over sum",
        "cases run",
        "timed by",
        "check",
    ]
    return [Table("the step as one launch", headers, rows, spare=("cases run", "±", "over sum")), *notes]
