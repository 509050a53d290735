"""How many trials a GPU's default budget buys, from host CPU seconds that are measured here for sm_90. It needs no GPU.

The real tuner runs against a model of the worker. Planning, listing candidates and choosing tiles are really done, and
charged to one core. Each case's reference is computed once, and charged across all of the cores. A compile is charged
the mean of a sample of real ones, on all cores but one. Only what happens on the device is assumed.
"""

import argparse
import math
import os
import pickle
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, cast

from benchmarks.virtual import VirtualClock, VirtualCompilers
from gpubench.backends import Kernel, kernel_for
from gpubench.backends.cuda.program import compile_unspilled
from gpubench.devices import Device, DeviceInfo
from gpubench.measure.data import data_for, real_inputs
from gpubench.ops import Case
from gpubench.results import Trial
from gpubench.runner.tuner import Budget, Lab, screen, tunings_for
from gpubench.suite import expand, load_suite
from gpubench.tuning.effort import PROFILES, Effort
from gpubench.worker import Job, planning, requests
from gpubench.worker.replies import Hello, PackedBuild, Plan

H100 = DeviceInfo(
    kind="cuda", name="H100", architecture="sm_90", units=132, threads_per_unit=2048,
    shared_bytes_per_unit=233472, shared_bytes_per_block=232448,
)  # fmt: skip
BACKENDS = ("cupy", "numba")
TARGETS = {"alexnet": {"cupy": 24, "numba": 3}, "resnet50": {"cupy": 12, "numba": 3}}
# Assumed: the rate of a float32 kernel, of copies to the device, and what a trial takes besides its ten launches.
FLOPS, COPY_BYTES_A_SECOND, TRIAL_S = 20e12, 8e9, 0.03
START_S = 5.0  # of a compiler process: its imports, and numba's first compile


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


@cache
def kernel_of(job: Job) -> Kernel:
    return kernel_for(job.backend, job.case, H100)


def kind_of(build: PackedBuild) -> tuple[str, str]:
    compiler, program, *_ = pickle.loads(build.pickled).arguments
    return compiler.__module__.split(".")[-2], program.source


class ModelWorker:
    def __init__(self, clock: VirtualClock, reference_s: dict[Case, float], cores: int) -> None:
        self._clock, self._reference_s, self._cores = clock, dict(reference_s), cores
        self.pause: Callable[[float], None] = clock.advance
        self.builds: dict[str, PackedBuild] = {}
        self._open: Job | None = None

    def hello(self) -> Hello:
        return Hello(H100, {backend: {} for backend in BACKENDS}, {})

    def ask(self, request: Any, patience_s: float | None = None) -> Any:
        kernel = kernel_of(request.job)
        if isinstance(request, requests.ListCandidates):
            return planning.candidates(kernel, request.plan)
        if isinstance(request, requests.ListBuilds):
            packed = [[PackedBuild(b.key, pickle.dumps(b)) for b in kernel.builds(tile)] for tile in request.tiles]
            self.builds |= {build.key: build for of_tile in packed for build in of_tile}
            return packed
        case = request.job.case
        if request.job != self._open:  # its inputs and its reference go to the device
            self._open = request.job
            self.pause(self._reference_s.pop(case, 0.0) / self._cores)
            expected_bytes = 12 * sum(tensor.size for tensor in case.outputs.values())
            self._clock.advance((case.memory_bytes + expected_bytes) / COPY_BYTES_A_SECOND)
        ms = 1e3 * (case.flops + 10 * case.bytes) / FLOPS * math.exp(random.Random(repr(request)).gauss(0, 0.2))
        self._clock.advance(TRIAL_S + 10 * ms / 1e3)
        return Trial(tile=request.tile, status="ok", median_ms=ms)


def replay(
    planned: list[tuple[Job, Plan, int]],
    reference_s: dict[Case, float],
    compile_s: Callable[[PackedBuild], float],
    cores: int,
) -> tuple[dict[Job, int], list[PackedBuild]]:
    """Each job's trials, and everything that was compiled for them."""
    clock, effort = VirtualClock(time.process_time), Effort(PROFILES["cuda"], retune=True)
    worker, compilers = ModelWorker(clock, reference_s, cores), VirtualCompilers(clock, cores - 1, compile_s)
    worker.pause = compilers.pause
    tunings = tunings_for(planned, worker.hello(), effort, True, print)
    budget = Budget(effort.budget_s, clock)
    with budget.spending():
        compilers.pause(START_S)
    screen(list(tunings.values()), Lab(worker, compilers, effort, budget))
    return {job: len(tuning.trials) for job, tuning in tunings.items()}, list(worker.builds.values())


def sampled_compile_s(builds: list[PackedBuild], samples: int) -> dict[tuple[str, str], float]:
    kinds = defaultdict(list)
    for build in random.Random(0).sample(builds, len(builds)):
        kinds[kind_of(build)].append(pickle.loads(build.pickled))
    means = {}
    for kind, of_kind in sorted(kinds.items()):
        times = [
            cpu_seconds(partial(compile_unspilled, *build.arguments[:3]))
            for build in of_kind[: 1 + (samples if kind[1] == "simt" else 2)]
        ]
        means[kind] = statistics.mean(times[1:] or times)  # the first pays for imports, which START_S stands for
    return means


def meets_targets(name: str, cores: int, samples: int) -> bool:
    entries, device = expand(load_suite(name)), SimpleNamespace(info=H100, shares_host_memory=False)
    device.free_bytes = lambda: 80e9
    firsts = {Job(entry.case, backend): entry for entry in reversed(entries) for backend in BACKENDS}
    repeats = Counter[Case]()
    for entry in entries:
        repeats[entry.case] += max(entry.repeat, 1)
    planned, began = [], time.process_time()
    for job, entry in firsts.items():
        plan = planning.plan(kernel_of(job), cast(Device, device), requests.MakePlan(job, entry.tile, entry.search))
        assert isinstance(plan, Plan), plan
        planned.append((job, plan, repeats[job.case]))
    print(f"{name}: {len(planned)} jobs planned in {time.process_time() - began:.1f} s")
    reference_s = {case: cpu_seconds(lambda case=case: data_for(case, real_inputs(case))) for case in repeats}  # type: ignore[misc]
    print(f"  references: {sum(reference_s.values()):.0f} s")

    # A first replay, on a guess, finds which tiles the tuner asks for. Those are sampled for the second.
    _, builds = replay(planned, reference_s, lambda build: 1.0, cores)
    with tempfile.TemporaryDirectory() as os.environ["GPUBENCH_CACHE_DIR"]:
        compile_s = sampled_compile_s(builds, samples)
    print("  a compile:", ", ".join(f"{' '.join(kind)} {seconds:.2f} s" for kind, seconds in compile_s.items()))
    with tempfile.TemporaryDirectory() as os.environ["GPUBENCH_CACHE_DIR"]:
        trials, _ = replay(planned, reference_s, lambda build: compile_s[kind_of(build)], cores)
    is_met = True
    for backend, target in TARGETS.get(name, dict.fromkeys(BACKENDS, 0)).items():
        counts = [count for job, count in trials.items() if job.backend == backend and job.case.op.is_product]
        spread = f"{min(counts)} to {max(counts)}, median {statistics.median(counts):.0f}"
        print(f"  {backend}: trials of each of {len(counts)} products: {spread} (target {target})")
        is_met &= min(counts) >= target
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(TARGETS))
    parser.add_argument("--cores", type=int, default=8)
    parser.add_argument("--samples", type=int, default=12, help="real compiles of each backend's product")
    arguments = parser.parse_args()
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    verdicts = []
    for name in arguments.suites:
        with tempfile.TemporaryDirectory() as os.environ["GPUBENCH_CACHE_DIR"]:
            verdicts.append(meets_targets(name, arguments.cores, arguments.samples))
    return int(not all(verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
