import ctypes
from types import SimpleNamespace

import pytest

from gpubench.devices import nvml


class Unsupported(Exception):
    pass


class TwoCards:
    NVMLError = Unsupported
    cards = {"GPU-a": SimpleNamespace(clock=1980, reasons=0x1), "GPU-b": SimpleNamespace(clock=1100, reasons=0x44)}

    def __getattr__(self, name):
        def refuse(*arguments):
            raise Unsupported

        return {
            "nvmlDeviceGetHandleByUUID": self.cards.__getitem__,
            "nvmlDeviceGetClockInfo": lambda card, which: card.clock,
            "nvmlDeviceGetCurrentClocksEventReasons": lambda card: card.reasons,
            "nvmlDeviceGetComputeRunningProcesses": lambda card: ["ours", "theirs"],
        }.get(name, refuse)


def test_the_card_is_found_by_uuid_and_missing_readings_are_none(monkeypatch):
    monkeypatch.setattr(nvml, "_library", TwoCards)
    monitors = [nvml.GpuMonitor(uuid) for uuid in ("GPU-a", "GPU-b")]
    for monitor in monitors:
        monitor.poll()
    idle, hot = (monitor.conditions() for monitor in monitors)
    assert (idle.clock_mhz, idle.throttle_reasons) == (1980, ())
    assert (hot.clock_mhz, hot.throttle_reasons, hot.other_processes) == (1100, ("power cap", "hardware thermal"), 1)
    assert hot.power_w is None and monitors[1].energy_j() is None


def test_under_mig_the_boards_processes_and_energy_are_not_taken_for_the_instances(monkeypatch):
    class Partitioned(TwoCards):
        def nvmlDeviceGetMigMode(self, card):
            return [1, 1]

        def nvmlDeviceGetTotalEnergyConsumption(self, card):
            return 5000

    monkeypatch.setattr(nvml, "_library", Partitioned)
    monitor = nvml.GpuMonitor("GPU-b")
    monitor.poll()
    assert (monitor.conditions().clock_mhz, monitor.conditions().other_processes, monitor.energy_j()) == (
        1100,
        None,
        None,
    )


@pytest.mark.parametrize(("seen", "polls", "lasted"), [(1, 4, False), (2, 4, True), (3, 400, False), (40, 400, True)])
def test_a_throttle_bit_counts_only_if_it_lasts(monkeypatch, seen, polls, lasted):
    bits = iter([0x8] * seen + [0x1] * (polls - seen))

    class Changing(TwoCards):
        def nvmlDeviceGetCurrentClocksEventReasons(self, card):
            return next(bits)

    monkeypatch.setattr(nvml, "_library", Changing)
    monkeypatch.setattr(nvml, "_POLL_S", 0)
    monitor = nvml.GpuMonitor("GPU-a")
    for _ in range(polls):
        monitor.poll()
    assert monitor.conditions().throttle_reasons == ("hardware slowdown",) * lasted
    assert monitor.conditions().polls == polls


class Worn(TwoCards):
    class c_nvmlEccSramErrorStatus_v1_t(ctypes.Structure):
        _fields_ = [("bThresholdExceeded", ctypes.c_uint)]

    def nvmlDeviceGetSramEccErrorStatus(self, card, status):
        status._obj.bThresholdExceeded = 1

    def nvmlDeviceGetTotalEccErrors(self, card, kind, counter):
        return [[0, 70], [0, 2]][kind][counter]

    def nvmlDeviceGetRetiredPages(self, card, cause):
        return [[0x1000], [0x2000, 0x3000]][cause]

    def nvmlDeviceGetRepairStatus(self, card):
        return [0, 1]

    def nvmlDeviceGetCurrPcieLinkWidth(self, card):
        return 8

    def nvmlDeviceGetPciInfo(self, card):
        return SimpleNamespace(domain=0, bus=0x3B, device=0)


def test_the_records_that_outlast_the_driver_are_read(monkeypatch):
    monkeypatch.setattr(nvml, "_library", Worn)
    card = nvml.GpuMonitor("GPU-a").card_state()
    assert (card.uncorrected_errors, card.lifetime_uncorrected_errors, card.lifetime_corrected_errors) == (0, 2, 70)
    assert (card.retired_pages, card.retirement_pending) == (3, None)
    assert card.repair_pending and card.unrepairable


@pytest.mark.parametrize(("port", "slot"), [(8, 8), (16, 16), (32, None), (1, None)])
def test_a_slots_width_is_its_ports_unless_that_is_virtual(monkeypatch, tmp_path, port, slot):
    (tmp_path / "port" / "card").mkdir(parents=True)
    (tmp_path / "port" / "max_link_width").write_text(f"{port}\n")
    (tmp_path / "0000:3b:00.0").symlink_to(tmp_path / "port" / "card")
    monkeypatch.setattr(nvml, "_library", Worn)
    monkeypatch.setattr(nvml, "_PCI_BUS", tmp_path)
    assert nvml.GpuMonitor("GPU-a").card_state().slot_link_width == slot
