"""What every page of one result says of how its cases ended."""

import math
from typing import Any

import pandas as pd

from gpubench.errors import InputError
from gpubench.report.figures import is_missing
from gpubench.report.page import Cell, CiCase, Tone
from gpubench.report.wording import case_names, device_text, full_name, tally
from gpubench.results import FAILED, Run
from gpubench.results.frames import with_rates
from gpubench.results.table import Row, read_table, rows_in
from gpubench.units import counted, listing, tile_text


def case_weights(part: pd.DataFrame) -> list[float]:
    """How much each row matters when a table is cut: failures first, and then time in the step."""
    times = part["median_ms"] * part["repeat"].clip(lower=1)
    return times.fillna(0).where(~part["status"].isin(FAILED), math.inf).tolist()


def status_tally(frame: pd.DataFrame) -> Cell:
    statuses = set(frame["status"])
    tone: Tone = "good" if statuses == {"ok"} else "warn" if statuses <= {"ok", "skipped"} else "bad"
    return Cell(f"Cases: {tally(frame['status'])}.", tone)


def failures_text(frame: pd.DataFrame) -> str:
    failed = [name for name, status in zip(case_names(frame), frame["status"], strict=True) if status in FAILED]
    return f"{len(failed):,} of {counted(len(frame), 'case')} FAILED: {listing(failed)}." if failed else ""


def ci_cases(run: Run, table: pd.DataFrame) -> list[CiCase]:
    def outcome(row: Row) -> CiCase:
        if row["status"] != "ok":
            state: Any = "skipped" if row["status"] == "skipped" else "failure"
            return CiCase(run.suite.name, full_name(row), state, f"{row['status']}: {row['reason']}")
        ms, spread_ms = (None if is_missing(ms) else ms for ms in (row["honest_ms"], row["spread"] * row["honest_ms"]))
        detail = "; ".join([device_text(run), f"tile {tile_text(row['tile'])}", *row["flags"]])
        return CiCase(run.suite.name, full_name(row), "passed", detail, ms, spread_ms, str(run.suite.left_out or ""))

    unfinished = [] if run.complete else [CiCase(run.suite.name, "complete", "failure", "the run is incomplete")]
    return [*map(outcome, rows_in(table)), *unfinished]


def rated(run: Run) -> pd.DataFrame:
    if not run.cases:
        raise InputError(f"{run.path}: the result has no cases")
    return with_rates(read_table(run))
