from types import SimpleNamespace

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
