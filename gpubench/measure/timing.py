"""The one timing loop."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpubench.backends import Launch
from gpubench.devices import Device, Replay
from gpubench.measure.stopping import Stopping

_GRAPH_DELAY_MS = 0.2
_LAUNCH_DELAY_MS = 1.0
_LONGEST_DELAY_MS = 20.0
# More than an idle device takes to confirm that it is idle.
_STRAGGLER_MS = 0.1


@dataclass
class Samples:
    samples_ms: list[float] = field(default_factory=list)
    late: int = 0  # samples whose clock started before the work was queued
    escaped: int = 0  # samples after which the device was still busy on another stream

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)


class Reading(NamedTuple):
    elapsed_ms: float
    late: bool  # the clock started before the work was queued
    straggled_ms: float  # for which the device was still busy afterwards


def read_once(
    device: Device, replay: Replay, delay_ms: float, flush: bool, align: Callable[[], None] = lambda: None
) -> Reading:
    """Times one launch. `align` comes last before the clock starts, for a launch that other devices take part in."""
    if flush:
        device.flush()
    device.delay(delay_ms)
    align()
    device.start()
    replay()
    device.stop()
    late = device.host_was_late()
    elapsed_ms = device.elapsed_ms()
    stopped = time.perf_counter()
    device.synchronize()
    return Reading(elapsed_ms, late, 1e3 * (time.perf_counter() - stopped))


class Timer:
    """Times a launch that has already run once, so that nothing compiles or loads behind the delay."""

    def __init__(self, device: Device, launch: Launch, flush: bool, restore: Callable[[], None] = lambda: None) -> None:
        """`restore` puts back what the launch updates in place, before each sample."""
        self.launch, self.flush = launch, flush
        self._device, self._restore = device, restore
        graph = (launch.record or device.capture)(launch) if launch.capturable else None
        if launch.record and not graph:  # a library that failed part of the way may have let go of its last outputs
            restore()
            launch(device.stream)
        self.replay: Replay = graph or (lambda: launch(device.stream))
        directly = "clock" if device.info.kind == "cpu" else "launch"
        self.method = "graph" if graph else directly
        self._delay_ms = _GRAPH_DELAY_MS if graph else _LAUNCH_DELAY_MS

    def read(self, delay_ms: float) -> Reading:
        self._restore()
        return read_once(self._device, self.replay, delay_ms, self.flush)

    def sample(self, series: Samples) -> None:
        while True:
            elapsed_ms, late, straggled_ms = self.read(self._delay_ms)
            # A launcher that waits for the device is always late: past the longest delay, keep and label its samples.
            if not late or self._delay_ms >= _LONGEST_DELAY_MS:
                break
            self._delay_ms = min(3 * self._delay_ms, _LONGEST_DELAY_MS)
        series.samples_ms.append(round(elapsed_ms, 6))
        series.late += late
        series.escaped += straggled_ms > _STRAGGLER_MS


def measure(
    timers: Sequence[Timer],
    stopping: Stopping,
    warm_up_s: float = 0.0,
    poll: Callable[[], None] = lambda: None,
    of_rivals: Stopping | None = None,
) -> list[Samples]:
    """Samples the timers in turn, reversing the order each round, so that a drifting clock favours none.

    With `of_rivals`, all but the first timer drop out once they have met that rule.
    """

    def run_until(moment: float) -> None:
        """Keeps the device as busy as it is while it is timed."""
        while time.perf_counter() < moment:
            timers[0].sample(Samples())

    def are_done(some: list[Samples], rule: Stopping) -> bool:
        return all(rule.is_done(series.samples_ms, time.perf_counter() - began) for series in some)

    run_until(time.perf_counter() + warm_up_s)
    turns = [(timer, Samples()) for timer in timers]
    first, *rivals = all_series = [series for _, series in turns]
    pitch_s = 2 * stopping.span_s / stopping.most  # so that quick launches take half of their samples to cross the span
    began = time.perf_counter()
    while not are_done([series for _, series in turns], stopping):
        for timer, series in turns:
            timer.sample(series)
        turns = [(timers[0], first)] if of_rivals and are_done(rivals, of_rivals) else turns[::-1]
        poll()
        run_until(began + len(first.samples_ms) * pitch_s)
    return all_series
