"""The page for a result that was checked and not timed."""

import math

import pandas as pd

from gpubench.report import cautions
from gpubench.report.figures import is_missing
from gpubench.report.outcomes import ci_cases, failures_text, rated, status_tally
from gpubench.report.page import Cell, Page, Table, rows_each
from gpubench.report.shapes import shape_text
from gpubench.report.steps import by_kernel
from gpubench.report.variants import loss_lines
from gpubench.report.wording import device_text
from gpubench.results import FAILED, Run
from gpubench.results.frames import published
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, tile_text


def _checks_table(title: str, part: pd.DataFrame, most: int, counts_tiles: bool) -> Table:
    def cells(row: Row) -> list[Cell | str]:
        name = row["layer"], row["pass"], shape_text(row["op"], row["shape"])
        tile = "" if is_missing(row["tile"]) else tile_text(row["tile"])
        exact = "" if is_missing(row["exact"]) or row["exact"] == "none" else row["exact"]
        errors = ("" if is_missing(row[name]) else f"{row[name]:.1e}" for name in ("error", "bound"))
        tiles = str(row["tiles_checked"]) if counts_tiles else ""
        return [*name, tile, tiles, exact, *errors, cautions.check_cell(row)]

    headers = ["layer", "pass", "shape", "tile", ">tiles", "exact", ">error", ">bound", "check"]
    weights = (part["error"] / part["bound"]).fillna(0).mask(part["status"].isin(FAILED), math.inf).tolist()
    return Table(title, headers, list(map(cells, rows_in(part))), weights=weights, most=most, spare=("tile", "shape"))


def _conclusion(frame: pd.DataFrame) -> Cell:
    if failures := failures_text(frame):
        return Cell(failures, "bad")
    if not (passed := int((frame["status"] == "ok").sum())):
        return Cell("No case ran, so nothing was checked.", "bad")
    return Cell(f"{passed:,} of {counted(len(frame), 'case')} ran and matched the reference; none failed.", "lead")


def verify_page(run: Run) -> Page:
    frame = rated(run)
    frame["tiles_checked"] = [len(case.trials) or int(case.status != "skipped") for case in run.cases]
    blocks: list[Table | Cell] = [_conclusion(frame), *cautions.preamble(run)]
    if run.settings.get("chain"):
        source = run.settings.get("images") or "seeded input"
        text = f"Each layer was checked on what the layers beside it gave, starting from {source}."
        blocks.insert(2, Cell(text, "dim"))
    parts, counts_tiles = list(by_kernel(frame)), frame["tiles_checked"].max() > 1
    blocks += [_checks_table(title, part, rows_each(len(parts)), counts_tiles) for title, part in parts]
    blocks += [*loss_lines(frame), *cautions.remarks(frame), status_tally(frame)]
    title = f"{run.suite.name} checked on {device_text(run)}"
    return Page(title, published(frame, "tiles_checked"), blocks, outcomes=ci_cases(run, frame))
