"""The HTML pages' charts, as plotly.js figures."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from gpubench.analysis.trends import Trend
from gpubench.ops import PASSES
from gpubench.report.page import Chart
from gpubench.report.wording import case_names
from gpubench.results import CaseResult, Run
from gpubench.results.history import Series
from gpubench.units import figure_text, tile_text

_COLOURS = ["#2563b8", "#e08a1e", "#2f9e6e", "#b3261e", "#7b53b3", "#6b7686"]


def _text(values: Iterable[object]) -> list[str]:
    """plotly reads tags in its labels, and %{} in its templates."""
    return [html.escape(str(value), quote=False).replace("%{", "%&#123;") for value in values]


def _layout(x: str, y: str, xaxis: Any = None, yaxis: Any = None, **more: Any) -> dict[str, Any]:
    axes = {
        name: {"title": {"text": title}, "automargin": True, "gridcolor": "#e9edf3", "zeroline": False} | (extra or {})
        for name, title, extra in (("xaxis", x, xaxis), ("yaxis", y, yaxis))
    }
    legend = {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"}
    return axes | {"colorway": _COLOURS, "margin": {"l": 10, "r": 10, "t": 30, "b": 10}, "legend": legend} | more


def time_by_layer(title: str, part: pd.DataFrame) -> Chart:
    timed = part[part["status"] == "ok"]
    bars = [
        {
            "type": "bar",
            "name": name,
            "x": _text(rows["layer"]),
            "y": rows["step_ms"].tolist(),
            "marker": {"color": colour},
        }
        for name, colour in zip(PASSES, _COLOURS, strict=False)
        if len(rows := timed[timed["pass"] == name])
    ]
    order = {"type": "category", "categoryarray": _text(timed["layer"].unique())}
    return Chart(f"Time by layer and pass: {title}", bars, _layout("", "ms", order, barmode="stack", showlegend=True))


def roofline(run: Run, parts: Sequence[tuple[str, pd.DataFrame]]) -> list[Chart]:
    traces: list[dict[str, Any]] = []
    for title, part in parts:
        timed = part[(part["gflop_s"] > 0) & (part["intensity"] > 0)]
        # Without the products with padding, which a kernel may skip, and which would put it above the roof.
        useful = timed["useful_flops"].astype(float).fillna(timed["flops"]) / timed["flops"]
        x, y = (timed["intensity"] * useful).tolist(), (timed["gflop_s"] * useful).tolist()
        points = {"x": x, "y": y, "text": _text(case_names(timed))}
        hover = "%{text}<br>%{y:,.4r} GFLOP/s at %{x:.3r} FLOP/B"
        traces.append(
            {
                "mode": "markers",
                "name": _text([title])[0],
                "hovertemplate": hover,
                "marker": {"size": 9, "opacity": 0.8},
            }
            | points
        )
    intensities, bandwidth = [x for trace in traces for x in trace["x"]], run.ceilings.get("copy")
    if not intensities or not bandwidth:
        return []
    for name, peak in run.ceilings.items():
        if name != "copy":
            xs = [min(*intensities, peak / bandwidth) / 2, peak / bandwidth, max(*intensities, peak / bandwidth) * 2]
            line = {"x": xs, "y": [xs[0] * bandwidth, peak, peak], "line": {"color": "#6b7686", "width": 1.5}}
            traces.append({"mode": "lines", "name": f"{_text([name])[0]} ceiling", "hoverinfo": "name+y"} | line)
    logarithmic = {"type": "log", "dtick": 1}
    return [Chart("Roofline", traces, _layout("useful FLOP per byte", "useful GFLOP/s", logarithmic, logarithmic))]


def landscape(name: str, case: CaseResult) -> list[Chart]:
    """The best time found at each x, y and z, or at a kernel's own first parameters."""
    timed = [(trial.tile, trial.median_ms) for trial in case.trials if trial.median_ms]
    if len(timed) < 2 or not (parameters := list(timed[0][0])[:3]):
        return []
    across, down = (parameters[:-1], parameters[-1:]) if len(parameters) > 1 else (parameters, [])
    cells = {
        tuple(tuple(tile.get(p, 0) for p in axis) for axis in (across, down)): (tile, ms)
        for tile, ms in sorted(timed, key=lambda pair: -pair[1])
    }
    fastest = min(ms for _, ms in timed)
    columns, rows = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
    grid = [[cells.get((column, row)) for column in columns] for row in rows]
    heatmap = {
        "type": "heatmap",
        "x": [",".join(map(str, column)) for column in columns],
        "y": [",".join(map(str, row)) or " " for row in rows],
        "z": [[cell and cell[1] / fastest for cell in row] for row in grid],
        "text": [_text(f"{tile_text(c[0])}: {figure_text(c[1])} ms" if c else "" for c in row) for row in grid],
        "texttemplate": "%{z:.2f}",
        "hovertemplate": "%{text}<extra></extra>",
        "hoverongaps": False,
        "colorscale": [[0, "#17508f"], [1, "#e8eef7"]],
        "zmin": 1, "zmax": 1.5, "xgap": 2, "ygap": 2, "showscale": False,
    }  # fmt: skip
    category = {"type": "category", "showgrid": False}
    x, y = _text([",".join(across), ",".join(down)])
    return [
        Chart(
            name, [heatmap], _layout(x, y, category, category), "Tuning landscape: each tile's time over the fastest's"
        )
    ]


def speedups(title: str, part: pd.DataFrame) -> Chart:
    traces = []
    part = part.assign(name=_text(case_names(part))).dropna(subset=["speedup"])
    for other, rows in part.groupby("other", sort=False):
        above, below = (
            (sign * (rows[end] - rows["speedup"])).fillna(0).tolist() for sign, end in ((1, "high"), (-1, "low"))
        )
        error = {"array": above, "arrayminus": below, "thickness": 1, "width": 2}
        points = {"x": rows["name"].tolist(), "y": rows["speedup"].tolist(), "error_y": error, "marker": {"size": 8}}
        traces.append({"mode": "markers", "name": _text([other])[0]} | points)
    level = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": "#6b7686", "width": 1},
    }
    reach = max([1.1, *part["speedup"], *(1 / part["speedup"])]) * 1.1
    axis = {
        "type": "log",
        "range": [-math.log10(reach), math.log10(reach)],
        "ticksuffix": "x",
        "minorloglabels": "complete",
    }
    return Chart(title, traces, _layout("", "speed-up", {"type": "category"}, axis, shapes=[level], showlegend=True))


def trend_line(name: str, section: str, series: Series, trend: Trend) -> Chart:
    dates = [f"{row.run.started:%Y-%m-%d %H:%M:%S}" for row in series]
    line = {
        "x": dates,
        "y": series.times_ms,
        "mode": "lines+markers" if len(dates) < 100 else "lines",
        "marker": {"size": 4},
    }
    marks = {
        "x": [dates[change.index] for change in trend.changes],
        "y": [change.after_ms for change in trend.changes],
        "text": [
            "<br>".join(_text([f"{c.after_ms / c.before_ms - 1:+.1%} {c.commits or c.commit}", *c.also]))
            for c in trend.changes
        ],
        "mode": "markers",
        "marker": {
            "size": 12,
            "symbol": "diamond",
            "color": ["#b3261e" if c.after_ms > c.before_ms else "#2f9e6e" for c in trend.changes],
        },
        "hovertemplate": "%{x}<br>%{text}<extra></extra>",
    }
    return Chart(
        name,
        [line | {"hovertemplate": "%{x}<br>%{y:.4r} ms<extra></extra>"}, marks],
        _layout("", "ms", showlegend=False),
        section,
    )
