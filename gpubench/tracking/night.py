"""One night: run, gate, report. It passes only if every device's result was kept and judged."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from gpubench.analysis.changes import LEAST_CHANGE
from gpubench.analysis.trends import trends
from gpubench.errors import GpubenchError, InputError, MachineError
from gpubench.report import Page
from gpubench.report.history import history_page
from gpubench.report.page import Cell, CiCase, Table
from gpubench.report.render import save
from gpubench.report.run import run_page
from gpubench.results import Run
from gpubench.results.acceptance import read_acceptances
from gpubench.results.format import gravest
from gpubench.results.store import slug, store_judging
from gpubench.results.table import read_table
from gpubench.tracking.judging import Judge, Say
from gpubench.tracking.reports import ALWAYS_WRITTEN, standing_reports
from gpubench.units import listing

# From where the result goes to each device's run, or why it has none, by its name. A lone device's name is empty.
Measure = Callable[[Path], Mapping[str, Run | GpubenchError]]

_VERDICTS = ("summary.md", "junit.xml")
_IN_THE_WAY = (
    "{}: not written by gpubench, or changed since, and left as it is; choose another --reports, or pass --force"
)
_UNFINISHED = "the night began at {:%Y-%m-%d %H:%M} UTC, and is still running or was stopped before this was written"


class Night:
    def __init__(
        self, history: Path, reports: Path, threshold: float | None, say: Say, show: Callable[[Page], None]
    ) -> None:
        self._history, self._reports, self._threshold, self._say, self._show = history, reports, threshold, say, show
        self._pages: list[Page] = []
        self._unwritten: set[str] = set()

    def run(self, suite: str, measure: Measure, plugins: Sequence[Path] | None, force: bool = False) -> int:
        """Returns the exit code. `plugins` is None for remote devices, which cannot be measured again from here."""
        began = datetime.now(UTC)
        earlier, in_the_way = standing_reports(self._reports, force)
        if in_the_way:
            refusal = InputError(_IN_THE_WAY.format(listing([str(path) for path in in_the_way])))
            self._withdraw(earlier, _unjudged(suite, refusal))
            raise refusal
        fresh = [path for name in ALWAYS_WRITTEN if (path := self._reports / name) not in earlier]
        self._withdraw(earlier + fresh, _unjudged(suite, MachineError(_UNFINISHED.format(began))))
        try:
            outcomes = measure(self._history / f"{began:%Y%m%dT%H%M%SZ}-{os.getpid()}.json")
        except GpubenchError as error:
            outcomes = {"": error}
        lost = []
        for name, outcome in outcomes.items():
            try:
                if isinstance(outcome, GpubenchError):
                    raise outcome
                self._pages.append(self._judged(name, outcome, plugins))
            except GpubenchError as error:
                self._say(f"error: {name or suite} was not judged: {error}")
                self._pages.append(_unjudged(name or suite, error))
                lost.append(Cell(f"{name or suite} was not judged tonight: {error}", "bad"))
        self._write_reports(outcomes, lost)
        codes = [page.exit_code for page in self._pages]
        return gravest([*codes, MachineError.exit_code] if self._unwritten else codes)

    def _write_reports(self, outcomes: Mapping[str, Run | GpubenchError], lost: list[Cell]) -> None:
        for report in _VERDICTS:
            self._write(_joined(self._pages), report)
        for (name, outcome), page in zip(outcomes.items(), self._pages, strict=True):
            ending = f"-{slug(name)}" if len(outcomes) > 1 else ""
            if isinstance(outcome, Run) and outcome.cases:
                page = run_page(outcome)
                self._write(page, f"benchmark{ending}.json", "github-benchmark")
            self._write(page, f"run{ending}.html")
        self._write(self._index(lost), "index.html")

    def _withdraw(self, reports: list[Path], notice: Page) -> None:
        """Last night's reports must not stand for tonight, however tonight ends."""
        for path in reports:
            with suppress(OSError):
                if path.suffix == ".json":
                    path.unlink()
                else:
                    self._write(notice, path.name, force=True)

    def _judged(self, name: str, run: Run, plugins: Sequence[Path] | None) -> Page:
        if not run.path or Path(run.path).resolve().parent != self._history.resolve():
            raise MachineError(f"its result could not be saved in {self._history}")
        judge = Judge(run, self._history, self._threshold, self._warn)
        if judge.is_clock_wrong:
            raise InputError(judge.warnings[-1])
        run.gate_threshold = self._threshold
        if (plugins is not None and judge.confirm(plugins, self._say)) or self._threshold is not None:
            store_judging(run)
        page = judge.page()
        if name:
            page.title = f"{name}: {page.title}"
            page.outcomes = [one._replace(group=f"{one.group} on {name}") for one in page.outcomes or ()]
        self._show(page)
        return page

    def _index(self, lost: list[Cell]) -> Page:
        table = read_table(self._history, skipped=_said_already) if self._history.is_dir() else pd.DataFrame()
        if table.empty or table["honest_ms"].isna().all():
            return _joined(self._pages)
        page = history_page(*trends(table, read_acceptances(self._history, _said_already), LEAST_CHANGE))
        page.blocks[:0] = lost
        return page

    def _warn(self, message: str) -> None:
        self._say(f"warning: {message}")

    def _write(self, page: Page, name: str, format_: str | None = None, force: bool = False) -> None:
        try:
            save(page, self._reports / name, format_, force)
            self._unwritten.discard(name)
        except InputError as error:
            self._warn(str(error))
            self._unwritten.add(name)


def _said_already(warning: str) -> None:
    """Judging has read the same files."""


def _unjudged(name: str, error: GpubenchError) -> Page:
    outcomes = [CiCase(name, "judged", "failure", f"not judged: {error}")]
    blocks: list[Table | Cell] = [Cell(str(error), "bad")]
    return Page(f"{name} was not judged", pd.DataFrame(), blocks, outcomes=outcomes, exit_code=error.exit_code)


def _joined(pages: list[Page]) -> Page:
    if len(pages) == 1:
        return pages[0]
    outcomes = [outcome for page in pages for outcome in page.outcomes or ()]
    has_failed = any(outcome.state == "failure" for outcome in outcomes)
    title = "The night FAILS" if has_failed else "Nothing fails tonight"
    blocks = [block for page in pages for block in (Cell(page.title, "strong"), *page.blocks)]
    return replace(pages[0], title=title, blocks=blocks, outcomes=outcomes)
