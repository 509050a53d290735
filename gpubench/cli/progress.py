"""Shows a run on stderr as it goes: a live bar on a terminal, and a line a case in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, ProgressColumn, Task, TextColumn
from rich.progress import Progress as Bar
from rich.table import Column
from rich.text import Text

from gpubench.cli.output import emit, say
from gpubench.devices import DeviceInfo
from gpubench.report import Page
from gpubench.report.wording import implementation
from gpubench.results import CaseResult, Run
from gpubench.runner import Progress
from gpubench.suite import Suite
from gpubench.text import printable
from gpubench.units import counted, duration_text, figure_text


def _time_left(ends: float | None) -> str:
    return "" if ends is None else f"about {duration_text(max(ends - time.monotonic(), 1))} left"


class _TimeLeft(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_time_left(task.fields.get("ends")), "progress.remaining")


class ConsoleProgress(Progress):
    def __init__(self, asked_for_cpu: bool) -> None:
        self._asked_for_cpu, self._console = asked_for_cpu, Console(stderr=True, highlight=False)
        stage = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
        # It redraws seldom, since on a CPU it competes with what is being timed.
        self.bar = Bar(
            BarColumn(12), MofNCompleteColumn(), stage, _TimeLeft(),
            console=self._console, transient=True, expand=True, refresh_per_second=1,
            disable=not self._console.is_terminal,
        )  # fmt: skip
        self._task = self.bar.add_task("starting", total=None)
        self._done = self._cases = 0
        self._ends: float | None = None

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def started(self, device: DeviceInfo, cases: int) -> None:
        self._cases = cases
        self.bar.update(self._task, total=cases)
        if device.kind == "cuda":
            self._line(f"Running {counted(cases, 'case')} on {device.label}, {device.name}.")
        else:
            opening = "Running" if self._asked_for_cpu else "No NVIDIA GPU is visible: running"
            self._line(f"{opening} {counted(cases, 'case')} on the CPU, {device.name}.", "yellow")

    def working(self, what: str, seconds_left: float | None) -> None:
        self._ends = None if seconds_left is None else time.monotonic() + seconds_left
        self.bar.update(self._task, description=printable(what), ends=self._ends)

    def note(self, message: str) -> None:
        if not self._console.is_terminal:
            self._line(message)

    def finished(self, case: CaseResult) -> None:
        self._done += 1
        self.bar.advance(self._task)
        if not self._console.is_terminal or case.status != "ok":
            outcome = case.status if case.median_ms is None else f"{figure_text(case.median_ms)} ms"
            left = _time_left(self._ends) if self._done < self._cases else ""
            name = f"{case.layer} {case.pass_} {case.dtype} {implementation(case.backend, case.kernel)}"
            self._line(f"[{self._done}/{self._cases}] {name}: {outcome}" + (f" ({left})" if left else ""))

    def warn(self, message: str) -> None:
        self._line(f"warning: {message}", "yellow")

    def closed(self, run: Run) -> None:
        if not run.complete:
            kept = f"The {len(run.cases)} finished cases are in {run.path}. " if run.path else ""
            self._line(f"Stopped early. {kept}A rerun picks up the finished trials.", "yellow")


@contextmanager
def showing_progress(keywords: dict[str, Any]) -> Iterator[ConsoleProgress]:
    progress = ConsoleProgress(keywords["device"].lower() == "cpu" or "cpu" in keywords.get("backends", ()))
    progress.bar.start()
    try:
        yield progress
    finally:
        if not progress.bar.disable:
            progress.bar.stop()


def execute(
    action: Callable[..., Run],
    suite: Suite | str,
    keywords: dict[str, Any],
    page: Callable[[Run], Page],
    format_: str | None,
    saves: bool = True,
    full: bool = False,
) -> None:
    """Runs a suite, prints its page, and exits with its code."""
    with showing_progress(keywords) as progress:
        result = action(suite, progress=progress, **keywords)
    emit(page(result), format_, full=full)
    if result.path:
        say(f"Saved {result.path} after {duration_text(result.seconds or 0)}.")
    elif saves or "out" in keywords:
        say("error: the result could not be saved. Free some space and rerun.")
        raise typer.Exit(result.exit_code or 3)
    raise typer.Exit(result.exit_code)
