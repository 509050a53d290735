"""Names what may have spoiled a measurement. A flag drops no sample: the case is kept, and labelled."""

from gpubench.devices import DeviceInfo
from gpubench.devices.conditions import Conditions
from gpubench.measure.timing import Samples
from gpubench.samples import is_noisy

_SLOW_CLOCK = 0.65
_BUSY_SHARE = 0.15


def timing_flags(series: Samples, conditions: Conditions, device: DeviceInfo) -> list[str]:
    samples, clock, top_clock = len(series.samples_ms), conditions.clock_mhz, conditions.max_clock_mhz
    raised = {
        "noisy": is_noisy(series.samples_ms, device.kind),
        "throttled": conditions.throttle_reasons or (clock and top_clock and clock < _SLOW_CLOCK * top_clock),
        "shared": conditions.other_processes or (conditions.other_cores or 0) > _BUSY_SHARE * device.units,
        "host_bound": 2 * series.late > samples,
        "other_stream": 2 * series.escaped > samples,
    }
    return [flag for flag, is_raised in raised.items() if is_raised]
