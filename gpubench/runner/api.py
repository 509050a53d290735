"""`run` and `verify`: a suite in, a result out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpubench.backends.registry import backends
from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, suggest
from gpubench.files import trim_cache
from gpubench.ops import Case
from gpubench.plugin import load_plugins
from gpubench.results import Run, read_run
from gpubench.results.destination import Content, require_room
from gpubench.results.roofline import VENDOR
from gpubench.runner.checked import CheckedRun, dump_paths
from gpubench.runner.context import Context
from gpubench.runner.coverage import covering
from gpubench.runner.earlier import EarlierTiles
from gpubench.runner.images import load_images
from gpubench.runner.options import Options, Place
from gpubench.runner.progress import Progress
from gpubench.runner.recorder import Recorder
from gpubench.runner.steps import time_module, time_steps
from gpubench.runner.timed import TimedRun
from gpubench.suite import Entry, Suite, expand, load_suite
from gpubench.suite.order import chains_of
from gpubench.suite.selection import batch_doubt
from gpubench.threads import core_count
from gpubench.tuning.effort import Effort
from gpubench.worker import Job, Supervisor
from gpubench.worker.compilers import CompilerPool
from gpubench.worker.replies import Hello
from gpubench.worker.requests import OWN_BACKENDS, Open


def run(suite: Suite | Place, *, progress: Progress | None = None, **options: Any) -> Run:
    """Tunes, checks and times a suite, and saves the result. The keywords are the fields of `Options`."""
    return _execute(suite, Options(**options), progress or Progress(), timed=True)


def verify(suite: Suite | Place, *, progress: Progress | None = None, **options: Any) -> Run:
    """Checks a suite's kernels without timing them. The result is saved only if `out` is given."""
    return _execute(suite, Options(**options), progress or Progress(), timed=False)


def _backends(options: Options, timed: bool) -> list[str]:
    """The backends to open. In a timed run, asking only for the vendor's adds the device's own."""
    if options.vendor_only:
        return [VENDOR]
    named = list(dict.fromkeys(options.backends))
    return [OWN_BACKENDS, *named] if not named or (timed and named == [VENDOR]) else named


def opening_of(options: Options, timed: bool, entries: Sequence[Entry] = ()) -> Open:
    """If any of the entries spans devices, the backends that can do so join whichever were asked for."""
    plugins = tuple(str(Path(path).resolve()) for path in options.plugins)
    names = _backends(options, timed)
    if any(entry.case.op.spans_devices for entry in entries):
        names += [name for name, backend in backends().items() if backend.spans_devices]
    return Open(
        options.wanted_device, tuple(names), plugins, options.flush, bool(options.dump), timeout_s=options.timeout
    )


def device_for(keywords: dict[str, Any]) -> DeviceInfo:
    """The one that `run` would use with these keywords."""
    options = Options(**keywords)
    with Supervisor(Open(options.wanted_device), options.timeout) as worker:
        return worker.hello().device


def _chosen(names: list[str], options: Options) -> list[str]:
    """A chain has one kernel a case: the one that is asked for where there is one, and otherwise the backend's own."""
    asked = [name for name in names if name in options.kernels]
    return (asked or names)[:1] if options.chains else asked if options.kernels else names


def _falls_back(entry: Entry, device: DeviceInfo) -> bool:
    """Whether the device lacks the case's dtype, and its suite names another."""
    dtype = entry.case.dtype
    is_lacking = dtype != "float32" if device.kind == "cpu" else dtype in ("bfloat16", "tf32") and device.sm < 80
    return is_lacking and entry.fallback_dtype is not None


def _fitted(entry: Entry, hello: Hello) -> Entry:
    device = hello.device
    wanted = entry.fallback_dtype if entry.fallback_dtype and _falls_back(entry, device) else entry.case.dtype
    op, dtype = entry.case.op.fitted(wanted, None if device.kind == "cpu" else device.units)
    return replace(entry, case=Case(op.across(hello.gpus), entry.case.pass_, dtype))


def _backends_for(case: Case, hello: Hello, options: Options) -> list[str]:
    """A backend that lacks the case is listed as skipping it, unless it only joined the run or the case is a probe."""
    kernels = {name: hello.kernels[name, case.op.name, case.pass_] for name in hello.backends}
    if case.op.is_probe:
        return [backend for backend, names in kernels.items() if names] or list(kernels)[:1]
    kernels = {name: names for name, names in kernels.items() if not backends()[name].spans_devices} or kernels

    def stays_out(name: str) -> bool:
        backend = backends()[name]
        is_alone = not any(kernels[other] for other in kernels if other != name and not backends()[other].is_baseline)
        has_it = kernels[name] and (case.dtype in backend.dtypes or kernels[name] != ["builtin"] or is_alone)
        return backend.joins_from_sm is not None and name not in options.backends and (options.chains or not has_it)

    return [name for name in kernels if not stays_out(name)]


def jobs_of(entries: list[Entry], hello: Hello, options: Options) -> list[tuple[Entry, Job]]:
    """A job for each case, backend and kernel. A case's jobs are adjacent, so that they share its reference."""
    known = sorted({name for names in hello.kernels.values() for name in names})
    for name in options.kernels:
        if name not in known:
            raise InputError(f"--kernel: the selected backends have no kernel '{name}'; {suggest(name, known)}")
    # Ranks take seconds to start, so cases with as many are kept together, after all those of one device.
    fitted = sorted((_fitted(entry, hello) for entry in entries), key=lambda entry: entry.case.op.devices)
    jobs = [
        (entry, Job(entry.case, backend, name, f"{entry.layer} {entry.case.pass_} {backend}"))
        for entry in fitted
        for backend in _backends_for(entry.case, hello, options)
        for name in _chosen(hello.kernels[backend, entry.case.op.name, entry.case.pass_] or [""], options)
    ]
    if not jobs:
        raise InputError(f"--kernel: none of the selected cases has a kernel called {' or '.join(options.kernels)}")
    return jobs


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
    entries, warn = expand(suite, options.selection), _once(progress.warn)
    if doubt := batch_doubt(suite, options.selection):
        warn(f"{doubt}.")
    if options.chains if timed else options.step:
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
        for dtype in {entry.case.dtype for entry in entries if _falls_back(entry, hello.device)}:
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
