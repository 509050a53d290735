"""The page for a comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from gpubench.analysis.comparison import at_their_best, compared
from gpubench.analysis.differences import short_commit
from gpubench.analysis.totals import Totals
from gpubench.analysis.worth import WORTH
from gpubench.errors import InputError
from gpubench.report import charts, serving
from gpubench.report.cautions import doubt_legend, few, flag_notes, imported_notes, peak_warnings, verdict_cell
from gpubench.report.collectives import bandwidth_by_side, curves
from gpubench.report.compare_totals import basis_notes, conclusion, totals_of, totals_table
from gpubench.report.figures import doubted, is_missing, number, ratio
from gpubench.report.page import LEAST_ROWS, Cell, Chart, Page, Table, first_rows_first, rows_each
from gpubench.report.ruling import Finding, Ruling, ruling, unfinished
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import by_kernel, left_out_notes
from gpubench.report.sweeps import Sweep, sweeps_of
from gpubench.report.wording import case_names, full_name, implementation, short_pass, tally
from gpubench.report.worth import worth_charts
from gpubench.results import FAILED
from gpubench.results.format import BEST, left_out_columns
from gpubench.results.steps import leading, totals
from gpubench.results.table import STEP, Row, rows_in
from gpubench.units import figure_text, listing

_MOST_CASES = 24
_INTERNAL = ["case", "other_status", "judged", "doubted", "step"]
_SPARE = ("J", "backends", "roof %", "interval", "shape")
_LEGEND = (
    "Speed-up is the base's time over the other's. Pairs are base/other, and roof is the share of each one's roofline. "
    "The 95% interval of a single run leaves out the noise between runs; folders of three or more include it."
)


def _circumstances(side: Row) -> dict[str, str]:
    run = side["header"]
    facts = {
        "device": f"{run.device.name}{' (CPU)' if run.device.kind == 'cpu' else ''}",
        "machine": run.machine.name,
        "date": f"{run.started:%Y-%m-%d %H:%M}",
        "runs": side["runs"],
        "threads or SMs": None if run.imported else run.device.units,
    }
    facts |= run.software | {"commit": short_commit(run), "tuned": run.settings.get("tune")}
    facts |= {f"tag {key}": value for key, value in run.tags.items()}
    return {name: "-" if value in (None, "") else str(value) for name, value in facts.items()}


def _differences(sides: list[Row]) -> list[Table]:
    known, names = list(map(_circumstances, sides)), [side["side"] for side in sides]
    values = {name: [one.get(name, "-") for one in known] for facts in known for name in facts}
    rows: list[list[Cell | str]] = [[name, *row] for name, row in values.items() if len({*row}) > 1 or name == "device"]
    headers = ["", *(f" {name}" for name in names)]
    table = Table("what differs", headers, rows, weights=first_rows_first(rows), most=LEAST_ROWS)
    return [] if rows == [["device", *names]] else [table]


def _both(row: Row, column: str, text: Callable[[Any], str]) -> str:
    texts = ["-" if is_missing(value) else text(value) for value in (row[f"base_{column}"], row[f"other_{column}"])]
    return "" if texts == ["-", "-"] else "/".join(texts)


def _flags(row: Row) -> list[str]:
    return [*(row["base_flags"] or ()), *(row["other_flags"] or ())]


def _cells(row: Row, best: bool, varied: list[str]) -> list[Cell | str]:
    has_like_tiles = row["base_backend"] == row["other_backend"] and not best and row["op"] != STEP
    is_retiled = has_like_tiles and row["base_tile"] != row["other_tile"]
    return [
        row["layer"],
        short_pass(row["pass"]),
        "" if row["op"] == STEP else shape_text(row["op"], row["shape"]),
        *(str(row[name]) for name in varied),
        number(row["base_ms"]),
        number(row["other_ms"]),
        doubted(ratio(row["speedup"], "strong"), row["doubted"]),
        Cell("" if is_missing(row["low"]) else f"{row['low']:.2f}-{row['high']:.2f}", "dim"),
        _both(row, "backend", str) if best else "",
        _both(row, "roofline", lambda share: f"{100 * share:.0f}"),
        _both(row, "energy_j", figure_text),
        verdict_cell(row["verdict"], _flags(row), ["other tile"] if is_retiled else []),
    ]


def _cases_table(title: str, part: pd.DataFrame, best: bool, most: int) -> Table:
    """A table of one step's cases. If it is cut, it keeps failures, then slower cases, then the largest changes."""
    varied = ["batch"] if part["batch"].nunique() > 1 else []
    moved = ((part["base_ms"] - part["other_ms"]).abs() * part["repeat"].clip(lower=1)).fillna(-1)
    gravity = part["verdict"].map({"slower": 1, "failed": 2}).fillna(0)
    weights = gravity + moved.rank(pct=True)
    figures = [">base ms", ">ms", ">speed-up", ">interval", "backends", ">roof %", ">J"]
    rows = [_cells(row, best, varied) for row in rows_in(part)]
    headers = ["layer", "pass", "shape", *varied, *figures, "verdict"]
    return Table(title, headers, rows, weights=weights.tolist(), most=most, spare=_SPARE)


def _cautions(sides: pd.DataFrame, latest: pd.DataFrame, firsts: list[Totals], best: bool) -> list[Cell]:
    lines = imported_notes(latest["header"])
    if set(latest["device_kind"]) >= {"cpu", "cuda"}:
        lines += [Cell("Unlike timing modes: a CPU is timed by its clock with warm caches, a GPU by events.", "warn")]
    lines += [Cell(f"The run on {name} is incomplete.", "bad") for name in latest.loc[~latest["complete"], "side"]]
    lines += basis_notes(sides, firsts)
    for name, own in sides[sides["weight_bytes"] > 0].groupby("side", sort=False):
        misfits = dict.fromkeys(one.misfit for one in leading(totals(own)) if one.misfit)
        lines += [Cell(f"{name}: {misfit}.", "warn") for misfit in misfits]
    lines += peak_warnings(sides)
    return [*lines, Cell("Each case is at each device's fastest backend.", "dim")] if best else lines


def _ruling(frame: pd.DataFrame, latest: pd.DataFrame) -> Ruling:
    """A case that only the base failed has nothing to meet."""

    def finding(name: str, row: Row) -> Finding:
        found = "unmatched" if row["verdict"] == "failed" else row["verdict"]
        found = "failed" if row["other_status"] in FAILED else found
        detail = row["note"] if is_missing(row["ratio"]) else f"{row['ratio'] - 1:+.1%} in time against {row['base']}"
        detail += f" ({', '.join(flags)})" if (flags := sorted(set(_flags(row)))) else ""
        return Finding(row["other"], full_name(row), name, found, detail, row["other_ms"], row["ratio"], row["judged"])

    findings = list(map(finding, case_names(frame), rows_in(frame)))
    findings += [one for side in rows_in(latest)[1:] for one in unfinished(side["side"], side["complete"])]
    return ruling(findings, InputError.exit_code)


def _published(frame: pd.DataFrame, steps: Mapping[str, list[Totals]]) -> pd.DataFrame:
    """The rows for CSV and JSON, each with its step's price and energy figures on both sides."""
    worths = {step: one.sides[WORTH] for step, (one, *_) in steps.items()}
    for side in ("base", "other") if worths else ():
        frame = frame.join(pd.concat(worths).add_prefix(f"{side}_"), on=["step", side])
    return frame.drop(columns=_INTERNAL)


def _parts(frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of each kernel and dtype, under a dtype where "best" or "published" names no backend."""
    named = frame.assign(implementation=list(map(implementation, frame["backend"], frame["kernel"])))
    for title, part in by_kernel(named, "dtype"):
        is_nameless = title.partition(", ")[0] in (BEST, "published") and (part["op"] != STEP).any()
        yield listing(list(part["dtype"].unique())) if is_nameless else title, part


def _sweeps(sides: pd.DataFrame, best: bool) -> list[Sweep]:
    cases = (at_their_best(sides) if best else sides).query("not is_step")
    is_one_kernel = best or cases["implementation"].nunique() == 1
    return list(sweeps_of(cases, cases["side"] if is_one_kernel else cases["side"] + " " + cases["implementation"]))


def _case_blocks(frame: pd.DataFrame, base: str, best: bool) -> list[Table | Cell]:
    """The cases' tables, their legend, and why some have no ratio."""
    parts = [
        (f"{other}{'' if first == base else f' against {first}'}: {title}", part)
        for (first, other), rows in frame.groupby(["base", "other"], sort=False)
        for title, part in _parts(rows)
        if (part["verdict"] != "unmatched").any()
    ]
    tables = [_cases_table(title, part, best, rows_each(len(parts), _MOST_CASES)) for title, part in parts]
    legend = [Cell(" ".join([_LEGEND, *shape_legend(frame)]), "dim")] if tables else []
    named: dict[str, dict[str, None]] = defaultdict(dict)
    for name, note in zip(case_names(frame), frame["note"], strict=True):
        named[note][name] = None
    notes = [Cell(f"{listing(list(names))}: {note}", "warn") for note, names in named.items() if note]
    return [*tables, *legend, *few(notes)]


def comparison_page(
    sides: pd.DataFrame, best: bool, threshold: float, prices: Mapping[str, float], judges: bool
) -> Page:
    """A page that `judges` opens with whether any case is slower, and has that exit code."""
    frame, steps, sweeps = compared(sides, best, threshold), totals_of(sides, best, prices), _sweeps(sides, best)
    latest = sides.loc[sides.groupby("side", sort=False)["number"].idxmax()]
    (base, *others), firsts, found = latest["side"], [each[0] for each in steps.values()], _ruling(frame, latest)
    blocks: list[Table | Cell] = [found.headline] if judges else []
    blocks += [conclusion(firsts, frame, threshold), *_cautions(sides, latest, firsts, best)]
    answers = serving.answers_of_sides(sides, prices)
    blocks += serving.side_by_side(answers)
    blocks += [totals_table([one for each in steps.values() for one in each])] if steps else []
    blocks += [*left_out_notes(latest["header"]), *(sweep.table() for sweep in sweeps), *bandwidth_by_side(sides)]
    blocks += [*_case_blocks(frame, base, best), *doubt_legend(sides), *flag_notes(sides["flags"])]
    blocks += [Cell(f"Cases: {tally(frame['verdict'])}.", "strong"), *_differences(rows_in(latest))]

    def drawn() -> list[Chart]:
        swept = [*serving.speed_curves(answers), *(sweep.chart() for sweep in sweeps), *curves(sides, "side")]
        return [*worth_charts(firsts), *swept, *charts.speedups(list(_parts(frame)))]

    published = _published(frame, steps).assign(**left_out_columns(latest["header"].iloc[0].suite.left_out))
    title, exit_code = f"{listing(others)} against {base}", found.exit_code if judges else 0
    return Page(title, published, blocks, drawn, found.outcomes, exit_code=exit_code)
