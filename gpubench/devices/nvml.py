"""Readings from NVIDIA's management library. Any of them can be unavailable, and is then None."""

import ctypes
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from gpubench.devices.conditions import CardState, Conditions

Reading = TypeVar("Reading")

_CLOCK_SM, _CLOCK_MEMORY = 1, 2
_CORRECTED, _UNCORRECTED = 0, 1
_VOLATILE, _AGGREGATE = 0, 1
_POLL_S = 0.05
# A change of clock sets a throttle bit for a moment. A reason counts if this share of the polls, and two, saw it.
_LASTING = 0.05
_PCI_BUS = Path("/sys/bus/pci/devices")
_WIDEST_SLOT = 16
# Idling and clocks that an administrator set are left out: they are no sign of a disturbed measurement.
_THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


@cache
def _library() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _read(query: Callable[[Any], Reading]) -> Reading | None:
    nvml = _library()
    if nvml is None:
        return None
    try:
        return query(nvml)
    except (nvml.NVMLError, AttributeError):  # the driver lacks the query, or an older nvidia-ml-py does
        return None


def _any(*flags: object) -> bool | None:
    return None if all(flag is None for flag in flags) else any(flags)


def driver_version() -> str | None:
    return _read(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))


class GpuMonitor:
    """Finds the card by UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        def parent_of_instance(nvml: Any) -> Any:
            instance = nvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
            return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)

        board = _read(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(uuid))
        self._handle = board or _read(parent_of_instance)
        # Under MIG the board's clocks are the instance's, but its processes and energy are every instance's.
        self._is_instance = not board or bool((self._get("MigMode") or [0])[0])
        self._seen: dict[str, list[float]] = {"clock": [], "memory": [], "power": [], "temperature": []}
        self._reasons: list[int] = []
        self._next_poll = 0.0

    def _get(self, what: str, *arguments: int) -> Any:
        if not self._handle:
            return None
        return _read(lambda nvml: getattr(nvml, f"nvmlDeviceGet{what}")(self._handle, *arguments))

    def poll(self) -> None:
        if time.monotonic() < self._next_poll:
            return
        readings = {
            "clock": self._get("ClockInfo", _CLOCK_SM),
            "memory": self._get("ClockInfo", _CLOCK_MEMORY),
            "power": self._get("PowerUsage"),
            "temperature": self._get("Temperature", 0),
        }
        for name, value in readings.items():
            if value is not None:
                self._seen[name].append(value)
        self._reasons.append(self._get("CurrentClocksEventReasons") or self._get("CurrentClocksThrottleReasons") or 0)
        self._next_poll = time.monotonic() + _POLL_S

    def _lasted(self, bit: int) -> bool:
        polls, seen = len(self._reasons), sum(bool(reasons & bit) for reasons in self._reasons)
        return seen >= (1 if polls == 1 else max(2, _LASTING * polls))

    def conditions(self) -> Conditions:
        processes = None if self._is_instance else self._get("ComputeRunningProcesses")
        limit_mw = self._get("EnforcedPowerLimit")
        return Conditions(
            clock_mhz=min(self._seen["clock"], default=None),
            max_clock_mhz=self._get("MaxClockInfo", _CLOCK_SM),
            memory_clock_mhz=min(self._seen["memory"], default=None),
            power_w=max((milliwatts / 1e3 for milliwatts in self._seen["power"]), default=None),
            power_limit_w=limit_mw and limit_mw / 1e3,
            temperature_c=max(self._seen["temperature"], default=None),
            throttle_reasons=tuple(name for bit, name in _THROTTLES.items() if self._lasted(bit)),
            polls=len(self._reasons),
            # Counted rather than matched by number, since a container sees other process numbers than NVML does.
            other_processes=None if processes is None else max(len(processes) - 1, 0),
        )

    def present(self) -> tuple[float | None, float | None, float | None]:
        milliwatts = self._get("PowerUsage")
        return self._get("ClockInfo", _CLOCK_SM), milliwatts and milliwatts / 1e3, self._get("Temperature", 0)

    def _slot_lanes(self) -> int | None:
        """The width of the port above the card. A virtual machine has no such port, or one of an impossible width."""
        if not (pci := self._get("PciInfo")):
            return None
        card = _PCI_BUS / f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        try:
            lanes = int((card.resolve().parent / "max_link_width").read_text())
        except (OSError, ValueError):
            return None
        return lanes if (self._get("CurrPcieLinkWidth") or 1) <= lanes <= _WIDEST_SLOT else None

    def _has_worn_caches(self, nvml: Any) -> bool:
        status = nvml.c_nvmlEccSramErrorStatus_v1_t()
        nvml.nvmlDeviceGetSramEccErrorStatus(self._handle, ctypes.byref(status))
        return bool(status.bThresholdExceeded)

    def card_state(self) -> CardState:
        retired = [self._get("RetiredPages", cause) for cause in (_CORRECTED, _UNCORRECTED)]
        corrected_rows, other_rows, pending, failed = self._get("RemappedRows") or [None] * 4
        limit_mw, bus_bits = self._get("PowerManagementDefaultLimit"), self._get("MemoryBusWidth")
        memory_mhz = None if self._is_instance else self._get("MaxClockInfo", _CLOCK_MEMORY)
        return CardState(
            link_width=self._get("CurrPcieLinkWidth"),
            link_generation=self._get("CurrPcieLinkGeneration"),
            max_link_width=self._get("MaxPcieLinkWidth"),
            max_link_generation=self._get("MaxPcieLinkGeneration"),
            slot_link_width=self._slot_lanes(),
            corrected_errors=self._get("TotalEccErrors", _CORRECTED, _VOLATILE),
            uncorrected_errors=self._get("TotalEccErrors", _UNCORRECTED, _VOLATILE),
            lifetime_corrected_errors=self._get("TotalEccErrors", _CORRECTED, _AGGREGATE),
            lifetime_uncorrected_errors=self._get("TotalEccErrors", _UNCORRECTED, _AGGREGATE),
            retired_pages=None if None in retired else sum(map(len, retired)),
            retirement_pending=_any(self._get("RetiredPagesPendingStatus")),
            remapped_rows=None if corrected_rows is None else corrected_rows + other_rows,
            remapping_pending=_any(pending),
            remapping_failed=_any(failed),
            repair_pending=_any(*self._get("RepairStatus") or ()),
            unrepairable=_any(self._get("UnrepairableMemoryFlag_v1"), self._handle and _read(self._has_worn_caches)),
            default_power_limit_w=limit_mw and limit_mw / 1e3,
            # Data moves on both edges of the clock.
            memory_gb_s=2 * memory_mhz * bus_bits / 8e3 if memory_mhz and bus_bits else None,
            is_partitioned=self._is_instance and self._handle is not None,
        )

    def energy_j(self) -> float | None:
        millijoules = None if self._is_instance else self._get("TotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1e3
