"""The measurements of `gpubench health` that apply to a CPU. Its product is NumPy's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpubench.backends import Launch
from gpubench.backends.cpu.ceilings import copy_launch
from gpubench.backends.probe import PATTERN_KEYS, ProbeKernel, Rig, corruption, periodic_product
from gpubench.devices import Device
from gpubench.ops.probes import MEGABYTE, MemoryCopy, PeakProduct
from gpubench.threads import spans, thread_map

# The host's memory is everything else's too, so the test takes half of what is free, and no more than this.
_MOST_TESTED_BYTES = 2048 * MEGABYTE
_HASHES = (np.arange(MEGABYTE // 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32)


class _Patterns:
    """Writes and checks memory a megabyte at a time, and counts the wrong words."""

    def __init__(self) -> None:
        self._wrong: list[tuple[int, int]] = []

    @staticmethod
    def _pattern(span: slice, key: int) -> np.ndarray:
        return _HASHES ^ np.uint32(key ^ span.start // MEGABYTE)

    def write(self, memory: np.ndarray, key: int = 0) -> None:
        thread_map(
            lambda span: np.copyto(memory[span].view(np.uint32), self._pattern(span, key)), spans(memory.size, MEGABYTE)
        )

    def check(self, memory: np.ndarray, key: int = 0) -> None:
        def check_part(span: slice) -> None:
            if len(wrong := np.flatnonzero(memory[span].view(np.uint32) != self._pattern(span, key))):
                self._wrong.append((span.start + 4 * int(wrong[0]), len(wrong)))

        thread_map(check_part, spans(memory.size, MEGABYTE))

    def fault(self) -> str | None:
        first = min(self._wrong, default=(0, 0))[0]
        return corruption(sum(count for _, count in self._wrong), "the words of its memory", f"at byte {first:,}")


class CopyProbe(ProbeKernel):
    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        assert isinstance(self.case.op, MemoryCopy)
        size, patterns = self.case.op.size_bytes, _Patterns()
        memory = device.allocate(2 * size)
        patterns.write(memory[:size])

        def fault() -> str | None:
            patterns.check(memory[size:])
            device.fill(memory[size:], 0)
            return patterns.fault()

        yield Rig(copy_launch(device, memory), fault)


class PatternProbe(ProbeKernel):
    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        assert isinstance(self.case.op, MemoryCopy)
        size, patterns = self.case.op.size_bytes, _Patterns()
        memory = device.allocate(max(size, min(device.free_bytes() // 2, _MOST_TESTED_BYTES) // MEGABYTE * MEGABYTE))
        for key in PATTERN_KEYS:
            patterns.write(memory, key)
            patterns.check(memory, key)

        def run(stream: Any) -> None:
            patterns.write(memory[:size])
            patterns.check(memory[:size])

        yield Rig(Launch(run), patterns.fault, {"tested_bytes": float(memory.size)})


class ProductProbe(ProbeKernel):
    dtypes = ("float32",)

    def unsupported(self) -> str | None:
        return None if self.case.dtype in self.dtypes else "a CPU is measured in float32 only"

    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        op = self.case.op
        assert isinstance(op, PeakProduct)
        (*periods, exact), side = periodic_product(op.size), op.size
        x, w = (np.resize(rows, (side, side)) for rows in periods)
        expected = exact[np.ix_(*(np.arange(side) % period for period in exact.shape))]
        results = device.allocate(4 * op.count * side**2).view(np.float32).reshape(-1, side, side)

        def fault() -> str | None:
            wrong = np.flatnonzero(results != expected)
            results.fill(np.nan)
            row, column = divmod(int(wrong[0]) % side**2, side) if len(wrong) else (0, 0)
            return corruption(len(wrong), "the products' results", f"in row {row}, column {column}")

        yield Rig(Launch(lambda stream: [np.matmul(x, w.T, out=y) for y in results]), fault)


KERNELS = {
    "memory_copy": CopyProbe,
    "memory_test": PatternProbe,
    **dict.fromkeys(("peak_product", "sustained_product"), ProductProbe),
}
