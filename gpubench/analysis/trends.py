"""A history's present levels and change points, and where each case stands with the gate."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from gpubench.analysis.changes import change_points
from gpubench.analysis.differences import coinciding, commit_range, short_commit
from gpubench.analysis.gate import gate
from gpubench.analysis.histories import histories, series_rows
from gpubench.results.acceptance import Acceptance
from gpubench.results.table import Row, rows_in

_PRESENT_RUNS = 10
_NAMING = ("device", "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "flush")


def trends(
    table: pd.DataFrame, acceptances: Sequence[Acceptance], least_change: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each history and case with its series, and the gate's findings on each suite's latest run."""
    table = table.assign(own=histories(table))
    runs = table.drop_duplicates("number")
    runs = runs[[not run.is_verify for run in runs["header"]]].drop_duplicates(["own", "suite"], keep="last")
    found = [
        gate(table, run["number"], acceptances).assign(history=run["own"], complete=run["complete"])
        for run in rows_in(runs)
    ]
    findings = pd.concat(found, ignore_index=True).drop_duplicates(["history", "job"], keep="last")
    standings = findings.rename(columns={"verdict": "gate"}).set_index(["history", "job"])[["gate", "flags"]]
    states: Any = standings.to_dict("index")
    records = [
        _trend(rows, acceptances, least_change) | states.get((history, rows["job"].iloc[0]), {"gate": ""})
        for (history, _), rows in series_rows(table).assign(own=table["own"]).groupby(["own", "series"], sort=False)
    ]
    return pd.DataFrame(records), findings


def _reason(accepted: Sequence[Acceptance], series: pd.DataFrame, first: int, end: int) -> str | None:
    """That of the last acceptance during these runs, or since the first of them if they are the latest."""
    for one in reversed(accepted):
        is_before_the_end = end == len(series) or one.run_started <= series["started"].iloc[end - 1]
        if series["started"].iloc[first] <= one.run_started and is_before_the_end:
            return one.reason
    return None


def _change(series: pd.DataFrame, first: int, at: int, end: int) -> Row:
    """From the level of the runs from `first`, to that of those from `at` up to `end`."""
    (before, after), old, new = rows_in(series.iloc[at - 1 : at + 1]), series.iloc[first:at], series.iloc[at:end]
    return {
        "date": after["started"].isoformat(),
        "commit": short_commit(after["header"]),
        "commits": commit_range(before, after),
        "before_ms": float(old["settled_ms"].median()),
        "after_ms": float(new["settled_ms"].median()),
        "also": coinciding(before, after),
        "disturbed": any(level["disturbed"].mean() >= 0.5 for level in (old, new)),
    }


def _trend(series: pd.DataFrame, acceptances: Sequence[Acceptance], least_change: float) -> Row:
    times, (last,) = series["settled_ms"].tolist(), rows_in(series.tail(1))
    label, edges = last["header"].machine.label, [0, *change_points(times, least_change), len(times)]
    here = (one for one in acceptances if one.history == (last["device"], label))
    accepted = [one for one in here if any(case.job == last["job"] for case in one.cases)]
    changes = [
        _change(series, first, at, end) | {"accepted": _reason(accepted, series, at, end)}
        for (first, at), (_, end) in pairwise(pairwise(edges))
    ]
    whose = {"machine": label, "history": last["own"], "device_kind": last["device_kind"]}
    level_ms = statistics.median(times[edges[-2] :][-_PRESENT_RUNS:])
    figures = {"runs": len(times), "last": last["started"], "level_ms": level_ms, "changes": changes}
    standing = {"latest_ms": last["median_ms"], "flags": last["flags"]}
    standing["accepted"] = _reason(accepted, series, 0, len(times))
    drawn = {"dates": series["started"].array, "times_ms": times}
    return {name: last[name] for name in _NAMING} | whose | figures | standing | drawn
