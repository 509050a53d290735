"""A CUDA device through CuPy: one stream, events on it, graphs and the L2 flush."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# CuPy's cache on disk fails a compile when the disk is full, and misses an edit to a header that a kernel includes.
if "CUPY_CACHE_DIR" not in os.environ:
    os.environ.setdefault("CUPY_CACHE_IN_MEMORY", "1")

import cupy
import numpy as np
from cuda.core import Device as CoreDevice

from gpubench.devices.device import DeviceInfo, Replay, Scorer
from gpubench.devices.memory import free_host_bytes
from gpubench.devices.nvml import GpuMonitor, driver_version
from gpubench.devices.toolchain import load_compilers
from gpubench.errors import MachineError
from gpubench.units import range_name

load_compilers()

_runtime = cupy.cuda.runtime
_THREADS = 256  # as in inspection.cu
_BLOCKS_A_UNIT = 8
_FORMATS = ("float32", "float16", "bfloat16")
_DEVICES_UNAVAILABLE = 46  # cudaErrorDevicesUnavailable
_BUSY = (
    "is in exclusive-process mode and another process holds it, or its compute mode prohibits every process. "
    "Stop the other process (nvidia-smi lists it), or have an administrator run nvidia-smi -c DEFAULT."
)


def _kernels(file: str, *names: str) -> list[Any]:
    module = cupy.RawModule(code=Path(__file__).with_name(file).read_text())
    return [module.get_function(name) for name in names]


def describe(index: int) -> DeviceInfo:
    properties = _runtime.getDeviceProperties(index)
    cuda_version = _runtime.driverGetVersion()
    supports = f"CUDA {cuda_version // 1000}.{cuda_version % 1000 // 10}"
    release = driver_version()
    return DeviceInfo(
        kind="cuda",
        name=properties["name"].decode(),
        uuid=f"GPU-{CoreDevice(index).uuid}",  # CuPy's own ends at the first zero byte
        index=index,
        memory_bytes=properties["totalGlobalMem"],
        units=properties["multiProcessorCount"],
        architecture=f"sm_{properties['major']}{properties['minor']}",
        driver=f"{release} ({supports})" if release else supports,
        l2_bytes=properties["l2CacheSize"],
        shared_bytes_per_block=properties["sharedMemPerBlockOptin"],
        shared_bytes_per_unit=properties["sharedMemPerMultiprocessor"],
        threads_per_unit=properties["maxThreadsPerMultiProcessor"],
    )


class CudaDevice:
    def __init__(self, index: int) -> None:
        self._device = cupy.cuda.Device(index)
        try:
            self._device.use()
            self._device.synchronize()
        except _runtime.CUDARuntimeError as error:
            if error.status == _DEVICES_UNAVAILABLE:
                raise MachineError(f"cuda:{index} {_BUSY}") from None
            raise
        # Without the pool, freed memory is free again and an overrun leaves its allocation, where tools can see it.
        cupy.cuda.set_allocator(None)
        self.info = describe(index)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()
        self._start, self._stop = cupy.cuda.Event(), cupy.cuda.Event()
        self.shares_host_memory = bool(self._device.attributes["Integrated"])
        self.scorer: Scorer | None = self._score
        self._eviction, self._zeros = self.allocate(2 * self.info.l2_bytes), self.allocate(2 * self.info.l2_bytes)
        self.fill(self._zeros, 0)
        self._spin, self._sweep, self._nothing = _kernels("timing.cu", "delay", "sweep", "nothing")
        self._digest_kernel, self._score_kernel = _kernels("inspection.cu", "digest", "score")
        self._pairs = self.allocate(16 * _BLOCKS_A_UNIT * self.info.units)
        self._cycles_per_ms = self._device.attributes["ClockRate"]
        self.delay(0)
        self.synchronize()

    def monitor(self) -> GpuMonitor:
        return GpuMonitor(self.info.uuid or "")

    @contextmanager
    def named_range(self, name: str) -> Iterator[None]:
        cupy.cuda.nvtx.RangePush(range_name(name))
        try:
            yield
        finally:
            cupy.cuda.nvtx.RangePop()

    def free_bytes(self) -> int:
        # With unified memory the driver counts the host's page cache as used, though it is given up on demand.
        return free_host_bytes() if self.shares_host_memory else int(self._device.mem_info[0])

    def allocate(self, size_bytes: int) -> Any:
        return cupy.empty(size_bytes, np.uint8)

    def upload(self, target: Any, source: np.ndarray) -> None:
        target.set(source, self.stream)
        self.stream.synchronize()

    @contextmanager
    def filling(self, target: Any) -> Iterator[np.ndarray]:
        staged = np.empty(target.size, np.uint8)
        yield staged
        self.upload(target, staged)

    def _blocks(self, elements: int) -> int:
        return max(1, min(-(-elements // (16 * _THREADS)), _BLOCKS_A_UNIT * self.info.units))

    def _reduce(self, kernel: Any, elements: int, arguments: tuple[Any, ...], dtype: type) -> np.ndarray:
        """Each block's pair of numbers."""
        blocks = self._blocks(elements)
        kernel((blocks,), (_THREADS,), (*arguments, self._pairs), stream=self.stream)
        return self.download(self._pairs[: 16 * blocks]).view(dtype).reshape(blocks, 2)

    def digest(self, source: Any) -> str:
        sums = self._reduce(self._digest_kernel, source.size // 8, (source, np.uint64(source.size)), np.uint64)
        return str(sums.sum(0, dtype=np.uint64).tobytes().hex())

    def _score(
        self, got: Any, expected: Any, magnitudes: Any, roundoff: float, underflow: float
    ) -> tuple[float, float]:
        output = np.uint64(got.data.ptr), np.int32(_FORMATS.index(got.dtype.name))
        arguments = *output, expected, magnitudes, np.uint64(got.size), np.float64(roundoff), np.float64(underflow)
        worst, squares = self._reduce(self._score_kernel, got.size, arguments, np.float64).T
        return float(worst.max()), float(squares.sum())

    def download(self, source: Any) -> np.ndarray:
        return np.asarray(source.get(self.stream, blocking=True))

    def copy(self, target: Any, source: Any) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self.stream)

    def fill(self, target: Any, byte: int) -> None:
        target.data.memset_async(byte, target.nbytes, self.stream)

    def synchronize(self) -> None:
        self._device.synchronize()

    def capture(self, launch: Callable[[Any], object]) -> Replay | None:
        self.stream.begin_capture()
        try:
            launch(self.stream)
            graph = self.stream.end_capture()
        except Exception:  # libraries refuse a capture with errors of every type
            with suppress(_runtime.CUDARuntimeError):
                self.stream.end_capture()
            return None
        graph.upload(self.stream)
        return lambda: graph.launch(self.stream)

    def flush(self) -> None:
        # The write evicts whatever the cache's policy favours, but the timed kernel would pay for writing it back.
        self.fill(self._eviction, 0)
        vectors = self._zeros.size // 16
        self._sweep((self._blocks(vectors),), (_THREADS,), (self._zeros, np.uint32(vectors)), stream=self.stream)

    def nothing(self, stream: Any) -> None:
        self._nothing((1,), (1,), (), stream=stream)

    def delay(self, milliseconds: float) -> None:
        self._spin((1,), (1,), (np.int64(milliseconds * self._cycles_per_ms),), stream=self.stream)

    def start(self) -> None:
        self._start.record(self.stream)

    def stop(self) -> None:
        self._stop.record(self.stream)

    def host_was_late(self) -> bool:
        return bool(self._start.done)

    def elapsed_ms(self) -> float:
        self._stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(self._start, self._stop))
