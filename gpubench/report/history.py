"""The page for a history."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpubench.analysis.blind_spots import mixed_machines
from gpubench.analysis.changes import LEAST_CHANGE
from gpubench.analysis.gate import FAILING
from gpubench.analysis.trends import Change, Trend, acceptance_reason, gate_states, trend
from gpubench.report import charts
from gpubench.report.page import Cell, Page, Table, number
from gpubench.report.wording import case_names
from gpubench.results.acceptance import Acceptance
from gpubench.results.history import Key, Series, Station, history_of
from gpubench.units import counted

_BARS, _WIDTH = "▁▂▃▄▅▆▇█", 20
_LEAST_HEIGHT = 0.2  # of the level, so that a steady series is not drawn as a wild one


def sparkline(times: Sequence[float]) -> str:
    points = np.array([np.median(part) for part in np.array_split(np.array(times), min(len(times), _WIDTH))])
    height = max(np.ptp(points), _LEAST_HEIGHT * points.min())
    return "".join(_BARS[round((len(_BARS) - 1) * (point - points.min()) / height)] for point in points)


def _change_rows(name: str, found: Trend) -> list[list[Cell | str]]:
    return [
        [
            f"{change.date:%Y-%m-%d}",
            name,
            number(change.after_ms),
            Cell(f"{(step := change.after_ms / change.before_ms - 1):+.1%}", "bad" if step > 0 else "good", step),
            change.commits or change.commit,
            ", ".join([*change.also, *_accepted(change.accepted)]),
        ]
        for change in found.changes
    ]


def _accepted(reason: str | None) -> list[str]:
    return [] if reason is None else [f"accepted: {reason}" if reason else "accepted"]


def _change_record(change: Change) -> dict[str, Any]:
    return {name: value for name, value in vars(change).items() if name != "index"} | {"date": change.date.isoformat()}


def _station_page(
    station: Station,
    cases: dict[Key, Series],
    states: dict[tuple[str, str, str], str],
    least_change: float,
    acceptances: Sequence[Acceptance],
) -> Page:
    facts = [
        {"device": station.device, "machine": station.label, "layer": s.layer} | key.columns for key, s in cases.items()
    ]
    runs = sorted({row.run for series in cases.values() for row in series}, key=lambda run: run.started)
    names = case_names(pd.DataFrame(facts), ("dtype", "batch", "backend", "kernel", "flush"))
    kind = "CPU: " if runs[-1].device.kind == "cpu" else ""
    dates = f"{runs[0].started:%Y-%m-%d} to {runs[-1].started:%Y-%m-%d}"
    title = f"{kind}{station}, {counted(len(runs), 'run')} from {dates}"
    records, rows, changes, drawings, notes = list[dict[str, Any]](), list[list[Cell | str]](), [], [], []
    for name, fact, (key, series) in zip(names, facts, cases.items(), strict=True):
        found, last, state = trend(series, least_change, acceptances), series[-1], states.get(key.job, "")
        ended = "" if last.run is runs[-1] else f"{last.run.started:%Y-%m-%d}"
        times = number(found.level_ms, tone="strong"), number(last.median_ms)
        verdict = Cell(state, "bad" if state in FAILING else "dim")
        rows.append(
            [name, sparkline(series.times_ms), *times, Cell(str(len(series)), value=len(series)), verdict, ended]
        )
        changes += _change_rows(name, found)
        reason = acceptance_reason(series, acceptances)
        if reason is not None and all(change.accepted != reason for change in found.changes):
            notes.append(Cell(f"{name} was {_accepted(reason)[0]}", "dim"))
        figures = {"runs": len(series), "last": last.run.started, "level_ms": found.level_ms}
        standing = {"latest_ms": last.median_ms, "gate": state, "accepted": reason}
        records.append(fact | figures | {"changes": list(map(_change_record, found.changes))} | standing)
        drawings.append(partial(charts.trend_line, name, f"Trends on {station}", series, found))
    weights = [
        2 * (one["gate"] in FAILING) + bool(one["changes"]) + one["level_ms"] / (1 + one["level_ms"]) for one in records
    ]
    changes.sort(key=lambda row: str(row[0]), reverse=True)
    headers = ["date", "case", ">to ms", ">change", "commits", "what else changed"]
    blocks: list[Table | Cell] = [
        Table(
            title,
            ["case", "trend", ">level ms", ">latest", ">runs", "gate", "last seen"],
            rows,
            weights=weights,
            spare=("runs", "latest"),
        ),
        Table("change points", headers, changes, weights=[-float(index) for index in range(len(changes))])
        if changes
        else Cell("No change points.", "dim"),
        *notes,
    ]
    return Page(title, pd.DataFrame(records), blocks, charts=lambda: [draw() for draw in drawings])


def _conclusion(frame: pd.DataFrame) -> Cell:
    failing, rows = int(frame["gate"].isin(FAILING).sum()), frame.to_dict("records")
    text = f"{failing or 'None'} of {counted(len(frame), 'case')} {'fails' if failing < 2 else 'fail'} the gate now."
    changes = [
        (change["date"][:10], change["after_ms"] / change["before_ms"] - 1, row)
        for row in rows
        for change in row["changes"]
    ]
    if changes:
        date, step, row = max(changes, key=lambda one: (one[0], abs(one[1])))
        name = f"{row['layer']} {row['pass']}"
        text += f" The latest of {counted(len(changes), 'change')} of level was {name}, {step:+.0%} on {date}."
    return Cell(text if changes else f"{text} No time has changed its level.", "bad" if failing else "lead")


def history_page(
    table: pd.DataFrame,
    acceptances: Sequence[Acceptance],
    least_change: float = LEAST_CHANGE,
    is_wanted: Callable[[str], bool] = bool,
) -> Page:
    """The page of trends and change points, for the layers whose names `is_wanted` accepts."""
    history = history_of(table)
    states, pages = gate_states(table, history, acceptances), list[Page]()
    for station, cases in history.items():
        if wanted := {key: series for key, series in cases.items() if is_wanted(series.layer)}:
            pages.append(_station_page(station, wanted, states[station], least_change, acceptances))
            if warning := mixed_machines(cases):
                pages[-1].blocks.append(Cell(f"Warning: {warning}", "warn"))
    frame = pd.concat([page.frame for page in pages], ignore_index=True)
    blocks = [_conclusion(frame), *(block for page in pages for block in page.blocks)]
    return Page("history", frame, blocks, charts=lambda: [chart for page in pages for chart in page.charts()])
