"""In the worker: runs a health probe."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import singledispatch

from msgspec.structs import replace

from gpubench.backends import Kernel
from gpubench.backends.probe import ProbeKernel, Rig
from gpubench.devices import Device
from gpubench.devices.conditions import CardState, Monitor
from gpubench.measure.stopping import NEVER, Stopping
from gpubench.measure.timing import Timer
from gpubench.ops.probes import SustainedProduct
from gpubench.results.format import Check, Examination, Sample
from gpubench.results.store import record
from gpubench.worker.requests import Job, Sampling
from gpubench.worker.subject import Findings, Subject, evenly
from gpubench.worker.turns import turn
from gpubench.worker.workbench import Workbench

_MOST_MOMENTS = 200
EXACT = Check(error=0, bound=0, exact="passed")


class SelfChecking(Subject):
    """It brings its own memory and its own check."""

    @abstractmethod
    def finish(self) -> Findings:
        """What the launches so far have shown."""


class ProbeSubject(SelfChecking):
    """Checks the launches between samples, and reads the card while it is under load."""

    most_samples = _MOST_MOMENTS

    def __init__(self, device: Device, kernel: ProbeKernel, rig: Rig, label: str) -> None:
        self.label, self._device, self._rig = label, device, rig
        self._is_sustained = isinstance(kernel.case.op, SustainedProduct)
        self._began = time.perf_counter()
        self._fault: str | None = None
        self._moments: list[tuple[float | None, ...]] = []
        self._card: CardState | None = None
        rig.launch(device.stream)
        device.synchronize()
        self.timer = Timer(device, rig.launch, flush=False, restore=self._check)

    def stopping(self, sampling: Sampling, device: Device) -> Stopping:
        if self._is_sustained:
            return Stopping(2, 10**9, sampling.seconds, NEVER)
        return super().stopping(sampling, device)

    def _check(self) -> None:
        self._fault = self._rig.fault() or self._fault

    def watch(self, monitor: Monitor) -> None:
        self._moments.append((time.perf_counter() - self._began, *monitor.present()))
        if len(self._moments).bit_count() == 1:  # ever more seldom
            self._card = monitor.card_state()

    def finish(self) -> Findings:
        self._check()
        return Findings(self._fault, None if self._fault else EXACT)

    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        """With its timeline, the link as it was under load, and the latest error counts."""
        found, names = self.finish(), ("seconds", "clock_mhz", "power_w", "temperature_c", "ms")
        link = {name: getattr(self._card, name) for name in ("link_width", "link_generation")} if self._card else {}
        moments = list(zip(self._moments, samples_ms, strict=False))
        timeline = [
            record(Sample, dict(zip(names, (*moment, ms), strict=True)))
            for moment, ms in evenly(moments, _MOST_MOMENTS)
            if self._is_sustained
        ]
        card = self._device.monitor().card_state()
        examination = Examination(card=card and replace(card, **link), figures=self._rig.figures, timeline=timeline)
        return Findings(found.failure, found.check, examination=examination)


@singledispatch
def checking_itself(kernel: Kernel, workbench: Workbench, job: Job) -> AbstractContextManager[SelfChecking]:
    """The subject for a probe's kernel. Each kind of those registers its own."""
    raise TypeError(f"{job.case.op.name} checks its own work, which the kernel {job.kernel} does not")


@checking_itself.register(ProbeKernel)
@contextmanager
def _probe(kernel: ProbeKernel, workbench: Workbench, job: Job) -> Iterator[ProbeSubject]:
    workbench.clear()
    with turn(kernel.needs_the_machine), kernel.rig(workbench.device) as rig:
        yield ProbeSubject(workbench.device, kernel, rig, job.label)
