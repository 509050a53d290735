"""Measures what a device can reach at best, for the roofline, and the least time that it can report."""

import time
from collections.abc import Iterable
from importlib import import_module

from gpubench.backends import Launch
from gpubench.backends.registry import ceilings_package
from gpubench.devices import Device
from gpubench.measure.stopping import Stopping
from gpubench.measure.timing import Timer, measure

_LONG_ENOUGH_MS = {"cuda": 2.0, "cpu": 20.0}
_PATIENCE_S = 0.1
_FLOOR = Stopping(10, 50, seconds=0.1, precision=0.01)


def _best_ms(device: Device, launch: Launch, stopping: Stopping) -> float:
    launch(device.stream)
    device.synchronize()
    return min(measure([Timer(device, launch, flush=False)], stopping)[0].samples_ms)


def measure_ceilings(device: Device, names: Iterable[str]) -> dict[str, float]:
    """GB/s for "copy", and GFLOP/s for a dtype. One that cannot be measured on this device is left out."""
    probes = import_module(f"{ceilings_package(device.info.kind)}.ceilings")
    found = {}
    for name in names:
        turns = 16
        probe = probes.copy_probe(device) if name == "copy" else probes.arithmetic_probe(device, name, turns)
        while probe and name != "copy":
            began = time.perf_counter()
            long_enough = _best_ms(device, probe[0], Stopping(1, 1)) >= _LONG_ENOUGH_MS[device.info.kind]
            if long_enough or time.perf_counter() - began > 4 * _PATIENCE_S:
                break
            turns *= 4
            probe = probes.arithmetic_probe(device, name, turns)
        if probe:
            found[name] = probe[1] / _best_ms(device, probe[0], Stopping(2, 100, 0.5, precision=-1)) / 1e6
    return found


def measure_floors(device: Device, flush: bool) -> dict[str, float]:
    """The median milliseconds of an empty launch, by timing method."""
    device.nothing(device.stream)
    timers = [Timer(device, Launch(device.nothing, capturable=capturable), flush) for capturable in (True, False)]
    return {timer.method: series.median_ms for timer, series in zip(timers, measure(timers, _FLOOR), strict=True)}
