"""What the benchmarks against PyTorch share: checked winners from a run, timed interleaved in this process."""

import tempfile
from pathlib import Path
from typing import Any

import gpubench
from gpubench.backends import kernel_for, load_backend
from gpubench.devices import Device, open_device
from gpubench.devices.memory import keep_freed_memory
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.stopping import WARM_UP_S, Stopping
from gpubench.measure.timing import measure
from gpubench.ops import Case
from gpubench.results import CaseResult
from gpubench.results.roofline import VENDOR
from gpubench.runner.options import Options
from gpubench.suite import expand

STOPPING = Stopping(9, 200, seconds=1.0, precision=0.003)
BRIEF = Stopping(5, 200, seconds=0.3, precision=0.005)  # for a benchmark with hundreds of cases


def open_beside_pytorch(name: str) -> Device:
    """Opens a device and loads PyTorch, with the worker's memory settings."""
    keep_freed_memory()
    device = open_device(name)
    load_backend(VENDOR)  # before any of our kernels runs, or PyTorch gets the system's OpenMP, on which it is slow
    return device


def tuned(suite: str, device: Device, **options: Any) -> list[tuple[Case, list[CaseResult]]]:
    """Each case with its checked winners. The times of this run are not used."""
    with tempfile.TemporaryDirectory() as folder:
        run = gpubench.run(suite, device=device.info.label, samples=1, out=Path(folder, "r.json"), **options)
    if unsound := [case for case in run.cases if case.status != "ok"]:
        raise SystemExit(f"{suite}: {unsound[0].layer} {unsound[0].pass_}: {unsound[0].reason}")
    entries = expand(gpubench.load_suite(suite), Options(**options).selection)
    keys = [(e.case, (e.layer, e.case.pass_, e.case.dtype, e.case.op.batch)) for e in entries]
    return [(case, [r for r in run.cases if (r.layer, r.pass_, r.dtype, r.batch) == key]) for case, key in keys]


def interleaved_ms(
    device: Device, case: Case, results: list[CaseResult], stopping: Stopping = STOPPING
) -> dict[str, float]:
    """Times each result's tile in turn, and gives the median milliseconds by backend."""
    reference, flush = Reference(case), device.info.kind == "cuda"
    benches = [Bench(device, kernel_for(one.backend, case, device.info), reference, flush) for one in results]
    bound = [bench.bind(result.tile or {}) for bench, result in zip(benches, results, strict=True)]
    series = measure([one.timer for one in bound], stopping, WARM_UP_S)
    return {result.backend: one.median_ms for result, one in zip(results, series, strict=True)}
