"""The page for a comparison."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from gpubench.analysis.comparison import at_their_best, compared
from gpubench.analysis.differences import short_commit
from gpubench.analysis.totals import Totals
from gpubench.analysis.worth import WORTH
from gpubench.errors import InputError
from gpubench.report import charts
from gpubench.report.compare_totals import conclusion, totals_of, totals_table
from gpubench.report.page import LEAST_ROWS, Cell, Chart, Page, Table, is_missing, number, ratio, rows_each
from gpubench.report.ruling import Finding, Ruling, ruling, unfinished
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import by_kernel, left_out_notes
from gpubench.report.sweeps import sweeps_of
from gpubench.report.wording import (
    case_names,
    few,
    flag_notes,
    full_name,
    implementation,
    imported_notes,
    peak_warnings,
    short_pass,
    verdict_cell,
)
from gpubench.report.worth import worth_charts
from gpubench.results import FAILED
from gpubench.results.format import BEST
from gpubench.results.frames import left_out_columns
from gpubench.results.steps import leading, totals
from gpubench.results.table import STEP, Row, rows_in
from gpubench.units import figure_text, listing

_MOST_CASES = 24
_INTERNAL = ["case", "other_status", "judged", "step"]
_SPARE = ("J", "backends", "roof %", "interval", "shape")
_LEGEND = (
    "Speed-up is the base's time over the other's. Pairs are base/other, and roof is the share of each one's roofline. "
    "The 95% interval of a single run leaves out the noise between runs; folders of three or more include it."
)


def _differences(sides: list[Row]) -> list[Table]:
    def facts(side: Row) -> dict[str, Any]:
        run = side["header"]
        device = f"{run.device.name}{' (CPU)' if run.device.kind == 'cpu' else ''}"
        about = {
            "device": device,
            "machine": run.machine.name,
            "date": f"{run.started:%Y-%m-%d %H:%M}",
            "runs": side["runs"],
            "threads or SMs": None if run.imported else run.device.units,
        }
        tags = {f"tag {key}": value for key, value in run.tags.items()}
        return about | run.software | {"commit": short_commit(run), "tuned": run.settings.get("tune")} | tags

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
    table = Table("what differs", ["", *(f" {side['side']}" for side in sides)], rows, weights=weights, most=LEAST_ROWS)
    return [] if rows == [["device", *(side["side"] for side in sides)]] else [table]


def _both(row: Row, column: str, text: Any) -> str:
    values = [row[f"{side}_{column}"] for side in ("base", "other")]
    return (
        "" if all(map(is_missing, values)) else "/".join("-" if is_missing(value) else text(value) for value in values)
    )


def _cells(row: Row, best: bool, varied: list[str]) -> list[Cell | str]:
    retiled = (
        row["base_backend"] == row["other_backend"]
        and row["base_tile"] != row["other_tile"]
        and not best
        and row["op"] != STEP
    )
    return [
        row["layer"],
        short_pass(row["pass"]),
        "" if row["op"] == STEP else shape_text(row["op"], row["shape"]),
        *(str(row[name]) for name in varied),
        number(row["base_ms"]),
        number(row["other_ms"]),
        ratio(row["speedup"], "strong"),
        Cell("" if is_missing(row["low"]) else f"{row['low']:.2f}-{row['high']:.2f}", "dim"),
        _both(row, "backend", str) if best else "",
        _both(row, "roofline", lambda share: f"{100 * share:.0f}"),
        _both(row, "energy_j", figure_text),
        verdict_cell(
            row["verdict"], [*(row["base_flags"] or ()), *(row["other_flags"] or ())], ["other tile"] * retiled
        ),
    ]


def _cases_table(title: str, part: pd.DataFrame, best: bool, most: int) -> Table:
    """A table of one step's cases. If it is cut, it keeps failures, then slower cases, then the largest changes."""
    varied = ["batch"] * (part["batch"].nunique() > 1)
    moved = ((part["base_ms"] - part["other_ms"]).abs() * part["repeat"].clip(lower=1)).fillna(-1)
    weights = moved + (moved.max() + 2) * ((part["verdict"] == "slower") + 2 * (part["verdict"] == "failed"))
    figures = [">base ms", ">ms", ">speed-up", ">interval", "backends", ">roof %", ">J"]
    rows = [_cells(row, best, varied) for row in rows_in(part)]
    return Table(
        title,
        ["layer", "pass", "shape", *varied, *figures, "verdict"],
        rows,
        weights=weights.tolist(),
        most=most,
        spare=_SPARE,
    )


def _cautions(sides: pd.DataFrame, latest: pd.DataFrame, firsts: list[Totals], best: bool) -> list[Cell]:
    lines = imported_notes(latest["header"])
    if set(latest["device_kind"]) >= {"cpu", "cuda"}:
        lines.append(
            Cell("Unlike timing modes: a CPU is timed by its clock with warm caches, a GPU by events.", "warn")
        )
    lines += [Cell(f"The run on {name} is incomplete.", "bad") for name in latest.loc[~latest["complete"], "side"]]
    if sides.loc[sides["is_step"], "median_ms"].notna().any() and not any(one.is_measured for one in firsts):
        lines.append(Cell("Not every side measured the same step in the same way, so the totals are sums.", "warn"))
    for name, own in sides[sides["weight_bytes"] > 0].groupby("side", sort=False):
        lines += [
            Cell(f"{name}: {misfit}.", "warn") for misfit in {one.misfit for one in leading(totals(own))} if misfit
        ]
    return lines + peak_warnings(sides) + [Cell("Each case is at each device's fastest backend.", "dim")] * best


def _ruling(frame: pd.DataFrame, latest: pd.DataFrame) -> Ruling:
    """A case that only the base failed has nothing to meet."""

    def finding(name: str, row: Row) -> Finding:
        found = (
            "failed" if row["other_status"] in FAILED else "unmatched" if row["verdict"] == "failed" else row["verdict"]
        )
        detail = row["note"] if is_missing(row["ratio"]) else f"{row['ratio'] - 1:+.1%} in time against {row['base']}"
        flags = sorted({*(row["base_flags"] or ()), *(row["other_flags"] or ())})
        detail += f" ({', '.join(flags)})" * bool(flags)
        return Finding(row["other"], full_name(row), name, found, detail, row["other_ms"], row["ratio"], row["judged"])

    findings = list(map(finding, case_names(frame), rows_in(frame)))
    findings += [one for side in rows_in(latest)[1:] for one in unfinished(side["side"], side["complete"])]
    return ruling(findings, InputError.exit_code)


def _published(frame: pd.DataFrame, firsts: list[Totals]) -> pd.DataFrame:
    """The rows for CSV and JSON, each with its step's price and energy figures on both sides."""
    worths = {step: one.sides[WORTH] for step, one in zip(frame["step"].unique(), firsts, strict=False)}
    for side in ("base", "other") if worths else ():
        frame = frame.join(pd.concat(worths).add_prefix(f"{side}_"), on=["step", side])
    return frame.drop(columns=_INTERNAL)


def _parts(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of each kernel and dtype, under a dtype where "best" or "published" names no backend."""
    named = frame.assign(implementation=list(map(implementation, frame["backend"], frame["kernel"])))
    for title, part in by_kernel(named, "dtype"):
        is_nameless = title.partition(", ")[0] in (BEST, "published") and (part["op"] != STEP).any()
        yield listing(list(part["dtype"].unique())) if is_nameless else title, part


def comparison_page(
    sides: pd.DataFrame, best: bool, threshold: float, prices: Mapping[str, float], judges: bool
) -> Page:
    """A page that `judges` opens with whether any case is slower, and has that exit code."""
    frame, steps = compared(sides, best, threshold), list(totals_of(sides, best, prices))
    latest = sides.loc[sides.groupby("side", sort=False)["number"].idxmax()]
    (base, *others), firsts, every = latest["side"], [one[0] for one in steps], [one for each in steps for one in each]
    found = _ruling(frame, latest)
    blocks = [*[found.headline] * judges, conclusion(firsts, frame, threshold), *_cautions(sides, latest, firsts, best)]
    published = _published(frame, firsts).assign(**left_out_columns(latest["header"].iloc[0].suite.left_out))
    page = Page(f"{listing(others)} against {base}", published, [*blocks], outcomes=found.outcomes)
    page.exit_code = found.exit_code * judges
    swept = (at_their_best(sides) if best else sides).query("not is_step")
    is_one_kernel = best or swept["implementation"].nunique() == 1
    sweeps = list(sweeps_of(swept, swept["side"] if is_one_kernel else swept["side"] + " " + swept["implementation"]))
    page.blocks += [totals_table(every)] if every else []
    page.blocks += [*left_out_notes(latest["header"]), *(sweep.table() for sweep in sweeps)]
    tables = [
        (f"{other}{f' against {first}' * (first != base)}: {title}", part)
        for (first, other), rows in frame.groupby(["base", "other"], sort=False)
        for title, part in _parts(rows)
        if (part["verdict"] != "unmatched").any()
    ]
    page.blocks += [_cases_table(*pair, best, rows_each(len(tables), _MOST_CASES)) for pair in tables]
    page.blocks += [Cell(" ".join([_LEGEND, *shape_legend(frame)]), "dim")] * bool(tables)
    notes: dict[str, list[str]] = defaultdict(list)
    for name, note in zip(case_names(frame), frame["note"], strict=True):
        notes[note].append(name)
    page.blocks += few(
        [Cell(f"{listing(list(dict.fromkeys(names)))}: {note}", "warn") for note, names in notes.items() if note]
    )
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(frame["verdict"]).items())
    page.blocks += [*flag_notes(sides["flags"]), Cell(f"Cases: {counts}.", "strong"), *_differences(rows_in(latest))]

    def drawn() -> list[Chart]:
        return [*worth_charts(firsts), *(sweep.chart() for sweep in sweeps), *charts.speedups(list(_parts(frame)))]

    page.charts = drawn
    return page
