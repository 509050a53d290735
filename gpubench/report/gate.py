"""The page for the regression gate."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpubench.errors import MachineError
from gpubench.report.page import Cell, Page, Table, Tone, change, number
from gpubench.report.ruling import FAILING, Finding, Ruling, ruling, tone_of, unfinished
from gpubench.report.steps import left_out_notes
from gpubench.report.wording import case_names, few, full_name, preamble, verdict_cell
from gpubench.results import Run
from gpubench.results.table import STEP, Row, rows_in
from gpubench.units import listing

_TOO_LARGE = "too large for memory"
_COLUMNS = [
    "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "verdict", "reason", "median_ms", "baseline_ms",
    "ratio", "limit", "runs", "coincides", "flags",
]  # fmt: skip


def _explanation(row: Row) -> str:
    return str(row["reason"]) + f"; it coincides with {', '.join(row['coincides'])}" * bool(row["coincides"])


def gate_ruling(group: str, findings: pd.DataFrame, is_complete: bool) -> Ruling:
    """A history has to start somewhere, so one that is too young to judge by is no error."""
    each = [
        Finding(
            group,
            full_name(row),
            name,
            _TOO_LARGE if "too_large" in row["flags"] and row["verdict"] == "skipped" else row["verdict"],
            _explanation(row),
            row["median_ms"],
            row["ratio"],
            row["judged"],
        )
        for name, row in zip(case_names(findings), rows_in(findings), strict=True)
    ]
    found = ruling(
        each + unfinished(group, is_complete), 0 if findings["is_young"].any() else MachineError.exit_code, [_TOO_LARGE]
    )
    is_waiting = not found.exit_code and findings["suspect"].any()
    return found._replace(word="has a slowdown to confirm") if is_waiting else found


def _argument(path: object) -> str:
    """A path that no command takes for an option."""
    return os.path.join(os.curdir, str(path)) if str(path).startswith("-") else str(path)  # noqa: PTH118


def gate_page(run: Run, findings: pd.DataFrame, history: Path, warnings: Sequence[str] = ()) -> Page:
    found = gate_ruling(run.suite.name, findings, run.complete)
    where = f"{run.device.name} ({run.machine.label})" if run.machine.label else run.device.name
    blocks = [found.headline, *preamble(run), *(Cell(f"Warning: {warning}", "warn") for warning in warnings)]
    title = f"{run.suite.name} on {where}: the gate {found.word}"
    page = Page(title, findings[_COLUMNS], [*blocks], outcomes=found.outcomes, exit_code=found.exit_code)
    gravity = 4 * findings["verdict"].isin(FAILING) + 2 * findings["suspect"]
    named = findings.assign(name=case_names(findings), gravity=gravity).sort_values(
        "gravity", ascending=False, kind="stable"
    )
    rows: list[list[Cell | str]] = [
        [
            row["name"],
            number(row["baseline_ms"]),
            number(row["median_ms"]),
            change(row["ratio"], "strong"),
            change(row["limit"], "dim"),
            Cell(str(row["runs"]), value=row["runs"]) if row["median_ms"] > 0 else "",
            verdict_cell(row["verdict"], row["flags"]),
        ]
        for row in rows_in(named)
    ]
    weights = named["gravity"] + (named["ratio"] - 1).abs().clip(upper=1).fillna(0)
    headers = ["case", ">baseline ms", ">ms", ">change", ">limit", ">runs", "verdict"]
    page.blocks.append(Table("", headers, rows, weights=weights.tolist()))
    page.blocks += left_out_notes([run] if (findings["op"] == STEP).any() else [])
    said: dict[tuple[str, Tone], list[str]] = defaultdict(list)
    for row in rows_in(named):
        if row["verdict"] != "same" or "again" in row["reason"]:
            said[_explanation(row), tone_of(row["verdict"])].append(row["name"])
    page.blocks += few([Cell(f"{listing(names)}: {text}.", tone) for (text, tone), names in said.items()])
    counts = Counter(findings["verdict"])
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    page.blocks.append(Cell(f"{summary}.", "bad" if found.exit_code else "strong"))
    if counts["regression"] or counts["vanished"]:
        command = ["gpubench", "accept", _argument(run.path), "--history", _argument(history), "--reason", "WHY"]
        page.blocks += [Cell("If that was meant, make it the new baseline:"), Cell(f"  {shlex.join(command)}")]
    return page
