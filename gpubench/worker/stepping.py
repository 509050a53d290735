"""In the worker: the requests that time a whole step, a suite's or a PyTorch module's."""

import gc
import time
from dataclasses import replace
from functools import partial
from typing import Any

from gpubench.backends import Kernel
from gpubench.backends.kernel import Origin
from gpubench.devices import Device
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.network import Network, can_link, network_bytes
from gpubench.measure.standard import standard_for, timed_dataset
from gpubench.measure.step import Part, Step, step_bytes
from gpubench.measure.stopping import WARM_UP_S, Stopping
from gpubench.measure.timing import Timer
from gpubench.units import size_text
from gpubench.worker.replies import Failed, Measured, Skipped
from gpubench.worker.requests import Sampling, TimeModule, TimeStep, Winner
from gpubench.worker.subject import Findings, Subject, time_subject
from gpubench.worker.workbench import Workbench

# A step so long that its usual samples would outlast this gets fewer. Each is already a sum of many launches.
_SAMPLING_S = 30
_WARMING_STEPS = 5  # a library that allocates touches fresh memory in its first few
_WARMS_ITSELF_S = 3  # the most that warming up may take. A step as long as this has none
# A host that runs out of memory kills the worker, where a GPU refuses an allocation.
_HEADROOM = 1.15


def _warm_up_s(step_s: float) -> float:
    return 0 if step_s >= _WARMS_ITSELF_S else min(max(_WARMING_STEPS * step_s, WARM_UP_S), _WARMS_ITSELF_S)


class _StepSubject(Subject):
    label = "step"

    def __init__(self, step: Network | Step, labels: dict[Kernel, str], step_s: float) -> None:
        self.timer, self._step, self._labels, self._step_s = step.timer, step, labels, step_s
        step.poison()

    def stopping(self, sampling: Sampling, device: Device) -> Stopping:
        stopping = super().stopping(sampling, device)
        if sampling.samples or stopping.least * self._step_s <= _SAMPLING_S:
            return stopping
        return replace(stopping, least=max(1, int(_SAMPLING_S / self._step_s)))

    def warm_up_s(self, stopping: Stopping) -> float:
        return _warm_up_s(self._step_s)

    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        failures = (f"{self._labels[kernel]}: {failure}" for kernel, failure in self._step.failures() if failure)
        return Findings(next(failures, None), own_buffers=isinstance(self._step, Step))


class _ModuleSubject(Subject):
    """A module has no reference, so all that can be checked is that its results are numbers."""

    label = "module"

    def __init__(self, timer: Timer, results: list[Any], first_launch_s: float) -> None:
        self.timer, self._results, self._first_launch_s = timer, results, first_launch_s

    def warm_up_s(self, stopping: Stopping) -> float:
        return max(_warm_up_s(self._first_launch_s), WARM_UP_S)

    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        return Findings("its output has NaNs" if any(bool(one.isnan().any()) for one in self._results) else None)


def time_step(workbench: Workbench, request: TimeStep) -> Measured | Failed | Skipped:
    workbench.free_device()
    kernels = {one: workbench.kernel(one.job) for one in dict.fromkeys(request.order)}
    try:
        return _time_step(workbench, request, kernels)
    finally:
        gc.collect()
        for kernel in kernels.values():
            kernel.release()


def _time_step(workbench: Workbench, request: TimeStep, kernels: dict[Winner, Kernel]) -> Measured | Failed | Skipped:
    step = _chain(workbench, request, kernels) or _on_own_buffers(workbench, request, kernels)
    if isinstance(step, Skipped):
        return step
    subject = _StepSubject(step, {kernel: one.job.label for one, kernel in kernels.items()}, request.step_s)
    return time_subject(workbench.device, subject, replace(request.sampling, energy=False))


def _chain(workbench: Workbench, request: TimeStep, kernels: dict[Winner, Kernel]) -> Network | None:
    """The layers on each other's buffers, if they are a chain, their kernels can share them, and they all fit."""
    if request.places is None or not all(map(can_link, kernels.values())):
        return None
    device = workbench.device
    links = [(place, kernels[one], one.tile) for place, one in zip(request.places, request.order, strict=True)]
    return Network(device, links, workbench.flush) if network_bytes(links, device) <= device.free_bytes() else None


def _part(workbench: Workbench, winner: Winner, kernel: Kernel) -> Part:
    """On the data that it was timed on alone, so that an output which passed then needs no reference now."""
    reference = partial(workbench.reference, kernel)
    bounds = standard_for(kernel, missed_exact=winner.inexact).bounds
    return Part(kernel, winner.tile, bounds, reference, timed_dataset(kernel, reference()))


def _checking_bytes(part: Part) -> int:
    """A built-in CPU kernel gives the very bytes that have passed already, so it needs only its inputs made."""
    case, kernel = part.reference().part(part.dataset), part.kernel
    is_repeatable = kernel.device.kind == "cpu" and kernel.origin is Origin.OWN
    return case.memory_bytes if is_repeatable else host_bytes(case)


def _on_own_buffers(workbench: Workbench, request: TimeStep, kernels: dict[Winner, Kernel]) -> Step | Skipped:
    device = workbench.device
    parts = {one: _part(workbench, one, kernel) for one, kernel in kernels.items()}
    order = [parts[one] for one in request.order]
    needed = step_bytes(order, device)
    if device.shares_host_memory:
        needed = int(_HEADROOM * (needed + max(map(_checking_bytes, parts.values()))))
    if needed > (free := device.free_bytes()):
        return Skipped(
            f"its cases together need {size_text(needed)}, but {size_text(free)} is free; use a smaller --batch"
        )
    return Step(device, order, workbench.flush)


def time_module(workbench: Workbench, request: TimeModule) -> Measured | Failed | Skipped:
    from gpubench.backends.torch.modules import ModuleKernel

    workbench.clear()
    device = workbench.device
    kernel = ModuleKernel(request.case, device.info)
    if reason := kernel.unsupported():
        return Skipped(reason)
    launch, results = kernel.launch_of(request.source, request.trains)
    began = time.perf_counter()
    launch(device.stream)
    device.synchronize()
    first_launch_s = time.perf_counter() - began
    subject = _ModuleSubject(Timer(device, launch, workbench.flush), results, first_launch_s)
    return time_subject(device, subject, replace(request.sampling, energy=False))
