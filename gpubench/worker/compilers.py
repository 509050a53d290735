"""A pool of worker processes that compile into the cache on disk, ahead of the trials that need the code."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from gpubench.devices.memory import free_host_bytes
from gpubench.errors import GpubenchError
from gpubench.worker.replies import PackedBuild
from gpubench.worker.requests import RunBuild
from gpubench.worker.supervisor import Supervisor, WorkerFailure

_MOST_PROCESSES = 16
_BYTES_A_PROCESS = 1_000_000_000  # a numba compiler peaks at about half of this


class Compilers(Protocol):
    def submit(self, builds: Iterable[PackedBuild]) -> None:
        """Queues those that were not submitted before."""

    def wait(self, builds: Iterable[PackedBuild], timeout_s: float | None = None) -> bool:
        """Whether all have ended. One that fails has ended too: the worker then meets its error, and reports it."""

    def stop(self) -> None:
        """Drops what is queued or under way, and leaves the cores idle. More can be submitted afterwards."""


class CompilerPool:
    """Processes start when there is work for them, so a run that finds everything in the cache starts none."""

    def __init__(self, processes: int, warn: Callable[[str], None]) -> None:
        self._size = max(1, min(processes, _MOST_PROCESSES, free_host_bytes() // _BYTES_A_PROCESS))
        self._warn = warn
        self._reset()

    def _reset(self) -> None:
        self._queue: queue.SimpleQueue[PackedBuild | None] = queue.SimpleQueue()
        self._ended: dict[str, threading.Event] = {}
        self._members: list[tuple[Supervisor, threading.Thread]] = []

    def submit(self, builds: Iterable[PackedBuild]) -> None:
        for build in builds:
            if build.key not in self._ended:
                self._ended[build.key] = threading.Event()
                self._queue.put(build)
                if len(self._members) < self._size:
                    compiler = Supervisor(warn=self._warn, in_background=True)
                    thread = threading.Thread(
                        target=self._serve, args=(compiler, self._queue, self._ended), daemon=True
                    )
                    self._members.append((compiler, thread))
                    thread.start()

    @staticmethod
    def _serve(
        compiler: Supervisor, builds: "queue.SimpleQueue[PackedBuild | None]", ended: dict[str, threading.Event]
    ) -> None:
        with compiler:
            for build in iter(builds.get, None):
                with suppress(WorkerFailure, GpubenchError, OSError):
                    compiler.ask(RunBuild(build))
                ended[build.key].set()

    def wait(self, builds: Iterable[PackedBuild], timeout_s: float | None = None) -> bool:
        return all(self._ended[build.key].wait(timeout_s) for build in builds if build.key in self._ended)

    def stop(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        for _ in self._members:
            self._queue.put(None)
        for compiler, thread in self._members:
            while thread.is_alive():  # it may be about to start its process
                compiler.kill()
                thread.join(0.05)
        self._reset()
