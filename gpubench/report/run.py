"""The page for one result."""

import itertools
from dataclasses import replace
from typing import Any

import pandas as pd

from gpubench.analysis.health import is_health
from gpubench.analysis.serving import answers
from gpubench.report import cautions, charts, serving
from gpubench.report.collectives import collectives_conclusion, collectives_table, curves
from gpubench.report.figures import doubted, is_missing, number, percent, ratio
from gpubench.report.health import health_page
from gpubench.report.outcomes import case_weights, ci_cases, failures_text, rated, status_tally
from gpubench.report.page import Cell, Chart, Page, Table, rows_each
from gpubench.report.rivals import side_by_side
from gpubench.report.shapes import shape_legend, shape_text
from gpubench.report.steps import by_kernel, left_out_notes, step_conclusion, sums, whole_steps
from gpubench.report.sweeps import Sweep, is_swept, sweeps_of
from gpubench.report.variants import loss_lines, variant_tables
from gpubench.report.verify import verify_page
from gpubench.report.wording import case_names, device_text, short_pass
from gpubench.results import Run
from gpubench.results.frames import published
from gpubench.results.roofline import VENDOR
from gpubench.results.steps import Total, leading, totals
from gpubench.results.table import Row, rows_in
from gpubench.suite.serving import Serving
from gpubench.units import figure_text, rate_text, tile_text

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


def _conclusion(table: pd.DataFrame, steps: list[Total], sweeps: list[Sweep]) -> Cell:
    """A model's batches are told by their rates, and any other sweep by its curve."""
    failures, firsts = failures_text(table), leading(steps)
    has_rates = sum(one.has_a_rate and one.cases["layer"].nunique() > 1 for one in firsts) > 1
    of_sweeps = [] if has_rates else [text for sweep in sweeps if (text := sweep.conclusion())]
    found = collectives_conclusion(table[~table["is_step"]]) or (of_sweeps[0] if of_sweeps else step_conclusion(steps))
    return Cell(f"{failures} {found}".strip(), "bad" if failures else "lead")


def _legends(run: Run, frame: pd.DataFrame) -> list[Cell]:
    legend = [meaning for column, meaning in _LEGEND.items() if frame[column].notna().any()]
    if any(map(cautions.mixes_methods, rows_in(frame))):
        legend.append(_MIXED)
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
    return [
        *cautions.peak_warnings(frame),
        *cautions.doubt_legend(table),
        *cautions.remarks(frame),
        status_tally(frame),
    ]


def _serving_page(run: Run, asked: Serving, table: pd.DataFrame, full: bool) -> Page:
    frame, steps, failures = table[~table["is_step"]], totals(table), failures_text(table)
    found, is_selection = answers(asked, steps), bool(run.settings.get("layers"))
    answer, full = serving.answer_text(asked, run.device, found, is_selection), full or is_selection
    lead = Cell(f"{failures} {answer}".strip(), "bad" if failures else "lead")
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

    return Page(f"{run.suite.name} on {device_text(run)}", found, blocks, drawn, ci_cases(run, table))


def run_page(run: Run, full: bool = False) -> Page:
    """A language model's page lists its cases only if `full`, or if --layer chose them."""
    if run.is_verify:
        return verify_page(run)
    table = rated(run)
    if run.serving:
        return _serving_page(run, run.serving, table, full)
    if is_health(table):
        page = health_page({run.device.label: run})
        faults = [one for one in page.outcomes or () if one.state == "failure"]
        return replace(page, frame=published(table), outcomes=[*ci_cases(run, table), *faults])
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

    return Page(f"{run.suite.name} on {device_text(run)}", published(table), blocks, drawn, ci_cases(run, table))
