"""In the worker: runs a health probe."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil
from filelock import ReadWriteLock
from msgspec.structs import replace

from gpubench.backends.probe import ProbeKernel, Rig
from gpubench.devices import Device
from gpubench.devices.conditions import CardState, Monitor
from gpubench.files import digest
from gpubench.measure.flags import timing_flags
from gpubench.measure.stopping import FINAL, WARM_UP_S, Stopping
from gpubench.measure.timing import Timer, measure
from gpubench.ops.probes import SustainedProduct
from gpubench.results.format import Check, Examination, Sample, Timing
from gpubench.results.store import record
from gpubench.worker.replies import Failed, Measured, Passed
from gpubench.worker.requests import Sampling

_MOST_MOMENTS = 200
_EXACT = Check(error=0, bound=0, exact="passed")


def _turn(is_alone: bool) -> AbstractContextManager[None]:
    """The lock that all of a user's probes on this machine share, held exclusively if `is_alone`."""
    lock = ReadWriteLock(Path(tempfile.gettempdir(), f"gpubench-probes-{digest(psutil.Process().username())}.db"))
    return lock.write_lock() if is_alone else lock.read_lock()


class _Watch:
    """Checks the launches between samples, and reads the card while it is under load."""

    def __init__(self, rig: Rig, monitor: Monitor) -> None:
        self._rig, self._monitor, self._began = rig, monitor, time.perf_counter()
        self.fault: str | None = None
        self.moments: list[tuple[float | None, ...]] = []
        self.card: CardState | None = None

    def check(self) -> None:
        self.fault = self._rig.fault() or self.fault

    def poll(self) -> None:
        self._monitor.poll()
        self.moments.append((time.perf_counter() - self._began, *self._monitor.present()))
        if len(self.moments).bit_count() == 1:  # ever more seldom
            self.card = self._monitor.card_state()

    def examination(self, samples_ms: list[float]) -> Examination:
        """What the probe found: its timeline, the link as it was under load, and the latest error counts."""
        link = {name: getattr(self.card, name) for name in ("link_width", "link_generation")} if self.card else {}
        card, names = self._monitor.card_state(), ("seconds", "clock_mhz", "power_w", "temperature_c", "ms")
        timeline = [
            record(Sample, dict(zip(names, (*moment, ms), strict=True)))
            for moment, ms in zip(self.moments, samples_ms, strict=False)
        ]
        return Examination(card=card and replace(card, **link), figures=self._rig.figures, timeline=timeline)


@contextmanager
def _launched(device: Device, kernel: ProbeKernel) -> Iterator[Rig]:
    with _turn(kernel.needs_the_machine), kernel.rig(device) as rig:
        rig.launch(device.stream)
        device.synchronize()
        yield rig


def check_probe(device: Device, kernel: ProbeKernel) -> Passed | Failed:
    with _launched(device, kernel) as rig:
        return Failed("wrong", fault) if (fault := rig.fault()) else Passed(_EXACT)


def time_probe(device: Device, kernel: ProbeKernel, sampling: Sampling) -> Measured | Failed:
    is_sustained = isinstance(kernel.case.op, SustainedProduct)
    with _launched(device, kernel) as rig:
        monitor = device.monitor()
        watch, stopping = _Watch(rig, monitor), FINAL[device.info.kind]
        if is_sustained:
            stopping = Stopping(2, 10**9, sampling.seconds, precision=-1)
        elif sampling.samples:
            stopping = Stopping(sampling.samples, sampling.samples)
        timer = Timer(device, rig.launch, flush=False, restore=watch.check)
        (series,) = measure([timer], stopping, WARM_UP_S, watch.poll)
        watch.check()
        conditions, found = monitor.conditions(), watch.examination(series.samples_ms)
    step = math.ceil(len(series.samples_ms) / _MOST_MOMENTS)
    found.timeline = found.timeline[::step] if is_sustained else []
    if watch.fault:
        return Failed("wrong", watch.fault, conditions=conditions, examination=found)
    return Measured(
        _EXACT,
        timing=Timing(method=timer.method, flush=False),
        median_ms=series.median_ms,
        samples_ms=series.samples_ms[::step],
        flags=timing_flags(series, conditions, device.info),
        conditions=conditions,
        examination=found,
    )
