"""The host's time and memory for checking a suite on a GPU, with empty caches. It needs no GPU.

Each case goes through a real audit: every set of inputs is made and laid out, and its reference computed and compared
or sent off. Only the device is a stand-in. It holds nothing, takes no time, and gives the right answer when it is read.
"""

import argparse
import itertools
import mmap
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.kernel import Origin
from gpubench.backends.layouts import BATCH_LAST, PYTORCH, Layout
from gpubench.devices import DeviceInfo
from gpubench.devices.cpu import CpuDevice
from gpubench.devices.memory import keep_freed_memory
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.layout import laid_out
from gpubench.measure.reference import Reference
from gpubench.ops import Dense
from gpubench.suite import Selection, expand, load_suite
from gpubench.threads import core_count
from gpubench.worker.workbench import shelf_for

TARGETS = {"llama3-8b-prefill": (70, 6), "llama3-8b-decode": (15, 4)}  # seconds and GB, in bfloat16 on two cores


class AbsentGpu(CpuDevice):
    """Its arrays are addresses that are never touched. It notes what each would hold."""

    shares_host_memory = False

    def __init__(self) -> None:
        self.info = DeviceInfo(kind="cuda", name="absent")
        self.scorer = lambda *arguments: (0.0, 0.0)
        self._contents: dict[int, tuple[str, Callable[[], np.ndarray] | None]] = {}
        self._writes = itertools.count()

    def note(self, target: np.ndarray, digest: str = "", read: Callable[[], np.ndarray] | None = None) -> None:
        self._contents[target.ctypes.data] = digest or str(next(self._writes)), read

    def free_bytes(self) -> int:
        return 80 * 10**9

    def allocate(self, size_bytes: int) -> np.ndarray:
        return np.frombuffer(mmap.mmap(-1, size_bytes, prot=mmap.PROT_READ), np.uint8)

    def filling(self, target: np.ndarray) -> Any:
        self.note(target)
        return nullcontext(np.empty(target.size, np.uint8))

    def fill(self, target: np.ndarray, byte: int) -> None:
        self.note(target, read=lambda: np.full(target.size, byte, np.uint8))

    def digest(self, source: np.ndarray) -> str:
        return self._contents[source.ctypes.data][0]

    def download(self, source: np.ndarray) -> np.ndarray:
        _, read = self._contents[source.ctypes.data]
        assert read is not None
        return read().reshape(-1).view(np.uint8)


class Oracle(Kernel):
    """Its outputs are the reference's, in the layout that the GPU kernels mostly have."""

    origin = Origin.OWN
    bench: Bench
    gpu: AbsentGpu

    @property
    def buffer_layout(self) -> Layout:
        return BATCH_LAST if isinstance(self.case.op, Dense) or not self.case.op.sequences else PYTORCH

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        def answer(name: str) -> np.ndarray:
            assert self.bench.loaded is not None
            expected = self.bench.reference.data(self.bench.loaded).expected[name]
            return laid_out(self.outputs[name], expected, self.buffer_layout, buffers[name].dtype)

        def run(stream: None) -> None:
            for name in self.outputs:
                self.gpu.note(buffers[name], repr(self.bench.loaded), lambda name=name: answer(name))  # type: ignore[misc]

        return Launch(run)


def measured(suite: str, dtype: str) -> tuple[float, float]:
    """Seconds and GB, for a process that has done nothing else."""
    keep_freed_memory()
    gpu, shelf, total_s = AbsentGpu(), shelf_for("cuda"), 0.0
    entries = expand(load_suite(suite), Selection(dtypes=[dtype]))
    for case, entry in {entry.case: entry for entry in entries}.items():
        began, kernel = time.perf_counter(), Oracle(case, gpu.info)
        kernel.gpu, kernel.bench = gpu, Bench(gpu, kernel, Reference(case, shelf=shelf))
        checked = verify(kernel.bench, {})
        assert checked.verdict.failure is None and checked.hard_data, checked
        del kernel.bench
        seconds, estimate_gb = time.perf_counter() - began, host_bytes(case) / 1e9
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        total_s += seconds
        print(
            f"  {entry.layer} {case.pass_}: {seconds:.1f} s; estimated at {estimate_gb:.1f} GB; "
            f"the peak so far is {peak_gb:.1f} GB",
            flush=True,
        )
    return total_s, peak_gb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(TARGETS))
    parser.add_argument("--dtype", default="bfloat16")
    arguments, is_met = parser.parse_args(), True
    for suite in arguments.suites:
        with (
            tempfile.TemporaryDirectory() as os.environ["GPUBENCH_CACHE_DIR"],
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            seconds, gigabytes = process.submit(measured, suite, arguments.dtype).result()
        line = f"{suite} in {arguments.dtype} on {core_count()} cores: {seconds:.1f} s and {gigabytes:.1f} GB"
        if suite in TARGETS and arguments.dtype == "bfloat16":
            most_s, most_gb = TARGETS[suite]
            line += f" (targets {most_s} s and {most_gb} GB)"
            is_met &= seconds <= most_s and gigabytes <= most_gb
        print(line, flush=True)
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
