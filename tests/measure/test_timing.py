"""The timing loop on a model of an asynchronous device, since a simulator ignores the host's time."""

import itertools
import random
import time

import pytest

from gpubench.backends import Launch
from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import Conditions
from gpubench.measure.energy import joules_per_launch
from gpubench.measure.flags import timing_flags
from gpubench.measure.stopping import Stopping, median_uncertainty
from gpubench.measure.timing import Samples, Timer, measure


class QueueDevice:
    """Work starts when both the host has queued it and the stream is free. Times are in ms."""

    info, stream = DeviceInfo(kind="cuda", name="model"), None

    def __init__(self, can_capture=True):
        self.host = self.free = self.side_stream_s = 0.0
        self.log, self.can_capture, self.recording = [], can_capture, None

    def queue(self, name, ms):
        if self.recording is not None:
            self.recording.append(ms)
            return None
        self.log.append(name)
        self.host += 0.005
        self.free = max(self.free, self.host) + ms
        return self.free

    def capture(self, launch):
        if not self.can_capture:
            return None
        self.recording = []
        launch(None)
        total, self.recording = sum(self.recording), None
        return lambda: self.queue("graph", total)

    def flush(self):
        self.queue("flush", 0.03)

    def delay(self, milliseconds):
        self.queue("delay", milliseconds)

    def start(self):
        self.started = self.queue("start", 0)

    def stop(self):
        self.stopped = self.queue("stop", 0)

    def host_was_late(self):
        return self.host >= self.started

    def elapsed_ms(self):
        self.host = max(self.host, self.stopped)
        return self.stopped - self.started

    def synchronize(self):
        self.host = max(self.host, self.free)
        time.sleep(self.side_stream_s) if self.side_stream_s else None


def timed(device, launch, flush=True):
    timer = Timer(device, Launch(lambda stream: launch()), flush)
    return timer, measure([timer], Stopping(7, 7))[0]


@pytest.mark.parametrize("flush", [True, False])
def test_the_work_is_queued_behind_a_flush_and_a_delay(flush):
    device = QueueDevice()
    timed(device, lambda: device.queue("kernel", 0.01), flush)
    assert device.log == (["flush"] * flush + ["delay", "start", "graph", "stop"]) * 7


@pytest.mark.parametrize(("can_capture", "method"), [(True, "graph"), (False, "launch")])
@pytest.mark.parametrize("host_ms", [0, 1, 5])
def test_a_launcher_that_sleeps_on_the_host_times_the_same(can_capture, method, host_ms):
    device = QueueDevice(can_capture)

    def launch():
        device.host += host_ms
        device.queue("kernel", 0.01)

    timer, series = timed(device, launch)
    assert (timer.method, series.late) == (method, 0)
    assert series.samples_ms == pytest.approx([0.01] * 7)


def test_a_launcher_that_synchronises_ends_and_is_flagged():
    device = QueueDevice(can_capture=False)
    _, series = timed(device, lambda: (device.synchronize(), device.queue("kernel", 0.01)))
    assert len(series.samples_ms) == 7 and device.log.count("kernel") < 14
    assert "host_bound" in timing_flags(series, Conditions(), device.info)


def test_work_on_another_stream_is_flagged():
    device = QueueDevice(can_capture=False)
    assert timing_flags(timed(device, lambda: None)[1], Conditions(), device.info) == []
    device.side_stream_s = 0.002
    assert timing_flags(timed(device, lambda: None)[1], Conditions(), device.info) == ["other_stream"]


def test_a_clock_that_speeds_up_does_not_change_the_winner():
    device, ticks = QueueDevice(can_capture=False), itertools.count()
    launches = [lambda stream, ms=ms: device.queue("kernel", ms * 0.99 ** next(ticks)) for ms in (1.0, 1.03, 1.06)]
    medians = [s.median_ms for s in measure([Timer(device, Launch(run), True) for run in launches], Stopping(20, 20))]
    assert medians == sorted(medians)


def test_a_clock_stuck_at_55_percent_is_labelled_and_keeps_its_samples():
    series = Samples([1.0] * 10)
    assert timing_flags(series, Conditions(clock_mhz=1089, max_clock_mhz=1980), QueueDevice.info) == ["throttled"]
    assert timing_flags(
        series, Conditions(clock_mhz=1980, max_clock_mhz=1980, other_processes=1), QueueDevice.info
    ) == ["shared"]
    assert timing_flags(Samples([1.0, 1.5] * 5), Conditions(), QueueDevice.info) == ["noisy"]


def test_sampling_stops_on_precision_or_time_but_not_before_the_least():
    rule, steady, noisy = Stopping(6, 100, seconds=1, precision=0.01), [1.0] * 6, [1.0, 2.0] * 10
    assert rule.is_done(steady, 0) and not rule.is_done(steady[:5], 9)
    assert not rule.is_done(noisy, 0.5) and rule.is_done(noisy, 1.0) and rule.is_done(noisy * 5, 0)


@pytest.mark.parametrize("count", [6, 20, 100])
def test_the_medians_interval_has_about_its_stated_coverage(count):
    rng = random.Random(0)
    draws = [sorted(rng.gauss(1, 0.05) for _ in range(count)) for _ in range(1000)]
    covered = sum(abs(Samples(d).median_ms - 1) <= median_uncertainty(d) * Samples(d).median_ms for d in draws)
    assert 930 <= covered < 1000


def test_energy_is_counted_between_updates_of_a_coarse_counter():
    launches = [0]

    def launch():
        launches[0] += 1

    assert joules_per_launch(launch, lambda: None, lambda: launches[0] // 5000 * 5000 * 0.25, 0.3) == pytest.approx(
        0.25, rel=0.05
    )
    assert joules_per_launch(launch, lambda: None, lambda: None) is None
    assert joules_per_launch(launch, lambda: None, lambda: 7.0, 0.01) is None
