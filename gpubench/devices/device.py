"""What the rest of gpubench needs from a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

import numpy as np
from msgspec import Struct

from gpubench.devices.conditions import Monitor

Replay = Callable[[], object]
# From an output, its float64 reference and float32 magnitudes as bytes, and its dtype's roundoff and underflow: the
# largest error over magnitude, and the sum of the squares of them all.
Scorer = Callable[[Any, Any, Any, float, float], tuple[float, float]]


class DeviceInfo(Struct, frozen=True, kw_only=True):
    kind: Literal["cpu", "cuda", "unknown"]  # unknown only in an imported result
    name: str
    uuid: str | None = None
    index: int = 0
    memory_bytes: int = 0
    units: int = 1  # multiprocessors, or threads on a CPU
    architecture: str = ""  # sm_90, or avx2
    driver: str | None = None
    l2_bytes: int = 0
    shared_bytes_per_block: int = 0
    shared_bytes_per_unit: int = 0
    threads_per_unit: int = 0

    @property
    def label(self) -> str:
        """What --device takes."""
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def sm(self) -> int:
        return int(self.architecture.removeprefix("sm_"))


class Device(Protocol):
    """Everything is ordered on one stream. Only `download`, `synchronize` and `elapsed_ms` wait for it."""

    info: DeviceInfo
    stream: Any  # what a launch receives: a cupy.cuda.Stream, or None
    shares_host_memory: bool  # as a CPU and an integrated GPU do
    scorer: Scorer | None  # for a device whose memory the host cannot read in place

    def monitor(self) -> Monitor: ...

    def named_range(self, name: str) -> AbstractContextManager[object]:
        """Marks work for a profiler."""

    def free_bytes(self) -> int: ...

    def allocate(self, size_bytes: int) -> Any:
        """A uint8 array on the device, aligned for any vector."""

    def upload(self, target: Any, source: np.ndarray) -> None: ...

    def filling(self, target: Any) -> AbstractContextManager[np.ndarray]:
        """Host bytes that become the target's when the context ends. On a CPU they are the target's own."""

    def digest(self, source: Any) -> str:
        """128 bits that change when any of these bytes does."""

    def download(self, source: Any) -> np.ndarray:
        """The contents of a device array, valid until the device next writes to it."""

    def copy(self, target: Any, source: Any) -> None: ...

    def fill(self, target: Any, byte: int) -> None: ...

    def synchronize(self) -> None:
        """Waits for every stream of the device."""

    def capture(self, launch: Callable[[Any], object]) -> Replay | None:
        """The launch as a graph, or None if it cannot be recorded as one."""

    def flush(self) -> None:
        """Evicts the L2 cache, and leaves no line in it that has yet to be written back."""

    def nothing(self, stream: Any) -> None:
        """An empty launch."""

    def delay(self, milliseconds: float) -> None:
        """Keeps the stream busy, so that the host can queue what follows."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def host_was_late(self) -> bool:
        """Asked right after `stop`: whether the clock started before all of the work was queued."""

    def elapsed_ms(self) -> float: ...
