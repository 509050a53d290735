"""Writes the health probes' patterns, and checks patterns and products where they lie."""

from pathlib import Path
from typing import Any

import numpy as np

from gpubench.backends.probe import PERIODS, corruption
from gpubench.devices import Device

_THREADS, _BLOCKS_A_UNIT = 256, 16


class Inspector:
    """Writes and checks data on the GPU, and keeps one count of wrong elements over its whole life."""

    def __init__(self, device: Device) -> None:
        import cupy

        self._device, self._faults = device, device.allocate(16)
        self._module = cupy.RawModule(code=Path(__file__).with_name("probes.cu").read_text())
        device.upload(self._faults, np.array([0, 2**64 - 1], np.uint64).view(np.uint8))

    def _launch(self, name: str, blocks: int, *arguments: Any) -> None:
        self._module.get_function(name)((blocks,), (_THREADS,), arguments, stream=self._device.stream)

    def _over(self, name: str, memory: Any, first_byte: int, key: int, *more: Any) -> None:
        place = np.uint64(memory.size // 16), np.uint64(first_byte // 4), np.uint32(key)
        self._launch(name, _BLOCKS_A_UNIT * self._device.info.units, memory, *place, *more)

    def write(self, memory: Any, key: int = 0, first_byte: int = 0) -> None:
        self._over("write_pattern", memory, first_byte, key)

    def check(self, memory: Any, key: int = 0, first_byte: int = 0) -> None:
        self._over("check_pattern", memory, first_byte, key, self._faults)

    def check_products(self, results: Any, table: Any, side: int, itemsize: int) -> None:
        sizes = map(np.uint32, (side, *PERIODS))
        self._launch(f"check_{itemsize}", results.size // (side * itemsize), results, table, *sizes, self._faults)

    def faults(self) -> tuple[int, int]:
        """How many, and the least of their places."""
        count, first = self._device.download(self._faults).view(np.uint64).tolist()
        return count, first

    def pattern_fault(self, what: str) -> str | None:
        count, first = self.faults()
        return corruption(count, f"the words {what}", f"at byte {4 * first:,}")
