"""The one path that times anything with a launch and a check: a case, a step, a module, a probe or a collective."""

import math
import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

from gpubench.backends import Tile
from gpubench.devices import Device
from gpubench.devices.conditions import Conditions, Monitor
from gpubench.measure.energy import joules_per_launch
from gpubench.measure.flags import timing_flags
from gpubench.measure.stopping import RIVAL, WARM_UP_S, Stopping
from gpubench.measure.timing import Timer, measure
from gpubench.results.format import Baseline, Check, Examination, Timing, Usage
from gpubench.worker.replies import Failed, Measured, Passed
from gpubench.worker.requests import Sampling

Item = TypeVar("Item")


@dataclass(frozen=True)
class Findings:
    """What a subject's checks found, and what else only it knows."""

    failure: str | None
    check: Check | None = None
    usage: Usage | None = None
    flags: list[str] = field(default_factory=list)
    tile_fill: float | None = None
    examination: Examination | None = None
    own_buffers: bool = False

    @property
    def outcome(self) -> Passed | Failed:
        """Of a check with no timing."""
        return Failed("wrong", self.failure, self.check, self.usage) if self.failure else Passed(self.check, self.usage)


class Subject(ABC):
    """It has run once, so that nothing compiles or loads while it is timed."""

    label: str  # under which a profiler finds it
    timer: Timer
    rival: tuple[Tile, Timer] | None = None  # another tile on the same buffers, to be timed in turn with it
    most_samples: int | None = None  # that its result keeps, evenly spaced
    is_metered = True  # this device's energy counter sees all of its work

    def stopping(self, sampling: Sampling, device: Device) -> Stopping:
        return sampling.stopping(device.info.kind)

    def warm_up_s(self, stopping: Stopping) -> float:
        return WARM_UP_S

    def watch(self, monitor: Monitor) -> None:  # noqa: B027
        """Called after each round of samples."""

    def conditions(self, monitor: Monitor) -> Conditions:
        return monitor.conditions()

    @abstractmethod
    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        """Checks what the timed launches left. If `is_overwritten`, others have run on its buffers since."""


def time_subject(device: Device, subject: Subject, sampling: Sampling) -> Measured | Failed:
    monitor, stopping, timer = device.monitor(), subject.stopping(sampling, device), subject.timer

    def poll() -> None:
        monitor.poll()
        subject.watch(monitor)

    with device.named_range(f"{subject.label} timing"):
        timers = [timer, subject.rival[1]] if subject.rival else [timer]
        series, *rivals = measure(timers, stopping, subject.warm_up_s(stopping), poll, RIVAL)
    conditions, samples_ms = subject.conditions(monitor), series.samples_ms
    paired = len(rivals[0].samples_ms) if rivals else 0
    meters = sampling.energy and subject.is_metered
    energy_j = joules_per_launch(timer.replay, device.synchronize, device.monitor().energy_j) if meters else None

    found = subject.findings(samples_ms, is_overwritten=paired == len(samples_ms) or sampling.energy)
    if found.failure:
        return Failed("wrong", found.failure, found.check, found.usage, conditions, found.examination)
    baseline = None
    if subject.rival and (beside_ms := statistics.median(samples_ms[:paired])):
        baseline = Baseline(tile=subject.rival[0], gain=rivals[0].median_ms / beside_ms)
    return Measured(
        found.check,
        found.usage,
        timing=Timing(method=timer.method, flush=timer.flush),
        median_ms=series.median_ms,
        samples_ms=evenly(samples_ms, subject.most_samples),
        flags=[*timing_flags(series, conditions, device.info), *found.flags],
        conditions=conditions,
        baseline=baseline,
        energy_j=energy_j,
        tile_fill=found.tile_fill,
        examination=found.examination,
        own_buffers=found.own_buffers,
    )


def evenly(items: list[Item], most: int | None) -> list[Item]:
    return items[:: math.ceil(len(items) / most)] if most and items else items
