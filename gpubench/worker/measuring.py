"""In the worker: the requests that run kernels."""

from contextlib import suppress
from dataclasses import replace

from gpubench.backends.kernel import Declined, Origin
from gpubench.measure.bench import Bench
from gpubench.measure.chain import Chain
from gpubench.measure.reference import SEEDED, Dataset
from gpubench.measure.standard import standard_for
from gpubench.measure.timing import measure
from gpubench.results.format import Trial
from gpubench.threads import thread_map
from gpubench.tuning.effort import LONG_TRIAL_S, PROFILES, TRIAL
from gpubench.worker.cases import CaseSubject, left_to_warm_up_s
from gpubench.worker.probing import checking_itself
from gpubench.worker.replies import Failed, Measured, Passed
from gpubench.worker.requests import Compile, Confirm, Race, TryTile, Verify, VerifyLink
from gpubench.worker.subject import time_subject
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
    widest = standard_for(kernel, missed_exact=True)  # the winner's audit will show whether it has
    if failure := bench.inspect(bound, widest.bounds, inputs_too=False).failure:
        return Trial(tile=tile, status="wrong", reason=failure)
    return Trial(tile=tile, status="ok", median_ms=round(median_ms, 6))


def _is_plain(bench: Bench) -> bool:
    """Whether it is one of gpubench's own CPU kernels."""
    return bench.kernel.origin is Origin.OWN and bench.device.info.kind == "cpu"


def _screening_data(bench: Bench) -> Dataset:
    """On a CPU a reference costs more than all of a case's trials. The winner's audit does not rely on their checks."""
    return bench.reference.quickest if _is_plain(bench) else SEEDED


def race(workbench: Workbench, request: Race) -> list[float]:
    bench = workbench.bench(request.job)
    bound = [bench.bind(tile, _screening_data(bench)) for tile in request.tiles]
    timers, stopping = [one.timer for one in bound], PROFILES[workbench.device.info.kind].race
    return [series.median_ms for series in measure(timers, stopping, left_to_warm_up_s(bench, bound))]


def verify(workbench: Workbench, request: Verify) -> Passed | Failed:
    if request.job.case.op.is_probe:
        with checking_itself(workbench.kernel(request.job), workbench, request.job) as probe:
            return probe.finish().outcome
    subject = CaseSubject(workbench.bench(request.job), request.tile, request.job.label)
    if request.dump:
        subject.dump(request.dump)
    return subject.finish().outcome


def verify_link(workbench: Workbench, chain: Chain, request: VerifyLink) -> Passed | Failed:
    case = request.job.case
    bench = workbench.bench(request.job, chain.inputs(request.place, case))
    subject = CaseSubject(bench, request.tile, request.job.label)
    if request.dump:
        subject.dump(request.dump)
    chain.record(request.place, case, bench.reference.real.expected | bench.outputs())
    outcome = subject.finish().outcome
    workbench.clear()
    return outcome


def confirm(workbench: Workbench, request: Confirm) -> Measured | Failed:
    job = request.job
    if job.case.op.is_probe:
        with checking_itself(workbench.kernel(job), workbench, job) as probe:
            return time_subject(workbench.device, probe, request.sampling)
    workbench.end_screening(job.case)
    subject = CaseSubject(workbench.bench(job), request.tile, job.label, is_timed=True)
    if subject.has_failed and isinstance(outcome := subject.finish().outcome, Failed):
        return outcome
    if request.rival is not None:
        subject.add_rival(request.rival)
    return time_subject(workbench.device, subject, request.sampling)
