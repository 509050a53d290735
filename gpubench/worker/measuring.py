"""In the worker: the requests that run kernels."""

import math
import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpubench.backends.kernel import Declined
from gpubench.backends.probe import ProbeKernel
from gpubench.errors import MachineError
from gpubench.measure.audit import Audit, Checked, kernel_bounds
from gpubench.measure.bench import Bench, BoundTile
from gpubench.measure.chain import Chain
from gpubench.measure.dump import write_dump
from gpubench.measure.energy import joules_per_launch
from gpubench.measure.flags import timing_flags
from gpubench.measure.reference import SEEDED, Dataset
from gpubench.measure.stopping import LONG_TRIAL_S, RACE, RIVAL, TRIAL, WARM_UP_S
from gpubench.measure.timing import measure
from gpubench.results.format import Baseline, Check, Timing, Trial, Usage
from gpubench.threads import thread_map
from gpubench.worker.probing import check_probe, time_probe
from gpubench.worker.replies import Failed, Measured, Passed
from gpubench.worker.requests import Compile, Confirm, Race, TryTile, Verify, VerifyLink
from gpubench.worker.workbench import Workbench


def compile_tiles(workbench: Workbench, request: Compile) -> None:
    kernel = workbench.kernel(request.job)

    def compile_one(tile: dict[str, int]) -> None:
        with suppress(Exception):  # its trial will meet the same error, and record it
            kernel.compile(tile)

    thread_map(compile_one, request.tiles)


def try_tile(workbench: Workbench, request: TryTile) -> Trial:
    bench, tile = workbench.bench(request.job), request.tile
    if bench.kernel.workspace_bytes(tile) > workbench.device.free_bytes():
        return Trial(tile=tile, status="invalid", reason="its workspace does not fit in memory")
    try:
        bench.kernel.compile(tile)
    except Exception as error:
        return Trial(tile=tile, status="compile_error", reason=f"{type(error).__name__}: {error}"[:2000])
    try:
        bound, kernel = bench.bind(tile, _screening_data(bench)), bench.kernel
    except Declined as reason:
        return Trial(tile=tile, status="invalid", reason=str(reason))
    # A built-in kernel compiles nothing in its first launch, so on a CPU a long one is as good as any other.
    rule = replace(TRIAL, seconds=LONG_TRIAL_S - bound.first_launch_s) if _is_plain(bench) else TRIAL
    median_ms = measure([bound.timer], rule)[0].median_ms if rule.seconds > 0 else 1e3 * bound.first_launch_s
    if bound.timer.method == "graph":  # its replays may have left the first launch's outputs untouched
        bench.launch(bound)
    rounds_more = kernel.inexact or kernel.is_vendor or (kernel.is_library and bench.case.precision.output.roundoff > 0)
    if failure := bench.inspect(bound, kernel_bounds(kernel, rounds_more), inputs_too=False).failure:
        return Trial(tile=tile, status="wrong", reason=failure)
    return Trial(tile=tile, status="ok", median_ms=round(median_ms, 6))


def _is_plain(bench: Bench) -> bool:
    """Whether it is one of gpubench's own CPU kernels."""
    return bench.kernel.name == "builtin" and not bench.kernel.is_vendor and bench.device.info.kind == "cpu"


def _screening_data(bench: Bench) -> Dataset:
    """On a CPU a reference costs more than all of a case's trials. The winner's audit does not rely on their checks."""
    return bench.reference.quickest if _is_plain(bench) else SEEDED


def race(workbench: Workbench, request: Race) -> list[float]:
    bench = workbench.bench(request.job)
    bound = [bench.bind(tile, _screening_data(bench)) for tile in request.tiles]
    return [
        series.median_ms
        for series in measure(
            [one.timer for one in bound], RACE[workbench.device.info.kind], _warm_up_s(workbench, bound)
        )
    ]


def verify(workbench: Workbench, request: Verify) -> Passed | Failed:
    if isinstance(kernel := workbench.kernel(request.job), ProbeKernel):
        workbench.clear()
        return check_probe(workbench.device, kernel)
    bench = workbench.bench(request.job)
    audit = Audit(bench, request.tile)
    audit.check_seeded(request.job.label)
    _dump(bench, request.dump)
    return _outcome(bench, audit.finish())


def verify_link(workbench: Workbench, chain: Chain, request: VerifyLink) -> Passed | Failed:
    case = request.job.case
    bench = workbench.bench(request.job, chain.inputs(request.place, case))
    audit = Audit(bench, request.tile)
    audit.check_seeded(request.job.label)
    _dump(bench, request.dump)
    chain.record(request.place, case, bench.reference.real.expected | bench.outputs())
    outcome = _outcome(bench, audit.finish())
    workbench.clear()
    return outcome


def confirm(workbench: Workbench, request: Confirm) -> Measured | Failed:
    if isinstance(kernel := workbench.kernel(request.job), ProbeKernel):
        workbench.clear()
        return time_probe(workbench.device, kernel, request.sampling)
    workbench.end_screening(request.job.case)
    bench, device, label = workbench.bench(request.job), workbench.device, request.job.label
    audit = Audit(bench, request.tile, is_timed=True)
    if audit.failure or not audit.miniature:  # where launches are dear, the timed ones are the first on this data
        audit.check_seeded(label)
    if audit.failure:
        return _failed(bench, audit.finish())
    bound = [audit.bound, *([bench.bind(request.rival, audit.seeded)] if request.rival is not None else [])]
    monitor = device.monitor()
    with device.named_range(f"{label} timing"):
        stopping = request.sampling.stopping(device.info.kind)
        # Where a CPU's samples are spread over a span, its first few cold ones do not move the median.
        warm_up_s = 0 if device.info.kind == "cpu" and stopping.span_s else _warm_up_s(workbench, bound)
        timers = [one.timer for one in bound]
        series, *rivals = measure(timers, stopping, warm_up_s, monitor.poll, RIVAL)
    paired = len(rivals[0].samples_ms) if rivals else 0
    conditions, timer = monitor.conditions(), audit.bound.timer
    energy_j = None
    if request.sampling.energy:
        energy_j = joules_per_launch(timer.replay, device.synchronize, device.monitor().energy_j)
    audit.check_timed(is_overwritten=paired == len(series.samples_ms) or request.sampling.energy)
    checked = audit.finish()
    if checked.verdict.failure:
        return _failed(bench, checked)
    baseline = None
    if request.rival is not None and (beside_ms := statistics.median(series.samples_ms[:paired])):
        baseline = Baseline(tile=request.rival, gain=rivals[0].median_ms / beside_ms)
    return Measured(
        *_check_and_usage(bench, checked),
        timing=Timing(method=timer.method, flush=workbench.flush),
        median_ms=series.median_ms,
        samples_ms=series.samples_ms,
        flags=[*timing_flags(series, conditions, device.info), *bench.kernel.flags()],
        conditions=conditions,
        baseline=baseline,
        energy_j=energy_j,
        tile_fill=bench.kernel.tile_fill(request.tile),
    )


def _warm_up_s(workbench: Workbench, bound: list[BoundTile]) -> float:
    """A GPU's clock falls while the host prepares. A CPU is as warm as the launches that it has just done."""
    done_s = sum(one.first_launch_s for one in bound) if workbench.device.info.kind == "cpu" else 0
    return max(WARM_UP_S - done_s, 0)


def _dump(bench: Bench, path: Path | None) -> None:
    if path:
        try:
            write_dump(path, bench.case, bench.reference.real.inputs, bench.outputs())
        except OSError as error:
            raise MachineError(f"cannot write {path}: {error.strerror}") from None


def _check_and_usage(bench: Bench, checked: Checked) -> tuple[Check, Usage | None]:
    verdict, usage = checked.verdict, checked.bound.timer.launch.usage

    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    check = Check(
        error=finite(verdict.error),
        bound=verdict.bounds.worst,
        rms_error=finite(verdict.rms_error),
        rms_bound=finite(verdict.bounds.rms),
        exact=checked.exact,
        inexact=checked.inexact,
        hard_data=list(checked.hard_data),
        metrics={name: value for name, value in checked.metrics.items() if math.isfinite(value)},
    )
    return check, Usage(**usage) if usage else None


def _failed(bench: Bench, checked: Checked) -> Failed:
    return Failed("wrong", checked.verdict.failure or "", *_check_and_usage(bench, checked))


def _outcome(bench: Bench, checked: Checked) -> Passed | Failed:
    return _failed(bench, checked) if checked.verdict.failure else Passed(*_check_and_usage(bench, checked))
