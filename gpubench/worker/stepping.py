"""In the worker: the requests that time a whole step, a suite's or a PyTorch module's."""

import gc
from dataclasses import replace
from functools import partial

from gpubench.backends import Kernel
from gpubench.measure.audit import kernel_bounds, timed_dataset
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.flags import timing_flags
from gpubench.measure.network import Network, can_link, network_bytes
from gpubench.measure.step import Part, Step, step_bytes
from gpubench.measure.stopping import WARM_UP_S, Stopping
from gpubench.measure.timing import Timer, measure
from gpubench.results.format import Timing
from gpubench.units import size_text
from gpubench.worker.replies import Failed, Measured, Skipped
from gpubench.worker.requests import TimeModule, TimeStep, Winner
from gpubench.worker.workbench import Workbench

# A step so long that its usual samples would outlast this gets fewer. Each is already a sum of many launches.
_SAMPLING_S = 30
_WARMS_ITSELF_S = 3  # warming up would take a whole step more, to no effect
# A host that runs out of memory kills the worker, where a GPU refuses an allocation.
_HEADROOM = 1.15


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
    stopping, step_s = request.sampling.stopping(workbench.device.info.kind), request.step_s
    if not request.sampling.samples and stopping.least * step_s > _SAMPLING_S:
        stopping = replace(stopping, least=max(1, int(_SAMPLING_S / step_s)))
    warm_up_s = WARM_UP_S if step_s < _WARMS_ITSELF_S else 0
    step.poison()
    measured = _measured(workbench, step.timer, stopping, warm_up_s)
    labels = {kernel: one.job.label for one, kernel in kernels.items()}
    for kernel, failure in step.failures():
        if failure:
            return Failed("wrong", f"{labels[kernel]}: {failure}")
    return replace(measured, own_buffers=isinstance(step, Step))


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
    dataset = timed_dataset(kernel, reference(), winner.inexact)
    return Part(kernel, winner.tile, kernel_bounds(kernel, winner.inexact), reference, dataset)


def _checking_bytes(part: Part) -> int:
    """A built-in CPU kernel gives the very bytes that have passed already, so it needs only its inputs made."""
    case, kernel = part.reference().part(part.dataset), part.kernel
    is_repeatable = kernel.device.kind == "cpu" and kernel.name == "builtin" and not kernel.is_library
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
    launch(device.stream)
    timer = Timer(device, launch, workbench.flush)
    measured = _measured(workbench, timer, request.sampling.stopping(device.info.kind), WARM_UP_S)
    return Failed("wrong", "its output has NaNs") if any(bool(one.isnan().any()) for one in results) else measured


def _measured(workbench: Workbench, timer: Timer, stopping: Stopping, warm_up_s: float) -> Measured:
    device, monitor = workbench.device, workbench.device.monitor()
    with device.named_range("step timing"):
        (series,) = measure([timer], stopping, warm_up_s, monitor.poll)
    return Measured(
        timing=Timing(method=timer.method, flush=workbench.flush),
        median_ms=series.median_ms,
        samples_ms=series.samples_ms,
        flags=timing_flags(series, monitor.conditions(), device.info),
    )
