"""`run`: plans every job, screens them together, and then finishes and records one at a time."""

import math
import time
from collections import Counter
from dataclasses import replace

from gpubench.backends.kernel import Origin
from gpubench.ops.quantised import multiplied_in
from gpubench.runner.ceilings import Ceilings
from gpubench.runner.context import Context
from gpubench.runner.job_result import JobResult
from gpubench.runner.tuner import Budget, Lab, Tuning, finish, screen, tunings_for
from gpubench.runner.tuner.lab import start_builds
from gpubench.runner.tuner.state import cost_of, has_choice
from gpubench.tuning.effort import Effort
from gpubench.units import counted, duration_text
from gpubench.worker import Failed, Job, Measured, Skipped
from gpubench.worker.replies import PackedBuild, Plan
from gpubench.worker.requests import Confirm, Sampling
from gpubench.worker.supervisor import attempt

_NO_ENERGY = "--energy: this device's energy counter cannot be read (it takes Volta or later without MIG, or RAPL)."


class _Pace:
    """Estimates the time left from how long the finished jobs took. Half of a job's time is taken to be fixed."""

    def __init__(self, jobs: list[Job]) -> None:
        total = sum(cost_of(job.case) for job in jobs) or 1.0
        self._parts = {job: (cost_of(job.case) / total + 1 / len(jobs)) / 2 for job in jobs}
        self._began, self._done, self._ends = time.monotonic(), 0.0, math.inf

    def finished(self, job: Job) -> None:
        self._done += self._parts[job]
        self._ends = self._began + (time.monotonic() - self._began) / self._done

    def left_s(self) -> float | None:
        return max(self._ends - time.monotonic(), 0) if self._done else None


class TimedRun:
    def __init__(self, context: Context, effort: Effort, sampling: Sampling, flush: bool) -> None:
        self._context, self._effort, self._sampling, self._flush = context, effort, sampling, flush
        self._lab = Lab(context.worker, context.compilers, effort, Budget(effort.budget_s), self._report)
        self._pace = _Pace([])
        self._builds: dict[Job, list[PackedBuild]] = {}

    def run(self) -> None:
        context, result = self._context, self._context.recorder.run
        plans = self._plans()
        tunings = self._tunings(plans)
        if not self._effort.profile.ahead:  # nothing may compile while a CPU is timed, so all of it comes first
            context.progress.working("compiling", None)
            self._start_builds(plans, tunings)
            context.compilers.wait(build for builds in self._builds.values() for build in builds)
            context.compilers.stop()
        context.progress.working("measuring the device's ceilings", None)
        # A health probe is a ceiling itself, and a case that is skipped needs none.
        cases = [job.case for job, plan in plans.items() if isinstance(plan, Plan) and not job.case.op.is_probe]
        dtypes = [multiplied_in(case.dtype, case.op.weight_format) for case in cases]
        ceilings = Ceilings(context, dtypes, afresh=self._effort.retune)
        self._screen([tuning for tuning in tunings.values() if tuning.plan.origin is not Origin.VENDOR])
        if self._effort.profile.ahead:
            self._start_builds(plans, tunings)

        self._pace, job_results = _Pace(list(plans)), dict[Job, JobResult]()
        for entry, job in context.jobs:
            if job not in job_results:
                job_results[job] = self._finish(job, plans[job], tunings.get(job))
                result.settings["tuning_s"] = round(self._lab.budget.spent_s, 2)
                self._pace.finished(job)
            context.record(entry, job, job_results[job])
            ceilings.question(result.cases[-1])
            outcome = job_results[job].outcome
            if self._sampling.energy and isinstance(outcome, Measured) and outcome.energy_j is None:
                context.warn(_NO_ENERGY if job.case.op.devices == 1 else "--energy: a collective's is not measured.")

    def _report(self, job: Job, doing: str) -> None:
        self._context.progress.working(f"{job.label}: {doing}", self._pace.left_s())

    def _plans(self) -> dict[Job, Plan | Skipped | Failed]:
        """Equal layers are one job, which takes the first one's tiles."""
        plans: dict[Job, Plan | Skipped | Failed] = {}
        for entry, job in self._context.jobs:
            if job not in plans:
                self._report(job, "planning")
                plans[job] = self._context.plan(entry, job)
        return plans

    def _tunings(self, plans: dict[Job, Plan | Skipped | Failed]) -> dict[Job, Tuning]:
        def is_tuned(plan: Plan) -> bool:
            # A vendor has a handful of settings, and a comparison is unfair without its best.
            return has_choice(plan) and (
                self._effort.tunes or (plan.origin is Origin.VENDOR and plan.start_source != "file")
            )

        repeats = Counter[Job]()
        for entry, job in self._context.jobs:
            repeats[job] += max(entry.repeat, 1)
        tuned = [(job, plan, repeats[job]) for job, plan in plans.items() if isinstance(plan, Plan) and is_tuned(plan)]
        return tunings_for(tuned, self._context.worker.hello(), self._effort, self._flush, self._context.warn)

    def _screen(self, tunings: list[Tuning]) -> None:
        if self._effort.budget_s and (count := sum(not tuning.remembered for tuning in tunings)):
            budget = duration_text(self._effort.budget_s)
            self._context.progress.note(f"Tuning {counted(count, 'case')}, for at most {budget}.")
        screen(tunings, self._lab)
        self._context.compilers.stop()

    def _start_builds(self, plans: dict[Job, Plan | Skipped | Failed], tunings: dict[Job, Tuning]) -> None:
        """For the tile that each job would run if nothing more were tried."""
        for job, plan in plans.items():
            if isinstance(plan, Plan):
                tile = tunings[job].likeliest if job in tunings else plan.start
                (self._builds[job],) = start_builds(self._context.worker, self._context.compilers, job, [tile])

    def _finish(self, job: Job, plan: Plan | Skipped | Failed, tuning: Tuning | None) -> JobResult:
        if not isinstance(plan, Plan):
            return JobResult(plan)
        self._report(job, "checking and timing")
        self._context.compilers.wait(self._builds[job])
        if tuning is None:
            outcome = attempt(self._context.worker, Confirm(job, plan.start, None, self._sampling))
            return JobResult(outcome, plan.start, plan.start_source).under(plan)
        lab = self._lab
        if plan.origin is Origin.VENDOR:
            lab = replace(lab, effort=replace(lab.effort, given_budget_s=math.inf), budget=Budget(math.inf))
            screen([tuning], lab)
        return finish(tuning, lab, self._sampling).under(plan)
