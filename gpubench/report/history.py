"""The page for a history."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from gpubench.report import charts
from gpubench.report.cautions import verdict_cell
from gpubench.report.figures import change, is_missing, number
from gpubench.report.gate import gate_ruling
from gpubench.report.page import Cell, Page, Table, first_rows_first
from gpubench.report.ruling import FAILING
from gpubench.report.wording import case_names
from gpubench.results.table import Row, rows_in
from gpubench.units import counted

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 20
_DISTURBED = "shared or noisy times"
_LEAST_HEIGHT = 0.2  # of the level, so that a steady series is not drawn as a wild one


def sparkline(times: Sequence[float]) -> str:
    points = np.array([np.median(part) for part in np.array_split(np.array(times), min(len(times), _WIDTH))])
    height = max(np.ptp(points), _LEAST_HEIGHT * points.min())
    return "".join(_BARS[round((len(_BARS) - 1) * (point - points.min()) / height)] for point in points)


def _accepted(reason: str | None) -> list[str]:
    return [] if is_missing(reason) else [f"accepted: {reason}" if reason else "accepted"]


def _change_row(name: str, one: Row) -> list[Cell | str]:
    step = change(one["after_ms"] / one["before_ms"], "bad" if one["after_ms"] > one["before_ms"] else "good")
    step = step._replace(tone="warn") if one["disturbed"] else step
    also = ", ".join([*one["also"], *([_DISTURBED] if one["disturbed"] else []), *_accepted(one["accepted"])])
    return [one["date"][:10], name, number(one["after_ms"]), step, one["commits"] or one["commit"], also]


def _case_row(case: Row, latest: pd.Timestamp) -> list[Cell | str]:
    times = sparkline(case["times_ms"]), number(case["level_ms"], tone="strong"), number(case["latest_ms"])
    runs = Cell(str(case["runs"]), value=case["runs"])
    seen = "" if case["last"] == latest else f"{case['last']:%Y-%m-%d}"
    return [case["name"], *times, runs, verdict_cell(case["gate"], case["flags"]), seen]


def _blocks(history: str, trends: pd.DataFrame) -> Iterator[Table | Cell]:
    cases, latest = rows_in(trends), trends["last"].max()
    dates = f"from {min(case['dates'][0] for case in cases):%Y-%m-%d} to {latest:%Y-%m-%d}"
    where = f"CPU: {history}" if cases[0]["device_kind"] == "cpu" else history
    title = f"{where}, {counted(trends['runs'].max(), 'run')} {dates}"
    # A table that is cut keeps failures, then cases that have changed, then the longest.
    weights = 2 * trends["gate"].isin(FAILING) + trends["changes"].map(bool) + trends["level_ms"].rank(pct=True)
    headers = ["case", "trend", ">level ms", ">latest", ">runs", "gate", "last seen"]
    rows = [_case_row(case, latest) for case in cases]
    yield Table(title, headers, rows, weights=weights.tolist(), spare=("runs", "latest"))
    if changes := [_change_row(case["name"], one) for case in cases for one in case["changes"]]:
        changes.sort(key=lambda row: str(row[0]), reverse=True)
        headers = ["date", "case", ">to ms", ">change", "commits", "what else changed"]
        yield Table("change points", headers, changes, weights=first_rows_first(changes))
    else:
        yield Cell("No change points.", "dim")
    for case in cases:
        if all(one["accepted"] != case["accepted"] for one in case["changes"]):
            yield from (Cell(f"{case['name']} was {words}", "dim") for words in _accepted(case["accepted"]))


def _conclusion(trends: pd.DataFrame, findings: pd.DataFrame) -> Cell:
    found = gate_ruling("history", findings, bool(findings["complete"].all()))
    changes = [
        (one["date"][:10], one["after_ms"] / one["before_ms"] - 1, f"{row['layer']} {row['pass']}", one["disturbed"])
        for row in rows_in(trends)
        for one in row["changes"]
    ]
    moved = "No time has changed its level."
    if changes:
        date, step, name, is_disturbed = max(changes, key=lambda one: (one[0], abs(one[1])))
        moved = f"The latest of {counted(len(changes), 'change')} of level was {name}, {step:+.0%} on {date}"
        moved += f", with {_DISTURBED}." if is_disturbed else "."
    return found.headline._replace(text=f"The gate {found.word} now. {found.headline.text} {moved}")


def history_page(trends: pd.DataFrame, findings: pd.DataFrame) -> Page:
    parts = {
        str(history): rows.assign(name=case_names(rows, ("dtype", "batch", "backend", "kernel", "flush")))
        for history, rows in trends.groupby("history", sort=False)
    }
    blocks = [_conclusion(trends, findings), *(block for pair in parts.items() for block in _blocks(*pair))]
    page = Page("history", trends.drop(columns=["dates", "times_ms", "device_kind"]), blocks)
    page.charts = lambda: [charts.trend_line(case) for rows in parts.values() for case in rows_in(rows)]
    return page
