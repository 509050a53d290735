"""One night: run, gate, report. It passes only if every device's result was kept and judged."""

import os
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from gpubench import runner
from gpubench.analysis.gate import night_fails
from gpubench.cli.fleet import run_fleet
from gpubench.cli.groups import ClusterFlags
from gpubench.cli.judging import Judge
from gpubench.cli.output import emit, say, warn
from gpubench.cli.progress import showing_progress
from gpubench.errors import GpubenchError, InputError, MachineError
from gpubench.fleet.member import runs_of
from gpubench.report import Page
from gpubench.report.gate import gate_page
from gpubench.report.history import history_page
from gpubench.report.page import Cell, CiCase
from gpubench.report.run import run_page
from gpubench.results import Run
from gpubench.results.acceptance import read_acceptances
from gpubench.results.store import slug
from gpubench.results.table import read_table


class Night:
    def __init__(self, history: Path, reports: Path, threshold: float) -> None:
        self._history, self._reports, self._threshold = history, reports, threshold
        self._pages: list[Page] = []
        self._codes: list[int] = []

    def run(self, suite: str, keywords: dict[str, Any], remote: ClusterFlags) -> int:
        """Measures, judges and writes the reports, and returns the exit code."""
        try:
            runs = self._measure(suite, keywords, remote)
        except GpubenchError as error:  # last night's reports must not stand for tonight
            runs = {}
            for stale in ("run.html", "benchmark.json"):
                with suppress(OSError):
                    (self._reports / stale).unlink()
            self._unjudged(suite, error)
        for name, run in runs.items():
            try:
                self._judge(name, run, None if remote.cluster else keywords.get("plugins", ()))
            except GpubenchError as error:
                self._unjudged(name or suite, error)
        for name in ("summary.md", "junit.xml"):
            self._write(_joined(self._pages), name)
        for name, run in runs.items():
            ending = f"-{slug(name)}" if len(runs) > 1 else ""
            self._write(run_page(run), f"run{ending}.html")
            self._write(run_page(run), f"benchmark{ending}.json", "github-benchmark")
        if runs and (table := read_table(self._history, _said_already))["median_ms"].notna().any():
            self._write(history_page(table, read_acceptances(self._history, _said_already)), "index.html")
        return 1 if 1 in self._codes else max(self._codes)

    def _measure(self, suite: str, keywords: dict[str, Any], remote: ClusterFlags) -> dict[str, Run]:
        """Each device's run by its name, which is empty if only one was asked for."""
        keywords = keywords | {"out": self._history / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{os.getpid()}.json"}
        if not remote.asks_for_many(keywords["device"]):
            with showing_progress(keywords) as progress:
                return {"": runner.run(suite, progress=progress, **keywords)}
        members = run_fleet(suite, keywords, remote)
        for member in members:
            if member.error:
                self._unjudged(member.name, GpubenchError(member.error))
        return runs_of(members)

    def _judge(self, name: str, run: Run, plugins: list[Path] | None) -> None:
        """Gates one device's run. `plugins` is None for a remote device, which cannot be measured again from here."""
        if not run.path or Path(run.path).resolve().parent != self._history.resolve():
            raise MachineError(f"its result could not be saved in {self._history}")
        judge = Judge(run, self._history, self._threshold)
        if judge.later_runs:
            raise InputError(judge.later_runs)
        findings = judge.findings() if plugins is None else judge.confirmed(plugins)
        page = gate_page(run, findings, self._history, judge.warnings)
        if name:
            page.title = f"{name}: {page.title}"
            page.outcomes = [one._replace(group=f"{one.group} on {name}") for one in page.outcomes or ()]
        emit(page, None)
        self._pages.append(page)
        self._codes.append(int(night_fails(run, findings)) or run.exit_code)

    def _unjudged(self, name: str, error: GpubenchError) -> None:
        say(f"error: {name} was not judged: {error}")
        outcomes = [CiCase(name, "judged", "failure", str(error))]
        self._pages.append(Page(f"{name} was not judged", pd.DataFrame(), [Cell(str(error), "bad")], outcomes=outcomes))
        self._codes.append(error.exit_code)

    def _write(self, page: Page, name: str, format_: str | None = None) -> None:
        try:
            emit(page, format_, self._reports / name)
        except InputError as error:
            warn(str(error))
            self._codes.append(MachineError.exit_code)


def _said_already(warning: str) -> None:
    """Judging has read the same files."""


def _joined(pages: list[Page]) -> Page:
    if len(pages) == 1:
        return pages[0]
    outcomes = [outcome for page in pages for outcome in page.outcomes or ()]
    title = f"The night {'FAILS' if any(outcome.state == 'failure' for outcome in outcomes) else 'passes'}"
    blocks = [block for page in pages for block in (Cell(page.title, "strong"), *page.blocks)]
    return replace(pages[0], title=title, blocks=blocks, outcomes=outcomes)
