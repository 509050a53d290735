"""The HTML pages' charts, as plotly.js figures."""

import html
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpubench.ops import PASSES
from gpubench.report.page import Chart
from gpubench.report.wording import case_names
from gpubench.results import CaseResult, Run
from gpubench.results.format import Sample
from gpubench.results.table import Row
from gpubench.units import figure_text, tile_text

_BLUE, _GREEN, _RED, _GREY = "#2563b8", "#2f9e6e", "#b3261e", "#6b7686"
_COLOURS = [_BLUE, "#e08a1e", _GREEN, _RED, "#7b53b3", _GREY, "#1fa3b8", "#c2569b", "#8a6d3b", "#8bab2e"]
_MOST_NAMES = 24  # that one chart has rows for
_ROW_PIXELS, _MARGIN_PIXELS = 22, 100
_LOGARITHMIC = {"type": "log", "minorloglabels": "complete", "exponentformat": "none"}


def _label(value: object) -> str:
    """plotly reads tags in its labels, and %{} in its templates."""
    return html.escape(str(value), quote=False).replace("%{", "%&#123;")


def _text(values: Iterable[object]) -> list[str]:
    return list(map(_label, values))


def _layout(x: str, y: str, xaxis: Any = None, yaxis: Any = None, **more: Any) -> dict[str, Any]:
    axes = {
        name: {"title": {"text": title}, "automargin": True, "gridcolor": "#e9edf3", "zeroline": False} | (extra or {})
        for name, title, extra in (("xaxis", x, xaxis), ("yaxis", y, yaxis))
    }
    legend = {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"}
    return axes | {"colorway": _COLOURS, "margin": {"l": 10, "r": 10, "t": 30, "b": 10}, "legend": legend} | more


def _rows_of(names: Iterable[object]) -> tuple[dict[str, Any], int]:
    """An axis with a row for each name, from the top down, and the height of its chart."""
    rows = _text(names)
    top_down = [len(rows) - 0.5, -0.5]
    axis = {"type": "category", "categoryarray": rows, "range": top_down, "dtick": 1, "ticklabelstandoff": 6}
    return axis, _MARGIN_PIXELS + _ROW_PIXELS * max(len(rows), 3)


def _bars(name: str, labels: Iterable[object], lengths: Iterable[float], colour: str) -> dict[str, Any]:
    bars = {"x": list(lengths), "y": _text(labels), "marker": {"color": colour}}
    return {"type": "bar", "orientation": "h", "name": _label(name)} | bars


def time_by_layer(timed: Sequence[tuple[str, pd.DataFrame]]) -> list[Chart]:
    """A chart for each step, all with the same layers and the same scale."""
    if not timed:
        return []
    longest = pd.concat([rows.groupby("layer", sort=False)["step_ms"].sum() for _, rows in timed], axis=1).max(axis=1)
    layers = longest.nlargest(_MOST_NAMES).index if len(longest) > _MOST_NAMES else longest.index
    what = f"The {_MOST_NAMES} costliest of {len(longest):,} layers" if len(longest) > _MOST_NAMES else "Time by layer"
    (axis, height), scale, found = _rows_of(layers), {"range": [0, 1.03 * longest.max()]}, []
    for title, part in timed:
        bars = [
            _bars(name, rows["layer"], rows["step_ms"], colour)
            for name, colour in zip(PASSES, _COLOURS, strict=False)
            if len(rows := part[(part["pass"] == name) & part["layer"].isin(layers)])
        ]
        layout = _layout("ms", "", scale, axis, barmode="stack", showlegend=True)
        found.append(Chart(f"{what}: {title}", bars, layout, height=height))
    return found


def ranking(title: str, unit: str, groups: Mapping[str, pd.Series], suffix: str = "") -> list[Chart]:
    """A chart of bars for each group, the longest first, all on one scale."""
    known = {name: values.dropna().to_dict() for name, values in groups.items()}
    scale = {"range": [0, 1.15 * max((v for values in known.values() for v in values.values()), default=1)]}
    found = []
    for name, values in known.items():
        if order := sorted(values, key=lambda key: -values[key])[:_MOST_NAMES]:
            bars = _bars(name, order, map(values.__getitem__, order), _BLUE)
            bars |= {"text": [figure_text(values[key]) + suffix for key in order], "textposition": "outside"}
            axis, height = _rows_of(order)
            layout = _layout(unit, "", scale, axis)
            found.append(Chart(f"{title}: {name}" if name else title, [bars], layout, height=height))
    return found


def scatter(kinds: Mapping[str, pd.Series]) -> list[Chart]:
    """Each device's time over its kind's median, from the fastest on."""
    traces = []
    for kind, excess in kinds.items():
        names = excess.dropna().sort_values().index
        points = {"x": list(range(1, len(names) + 1)), "y": excess[names].tolist(), "text": _text(names)}
        traces.append({"mode": "markers", "name": _label(kind), "hovertemplate": "%{text}: %{y:+.1%}"} | points)
    percents = {"tickformat": "+.1~%"}
    layout = _layout("devices, from the fastest", "time over the median", None, percents, showlegend=True)
    return [Chart("Like devices", traces, layout)] if traces else []


def sweep(title: str, names: list[str], ms: pd.DataFrame) -> Chart:
    """Along the size with the most values, with a line for each column and each value of the other sizes."""
    points = pd.DataFrame(list(ms.index))
    along = int(points.nunique().to_numpy().argmax())
    rests = [
        " ".join(f"{name}={size}" for at, (name, size) in enumerate(zip(names, point, strict=True)) if at != along)
        for point in ms.index
    ]
    lines = [
        {"mode": "lines+markers", "name": _label(f"{line} {rest}".strip())}
        | {"x": [point[along] for point in part.index], "y": [None if math.isnan(t) else t for t in part[line]]}
        for line in ms.columns
        for rest, part in ms.groupby(np.array(rests), sort=False)
    ]
    sizes = sorted(points[along].unique().tolist())
    across = (_LOGARITHMIC if sizes[0] > 0 else {}) | ({"tickvals": sizes} if len(sizes) <= 16 else {})
    return Chart(title, lines, _layout(_label(names[along]), "ms", across, _LOGARITHMIC, showlegend=True))


def by_message(title: str, curves: Mapping[str, pd.DataFrame], column: str, unit: str) -> Chart:
    """A column of collectives' rows against their sizes. Times span decades, and bandwidths are read from 0."""
    lines = [
        {"mode": "lines+markers", "name": _label(name), "x": rows["message_bytes"].tolist(), "y": rows[column].tolist()}
        for name, rows in curves.items()
    ]
    upwards = _LOGARITHMIC if unit == "ms" else {"rangemode": "tozero"}
    return Chart(
        title, lines, _layout("bytes", unit, {"type": "log", "exponentformat": "SI"}, upwards, showlegend=True)
    )


def users_against_total(answers: Mapping[str, pd.DataFrame]) -> list[Chart]:
    """A language model's curve, with a point a batch: a larger one serves more tokens, and each user fewer."""
    lines = [
        {"mode": "lines+markers+text", "name": _label(name), "textposition": "top center", "cliponaxis": False}
        | {"x": (1e3 / frame["token_ms"]).tolist(), "y": frame["tokens_per_s"].tolist()}
        | {"text": [f"batch {batch}" for batch in frame["batch"]]}
        for name, frame in answers.items()
    ]
    zero = {"rangemode": "tozero"}
    layout = _layout("tokens/s that one user sees", "tokens/s in all", zero, zero, showlegend=True)
    return [Chart("One user's speed against the total", lines, layout)] if lines else []


def timelines(runs: Mapping[str, tuple[Sequence[Sample], int]]) -> list[Chart]:
    """A chart for each reading of a sustained product, with a line for each device's samples of so many FLOPs."""
    found = []
    for title, unit, field in (
        ("rate", "TFLOP/s", "ms"),
        ("clock", "MHz", "clock_mhz"),
        ("power", "W", "power_w"),
        ("temperature", "C", "temperature_c"),
    ):
        lines = [
            {"mode": "lines", "name": _label(name), "x": [sample.seconds for sample in samples]}
            | {"y": [flops / value / 1e9 if field == "ms" else value for value in values]}
            for name, (samples, flops) in runs.items()
            if (values := [getattr(sample, field) for sample in samples]) and all(values)
        ]
        if lines:
            found.append(Chart(f"Under load: {title}", lines, _layout("seconds", unit, None, {"rangemode": "tozero"})))
    return found


def roofline(run: Run, parts: Sequence[tuple[str, pd.DataFrame]]) -> list[Chart]:
    traces: list[dict[str, Any]] = []
    for title, part in parts:
        timed = part[(part["gflop_s"] > 0) & (part["intensity"] > 0)]
        # Without the products with padding, which a kernel may skip, and which would put it above the roof.
        useful = timed["useful_flops"].astype(float).fillna(timed["flops"]) / timed["flops"]
        x, y = (timed["intensity"] * useful).tolist(), (timed["gflop_s"] * useful).tolist()
        points = {"x": x, "y": y, "text": _text(case_names(timed))}
        hover = "%{text}<br>%{y:,.4r} GFLOP/s at %{x:.3r} FLOP/B"
        marker = {"size": 9, "opacity": 0.8}
        traces.append({"mode": "markers", "name": _label(title), "hovertemplate": hover, "marker": marker} | points)
    intensities, bandwidth = [x for trace in traces for x in trace["x"]], run.ceilings.get("copy")
    if not intensities or not bandwidth:
        return []
    for name, peak in run.ceilings.items():
        if name != "copy":
            xs = [min(*intensities, peak / bandwidth) / 2, peak / bandwidth, max(*intensities, peak / bandwidth) * 2]
            line = {"x": xs, "y": [xs[0] * bandwidth, peak, peak], "line": {"color": _GREY, "width": 1.5}}
            traces.append({"mode": "lines", "name": f"{_label(name)} ceiling", "hoverinfo": "name+y"} | line)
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
    section = "Tuning landscape: each tile's time over the fastest's"
    return [Chart(name, [heatmap], _layout(x, y, category, category), section)]


def speedups(parts: Sequence[tuple[str, pd.DataFrame]]) -> list[Chart]:
    """A chart for each step, with its cases that take the most time, all on one scale."""
    shown = []
    for title, part in parts:
        part = part.assign(name=case_names(part)).dropna(subset=["speedup"])
        longest = part.groupby("name", sort=False)[["base_ms", "other_ms"]].max().max(axis=1)
        names = longest.nlargest(_MOST_NAMES).index if len(longest) > _MOST_NAMES else longest.index
        more = f", the {_MOST_NAMES} longest of {len(longest):,} cases" if len(longest) > _MOST_NAMES else ""
        if len(names):
            shown.append((f"{title}{more}", names, part[part["name"].isin(names)]))
    every = [1.0, *(speedup for _, _, part in shown for speedup in part["speedup"])]
    scale = _LOGARITHMIC | {"range": [math.log10(min(every) / 1.15), math.log10(max(every) * 1.15)], "ticksuffix": "x"}
    level = {"type": "line", "yref": "paper", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "line": {"color": _GREY, "width": 1}}
    colours = dict(zip(dict.fromkeys(o for _, part in parts for o in part["other"]), itertools.cycle(_COLOURS)))
    found = []
    for title, names, part in shown:
        traces = []
        for other, rows in part.groupby("other", sort=False):
            above, below = (rows["high"] - rows["speedup"]).fillna(0), (rows["speedup"] - rows["low"]).fillna(0)
            error = {"array": above.tolist(), "arrayminus": below.tolist(), "thickness": 1, "width": 2}
            points = {"y": _text(rows["name"]), "x": rows["speedup"].tolist(), "error_x": error}
            symbols = ["circle-open" if verdict == "unclear" else "circle" for verdict in rows["verdict"]]
            marks = {"marker": {"size": 8, "color": colours[other], "symbol": symbols}, "text": _text(rows["verdict"])}
            traces.append({"mode": "markers", "name": _label(other)} | marks | points)
        axis, height = _rows_of(names)
        hollow = " (hollow: unclear)" if (part["verdict"] == "unclear").any() else ""
        across = _label(f"speed-up over {part['base'].iloc[0]}{hollow}")
        layout = _layout(across, "", scale, axis, shapes=[level], showlegend=True)
        found.append(Chart(f"Speed-up by case: {title}", traces, layout, height=height))
    return found


def trend_line(case: Row) -> Chart:
    dates, changes = list(case["dates"].strftime("%Y-%m-%d %H:%M:%S")), case["changes"]
    line = {"x": dates, "y": case["times_ms"], "mode": "lines+markers" if len(dates) < 100 else "lines"}
    line |= {"marker": {"size": 4}, "hovertemplate": "%{x}<br>%{y:.4r} ms<extra></extra>"}
    texts, colours = [], []
    for one in changes:
        step = one["after_ms"] / one["before_ms"] - 1
        texts.append("<br>".join(_text([f"{step:+.1%} {one['commits'] or one['commit']}", *one["also"]])))
        colours.append(_GREY if one["disturbed"] else _RED if step > 0 else _GREEN)
    marks: Row = {
        "x": [one["date"][:19].replace("T", " ") for one in changes],
        "y": [one["after_ms"] for one in changes],
    }
    marks |= {"text": texts, "hovertemplate": "%{x}<br>%{text}<extra></extra>"}
    marks |= {"mode": "markers", "marker": {"size": 12, "symbol": "diamond", "color": colours}}
    return Chart(case["name"], [line, marks], _layout("", "ms", showlegend=False), f"Trends on {case['history']}")
