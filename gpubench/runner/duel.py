"""`ab`: runs each version of a plugin by itself, and then times the two in turn, in pairs of fresh workers."""

import statistics
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from gpubench.cache import trim_cache
from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, MachineError
from gpubench.plugin.loading import load_plugins
from gpubench.plugin.version import Version
from gpubench.results.table import Row, read_table, rows_in
from gpubench.runner.context import Context
from gpubench.runner.job_result import JobResult
from gpubench.runner.jobs import jobs_of, opening_of
from gpubench.runner.options import Options
from gpubench.runner.progress import Progress
from gpubench.runner.recorder import Recorder
from gpubench.runner.revisions import Versions
from gpubench.runner.timed import TimedRun
from gpubench.suite import Entry, Suite, expand, load_suite
from gpubench.units import listing
from gpubench.worker import Failed, Job, Skipped, Supervisor
from gpubench.worker.replies import Hello, PackedBuild, Plan
from gpubench.worker.requests import Race
from gpubench.worker.supervisor import attempt

_TURNS = 4  # that each side has in a pair of workers


@dataclass
class Duel:
    """`base` and `new` are the job's rows in the table of results, or only a status and a reason."""

    entry: Entry
    job: Job
    base: Row
    new: Row
    times_ms: list[tuple[float, float]] = field(default_factory=list)  # of both, for each pair of workers
    ratios: list[float] = field(default_factory=list)  # the new time over the base's, for each pair


class _NoCompilers:
    """A pool's processes belong to neither version, so each side's worker compiles for itself."""

    def submit(self, builds: Iterable[PackedBuild]) -> None:
        pass

    def wait(self, builds: Iterable[PackedBuild], timeout_s: float | None = None) -> bool:
        return True

    def stop(self) -> None:
        pass


class _SideContext(Context):
    def plan(self, entry: Entry, job: Job) -> Plan | Skipped | Failed:
        """With no earlier trials, since the versions may differ in a file that no fingerprint covers."""
        plan = super().plan(entry, job)
        return replace(plan, fingerprint=uuid.uuid4().hex) if isinstance(plan, Plan) else plan

    def record(self, entry: Entry, job: Job, job_result: JobResult) -> None:
        self.recorder.add(entry, job, job_result)


class Duels:
    def __init__(self, suite: str, options: Options, sides: Versions, progress: Progress) -> None:
        load_plugins(options.plugins)
        self._options, self._sides, self._progress = options, sides, progress
        self._suite: Suite = load_suite(suite)
        self._entries = expand(self._suite, options.selection)
        self._entry_of: dict[Job, Entry] = {}

    def checked(self) -> tuple[DeviceInfo, list[Duel]]:
        """Tunes, checks and times each version as a run does. Each has the device to itself, so its flags are true."""
        with self._worker(self._sides.new) as worker:
            device = worker.hello().device
            self._progress.started(device, len(self._jobs(worker.hello())))
            new = self._rows(worker, "this tree")
        absent = {"status": "skipped", "reason": "no such kernel"}
        with self._worker(self._sides.base) as worker:
            try:
                worker.hello()
            except (InputError, MachineError) as error:
                if not new:
                    raise InputError(f"--base: {error}") from None
                base = {job: {"status": "crashed", "reason": str(error).removeprefix("--plugin: ")} for job in new}
            else:
                base = self._rows(worker, "the base")
        trim_cache()
        if not self._entry_of:
            called = f" called {listing([*self._options.kernels])}" if self._options.kernels else ""
            raise InputError(f"--plugin: it has no kernel{called} for the selected cases, so nothing can be compared")
        pairs = self._entry_of.items()
        return device, [Duel(entry, job, base.get(job, absent), new.get(job, absent)) for job, entry in pairs]

    def race(self, duels: Sequence[Duel], goes_on: Callable[[Duel], bool]) -> None:
        """Adds a pair of workers to each duel while `goes_on` says so. Listing what they read would slow them."""
        while undecided := list(filter(goes_on, duels)):
            base, new = (self._worker(replace(one, log=None)) for one in (self._sides.base, self._sides.new))
            with base, new:
                for worker in (base, new):  # so that neither starts while the other is timed
                    worker.hello()
                for duel in undecided:
                    self._progress.working(f"{duel.job.label}: pair {len(duel.ratios) + 1}", None)
                    _take_turns(duel, [base, new])

    def _worker(self, version: Version) -> Supervisor:
        opening = replace(opening_of(self._options, timed=True), version=version)
        return Supervisor(opening, self._options.timeout, self._progress.warn)

    def _jobs(self, hello: Hello) -> dict[Job, Entry]:
        """Those of the plugins' kernels. The built-in ones are the same in both versions."""
        known, asked = {(op, pass_) for _, op, pass_ in hello.kernels}, self._options.kernels
        entries = [entry for entry in self._entries if (entry.case.op.name, entry.case.pass_) in known]
        jobs: dict[Job, Entry] = {}
        for entry, job in jobs_of(entries, hello, replace(self._options, kernels=())) if entries else ():
            if job.kernel not in ("", "builtin") and job.kernel in (asked or [job.kernel]):
                jobs.setdefault(job, entry)
        return jobs

    def _rows(self, worker: Supervisor, side: str) -> dict[Job, Row]:
        options, progress, hello = self._options, self._progress, worker.hello()
        if not (jobs := self._jobs(hello)):
            return {}
        self._entry_of |= jobs
        progress.note(f"Checking {side}.")
        recorder = Recorder(self._suite, hello, options.labels, False, progress.warn)
        pairs = [(entry, job) for job, entry in jobs.items()]
        context = _SideContext(pairs, worker, _NoCompilers(), recorder, progress, progress.warn, None)
        TimedRun(context, options.effort(hello.device.kind, self._suite.trials), options.sampling, options.flush).run()
        return dict(zip(jobs, rows_in(read_table(recorder.run)), strict=True))


def _take_turns(duel: Duel, workers: list[Supervisor]) -> None:
    """Who goes first alternates, so that a drifting clock favours neither."""
    times, rows = list[list[float]]([[], []]), (duel.base, duel.new)
    for turn in range(_TURNS):
        for side in (1, 0) if (turn + len(duel.ratios)) % 2 else (0, 1):
            timed = attempt(workers[side], Race(duel.job, (rows[side]["tile"] or {},)))
            if isinstance(timed, Failed):
                rows[side].update(status=timed.status, reason=timed.reason)
                return
            times[side].append(max(timed[0], 1e-6))
    duel.times_ms.append((statistics.median(times[0]), statistics.median(times[1])))
    duel.ratios.append(statistics.median(new / base for base, new in zip(*times, strict=True)))
