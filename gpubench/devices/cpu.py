"""The host's processor as a device: no queue, no flush, and the monotonic clock."""

import os
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xxhash

from gpubench.devices.conditions import Conditions
from gpubench.devices.device import DeviceInfo, Scorer
from gpubench.devices.memory import free_host_bytes
from gpubench.errors import InputError
from gpubench.threads import core_count, spans, thread_map

_ALIGNMENT = 4096
_USUAL_CACHE_BYTES = 64 << 20  # where the system does not say
_PART_BYTES = 1 << 24  # that a thread fills or digests at once


@cache
def simd() -> tuple[str, int, int]:
    """The host's vector instruction set, the floats in one of its vectors, and its number of vector registers."""
    import llvmlite.binding as llvm

    if platform.machine().lower() in ("aarch64", "arm64"):
        name, lanes, registers = "neon", 4, 32
    else:
        features = llvm.get_host_cpu_features()
        known = (("avx512f", 16, 32), ("avx2", 8, 16), ("avx", 8, 16))
        name, lanes, registers = next((kind for kind in known if features.get(kind[0])), ("sse", 4, 16))
    chosen = os.environ.get("GPUBENCH_SIMD_LANES") or str(lanes)
    if chosen not in ("4", "8", "16"):
        raise InputError(f"GPUBENCH_SIMD_LANES must be 4, 8 or 16, got '{chosen}'")
    return (name if int(chosen) == lanes else f"{name} as {chosen} lanes"), int(chosen), registers


def _model_name() -> str:
    try:
        if platform.system() == "Darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    except (OSError, subprocess.SubprocessError):
        pass
    return platform.processor() or platform.machine()


@cache
def last_level_cache_bytes() -> int:
    """The host's second and third levels of cache, over all its cores."""
    caches = {}
    for folder in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index[23]"):
        with suppress(OSError, ValueError):
            cores, kilobytes = ((folder / name).read_text().strip() for name in ("shared_cpu_list", "size"))
            caches[folder.name, cores] = 1024 * int(kilobytes.removesuffix("K"))
    return sum(caches.values()) or _USUAL_CACHE_BYTES


def describe() -> DeviceInfo:
    requested = os.environ.get("NUMBA_NUM_THREADS", "")
    threads = int(requested) if requested.isdigit() and int(requested) else core_count()
    memory = psutil.virtual_memory().total
    return DeviceInfo(kind="cpu", name=_model_name(), memory_bytes=memory, units=threads, architecture=simd()[0])


class CpuMonitor:
    _SHORTEST_S = 0.25  # the system counts time in hundredths of a second

    def __init__(self) -> None:
        self._began, self._others_s = time.monotonic(), self._others()

    @staticmethod
    def _others() -> float:
        """Seconds of this process's cores that went to anything else, a hypervisor's other guests included."""
        cores = psutil.cpu_times(percpu=True)
        ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        kinds = ("user", "nice", "system", "steal")
        busy = sum(getattr(core, kind, 0.0) for number, core in enumerate(cores) if number in ours for kind in kinds)
        return busy - time.process_time()

    def poll(self) -> None:
        """The system keeps the totals."""

    def conditions(self) -> Conditions:
        window_s = time.monotonic() - self._began
        others = round(max(self._others() - self._others_s, 0) / window_s, 2) if window_s >= self._SHORTEST_S else None
        return Conditions(load_average=round(psutil.getloadavg()[0], 2), other_cores=others)

    def present(self) -> tuple[None, None, None]:
        return None, None, None

    def card_state(self) -> None:
        return None

    def energy_j(self) -> float | None:
        try:
            packages = list(Path("/sys/class/powercap").glob("intel-rapl:[0-9]/energy_uj"))
            return sum(int(package.read_text()) for package in packages) / 1e6 if packages else None
        except (OSError, ValueError):
            return None


class CpuDevice:
    stream: Any = None
    shares_host_memory = True
    scorer: Scorer | None = None

    def __init__(self) -> None:
        self.info = describe()
        self._started_ns = self._stopped_ns = 0

    def monitor(self) -> CpuMonitor:
        return CpuMonitor()

    def named_range(self, name: str) -> nullcontext[None]:
        return nullcontext()

    def free_bytes(self) -> int:
        return free_host_bytes()

    def allocate(self, size_bytes: int) -> np.ndarray:
        block = np.empty(size_bytes + _ALIGNMENT, np.uint8)
        skip = -block.ctypes.data % _ALIGNMENT
        return block[skip : skip + size_bytes]

    def upload(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def filling(self, target: np.ndarray) -> nullcontext[np.ndarray]:
        return nullcontext(target)

    def digest(self, source: np.ndarray) -> str:
        parts = thread_map(lambda span: xxhash.xxh3_128_digest(source[span].data), spans(source.size, _PART_BYTES))
        return xxhash.xxh3_128_hexdigest(b"".join(parts))

    def download(self, source: np.ndarray) -> np.ndarray:
        return source

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        target[...] = source

    def fill(self, target: np.ndarray, byte: int) -> None:
        thread_map(lambda span: target[span].fill(byte), spans(target.size, _PART_BYTES))

    def synchronize(self) -> None:
        """A launch has finished when it returns."""

    def capture(self, launch: Callable[[Any], object]) -> None:
        return None

    def flush(self) -> None:
        """CPU results are taken with whatever the caches hold."""

    def nothing(self, stream: None) -> None:
        """What is timed is the call and the clock."""

    def delay(self, milliseconds: float) -> None:
        """There is no queue to get ahead of."""

    def start(self) -> None:
        self._started_ns = time.perf_counter_ns()

    def stop(self) -> None:
        self._stopped_ns = time.perf_counter_ns()

    def host_was_late(self) -> bool:
        return False

    def elapsed_ms(self) -> float:
        return (self._stopped_ns - self._started_ns) / 1e6
