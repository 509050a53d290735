"""Keeps a run's result, and saves it after every case."""

import platform
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpubench.results import CaseResult, Run, write_run
from gpubench.results.destination import Content, beside, holds_times, require_room, supersedes_times
from gpubench.results.format import Machine, StepResult, SuiteRecord, case_facts
from gpubench.results.roofline import ABOVE_CEILING, roofline
from gpubench.results.store import default_path, record
from gpubench.runner.job_result import JobResult
from gpubench.runner.options import Labels
from gpubench.runner.provenance import git_state
from gpubench.suite import Entry, Suite
from gpubench.worker import Failed, Job, Passed, Skipped
from gpubench.worker.replies import Hello

# A time under this many empty launches is a third or more launch.
_NEAR_FLOOR = 3


def outcome_fields(outcome: Passed | Failed | Skipped, kind: type[Struct]) -> dict[str, Any]:
    """An outcome's fields have the names that the result file gives them."""
    if isinstance(outcome, Skipped):
        return {"status": "skipped", "reason": outcome.reason, "flags": ["too_large"] if outcome.too_large else []}
    return {"status": "ok"} | {name: value for name, value in vars(outcome).items() if name in kind.__struct_fields__}


def _stamp(path: Path | None) -> tuple[int, int] | None:
    """Changes whenever the file is written. None if there is none."""
    try:
        return (path.stat().st_ino, path.stat().st_mtime_ns) if path else None
    except OSError:
        return None


class Recorder:
    def __init__(self, suite: Suite, hello: Hello, labels: Labels, save: bool, warn: Callable[[str], None]) -> None:
        self._began, self._warn = time.monotonic(), warn
        self.run = Run(
            id=uuid.uuid4().hex[:8],
            started=datetime.now(UTC),
            complete=False,
            suite=SuiteRecord(
                name=suite.name, layers=[layer.describe() for layer in suite.layers], left_out=suite.left_out
            ),
            machine=Machine(name=labels.machine or platform.node(), label=labels.machine, system=platform.platform()),
            device=hello.device,
            software=hello.software | git_state(Path.cwd()),
            tags=dict(labels.tags),
            serving=suite.serving,
            cases=[],
        )
        self._path = labels.out or (default_path(self.run) if save else None)
        self._saved_at, self._saving_s = 0.0, 0.0
        # A timed result stays where it is, with this one beside it, until this one is whole.
        self._earlier: Path | None = None
        if self._path:
            require_room(self._path, Content.RESULT if save else Content.CHECKS, labels.force)
            if not labels.force and holds_times(self._path):
                self._earlier, self._path = self._path, beside(self._path, self.run)
        self._earlier_stamp = _stamp(self._earlier)
        self._left = _stamp(self._path)

    def add(self, entry: Entry, job: Job, job_result: JobResult) -> CaseResult:
        kernel = {"backend": job.backend, "kernel": job.kernel or "builtin"}
        found = {name: value for name, value in vars(job_result).items() if name != "outcome"}
        fields = (
            entry.place
            | entry.held_bytes
            | case_facts(job.case)
            | kernel
            | found
            | outcome_fields(job_result.outcome, CaseResult)
        )
        result = record(CaseResult, fields)
        self._flag(result)
        self.run.cases.append(result)
        # In a suite of thousands of quick cases, saving must not become most of the run.
        if self._saving_s < 0.1 or time.monotonic() - self._saved_at > 4 * self._saving_s:
            self._save()
        return result

    def add_step(self, outcome: Passed | Failed | Skipped, **facts: Any) -> None:
        self.run.steps.append(record(StepResult, facts | outcome_fields(outcome, StepResult)))
        self._save()

    def flag_again(self) -> None:
        """Works out every case's flags again, after the ceilings have changed."""
        for case in self.run.cases:
            self._flag(case)

    def _flag(self, case: CaseResult) -> None:
        if case.median_ms is None or case.timing is None:
            return
        raised = {
            "above_ceiling": (roofline(case, self.run.ceilings)[0] or 0) > ABOVE_CEILING * case.median_ms,
            "near_floor": case.bytes
            and case.median_ms < _NEAR_FLOOR * self.run.launch_floor_ms.get(case.timing.method, 0),
        }
        case.flags = [flag for flag in case.flags if flag not in raised] + [flag for flag in raised if raised[flag]]

    def close(self, complete: bool) -> None:
        self.run.complete = complete
        if self.run.cases and not self._save() and self._path:
            self._path = Path(tempfile.gettempdir(), f"gpubench-{self.run.id}.json")
            self.run.path = None
            if self._save():
                self._warn(f"the result was saved as {self._path} instead.")
        if self._earlier and self.run.path:
            self._take_place_of(self._earlier, Path(self.run.path))

    def _take_place_of(self, earlier: Path, own: Path) -> None:
        if not supersedes_times(self.run):
            lack = "timed nothing" if self.run.complete else "did not finish"
            self._warn(f"this run {lack}, so the timed result in {earlier} is kept, and it is saved as {own}.")
        elif _stamp(earlier) not in (self._earlier_stamp, None):
            self._warn(f"something else has written {earlier} since this run began, so it is saved as {own}.")
        else:
            try:
                write_run(self.run, earlier)
                self.run.path = str(earlier)
                own.unlink()
            except OSError as error:
                self._warn(f"cannot move {own} to {earlier}: {error.strerror}.")

    def _save(self) -> bool:
        began = time.monotonic()
        self.run.seconds = round(began - self._began, 2)
        if self._path and _stamp(self._path) not in (self._left, None):
            taken, self._path = self._path, beside(self._path, self.run)
            self._warn(f"something else has written {taken} since this run began, so it is saved as {self._path}.")
        if self._path:
            try:
                write_run(self.run, self._path)
                self._left = _stamp(self._path)
            except OSError as error:
                self._warn(
                    f"cannot write {self._path}: {error.strerror}. The run goes on, and tries again after each case."
                )
                return False
            self.run.path = str(self._path)
        self._saved_at = time.monotonic()
        self._saving_s = self._saved_at - began
        return True
