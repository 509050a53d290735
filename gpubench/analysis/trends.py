"""A history's present levels and change points, and where each case stands with the gate."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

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
    states = {(row["history"], row["job"]): row["verdict"] for row in rows_in(findings)}
    records = [
        _trend(rows, acceptances, least_change) | {"gate": states.get((history, rows["job"].iloc[0]), "")}
        for (history, _), rows in series_rows(table).assign(own=table["own"]).groupby(["own", "series"], sort=False)
    ]
    return pd.DataFrame(records), findings


def _trend(series: pd.DataFrame, acceptances: Sequence[Acceptance], least_change: float) -> Row:
    times, dates, (last,) = series["settled_ms"].tolist(), series["started"], rows_in(series.tail(1))
    label, cuts = last["header"].machine.label, change_points(times, least_change)
    own = [
        one
        for one in acceptances
        if one.history == (last["device"], label) and any(case.job == last["job"] for case in one.cases)
    ]

    def reason(first: int, end: int) -> str | None:
        """That of the last acceptance during these runs, or since the first of them if they are the latest."""
        during = (
            one
            for one in own
            if dates.iloc[first] <= one.run_started and (end == len(times) or one.run_started <= dates.iloc[end - 1])
        )
        return next((one.reason for one in reversed(list(during))), None)

    levels = [statistics.median(times[first:end]) for first, end in pairwise([0, *cuts, len(times)])]
    changes = []
    for (at, end), (before_ms, after_ms) in zip(pairwise([*cuts, len(times)]), pairwise(levels), strict=True):
        before, after = rows_in(series.iloc[at - 1 : at + 1])
        when = {
            "date": after["started"].isoformat(),
            "commit": short_commit(after["header"]),
            "commits": commit_range(before, after),
        }
        changes.append(
            when
            | {
                "before_ms": before_ms,
                "after_ms": after_ms,
                "also": coinciding(before, after),
                "accepted": reason(at, end),
            }
        )
    level_ms = statistics.median(times[max(cuts, default=0) :][-_PRESENT_RUNS:])
    figures = {"runs": len(times), "last": last["started"], "level_ms": level_ms, "changes": changes}
    standing = {"latest_ms": last["median_ms"], "flags": last["flags"], "accepted": reason(0, len(times))}
    whose = {"machine": label, "history": last["own"], "device_kind": last["device_kind"]}
    return (
        {name: last[name] for name in _NAMING} | whose | figures | standing | {"dates": dates.array, "times_ms": times}
    )
