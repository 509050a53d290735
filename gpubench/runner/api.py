"""`run` and `verify`: a suite in, a result out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpubench.cache import trim_cache
from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, MachineError
from gpubench.plugin import load_plugins
from gpubench.results import Run, read_run
from gpubench.results.destination import Content, require_room
from gpubench.runner.checked import CheckedRun, dump_paths
from gpubench.runner.context import Context
from gpubench.runner.coverage import covering
from gpubench.runner.earlier import EarlierTiles
from gpubench.runner.images import load_images
from gpubench.runner.jobs import falls_back, idle_plugin_kernels, jobs_of, opening_of
from gpubench.runner.options import Options, Place
from gpubench.runner.progress import Progress
from gpubench.runner.recorder import Recorder
from gpubench.runner.steps import time_module, time_steps
from gpubench.runner.timed import TimedRun
from gpubench.suite import Suite, expand, load_suite
from gpubench.suite.order import chains_of
from gpubench.suite.selection import doubts
from gpubench.threads import core_count
from gpubench.tuning.effort import Effort
from gpubench.worker import Supervisor
from gpubench.worker.compilers import CompilerPool
from gpubench.worker.requests import Open


def run(suite: Suite | Place, *, progress: Progress | None = None, **options: Any) -> Run:
    """Tunes, checks and times a suite, and saves the result. The keywords are the fields of `Options`."""
    return _execute(suite, Options(**options), progress or Progress(), timed=True)


def verify(suite: Suite | Place, *, progress: Progress | None = None, **options: Any) -> Run:
    """Checks a suite's kernels without timing them. The result is saved only if `out` is given."""
    return _execute(suite, Options(**options), progress or Progress(), timed=False)


def device_for(keywords: dict[str, Any]) -> DeviceInfo:
    """The one that `run` would use with these keywords."""
    options = Options(**keywords)
    with Supervisor(Open(options.wanted_device), options.timeout) as worker:
        return worker.hello().device


def _once(warn: Callable[[str], None]) -> Callable[[str], None]:
    said: set[str] = set()

    def warn_once(message: str) -> None:
        if message not in said:
            said.add(message)
            warn(message)

    return warn_once


def _execute(source: Suite | Place, options: Options, progress: Progress, timed: bool) -> Run:
    load_plugins(options.plugins)
    suite = source if isinstance(source, Suite) else load_suite(source)
    if suite.misfit:
        raise MachineError(suite.misfit)
    entries, warn = expand(suite, options.selection), _once(progress.warn)
    for doubt in doubts(suite, options.selection):
        warn(doubt)
    if (timed and options.chains) or (not timed and options.step):
        raise InputError("chain and images are options of verify, and step is one of run")
    if options.step and not any(entry.weight for entry in entries):
        raise InputError(f"{suite.source}: --step: none of the selected layers is part of the step")
    networks = chains_of(suite, entries) if options.chains else []
    if networks:
        entries = list(dict.fromkeys(entry for network in networks for _, entry in network))
    images = load_images(Path(options.images), entries, warn) if options.images else None
    earlier = EarlierTiles(read_run(options.tiles_from)) if options.tiles_from else None
    if options.out:
        require_room(Path(options.out), Content.RESULT if timed else Content.CHECKS, options.force)
    with Supervisor(opening_of(options, timed, entries), options.timeout, warn) as worker:
        hello = worker.hello()
        jobs = covering(jobs_of(entries, hello, options), worker, options, warn)
        hello, effort = hello.using({job.backend for _, job in jobs}), options.effort(hello.device.kind, suite.trials)
        if options.plugins and not options.kernels and (idle := idle_plugin_kernels(jobs, hello)):
            warn(idle)
        for dtype in {entry.case.dtype for entry in entries if falls_back(entry, hello.device)}:
            warn(f"This device has no kernels in {dtype}, so the suite runs in {suite.fallback_dtype}.")
        for path in dump_paths(jobs, options.checking.dump).values():
            require_room(path, Content.DUMP, options.force)
        recorder, complete = Recorder(suite, hello, options.labels, timed, warn), False
        recorder.run.settings = _settings(options, effort, timed)
        compilers = CompilerPool(core_count(), warn)
        context = Context(jobs, worker, compilers, recorder, progress, warn, earlier)
        progress.started(hello.device, len(jobs))
        try:
            if timed:
                TimedRun(context, effort, options.sampling, options.flush).run()
                if options.measures_step(suite):
                    time_steps(context, options.sampling, each_backend=bool(options.step))
                time_module(context, suite, options.selection, options.sampling)
            elif options.chains:
                CheckedRun(context, options.checking).chains(networks, images)
            else:
                CheckedRun(context, options.checking).each_case()
            complete = True
        finally:
            recorder.close(complete)
            compilers.stop()
            progress.closed(recorder.run)
        worker.finish()
    trim_cache()
    return recorder.run


def _settings(options: Options, effort: Effort, timed: bool) -> dict[str, Any]:
    """What the result says of how it was made."""
    chain = {"chain": True, "images": options.images and Path(options.images).name} if options.chains else {}
    return chain | {
        "command": "run" if timed else "verify",
        "tune": timed and effort.tunes,
        "trials": effort.trials,
        "budget_s": effort.budget_s,
        "seed": effort.seed,
        "samples": options.samples,
        "layers": list(options.layers),
    }
