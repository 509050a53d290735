"""`ab`: times a plugin's kernels in turn with another version of them, in pair after pair of fresh workers."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, blaming
from gpubench.plugin.loading import Version, load_plugins
from gpubench.runner.api import jobs_of, opening_of
from gpubench.runner.job_result import JobResult
from gpubench.runner.options import Options
from gpubench.runner.progress import Progress
from gpubench.runner.tuner import Budget, Lab, finish, screen, tunings_for
from gpubench.suite import Entry, expand, load_suite
from gpubench.threads import core_count
from gpubench.worker import Failed, Job, Measured, Skipped, Supervisor
from gpubench.worker.compilers import CompilerPool
from gpubench.worker.replies import Plan
from gpubench.worker.requests import MakePlan, Open, Race
from gpubench.worker.supervisor import attempt

_TURNS = 4  # that each side has in a pair of workers


@dataclass
class Duel:
    entry: Entry
    job: Job
    job_results: list[JobResult]  # the base's and the new version's
    times_ms: list[tuple[float, float]] = field(default_factory=list)  # theirs again, for each pair of workers
    ratios: list[float] = field(default_factory=list)  # the new time over the base's, for each pair

    @property
    def is_timed(self) -> bool:
        return all(isinstance(job_result.outcome, Measured) for job_result in self.job_results)


def duels(
    suite: str,
    options: Options,
    base: Version,
    goes_on: Callable[[Duel], bool],
    progress: Progress,
) -> tuple[DeviceInfo, list[Duel]]:
    """Checks both versions of the plugins, then times each case in pairs of workers while `goes_on` says so."""
    load_plugins(options.plugins)
    loaded, new = load_suite(suite), opening_of(options, timed=True)
    entries = expand(loaded, options.selection)
    openings = replace(new, version=base), new
    with _workers(openings, options, progress) as workers:
        jobs = _plugins_jobs(entries, workers, options)
        device = workers[1].hello().device
        progress.started(device, len(jobs))
        sides = [_checked(worker, jobs, options, loaded.trials, progress) for worker in workers]
    found = [Duel(entry, job, [side[job] for side in sides]) for job, entry in jobs.items()]
    while undecided := [duel for duel in found if duel.is_timed and goes_on(duel)]:
        with _workers(openings, options, progress) as workers:
            for duel in undecided:
                progress.working(f"{duel.job.label}: pair {len(duel.ratios) + 1}", None)
                _take_turns(duel, workers)
    return device, found


@contextmanager
def _workers(openings: Sequence[Open], options: Options, progress: Progress) -> Iterator[list[Supervisor]]:
    with ExitStack() as stack:
        workers = [stack.enter_context(Supervisor(one, options.timeout, progress.warn)) for one in openings]
        with blaming("--base"):
            workers[0].hello()
        workers[1].hello()
        yield workers


def _plugins_jobs(entries: list[Entry], workers: list[Supervisor], options: Options) -> dict[Job, Entry]:
    """Those of either version. The built-in kernels are the same in both."""
    hellos = [worker.hello() for worker in reversed(workers)]
    kernels: dict[tuple[str, str, str], list[str]] = {}
    for place, names in (pair for hello in hellos for pair in hello.kernels.items()):
        kernels[place] = list(dict.fromkeys([*kernels.get(place, ()), *names]))
    jobs: dict[Job, Entry] = {}
    for entry, job in jobs_of(entries, replace(hellos[0], kernels=kernels), options):
        if job.kernel not in ("", "builtin"):
            jobs.setdefault(job, entry)
    if not jobs:
        raise InputError("--plugin: it has no kernel for any of the selected cases, so there is nothing to compare")
    return jobs


def _checked(
    worker: Supervisor, jobs: dict[Job, Entry], options: Options, trials: int | None, progress: Progress
) -> dict[Job, JobResult]:
    """Each job of one version, tuned and checked as a run would."""
    hello, plans = worker.hello(), dict[Job, Plan | Skipped | Failed]()
    for job, entry in jobs.items():
        is_there = job.kernel in hello.kernels.get((job.backend, job.case.op.name, job.case.pass_), ())
        plans[job] = attempt(worker, MakePlan(job, entry.tile, entry.search)) if is_there else Skipped("no such kernel")
    effort = options.effort(hello.device.kind, trials)
    effort = effort if effort.tunes else replace(effort, given_budget_s=0)
    planned = [(job, plan, 1) for job, plan in plans.items() if isinstance(plan, Plan)]
    tunings = tunings_for(planned, hello, effort, options.flush, progress.warn)
    compilers = CompilerPool(core_count(), progress.warn)
    lab = Lab(
        worker,
        compilers,
        effort,
        Budget(effort.budget_s),
        lambda job, doing: progress.working(f"{job.label}: {doing}", None),
    )
    try:
        screen(list(tunings.values()), lab)
    finally:
        compilers.stop()
    return {
        job: finish(tunings[job], lab, options.sampling) if isinstance(plan, Plan) else JobResult(plan)
        for job, plan in plans.items()
    }


def _take_turns(duel: Duel, workers: list[Supervisor]) -> None:
    """Who goes first alternates, so that a drifting clock favours neither."""
    times: list[list[float]] = [[], []]
    for turn in range(_TURNS):
        for side in (0, 1)[:: (-1) ** (turn + len(duel.ratios))]:
            timed = attempt(workers[side], Race(duel.job, (duel.job_results[side].tile or {},)))
            if isinstance(timed, Failed):
                duel.job_results[side] = replace(duel.job_results[side], outcome=timed)
                return
            times[side].append(max(timed[0], 1e-6))
    duel.times_ms.append((statistics.median(times[0]), statistics.median(times[1])))
    duel.ratios.append(statistics.median(new / base for base, new in zip(*times, strict=True)))
