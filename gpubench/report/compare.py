"""The page for a comparison."""

import statistics
from collections import Counter, defaultdict
from typing import Any

import pandas as pd

from gpubench.analysis.comparison import COMPARED, Comparison
from gpubench.analysis.differences import short_commit
from gpubench.analysis.sides import Side
from gpubench.report import charts
from gpubench.report.page import Cell, Outcome, Page, Table, Tone, is_missing, number, ratio
from gpubench.report.steps import left_out_notes, steps
from gpubench.report.wording import SHORT_PASS, case_names, full_name, imported_note, tensor_core_notes
from gpubench.results.frames import left_out_columns
from gpubench.units import figure_text, listing

_MOST_UNMATCHED = 30
_TONES: dict[str, Tone] = {"faster": "good", "slower": "bad", "failed": "bad", "same": "dim"}


def _differences(sides: list[Side]) -> Table:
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
    return Table("what differs", ["", *(f" {side.name}" for side in sides)], rows)


def _both(row: dict[Any, Any], column: str, text: Any) -> str:
    values = [row[f"{side}_{column}"] for side in ("base", "other")]
    return (
        "" if all(map(is_missing, values)) else "/".join("-" if is_missing(value) else text(value) for value in values)
    )


def _cells(row: dict[Any, Any], best: bool) -> list[Cell | str]:
    retiled = row["base_backend"] == row["other_backend"] and row["base_tile"] != row["other_tile"]
    return [
        row["layer"],
        SHORT_PASS.get(row["pass"], row["pass"]),
        _both(row, "backend", str) if best else "",
        number(row["base_ms"]),
        number(row["other_ms"]),
        ratio(row["speedup"], "strong"),
        Cell("" if is_missing(row["low"]) else f"{row['low']:.2f}-{row['high']:.2f}", "dim"),
        _both(row, "roofline", lambda share: f"{100 * share:.0f}"),
        _both(row, "energy_j", figure_text),
        Cell(row["verdict"] + ("*" if retiled else ""), _TONES.get(row["verdict"], "warn")),
    ]


def _summary_row(other: str, title: str, part: pd.DataFrame) -> list[Cell | str]:
    shared = part[part["shared"]]
    if shared.empty:
        return [other, title, f"0 of {len(part)}", "", "", "", ""]
    mean = statistics.geometric_mean(shared.drop_duplicates("work")["speedup"])
    base_ms, other_ms = ((shared[name] * shared["repeat"]).sum() for name in ("base_ms", "other_ms"))
    totals = number(base_ms), number(other_ms), ratio(base_ms / other_ms if other_ms else None, "strong")
    return [other, title, f"{len(shared)} of {len(part)}", ratio(mean, "strong"), *totals]


def _outcome(row: dict[Any, Any]) -> Outcome:
    """A case fails if it is slower or failed on the other side. One that only the base failed has nothing to meet."""
    verdict, has_failed = row["verdict"], row["other_failed"]
    state: Any = "failure" if verdict == "slower" or has_failed else "passed" if verdict in COMPARED else "skipped"
    change = row["note"] if is_missing(row["ratio"]) else f"{row['ratio'] - 1:+.1%} in time against {row['base']}"
    ms = None if is_missing(row["other_ms"]) else row["other_ms"]
    return Outcome(row["other"], full_name(row), state, f"{verdict}: {change}", ms)


def comparison_page(comparison: Comparison) -> Page:
    frame, sides, base = comparison.frame, comparison.sides, comparison.sides[0].name
    page = Page(
        f"{listing([side.name for side in sides[1:]])} against {base}",
        frame.drop(columns=["work", "case", "other_failed"]),
    )
    page.frame = page.frame.assign(**left_out_columns(sides[0].latest.suite.left_out))
    if comparison.best:
        page.blocks.append(Cell("Each case is at each device's fastest backend.", "dim"))
    page.blocks += [imported_note(side.latest for side in sides)] if any(side.latest.imported for side in sides) else []
    if {side.latest.device.kind for side in sides} >= {"cpu", "cuda"}:
        page.blocks.append(
            Cell("Unlike timing modes: a CPU is timed by its clock with warm caches, a GPU by events.", "warn")
        )
    page.blocks += [Cell(f"The run on {side.name} is incomplete.", "bad") for side in sides if not side.latest.complete]
    page.blocks.append(_differences(sides))
    headers = ["layer", "pass", "backends", ">base ms", ">ms", ">speed-up", ">interval", ">roof %", ">J", "verdict"]
    summary = []
    for other, rows in frame.groupby("other", sort=False):
        for title, part in steps(rows):
            # Many unmatched cases would bury the rest. The notes below name and count them.
            unmatched = part["verdict"] == "unmatched"
            shown = part[~unmatched] if unmatched.sum() > _MOST_UNMATCHED else part
            cells = [_cells(row, comparison.best) for row in shown.to_dict("records")]
            page.blocks += [Table(f"{other}: {title}", headers, cells)] if cells else []
            summary.append(_summary_row(str(other), title, part))
    legend = (
        "Speed-up is the base's time over the other's. Totals cover the cases that passed on every side. Pairs are "
        "base/other, and * marks another tile. The 95% interval of a single run leaves out the noise between runs: "
        "compare folders of three or more to include it."
    )
    page.blocks.append(
        Table(
            "totals", ["result", "backend", ">cases", ">geomean", ">base ms", ">total ms", ">speed-up"], summary, legend
        )
    )
    page.blocks += left_out_notes(side.latest for side in sides)
    notes: dict[str, list[str]] = defaultdict(list)
    for name, note in zip(case_names(frame), frame["note"], strict=True):
        notes[note].append(name)
    page.blocks += [
        Cell(f"{listing(list(dict.fromkeys(names)))}: {note}", "warn") for note, names in notes.items() if note
    ]
    reduced = frame[frame["dtype"] != "float32"]
    page.blocks += tensor_core_notes([*reduced["base_backend"], *reduced["other_backend"]])
    page.blocks.append(
        Cell(", ".join(f"{count} {verdict}" for verdict, count in Counter(frame["verdict"]).items()) + ".", "strong")
    )
    page.outcomes = list(map(_outcome, frame.to_dict("records")))
    page.outcomes += [
        Outcome(side.name, "complete", "failure", "the run is incomplete")
        for side in sides[1:]
        if not side.latest.complete
    ]
    page.charts = lambda: [charts.speedups(f"Speed-up over {base}: {title}", part) for title, part in steps(frame)]
    return page
