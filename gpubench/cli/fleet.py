"""Runs a suite on many devices, showing each one's progress on stderr, and ends with their comparison."""

from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn
from rich.progress import Progress as Bars
from rich.table import Column
from rich.text import Text

from gpubench.cli.groups import ClusterFlags
from gpubench.cli.output import emit, say
from gpubench.errors import InputError, missing_extra
from gpubench.fleet import Member, Watcher, run_locally
from gpubench.fleet.member import Source, exit_code, failures_of, runs_of
from gpubench.report.comparing import page_of
from gpubench.report.page import Cell
from gpubench.report.run import run_page
from gpubench.text import printable


class _ConsoleWatcher(Watcher):
    """A bar for each device that is still running on a terminal, and a line a case in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        stage = TextColumn("{task.fields[doing]}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        self.bars = Bars(
            TextColumn("{task.description}", markup=False), BarColumn(12), MofNCompleteColumn(), stage,
            console=self._console, transient=True, expand=True, refresh_per_second=1,
            disable=not self._console.is_terminal,
        )  # fmt: skip
        self._tasks: dict[Member, TaskID] = {}
        self._logged: dict[Member, int] = {}

    def _line(self, member: Member, text: str, style: str = "") -> None:
        self._console.print(Text(printable(f"{member.name}: {text}"), style), soft_wrap=True)

    def moved(self, member: Member) -> None:
        done, cases, doing, warning = member.state
        if member not in self._tasks:
            self._tasks[member] = self.bars.add_task(printable(member.name), total=None, doing="")
            self._line(member, f"running on {member.device and member.device.name}")
        self.bars.update(self._tasks[member], completed=done, total=cases or None, doing=printable(doing))
        if warning:
            self._line(member, f"warning: {warning}", "yellow")
        elif self.bars.disable and done > self._logged.get(member, 0):
            self._logged[member] = done
            self._line(member, f"{done}/{cases} cases")

    def ended(self, member: Member) -> None:
        if member in self._tasks:
            self.bars.update(self._tasks[member], visible=False)
        if member.run and member.run.path:
            self._line(member, f"saved {member.run.path}")
        if member.error:
            self._line(member, f"failed: {member.error}", "bold red")


def run_fleet(suite: Source, keywords: dict[str, Any], remote: ClusterFlags) -> list[Member]:
    cluster = remote.keywords()
    watcher = _ConsoleWatcher()
    watcher.bars.start()
    try:
        if "cluster" in cluster:
            with missing_extra("cluster", "--cluster"):
                from gpubench.fleet.cluster import run_on_cluster
            return run_on_cluster(suite, cluster.pop("cluster"), watcher=watcher, **cluster, **keywords)
        return run_locally(suite, watcher=watcher, **keywords)
    finally:
        if not watcher.bars.disable:
            watcher.bars.stop()


def execute_fleet(
    suite: Source, keywords: dict[str, Any], remote: ClusterFlags, format_: str | None, full: bool
) -> None:
    if format_ in ("junit", "github-benchmark"):
        raise InputError(f"--format {format_} is for one device; make it from each result with gpubench report")
    members = run_fleet(suite, keywords, remote)
    runs, failures = runs_of(members), failures_of(members)
    if runs:
        page = page_of(runs, full) if len(runs) > 1 else run_page(next(iter(runs.values())))
        page.blocks += [Cell(failure, "bad") for failure in failures]
        emit(page, format_, full=full)
    say(f"{len(members) - len(failures)} of {len(members)} devices finished.")
    raise typer.Exit(exit_code(members))
