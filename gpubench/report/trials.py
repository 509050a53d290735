"""The page that lists every tile which a run tried."""

import math

from gpubench.report import cautions
from gpubench.report.figures import number
from gpubench.report.outcomes import rated
from gpubench.report.page import Cell, Page, Table
from gpubench.report.wording import case_names, device_text, status_tone
from gpubench.results import CaseResult, Run
from gpubench.results.frames import trials_frame
from gpubench.units import tile_text


def _trials_table(name: str, case: CaseResult) -> Table:
    rows: list[list[Cell | str]] = []
    for order, trial in sorted(enumerate(case.trials, 1), key=lambda pair: pair[1].median_ms or math.inf):
        has_won = trial.tile == case.tile
        tile = Cell(tile_text(trial.tile), "strong" if has_won else "")
        outcome = Cell("chosen" if has_won and case.status == "ok" else trial.status, status_tone(trial.status))
        rows.append([Cell(str(order), value=order), tile, number(trial.median_ms), outcome, trial.reason or ""])
    shares = {trial.share or (trial.batch or case.batch) / case.batch for trial in case.trials} - {1}
    caption = f"These times are for a slice with {shares.pop():.0%} of the case's work." if shares else ""
    return Table(name, [">try", "tile", ">ms", "outcome", "reason"], rows, caption)


def trials_page(run: Run) -> Page:
    names = case_names(rated(run).query("not is_step"))
    tables = [_trials_table(name, case) for name, case in zip(names, run.cases, strict=True) if case.trials]
    blocks: list[Table | Cell] = [*cautions.preamble(run), *tables]
    blocks += [] if tables else [Cell("This run has no trials: it was not tuned.")]
    return Page(f"{run.suite.name}: trials on {device_text(run)}", trials_frame(run), blocks)
