"""In a rank's worker: its share of a collective."""

import time

from gpubench.backends.distributed.kernels import CollectiveKernel
from gpubench.backends.kernel import Declined
from gpubench.devices import Device
from gpubench.measure.timing import read_once
from gpubench.units import size_text
from gpubench.worker.replies import RankSample, RankWatch


class Rank:
    def __init__(self, device: Device, kernel: CollectiveKernel, number: int, meeting: str) -> None:
        self._device, self._number = device, number
        kernel.join(device, number, meeting)

    def load(self, kernel: CollectiveKernel) -> None:
        device = self._device
        vars(self).pop("_exchange", None)  # so that two cases' tensors are never held at once
        kernel.release()
        if not device.shares_host_memory and (needed := kernel.rank_bytes) > (free := device.free_bytes()):
            raise Declined(f"needs {size_text(needed)} on {device.info.label}, but {size_text(free)} is free")
        self._exchange, self._monitor = kernel.exchange(device, self._number), device.monitor()

    def sample(self, delay_ms: float, flush: bool) -> RankSample:
        exchange = self._exchange
        exchange.prepare()
        reading = read_once(self._device, exchange.launch, delay_ms, flush, exchange.align)
        self._monitor.poll()
        exchange.align()  # or the first rank to finish would check its output while another is still being timed
        return RankSample(reading, exchange.fault())

    def watch(self) -> RankWatch:
        return RankWatch(self._monitor.conditions(), time.process_time())
