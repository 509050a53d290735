"""Which of a result's cases make up a training step, and what the steps come to."""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from gpubench.ops import OPS, PASSES
from gpubench.report.page import Cell, Table, number, percent, ratio
from gpubench.report.wording import check_cell, implementation, time_text
from gpubench.results import Run
from gpubench.results.format import MODULE, StepResult
from gpubench.samples import spread
from gpubench.units import counted, figure_text

_CLOSE = 0.2  # a module and the sum of its layers need no explaining within this


def steps(frame: pd.DataFrame, apart: tuple[str, ...] = ("dtype", "batch")) -> Iterator[tuple[str, pd.DataFrame]]:
    """The cases of one implementation and one dtype and batch. All but variants and asides make one step."""
    if frame.empty:
        return
    swept = [name for name in apart if frame.groupby("layer")[name].nunique().max() > 1]
    for _, part in frame.groupby(["backend", "kernel", *swept], sort=False):
        first = part.iloc[0]
        values = [f"batch {first[name]}" if name == "batch" else first[name] for name in swept]
        yield ", ".join([implementation(first["backend"], first["kernel"]), *values]), part


def in_step(part: pd.DataFrame) -> pd.DataFrame:
    return part[part["variant_of"].isna() & (part["repeat"] > 0)]


def lacking(run: Run, part: pd.DataFrame) -> int:
    """The passes of the suite's step that were not among these cases, as --layer and --pass leave them out."""
    listed = {
        (layer.get("name"), name)
        for layer in run.suite.layers
        if not layer.get("aside")
        for name in layer.get("passes", ())
    }
    return len(listed - set(zip(part["layer"], part["pass"], strict=True)))


def has_a_rate(run: Run, part: pd.DataFrame) -> bool:
    """A total that lacks a case or a product would make a rate look better than it is."""
    has_products = not (run.suite.left_out and run.suite.left_out.products)
    return has_products and run.complete and not lacking(run, part) and bool((part["status"] == "ok").all())


def _unit(frame: pd.DataFrame) -> str:
    has_images = any("channels" in shape.get("input", ()) for shape in frame["shape"])
    return "images" if has_images else "tokens" if in_step(frame)["tokens"].notna().any() else "samples"


def _per_step(part: pd.DataFrame, unit: str) -> float | None:
    """The input's images, samples or tokens."""
    batches = {
        row["batch"] for row in part.to_dict("records") if not (row["op"] in OPS and OPS[row["op"]].stands_alone)
    }
    if len(batches) != 1:
        return None
    return next(iter(part["tokens"].dropna()), None) if unit == "tokens" else float(batches.pop())


def _totals_row(run: Run, title: str, part: pd.DataFrame, unit: str) -> list[Cell | str]:
    timed, wanted = part[part["status"] == "ok"], len(part) + lacking(run, part)
    by_pass = timed.groupby("pass")["step_ms"].sum()
    total_ms, count = by_pass.sum() if len(timed) else None, _per_step(part, unit)
    rivalled = timed.dropna(subset=["vendor_ms"])
    paired = (
        rivalled.assign(vendor_ms=rivalled["vendor_ms"] * rivalled["repeat"])
        .groupby("pass")[["vendor_ms", "step_ms"]]
        .sum()
    )
    rate = 1e3 * count / total_ms if count and total_ms and has_a_rate(run, part) else None

    def against_vendor(cell: Cell, sums: Any) -> Cell:
        is_paired = sums is not None and sums["step_ms"] > 0
        return cell._replace(text=f"{cell.text} ({sums['vendor_ms'] / sums['step_ms']:.2f}x)") if is_paired else cell

    return [
        title,
        *(against_vendor(number(by_pass.get(p)), paired.loc[p] if p in paired.index else None) for p in PASSES),
        against_vendor(number(total_ms, tone="strong"), paired.sum()),
        number(rate, tone="strong"),
        "" if len(timed) == wanted else Cell(f"{len(timed)} of {wanted}", "warn"),
    ]


def left_out_notes(runs: Iterable[Run]) -> list[Cell]:
    """Notes on what the suites leave out of their models, to show beside any total."""
    notes = {str(one): one.products for run in runs if (one := run.suite.left_out)}
    return [Cell(note, "bad" if has_products else "warn") for note, has_products in notes.items()]


def totals(run: Run, frame: pd.DataFrame) -> list[Table | Cell]:
    unit, parts = _unit(frame), [(title, in_step(part)) for title, part in steps(frame)]
    total = "selection" if lacking(run, frame) else "step"
    headers = ["backend", *(f">{name}" for name in PASSES), f">{total}", f">{unit}/s", ">cases"]
    return [
        Table("totals in ms", headers, [_totals_row(run, *part, unit) for part in parts]),
        *left_out_notes([run]),
    ]


def step_conclusion(run: Run, frame: pd.DataFrame) -> str:
    """The fastest of the steps that have the most cases, and where its time goes."""
    parts = [
        (title, part, timed)
        for title, every in steps(frame)
        for part in [in_step(every)]
        if len(timed := part[part["status"] == "ok"])
    ]
    if not parts:
        return "No case of the step was timed."
    title, part, timed = min(parts, key=lambda one: (-len(one[2]), one[2]["step_ms"].sum()))
    ms, unit, by_layer = timed["step_ms"].sum(), _unit(frame), timed.groupby("layer")["step_ms"].sum()
    is_whole = len(timed) == len(part) + lacking(run, part) and run.complete and not run.imported
    subject = "One step takes" if is_whole else f"The {counted(len(timed), 'timed case')} take{'s' * (len(timed) == 1)}"
    text = f"{subject} {time_text(ms)}" + (f" on {title}" if len(parts) > 1 else "")
    if has_a_rate(run, part) and ms and (count := _per_step(part, unit)):
        text += f": {figure_text(1e3 * count / ms)} {unit}/s"
    if run.suite.left_out:
        text += ", without what the suite leaves out"
    return f"{text}." + (
        f" {by_layer.idxmax()} takes the most, {by_layer.max() / ms:.0%}." if len(by_layer) > 1 and ms else ""
    )


def _module_note(run: Run, step: StepResult) -> Cell:
    text = "The module's output was checked only for NaNs, and its parts are the layers' times in PyTorch."
    if step.median_ms and step.parts_ms and abs(step.parts_ms / step.median_ms - 1) > _CLOSE:
        left_out = (
            f"what was left out ({run.suite.left_out.bytes_share:.0%} of its traffic), " if run.suite.left_out else ""
        )
        text += (
            f" It is slower than their sum, as it also pays for {left_out}any norm or activation that it spells out in "
            "several operators, Python between the layers, fresh memory, and weights that are not in a cache."
            if step.median_ms > step.parts_ms
            else " It is faster than their sum, as it may fuse layers, reads what the layer before left in the cache, "
            "and on a GPU overlaps its launches."
        )
    return Cell(text, "dim")


def whole_steps(run: Run) -> list[Table | Cell]:
    rows: list[list[Cell | str]] = [
        [
            step.backend,
            step.dtype,
            str(step.batch),
            number(step.median_ms, tone="strong"),
            percent(spread(step.samples_ms), 1, "dim"),
            number(step.parts_ms),
            ratio(step.median_ms / step.parts_ms if step.median_ms and step.parts_ms else None),
            check_cell({"status": step.status, "flags": step.flags}),
        ]
        for step in run.steps
    ]
    headers = ["backend", "dtype", ">batch", ">whole step ms", ">±", ">sum of parts ms", ">ratio", "check"]
    reasons = [
        Cell(f"The step on {step.backend} is {step.status}: {step.reason}", "warn") for step in run.steps if step.reason
    ]
    reasons += [_module_note(run, step) for step in run.steps if step.backend == MODULE and step.median_ms]
    return [Table("the whole step as one launch", headers, rows), *reasons] if rows else []
