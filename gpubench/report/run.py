"""The pages for one result: its times, or its checks."""

import itertools
import math
from dataclasses import replace
from typing import Any

import pandas as pd

from gpubench.analysis.health import is_health
from gpubench.analysis.serving import answers
from gpubench.errors import InputError
from gpubench.report import cautions, charts, serving
from gpubench.report.collectives import collectives_conclusion, collectives_table, curves
from gpubench.report.figures import doubted, is_missing, number, percent, ratio
from gpubench.report.health import health_page
from gpubench.report.page import Cell, Chart, CiCase, Page, Table, Tone, rows_each
from gpubench.report.rivals import side_by_side
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import by_kernel, left_out_notes, step_conclusion, sums, whole_steps
from gpubench.report.sweeps import Sweep, is_swept, sweeps_of
from gpubench.report.variants import loss_lines, variant_tables
from gpubench.report.wording import case_names, device_text, full_name, short_pass, tally
from gpubench.results import FAILED, Run
from gpubench.results.frames import published, with_rates
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, leading, totals
from gpubench.results.table import Row, read_table, rows_in
from gpubench.suite.model import Serving
from gpubench.units import counted, figure_text, listing, rate_text, tile_text

_MOST_LANDSCAPES = 24
_SPARE = ("rest of tile", "tile", "gain", "J", "\u00b1", "rate", "of peak", "shape", "roof")
_MIXED = "* One side could not be recorded as a graph, and pays a few microseconds more for each kernel it launches."
_LEGEND = {
    "spread": "\u00b1 is half the samples' interquartile range.",
    "roofline": "roof is the share reached of the roofline: the best that this device's measured rates allow.",
    "of_datasheet": "of peak is the share of its datasheet's dense peak.",
    "tile": "A tile is how the kernel cuts up its work.",
    "gain": "gain is what tuning won over the suite's tile and the default.",
    "vs_vendor": "/torch, and a ratio in brackets, is the speed over the vendor's library.",
}


def case_weights(part: pd.DataFrame) -> list[float]:
    """How much each row matters when a table is cut: failures first, and then time in the step."""
    times = part["median_ms"] * part["repeat"].clip(lower=1)
    return times.fillna(0).where(~part["status"].isin(FAILED), math.inf).tolist()


def _tile_cells(tile: Any) -> list[str]:
    items = [] if is_missing(tile) else list(tile.items())
    return [tile_text(dict(some)) if some else "" for some in (items[:3], items[3:])]


def _cases_table(title: str, part: pd.DataFrame, most: int, said: set[str]) -> Table:
    varied = [name for name in ("dtype", "batch") if part[name].nunique() > 1]
    has_gains = (part["gain"].dropna().round(2) != 1).any()

    def cells(row: Row) -> list[Cell | str]:
        rate = row["gflop_s"] if row["is_product"] else row["gb_s"]
        rate_words = "" if is_missing(rate) else rate_text(rate) if row["is_product"] else f"{figure_text(rate)} GB/s"
        speed, mark = ratio(row["vs_vendor"]), "*" if cautions.mixes_methods(row) else ""
        return [
            row["layer"] + (f" x{row['repeat']}" if row["repeat"] > 1 else ""),
            short_pass(row["pass"]),
            shape_text(row["op"], row["shape"]),
            *(str(row[name]) for name in varied),
            number(row["median_ms"], tone="strong"),
            percent(row["spread"], 1, "dim"),
            Cell(rate_words, value=None if is_missing(rate) else rate),
            percent(row["roofline"]),
            percent(row["of_datasheet"]),
            doubted(speed._replace(text=speed.text + mark), cautions.rests_on_doubt(row)),
            number(row["energy_j"]),
            *_tile_cells(row["tile"]),
            ratio(row["gain"] if has_gains and row["backend"] != VENDOR else None),
            cautions.check_cell(row, said),
        ]

    figures = [">ms", ">\u00b1", ">rate", ">roof", ">of peak", ">/torch", ">J"]
    headers = ["layer", "pass", "shape", *varied, *figures, "tile", "rest of tile", ">gain", "check"]
    rows = [cells(row) for row in rows_in(part)]
    return Table(f"cases on {title}", headers, rows, weights=case_weights(part), most=most, spare=_SPARE)


def _summary(frame: pd.DataFrame) -> Cell:
    statuses = set(frame["status"])
    tone: Tone = "good" if statuses == {"ok"} else "warn" if statuses <= {"ok", "skipped"} else "bad"
    return Cell(f"Cases: {tally(frame['status'])}.", tone)


def failures_text(frame: pd.DataFrame) -> str:
    failed = [name for name, status in zip(case_names(frame), frame["status"], strict=True) if status in FAILED]
    return f"{len(failed):,} of {counted(len(frame), 'case')} FAILED: {listing(failed)}." if failed else ""


def _conclusion(table: pd.DataFrame, steps: list[Total], sweeps: list[Sweep]) -> Cell:
    """A model's batches are told by their rates, and any other sweep by its curve."""
    failures, firsts = failures_text(table), leading(steps)
    has_rates = sum(one.has_a_rate and one.cases["layer"].nunique() > 1 for one in firsts) > 1
    found = next(filter(None, (sweep.conclusion() for sweep in sweeps if not has_rates)), "") or step_conclusion(steps)
    found = collectives_conclusion(table[~table["is_step"]]) or found
    return Cell(f"{failures} {found}".strip(), "bad" if failures else "lead")


def _outcomes(run: Run, table: pd.DataFrame) -> list[CiCase]:
    def outcome(row: Row) -> CiCase:
        if row["status"] != "ok":
            state: Any = "skipped" if row["status"] == "skipped" else "failure"
            return CiCase(run.suite.name, full_name(row), state, f"{row['status']}: {row['reason']}")
        ms, spread_ms = (None if is_missing(ms) else ms for ms in (row["honest_ms"], row["spread"] * row["honest_ms"]))
        detail = "; ".join([device_text(run), f"tile {tile_text(row['tile'])}", *row["flags"]])
        return CiCase(run.suite.name, full_name(row), "passed", detail, ms, spread_ms, str(run.suite.left_out or ""))

    unfinished = CiCase(run.suite.name, "complete", "failure", "the run is incomplete")
    return [*map(outcome, rows_in(table)), *[unfinished] * (not run.complete)]


def rated(run: Run) -> pd.DataFrame:
    if not run.cases:
        raise InputError(f"{run.path}: the result has no cases")
    return with_rates(read_table(run))


def _legends(run: Run, frame: pd.DataFrame) -> list[Cell]:
    legend = [meaning for column, meaning in _LEGEND.items() if frame[column].notna().any()]
    legend += [_MIXED] * any(map(cautions.mixes_methods, rows_in(frame)))
    lines = [Cell(" ".join([*legend, *shape_legend(frame)]), "dim"), *loss_lines(frame)]
    if run.device.kind == "cuda" and frame["flush"].eq(False).any():
        lines.append(Cell("Timed with a warm L2 cache (--no-flush): do not compare with flushed times.", "warn"))
    return lines


def _landscapes(run: Run, frame: pd.DataFrame) -> list[Chart]:
    longest_first = sorted(zip(case_names(frame), run.cases, strict=True), key=lambda pair: -(pair[1].median_ms or 0))
    every = (chart for name, case in longest_first for chart in charts.landscape(name, case))
    return list(itertools.islice(every, _MOST_LANDSCAPES))


def _case_blocks(run: Run, frame: pd.DataFrame) -> list[Table | Cell]:
    shown, own = _shown(frame), frame[~frame["is_collective"]]
    tables = [_cases_table(title, part, rows_each(len(shown)), cautions.flags_of_all(frame)) for title, part in shown]
    return [*tables, *(_legends(run, own) if shown else []), *collectives_table(frame)]


def _shown(frame: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """A swept batch has its own table, so its cases need no table for each value."""
    parts = by_kernel(frame[~frame["is_collective"]], "dtype")
    return [(title, part) for title, part in parts if (part["status"] != "skipped").any()]


def _closing(table: pd.DataFrame) -> list[Cell]:
    frame = table[~table["is_step"]]
    return [*cautions.peak_warnings(frame), *cautions.doubt_legend(table), *cautions.remarks(frame), _summary(frame)]


def _serving_page(run: Run, asked: Serving, table: pd.DataFrame, full: bool) -> Page:
    frame, steps, failures = table[~table["is_step"]], totals(table), failures_text(table)
    found = answers(asked, steps)
    lead = Cell(f"{failures} {serving.answer_text(asked, run.device, found)}".strip(), "bad" if failures else "lead")
    blocks = [lead, *cautions.preamble(run), *serving.batches(asked, run.device, found), *left_out_notes([run])]
    blocks += [*serving.where_time_goes(steps), *serving.notes(asked)]
    is_plain = not full and (table.loc[table["is_step"], "status"] == "ok").all()
    blocks += [] if is_plain else whole_steps(table, steps)
    # Many of a step's cases are tiny, which spoils nothing where the step is timed whole.
    flags = table["flags"].map(lambda each: [flag for flag in each if full or flag != "near_floor"])
    blocks += [*(_case_blocks(run, frame) if full else []), *_closing(table.assign(flags=flags))]

    def drawn() -> list[Chart]:
        by_layer = (charts.time_by_layer([(one.step, one.timed)]) for one in leading(steps) if len(one.timed))
        curve = serving.speed_curves({run.device.name: found})
        return [*curve, *itertools.chain(*by_layer), *charts.roofline(run, _shown(frame))]

    return Page(f"{run.suite.name} on {device_text(run)}", found, blocks, drawn, _outcomes(run, table))


def run_page(run: Run, full: bool = False) -> Page:
    """A language model's page lists its cases only if `full`."""
    if run.is_verify:
        return verify_page(run)
    table = rated(run)
    if run.serving:
        return _serving_page(run, run.serving, table, full)
    if is_health(table):
        page = health_page({run.device.label: run})
        faults = [one for one in page.outcomes or () if one.state == "failure"]
        return replace(page, frame=published(table), outcomes=[*_outcomes(run, table), *faults])
    frame, steps = table[~table["is_step"]], totals(table)
    sweeps = list(sweeps_of(frame, frame["implementation"]))
    is_one_sweep = bool(sweeps) and frame["variant_of"].fillna(frame["layer"]).nunique() == 1
    blocks: list[Table | Cell] = [_conclusion(table, steps, sweeps), *cautions.preamble(run)]
    blocks += [*whole_steps(table, steps), *(sweep.table() for sweep in sweeps)]
    blocks += sums(steps) if steps and not frame["is_collective"].all() and not is_one_sweep else []
    blocks += [*side_by_side(frame), *variant_tables(steps, frame[frame["variant_of"].isna() | ~is_swept(frame)])]
    blocks += [*_case_blocks(run, frame), *_closing(table)]

    def drawn() -> list[Chart]:
        by_layer = [] if sweeps else charts.time_by_layer([(one.title, one.timed) for one in steps if len(one.timed)])
        swept = (sweep.chart() for sweep in sweeps)
        return [*swept, *curves(frame), *by_layer, *charts.roofline(run, _shown(frame)), *_landscapes(run, frame)]

    return Page(f"{run.suite.name} on {device_text(run)}", published(table), blocks, drawn, _outcomes(run, table))


def _checks_table(title: str, part: pd.DataFrame, most: int, counts_tiles: bool) -> Table:
    def cells(row: Row) -> list[Cell | str]:
        name = row["layer"], row["pass"], shape_text(row["op"], row["shape"])
        tile = "" if is_missing(row["tile"]) else tile_text(row["tile"])
        exact = "" if is_missing(row["exact"]) or row["exact"] == "none" else row["exact"]
        errors = ("" if is_missing(row[name]) else f"{row[name]:.1e}" for name in ("error", "bound"))
        return [
            *name,
            tile,
            str(row["tiles_checked"]) if counts_tiles else "",
            exact,
            *errors,
            cautions.check_cell(row),
        ]

    headers = ["layer", "pass", "shape", "tile", ">tiles", "exact", ">error", ">bound", "check"]
    weights = (part["error"] / part["bound"]).fillna(0).mask(part["status"].isin(FAILED), math.inf).tolist()
    return Table(title, headers, list(map(cells, rows_in(part))), weights=weights, most=most, spare=("tile", "shape"))


def verify_page(run: Run) -> Page:
    frame = rated(run)
    frame["tiles_checked"] = [max(len(case.trials), case.status != "skipped") for case in run.cases]
    passed, failures = int((frame["status"] == "ok").sum()), failures_text(frame)
    verdict = f"{passed:,} of {counted(len(frame), 'case')} ran and matched the reference; none failed."
    blocks: list[Table | Cell] = [Cell(failures or verdict, "bad" if failures else "lead"), *cautions.preamble(run)]
    if run.settings.get("chain"):
        source = run.settings.get("images") or "seeded input"
        text = f"Each layer was checked on what the layers beside it gave, starting from {source}."
        blocks.insert(2, Cell(text, "dim"))
    parts, counts_tiles = list(by_kernel(frame)), frame["tiles_checked"].max() > 1
    blocks += [_checks_table(title, part, rows_each(len(parts)), counts_tiles) for title, part in parts]
    blocks += [*loss_lines(frame), *cautions.remarks(frame), _summary(frame)]
    title = f"{run.suite.name} checked on {device_text(run)}"
    return Page(title, published(frame, "tiles_checked"), blocks, outcomes=_outcomes(run, frame))
