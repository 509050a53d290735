"""A history's present levels and change points, and where each case stands with the gate."""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

import pandas as pd

from gpubench.analysis.changes import change_points
from gpubench.analysis.differences import coinciding, commit_range, short_commit
from gpubench.analysis.gate import gate_rows
from gpubench.results.acceptance import Acceptance
from gpubench.results.history import History, Series, Station
from gpubench.results.table import Row, rows_in

_PRESENT_RUNS = 10


@dataclass(frozen=True)
class Change:
    index: int  # of the first run at the new level
    date: datetime
    commit: str  # that run's
    commits: str  # the range that holds the cause
    before_ms: float
    after_ms: float
    also: list[str]
    accepted: str | None  # the reason, if the new level was accepted


@dataclass(frozen=True)
class Trend:
    level_ms: float
    changes: list[Change]


def trend(series: Series, least_change: float, acceptances: Sequence[Acceptance] = ()) -> Trend:
    times = series.times_ms
    cuts = change_points(times, least_change)
    levels = [statistics.median(times[first:end]) for first, end in pairwise([0, *cuts, len(times)])]
    changes = []
    for (at, end), (before_ms, after_ms) in zip(pairwise([*cuts, len(times)]), pairwise(levels), strict=True):
        before, after = series[at - 1], series[at]
        commits = short_commit(after.run.software), commit_range(before, after)
        reason = acceptance_reason(series[at:end], acceptances, is_open=end == len(times))
        changes.append(Change(at, after.run.started, *commits, before_ms, after_ms, coinciding(before, after), reason))
    return Trend(statistics.median(times[max(cuts, default=0) :][-_PRESENT_RUNS:]), changes)


def acceptance_reason(rows: Sequence[Row], acceptances: Sequence[Acceptance], is_open: bool = True) -> str | None:
    """The reason of this case's last acceptance during these runs, or with `is_open` since the first of them."""
    first, last = rows[0], rows[-1]
    reasons = [
        one.reason
        for one in acceptances
        if one.station == first.run.station
        and first.run.started <= one.run_started
        and (is_open or one.run_started <= last.run.started)
        and any(case.key.job == first.key.job for case in one.cases)
    ]
    return reasons[-1] if reasons else None


def gate_states(
    table: pd.DataFrame, history: History, acceptances: Sequence[Acceptance]
) -> dict[Station, dict[tuple[str, str, str], str]]:
    """The gate's verdict on each case, by its key's job, in the latest run of each suite."""
    latest = {(run.station, run.suite): run for run in table["run"].unique()}
    states: dict[Station, dict[tuple[str, str, str], str]] = {station: {} for station in history}
    for run in sorted((run for run in latest.values() if run.station in history), key=lambda run: run.started):
        earlier = {
            key: Series(series[:count])
            for key, series in history[run.station].items()
            if (count := bisect_left(series, run.started, key=lambda row: row.run.started))
        }
        findings = gate_rows(list(rows_in(table[table["run"] == run])), earlier, acceptances)
        states[run.station] |= {finding.key.job: finding.verdict for finding in findings}
    return states
