"""Measures what a device can reach at best, for the roofline, and the least time that it can report."""

import time
from collections.abc import Callable, Iterable
from importlib import import_module

from gpubench.backends import Launch
from gpubench.backends.registry import ceilings_packages
from gpubench.devices import Device
from gpubench.measure.stopping import NEVER, Stopping
from gpubench.measure.timing import Timer, measure

_LONG_ENOUGH_MS = {"cuda": 2.0, "cpu": 20.0}
_PATIENCE_S = 0.2
# A GPU's clock takes time to rise.
_BEST_OF = {"cuda": Stopping(2, 100, 0.5, NEVER), "cpu": Stopping(2, 100, 0.25, NEVER)}
_FLOOR = Stopping(10, 50, seconds=0.1, precision=0.01)


def _best_ms(device: Device, launch: Launch, stopping: Stopping) -> float:
    launch(device.stream)
    device.synchronize()
    return min(measure([Timer(device, launch, flush=False)], stopping)[0].samples_ms)


def _rate(device: Device, launch: Launch, amount: int) -> float:
    """In billions a second, of the bytes or FLOPs that one launch has."""
    return amount / _best_ms(device, launch, _BEST_OF[device.info.kind]) / 1e6


def _long_enough(
    device: Device, make: Callable[..., tuple[Launch, int] | None], dtype: str
) -> tuple[Launch, int] | None:
    """The probe with the fewest turns that can be timed well, or None if it has none for the dtype."""
    turns = 16
    while probe := make(device, dtype, turns):
        probe[0](device.stream)  # a library's first call loads it
        began = time.perf_counter()
        is_long = _best_ms(device, probe[0], Stopping(1, 1)) >= _LONG_ENOUGH_MS[device.info.kind]
        if is_long or time.perf_counter() - began > _PATIENCE_S:
            return probe
        turns *= 4
    return None


def measure_ceilings(device: Device, names: Iterable[str]) -> dict[str, float]:
    """GB/s for "copy", and for a dtype the GFLOP/s of its best probe. One that has none on this device is left out."""
    modules, found = [import_module(f"{package}.ceilings") for package in ceilings_packages(device.info.kind)], {}
    for name in names:
        arithmetic = (_long_enough(device, make, name) for module in modules for make in module.ARITHMETIC_PROBES)
        probes = [modules[0].copy_probe(device)] if name == "copy" else arithmetic
        if rates := [_rate(device, *probe) for probe in probes if probe]:
            found[name] = max(rates)
    return found


def measure_floors(device: Device, flush: bool) -> dict[str, float]:
    """The median milliseconds of an empty launch, by timing method."""
    device.nothing(device.stream)
    timers = [Timer(device, Launch(device.nothing, capturable=capturable), flush) for capturable in (True, False)]
    return {timer.method: series.median_ms for timer, series in zip(timers, measure(timers, _FLOOR), strict=True)}
