"""The pages for one result: its times, its checks and its trials."""

import math
from collections import Counter
from typing import Any

import pandas as pd

from gpubench.report import charts
from gpubench.report.page import Cell, Outcome, Page, Table, is_missing, number, percent, ratio
from gpubench.report.rivals import side_by_side
from gpubench.report.steps import in_step, steps, totals, whole_steps
from gpubench.report.variants import loss_lines, variant_tables
from gpubench.report.wording import (
    SHORT_PASS,
    case_names,
    check_cell,
    device_text,
    full_name,
    preamble,
    remarks,
    status_tone,
    tensor_core_notes,
)
from gpubench.results import Run, cases_frame
from gpubench.results.frames import VENDOR, spread, trials_frame
from gpubench.results.table import STEP, STEP_LAYER
from gpubench.units import tile_text


def _tile_legend(part: pd.DataFrame) -> str:
    """Names the parameters that follow x, y and z, which differ between kernels."""
    tiles = (tuple(tile) for tile in part["tile"] if isinstance(tile, dict))
    forms = dict.fromkeys(
        f"x,y,z {','.join(names[3:])}" for names in tiles if names[:3] == ("x", "y", "z") and names[3:]
    )
    usual, *others = sorted(forms, key=lambda form: "pz" in form) or [""]
    return (
        "".join([f"tile: {usual}", *(f"; for recurrent steps {form}" for form in others if "pz" in form), "."])
        if usual
        else ""
    )


def _cases_table(title: str, part: pd.DataFrame) -> Table:
    def cells(row: dict[Any, Any]) -> list[Cell | str]:
        is_product = row["is_product"]
        return [
            row["layer"] + (f" x{row['repeat']}" if row["repeat"] > 1 else ""),
            SHORT_PASS.get(row["pass"], row["pass"]),
            row["dtype"] if part["dtype"].nunique() > 1 else "",
            "" if is_missing(row["tile"]) else tile_text(row["tile"]),
            number(row["median_ms"], tone="strong"),
            percent(row["spread"], 1, "dim"),
            number(row["gflop_s"] if is_product else None),
            number(None if is_product else row["gb_s"]),
            percent(row["roofline"]),
            ratio(None if row["backend"] == VENDOR else row["gain"]),
            ratio(row["vs_vendor"]),
            number(row["energy_j"]),
            check_cell(row),
        ]

    headers = [
        "layer",
        "pass",
        "dtype",
        "tile",
        ">ms",
        ">±",
        ">GFLOP/s",
        ">GB/s",
        ">roof",
        ">gain",
        ">/torch",
        ">J",
        "check",
    ]
    return Table(title, headers, [cells(row) for row in part.to_dict("records")], _tile_legend(part))


def _summary(frame: pd.DataFrame) -> Cell:
    counts = Counter(frame["status"])
    text = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no cases"
    return Cell(f"{text}.", "good" if set(counts) == {"ok"} else "warn" if set(counts) <= {"ok", "skipped"} else "bad")


def _outcomes(run: Run, frame: pd.DataFrame) -> list[Outcome]:
    def outcome(row: dict[Any, Any]) -> Outcome:
        if row["status"] != "ok":
            state: Any = "skipped" if row["status"] == "skipped" else "failure"
            return Outcome(run.suite.name, full_name(row), state, f"{row['status']}: {row['reason']}")
        ms, spread_ms = (
            None if is_missing(value) else value for value in (row["median_ms"], row["spread"] * row["median_ms"])
        )
        detail = f"{device_text(run)}; tile {tile_text(None if is_missing(row['tile']) else row['tile'])}"
        return Outcome(run.suite.name, full_name(row), "passed", detail, ms, spread_ms, str(run.suite.left_out or ""))

    whole = {"layer": STEP_LAYER, "pass": STEP, "kernel": "builtin", "tile": None}
    timed_whole: list[Any] = [
        whole | vars(step) | {"median_ms": step.median_ms or math.nan, "spread": spread(step.samples_ms) or math.nan}
        for step in run.steps
    ]
    unfinished = [] if run.complete else [Outcome(run.suite.name, "complete", "failure", "the run is incomplete")]
    return [*map(outcome, frame.to_dict("records") + timed_whole), *unfinished]


def run_page(run: Run) -> Page:
    if run.settings.get("command") == "verify":
        return verify_page(run)
    frame = cases_frame(run)
    parts = list(steps(frame))
    legend = ["± is half the interquartile range"]
    for column, meaning in (
        ("roofline", "roof the share of the roofline reached"),
        ("gain", "gain the speed-up over the better of the suite's tile and the default"),
        ("vs_vendor", "/torch, and a ratio in brackets, the speed relative to the vendor's library"),
    ):
        legend += [meaning] if frame[column].notna().any() else []
    page = Page(f"{run.suite.name} on {device_text(run)}", frame, [*preamble(run)])
    page.blocks += [_cases_table(title, part) for title, part in parts]
    page.blocks += [
        *totals(run, frame, "; ".join(legend) + "."),
        *side_by_side(run),
        *whole_steps(run),
        *variant_tables(run, frame),
        *loss_lines(frame),
    ]
    if run.device.kind == "cuda" and frame["flush"].eq(False).any():
        page.blocks.append(Cell("Timed with a warm L2 cache (--no-flush): do not compare with flushed times.", "warn"))
    page.blocks += tensor_core_notes(frame.loc[(frame["dtype"] != "float32") & frame["is_product"], "backend"])
    page.blocks += [*remarks(frame), _summary(frame)]
    page.outcomes = _outcomes(run, frame)
    page.charts = lambda: [
        *(charts.time_by_layer(title, in_step(part)) for title, part in parts),
        *charts.roofline(run, parts),
        *(chart for pair in zip(case_names(frame), run.cases, strict=True) for chart in charts.landscape(*pair)),
    ]
    return page


def verify_page(run: Run) -> Page:
    frame = cases_frame(run)
    frame["tiles_checked"] = [max(len(case.trials), case.status != "skipped") for case in run.cases]

    def cells(row: dict[Any, Any]) -> list[Cell | str]:
        errors = ("" if is_missing(row[name]) else f"{row[name]:.1e}" for name in ("error", "bound"))
        tile = "" if is_missing(row["tile"]) else tile_text(row["tile"])
        exact = "" if is_missing(row["exact"]) or row["exact"] == "none" else row["exact"]
        count = str(row["tiles_checked"]) if frame["tiles_checked"].max() > 1 else ""
        return [row["layer"], row["pass"], tile, count, exact, *errors, check_cell(row)]

    headers = ["layer", "pass", "tile", ">tiles", "exact", ">error", ">bound", "check"]
    tables = [Table(title, headers, [cells(row) for row in part.to_dict("records")]) for title, part in steps(frame)]
    blocks: list[Table | Cell] = [*preamble(run), *tables, *loss_lines(frame), *remarks(frame), _summary(frame)]
    if run.settings.get("chain"):
        source = run.settings.get("images") or "seeded input"
        blocks.insert(
            1, Cell(f"Each layer was checked on what the layers beside it gave, starting from {source}.", "dim")
        )
    return Page(f"{run.suite.name} checked on {device_text(run)}", frame, blocks, outcomes=_outcomes(run, frame))


def trials_page(run: Run) -> Page:
    page = Page(f"{run.suite.name}: trials on {device_text(run)}", trials_frame(run), [*preamble(run)])
    for name, case in zip(case_names(cases_frame(run)), run.cases, strict=True):
        rows: list[list[Cell | str]] = [
            [
                Cell(str(order), value=order),
                Cell(tile_text(trial.tile), "strong" if trial.tile == case.tile else ""),
                number(trial.median_ms),
                Cell(
                    "chosen" if trial.tile == case.tile and case.status == "ok" else trial.status,
                    status_tone(trial.status),
                ),
                trial.reason or "",
            ]
            for order, trial in sorted(enumerate(case.trials, 1), key=lambda pair: pair[1].median_ms or float("inf"))
        ]
        if rows:
            shares = {trial.share or (trial.batch or case.batch) / case.batch for trial in case.trials} - {1}
            caption = f"These times are for a slice with {shares.pop():.0%} of the case's work." if shares else ""
            title = f"{name} ({','.join(case.trials[0].tile)})"
            page.blocks.append(Table(title, [">try", "tile", ">ms", "outcome", "reason"], rows, caption))
    if page.frame.empty:
        page.blocks.append(Cell("This run has no trials: it was not tuned."))
    return page
