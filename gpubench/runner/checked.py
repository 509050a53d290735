"""`verify`: checks jobs without timing them, one by one or as a chain."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import numpy as np

from gpubench.files import digest
from gpubench.runner.context import Context
from gpubench.runner.job_result import JobResult, trial_of
from gpubench.runner.options import Checking
from gpubench.runner.tuner.lab import start_builds
from gpubench.suite import Entry
from gpubench.suite.order import OrderedCases
from gpubench.threads import spans
from gpubench.worker import Failed, Job, Passed, Skipped
from gpubench.worker.replies import Plan
from gpubench.worker.requests import BeginChain, ListCandidates, Verify, VerifyLink
from gpubench.worker.supervisor import attempt

_TILES_AHEAD = 64  # with --all-tiles, those that are handed to the compilers at once


class CheckedRun:
    def __init__(self, context: Context, checking: Checking) -> None:
        self._context, self._checking = context, checking
        self._dumps = dump_paths(context.jobs, checking.dump)
        self._plans = {(entry, job): context.plan(entry, job) for entry, job in context.jobs}
        self._builds = {
            key: start_builds(context.worker, context.compilers, key[1], [plan.start])[0]
            for key, plan in self._plans.items()
            if isinstance(plan, Plan)
        }

    def each_case(self) -> None:
        for entry, job in self._context.jobs:
            plan = self._ready(entry, job)
            if not isinstance(plan, Plan):
                self._context.record(entry, job, JobResult(plan))
                continue
            outcome = attempt(self._context.worker, Verify(job, plan.start, self._dumps.get((entry, job))))
            job_result = JobResult(outcome, plan.start, plan.start_source).under(plan)
            if self._checking.all_tiles:
                job_result = self._with_other_tiles(job, plan, job_result, outcome)
            self._context.record(entry, job, job_result)

    def chains(self, networks: list[OrderedCases], images: np.ndarray | None) -> None:
        """A repeated layer's case is recorded once, after its last place, with the first failure if it had one."""
        context = self._context
        jobs = {(entry, job.backend): job for entry, job in context.jobs}
        for network in networks:
            batch, last = network[0][1].case.op.batch, {entry: place for place, entry in network}
            for backend in context.backends:
                context.worker.ask(BeginChain(None if images is None else images[np.arange(batch) % len(images)]))
                found: dict[Entry, JobResult] = {}
                broken = None
                for place, entry in network:
                    job = jobs[entry, backend]
                    if broken:
                        found.setdefault(entry, JobResult(Skipped(f"the chain broke at {broken}")))
                    else:
                        found[entry] = self._link(entry, job, place)
                        broken = None if isinstance(found[entry].outcome, Passed) else job.label
                    if place == last[entry]:
                        context.record(entry, job, found[entry])

    def _ready(self, entry: Entry, job: Job) -> Plan | Skipped | Failed:
        self._context.progress.working(f"{job.label}: checking", None)
        self._context.compilers.wait(self._builds.get((entry, job), ()))
        return self._plans[entry, job]

    def _link(self, entry: Entry, job: Job, place: int) -> JobResult:
        plan = self._ready(entry, job)
        if not isinstance(plan, Plan):
            return JobResult(plan)
        outcome = attempt(self._context.worker, VerifyLink(job, plan.start, place, self._dumps.get((entry, job))))
        return JobResult(outcome, plan.start, plan.start_source).under(plan)

    def _with_other_tiles(
        self, job: Job, plan: Plan, job_result: JobResult, first: Passed | Failed | Skipped
    ) -> JobResult:
        """The first tile that fails stands for the case."""
        context, candidates = self._context, attempt(self._context.worker, ListCandidates(job, plan))
        if isinstance(candidates, Failed):
            return replace(job_result, outcome=candidates)
        others = [tile for tile in candidates.tiles if tile != plan.start]
        if self._checking.most_tiles:  # spread evenly from the cheapest to the dearest
            wanted = min(self._checking.most_tiles - 1, len(others))
            others = [others[index * len(others) // wanted] for index in range(wanted)]
        trials = [trial_of(plan.start, first)]
        for span in spans(len(others), _TILES_AHEAD):
            builds = start_builds(context.worker, context.compilers, job, others[span])
            for tile, needed in zip(others[span], builds, strict=True):
                context.progress.working(f"{job.label}: tile {len(trials) + 1} of {len(others) + 1}", None)
                context.compilers.wait(needed)
                outcome = attempt(context.worker, Verify(job, tile))
                trials.append(trial_of(tile, outcome))
                if isinstance(job_result.outcome, Passed) and isinstance(outcome, Failed):
                    job_result = replace(job_result, outcome=outcome, tile=tile, tile_source="tuned")
        return replace(job_result, trials=trials)


def dump_paths(jobs: list[tuple[Entry, Job]], folder: Path | None) -> dict[tuple[Entry, Job], Path]:
    if folder is None:
        return {}
    batches = Counter(layer for layer, _ in {(entry.layer, entry.case.op.batch) for entry, _ in jobs})
    paths = {}
    for entry, job in jobs:
        case, layer = job.case, quote(entry.layer, safe="")
        layer = layer if len(layer) <= 160 else f"{layer[:130]}-{digest(layer)}"  # file systems stop at 255 bytes
        parts = [layer, case.pass_, case.dtype, job.backend]
        parts += [quote(job.kernel, safe="")] if job.kernel != "builtin" else []
        parts += [f"b{case.op.batch}"] if batches[entry.layer] > 1 else []
        paths[entry, job] = folder / ".".join([*parts, "npz"])
    return paths
