"""Which backends a run opens, and which of their kernels run each of its cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpubench.backends.registry import PLUGIN_KERNELS, backends
from gpubench.devices import DeviceInfo
from gpubench.errors import InputError, suggest
from gpubench.ops import Case
from gpubench.results.roofline import VENDOR
from gpubench.runner.options import Options
from gpubench.suite import Entry
from gpubench.units import listing
from gpubench.worker import Job
from gpubench.worker.replies import Hello
from gpubench.worker.requests import OWN_BACKENDS, Open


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


def _chosen(names: list[str], options: Options) -> list[str]:
    """A chain has one kernel a case: the one that is asked for where there is one, and otherwise the backend's own."""
    asked = [name for name in names if name in options.kernels]
    if options.chains:
        return (asked or names)[:1]
    return asked if options.kernels else names


def falls_back(entry: Entry, device: DeviceInfo) -> bool:
    """Whether the device lacks the case's dtype, and its suite names another."""
    dtype = entry.case.dtype
    is_lacking = dtype != "float32" if device.kind == "cpu" else dtype in ("bfloat16", "tf32") and device.sm < 80
    return is_lacking and entry.fallback_dtype is not None


def _fitted(entry: Entry, hello: Hello) -> Entry:
    device = hello.device
    wanted = entry.fallback_dtype if entry.fallback_dtype and falls_back(entry, device) else entry.case.dtype
    op, dtype = entry.case.op.fitted(wanted, None if device.kind == "cpu" else device.units)
    return replace(entry, case=Case(op.across(hello.gpus), entry.case.pass_, dtype))


def _backends_for(case: Case, hello: Hello, options: Options) -> list[str]:
    """A backend that lacks the case is listed as skipping it, unless it only joined the run or the case is a probe."""
    kernels = {name: hello.kernels[name, case.op.name, case.pass_] for name in hello.backends}
    if case.op.is_probe:
        return [backend for backend, names in kernels.items() if names] or list(kernels)[:1]
    kernels = {name: names for name, names in kernels.items() if not backends()[name].spans_devices} or kernels

    def stays_out(name: str) -> bool:
        """Whether the backend joined the run unasked, and has nothing to add for this case."""
        backend = backends()[name]
        if backend.joins_from_sm is None or name in options.backends:
            return False
        is_alone = not any(kernels[other] for other in kernels if other != name and not backends()[other].is_baseline)
        has_it = kernels[name] and (case.dtype in backend.dtypes or kernels[name] != ["builtin"] or is_alone)
        return options.chains or not has_it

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


def idle_plugin_kernels(jobs: list[tuple[Entry, Job]], hello: Hello) -> str | None:
    """A warning, if plugins have kernels and the run has none of them. A table of good times would hide that."""
    added = {(name, backend, op) for (backend, op, _), names in PLUGIN_KERNELS.items() for name in names}
    if not added or any((job.kernel, job.backend, job.case.op.name) in added for _, job in jobs):
        return None
    kernels = listing([f"{name} is for {op} on {backend}" for name, backend, op in sorted(added)])
    return f"--plugin: none of its kernels runs here, on {listing(hello.backends)} and the selected cases: {kernels}."
