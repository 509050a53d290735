"""Fits a run's backends to its cases. One that lacks a case leaves it to the others, and a reserve fills the gaps."""

from collections.abc import Callable

from gpubench.backends.registry import backends
from gpubench.errors import install_hint
from gpubench.ops import Case, is_built_in
from gpubench.runner.options import Options
from gpubench.suite import Entry
from gpubench.units import counted
from gpubench.worker import Failed, Job, Worker
from gpubench.worker.requests import ListRunnable
from gpubench.worker.supervisor import attempt

Jobs = list[tuple[Entry, Job]]


def covering(jobs: Jobs, worker: Worker, options: Options, warn: Callable[[str], None]) -> Jobs:
    """A backend that was asked for by name keeps every job, and so does a case that nothing can run."""
    own = list(dict.fromkeys(job for _, job in jobs if _is_backends_own(job)))
    runnable = None if options.chains else _runnable(own, worker)
    if runnable is None:
        return jobs
    covered = {job.case for job in runnable if not backends()[job.backend].is_baseline}
    gaps = {job.case: job for job in own if job.case not in covered}
    device, idle = worker.hello().device, worker.hello().reserves
    reserves = [Job(case, name) for case in gaps for name in idle if backends()[name].could_fill_in(device, case)]
    runnable |= _runnable(reserves, worker) or set()
    able = {job.case for job in runnable}
    _name_what_is_missing(gaps.keys() - able, worker, options, warn)

    kept: Jobs = []
    for entry, job in jobs:
        if gaps.get(job.case) == job:
            label = f"{entry.layer} {job.case.pass_}"
            offers = (Job(job.case, name, label=f"{label} {name}") for name in worker.hello().reserves)
            kept += [(entry, offer) for offer in offers if offer in runnable]
        if job in runnable or job.case not in able or job.backend in options.backends or not _is_backends_own(job):
            kept.append((entry, job))
    return kept


def _is_backends_own(job: Job) -> bool:
    """Whether it is neither a plugin's nor a probe. A job with no kernel stands for a backend that lacks the op."""
    return job.kernel in ("builtin", "") and is_built_in(type(job.case.op)) and not job.case.op.is_probe


def _runnable(jobs: list[Job], worker: Worker) -> set[Job] | None:
    """None if asking ended the worker. Planning then finds which job does that, and reports it."""
    found = attempt(worker, ListRunnable(tuple(job for job in jobs if job.kernel))) if jobs else []
    return None if isinstance(found, Failed) else set(found)


def _name_what_is_missing(cases: set[Case], worker: Worker, options: Options, warn: Callable[[str], None]) -> None:
    device = worker.hello().device
    for name, backend in backends().items():
        count = sum(case.dtype in backend.dtypes and backend.could_fill_in(device, case) for case in cases)
        if count and not options.backends and not backend.is_installed:
            hint = install_hint(backend.extra or name)
            warn(f"No installed backend can run {counted(count, 'case')}. The {name} backend has more kernels: {hint}.")
