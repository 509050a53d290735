"""The page for the regression gate."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpubench.analysis.judgement import LEAST_HISTORY
from gpubench.errors import MachineError
from gpubench.report.cautions import few, preamble, verdict_cell
from gpubench.report.figures import change, number
from gpubench.report.page import Cell, Page, Table, Tone
from gpubench.report.ruling import FAILING, Finding, Ruling, ruling, tone_of, unfinished
from gpubench.report.steps import left_out_notes
from gpubench.report.wording import case_names, full_name, tally
from gpubench.results import Run
from gpubench.results.table import STEP, Row, rows_in
from gpubench.units import listing

_TOO_LARGE = "too large for memory"
_COLUMNS = [
    "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "verdict", "reason", "median_ms", "baseline_ms",
    "ratio", "limit", "runs", "coincides", "flags",
]  # fmt: skip


def _explanation(row: Row) -> str:
    also = f"; it coincides with {', '.join(row['coincides'])}" if row["coincides"] else ""
    return f"{row['reason']}{also}"


def gate_ruling(group: str, findings: pd.DataFrame, is_complete: bool) -> Ruling:
    """A history has to start somewhere, so one that is too young to judge any case by is no error."""

    def finding(name: str, row: Row) -> Finding:
        verdict = _TOO_LARGE if "too_large" in row["flags"] and row["verdict"] == "skipped" else row["verdict"]
        figures = row["median_ms"], row["ratio"], row["judged"]
        tracked_as = row["layer"] if verdict == "fault" else full_name(row)  # a fault is the card's, and no case's
        return Finding(group, tracked_as, name, verdict, _explanation(row), *figures)

    each = [*map(finding, case_names(findings), rows_in(findings)), *unfinished(group, is_complete)]
    is_young = findings["is_young"].any() and (findings["is_young"] | (findings["runs"] < LEAST_HISTORY)).all()
    found = ruling(each, 0 if is_young else MachineError.exit_code, [_TOO_LARGE])
    is_waiting = not found.exit_code and findings["suspect"].any()
    return found._replace(word="has a slowdown to confirm") if is_waiting else found


def _argument(path: object) -> str:
    """A path that no command takes for an option."""
    return os.path.join(os.curdir, str(path)) if str(path).startswith("-") else str(path)  # noqa: PTH118


def _findings_blocks(findings: pd.DataFrame) -> tuple[Table, list[Cell]]:
    """Their table and their reasons, the gravest first."""
    # A change weighs 1 at most, so it only orders findings that are equally grave.
    gravity = 4 * findings["verdict"].isin(FAILING) + 2 * findings["suspect"]
    weight = gravity + (findings["ratio"] - 1).abs().clip(upper=1).fillna(0)
    named = findings.assign(name=case_names(findings), gravity=gravity, weight=weight)
    named = named.sort_values("gravity", ascending=False, kind="stable")
    rows: list[list[Cell | str]] = []
    said: dict[tuple[str, Tone], list[str]] = defaultdict(list)
    for row in rows_in(named):
        times = number(row["baseline_ms"]), number(row["median_ms"])
        changes = change(row["ratio"], "strong"), change(row["limit"], "dim")
        runs = Cell(str(row["runs"]), value=row["runs"]) if row["median_ms"] > 0 else ""
        rows.append([row["name"], *times, *changes, runs, verdict_cell(row["verdict"], row["flags"])])
        if row["verdict"] != "same" or "again" in row["reason"]:
            said[_explanation(row), tone_of(row["verdict"])].append(row["name"])
    headers = ["case", ">baseline ms", ">ms", ">change", ">limit", ">runs", "verdict"]
    reasons = [Cell(f"{listing(names)}: {text}.", tone) for (text, tone), names in said.items()]
    return Table("", headers, rows, weights=named["weight"].tolist()), few(reasons)


def _step_notes(run: Run) -> list[Cell]:
    notes = left_out_notes([run])
    if any(case.ranks > 1 for case in run.cases):
        notes.append(Cell("A step's row is its launch alone. Its collectives are judged as cases of their own.", "dim"))
    return notes


def gate_page(run: Run, findings: pd.DataFrame, history: Path, warnings: Sequence[str] = ()) -> Page:
    found, (table, reasons) = gate_ruling(run.suite.name, findings, run.complete), _findings_blocks(findings)
    blocks: list[Table | Cell] = [found.headline, *preamble(run)]
    blocks += [Cell(f"Warning: {warning}", "warn") for warning in warnings]
    blocks += [table, *(_step_notes(run) if (findings["op"] == STEP).any() else []), *reasons]
    blocks.append(Cell(f"{tally(findings['verdict'])}.", "bad" if found.exit_code else "strong"))
    if findings["verdict"].isin(["regression", "vanished"]).any():
        command = ["gpubench", "accept", _argument(run.path), "--history", _argument(history), "--reason", "WHY"]
        blocks += [Cell("If that was meant, make it the new baseline:"), Cell(f"  {shlex.join(command)}")]
    where = f"{run.device.name} ({run.machine.label})" if run.machine.label else run.device.name
    title = f"{run.suite.name} on {where}: the gate {found.word}"
    return Page(title, findings[_COLUMNS], blocks, outcomes=found.outcomes, exit_code=found.exit_code)
