"""The page for a comparison."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd

from gpubench.analysis.comparison import COMPARED, Comparison
from gpubench.analysis.differences import short_commit
from gpubench.analysis.sides import Side
from gpubench.report import charts
from gpubench.report.compare_totals import Total, conclusion, step_title, total_of, totals_table
from gpubench.report.page import (
    LEAST_ROWS,
    Cell,
    Chart,
    CiCase,
    Page,
    Table,
    Tone,
    is_missing,
    number,
    ratio,
    rows_each,
    unfinished,
)
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import left_out_notes, steps
from gpubench.report.sweeps import Sweep, sweeps_of
from gpubench.report.wording import (
    SHORT_PASS,
    case_names,
    few,
    full_name,
    implementation,
    imported_note,
    peak_warnings,
)
from gpubench.report.worth import (
    worth_charts,
)
from gpubench.results.frames import left_out_columns
from gpubench.units import figure_text, listing

_TONES: dict[str, Tone] = {"faster": "good", "slower": "bad", "failed": "bad", "same": "dim"}
_MOST_CASES = 24
_INTERNAL = ["work", "case", "other_failed", "variant_of", "layer_repeat", "flops"]
_SPARE = ("J", "backends", "roof %", "interval", "shape")
_LEGEND = (
    "Speed-up is the base's time over the other's. Pairs are base/other, and roof is the share of each one's roofline. "
    "The 95% interval of a single run leaves out the noise between runs; folders of three or more include it."
)


def _differences(sides: list[Side]) -> list[Table]:
    def facts(side: Side) -> dict[str, Any]:
        run = side.latest
        device = f"{run.device.name}{' (CPU)' if run.device.kind == 'cpu' else ''}"
        about = {
            "device": device,
            "machine": run.machine.name,
            "date": f"{run.started:%Y-%m-%d %H:%M}",
            "runs": len(side.runs),
            "threads or SMs": None if run.imported else run.device.units,
        }
        tags = {f"tag {key}": value for key, value in run.tags.items()}
        return about | run.software | {"commit": short_commit(run.software), "tuned": run.settings.get("tune")} | tags

    known = [facts(side) for side in sides]
    values = {
        name: [str("-" if one.get(name) in (None, "") else one[name]) for one in known]
        for facts in known
        for name in facts
    }
    rows: list[list[Cell | str]] = [
        [name, *row] for name, row in values.items() if len(set(row)) > 1 or name == "device"
    ]
    weights = [-float(index) for index in range(len(rows))]
    table = Table("what differs", ["", *(f" {side.name}" for side in sides)], rows, weights=weights, most=LEAST_ROWS)
    return [] if rows == [["device", *(side.name for side in sides)]] else [table]


def _both(row: dict[Any, Any], column: str, text: Any) -> str:
    values = [row[f"{side}_{column}"] for side in ("base", "other")]
    return (
        "" if all(map(is_missing, values)) else "/".join("-" if is_missing(value) else text(value) for value in values)
    )


def _cells(row: dict[Any, Any], best: bool, varied: list[str]) -> list[Cell | str]:
    retiled = row["base_backend"] == row["other_backend"] and row["base_tile"] != row["other_tile"] and not best
    return [
        row["layer"],
        SHORT_PASS.get(row["pass"], row["pass"]),
        shape_text(row["op"], row["shape"]),
        *(str(row[name]) for name in varied),
        number(row["base_ms"]),
        number(row["other_ms"]),
        ratio(row["speedup"], "strong"),
        Cell("" if is_missing(row["low"]) else f"{row['low']:.2f}-{row['high']:.2f}", "dim"),
        _both(row, "backend", str) if best else "",
        _both(row, "roofline", lambda share: f"{100 * share:.0f}"),
        _both(row, "energy_j", figure_text),
        Cell(row["verdict"] + (", other tile" if retiled else ""), _TONES.get(row["verdict"], "warn")),
    ]


def _cases_table(title: str, part: pd.DataFrame, best: bool, most: int) -> Table:
    """A table of one step's cases. If it is cut, it keeps failures, then slower cases, then the largest changes."""
    varied = ["batch"] * (part["batch"].nunique() > 1)
    moved = ((part["base_ms"] - part["other_ms"]).abs() * part["repeat"].clip(lower=1)).fillna(-1)
    weights = moved + (moved.max() + 2) * ((part["verdict"] == "slower") + 2 * (part["verdict"] == "failed"))
    figures = [">base ms", ">ms", ">speed-up", ">interval", "backends", ">roof %", ">J"]
    rows = [_cells(row, best, varied) for row in part.to_dict("records")]
    return Table(
        title,
        ["layer", "pass", "shape", *varied, *figures, "verdict"],
        rows,
        weights=weights.tolist(),
        most=most,
        spare=_SPARE,
    )


def _sweeps(frame: pd.DataFrame, best: bool) -> list[Sweep]:
    """The comparison's sweeps, with a line for each side and kernel."""
    sides = [
        frame.drop_duplicates("case").assign(line=frame["base"], ms=frame["base_ms"]),
        frame.assign(line=frame["other"], ms=frame["other_ms"]),
    ]
    rows = pd.concat(sides, ignore_index=True)
    kernels = pd.Series([implementation(*pair) for pair in zip(rows["backend"], rows["kernel"], strict=True)])
    lines = rows["line"] if best or kernels.nunique() == 1 else rows["line"] + " " + kernels
    counts = rows["layer_repeat"].clip(lower=1)
    return list(sweeps_of(rows.assign(line=lines, ms=rows["ms"] * counts, flops=rows["flops"] * counts, status="ok")))


def _cautions(comparison: Comparison) -> list[Cell]:
    runs = [side.latest for side in comparison.sides]
    lines = [imported_note(runs)] if any(run.imported for run in runs) else []
    if {run.device.kind for run in runs} >= {"cpu", "cuda"}:
        lines.append(
            Cell("Unlike timing modes: a CPU is timed by its clock with warm caches, a GPU by events.", "warn")
        )
    lines += [
        Cell(f"The run on {side.name} is incomplete.", "bad") for side in comparison.sides if not side.latest.complete
    ]
    lines += dict.fromkeys(warning for run in runs for warning in peak_warnings(run))
    return lines + [Cell("Each case is at each device's fastest backend.", "dim")] * comparison.best


def _outcome(row: dict[Any, Any]) -> CiCase:
    """A case fails if it is slower or failed on the other side. One that only the base failed has nothing to meet."""
    verdict, has_failed = row["verdict"], row["other_failed"]
    state: Any = "failure" if verdict == "slower" or has_failed else "passed" if verdict in COMPARED else "skipped"
    change = row["note"] if is_missing(row["ratio"]) else f"{row['ratio'] - 1:+.1%} in time against {row['base']}"
    ms = None if is_missing(row["other_ms"]) else row["other_ms"]
    return CiCase(row["other"], full_name(row), state, f"{verdict}: {change}", ms)


def _frame(frame: pd.DataFrame, parts: list[tuple[str, pd.DataFrame]], totals: list[Total]) -> pd.DataFrame:
    """The rows for CSV and JSON, each with its step's price and energy figures on both sides."""
    records = {
        index: total.worths[base].columns("base_") | total.worths[other].columns("other_")
        for (_, part), total in zip(parts, totals, strict=True)
        for index, base, other in zip(part.index, part["base"], part["other"], strict=True)
        if {base, other} <= total.worths.keys()
    }
    return frame.drop(columns=_INTERNAL).join(pd.DataFrame.from_dict(records, orient="index"))


def comparison_page(comparison: Comparison, prices: Mapping[str, float] | None = None) -> Page:
    frame, sides, base = comparison.frame, comparison.sides, comparison.sides[0].name
    parts = [(step_title(title, part), part) for title, part in steps(frame)]
    totals, sweeps = (
        [total_of(title, part, sides, prices or {}) for title, part in parts],
        _sweeps(frame, comparison.best),
    )
    page = Page(
        f"{listing([side.name for side in sides[1:]])} against {base}",
        _frame(frame, parts, totals).assign(**left_out_columns(sides[0].latest.suite.left_out)),
        [conclusion(totals, frame), *_cautions(comparison), totals_table(totals)],
    )
    page.blocks += [*left_out_notes(side.latest for side in sides), *(sweep.table() for sweep in sweeps)]
    tables = [
        (f"{other}{f' against {first}' * (first != base)}: {step_title(title, part)}", part)
        for (first, other), rows in frame.groupby(["base", "other"], sort=False)
        for title, part in steps(rows, ("dtype",))
        if (part["verdict"] != "unmatched").any()
    ]
    page.blocks += [_cases_table(*pair, comparison.best, rows_each(len(tables), _MOST_CASES)) for pair in tables]
    page.blocks += [Cell(" ".join([_LEGEND, *shape_legend(frame)]), "dim")] * bool(tables)
    notes: dict[str, list[str]] = defaultdict(list)
    for name, note in zip(case_names(frame), frame["note"], strict=True):
        notes[note].append(name)
    page.blocks += few(
        [Cell(f"{listing(list(dict.fromkeys(names)))}: {note}", "warn") for note, names in notes.items() if note]
    )
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(frame["verdict"]).items())
    page.blocks += [Cell(f"Cases: {counts}.", "strong"), *_differences(sides)]
    page.outcomes = list(map(_outcome, frame.to_dict("records")))
    page.outcomes += [one for side in sides[1:] for one in unfinished(side.name, side.latest.complete)]

    def drawn() -> list[Chart]:
        by_case = [(step_title(title, part), part) for title, part in steps(frame, ("dtype",))]
        worths = worth_charts({total.title: total.worths for total in totals})
        return [*worths, *(sweep.chart() for sweep in sweeps), *charts.speedups(by_case)]

    page.charts = drawn
    return page
