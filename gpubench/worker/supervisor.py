"""Starts the worker, gives each request a deadline, and replaces a worker that fails."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Literal, Protocol, Self, cast

import psutil

from gpubench.errors import MachineError
from gpubench.files import PACKAGE
from gpubench.threads import core_count
from gpubench.worker.replies import Answered, Failed, Hello, Message, Raised, ReferenceWork, Refused, Warned
from gpubench.worker.requests import DEFAULT_TIMEOUT_S, Open, Reply, Request

_LEEWAY = 10  # times what a request's launches are known to take


class WorkerFailure(Exception):
    def __init__(self, status: Literal["crashed", "timeout"], reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Worker(Protocol):
    """What the runner needs of a worker."""

    def hello(self) -> Hello: ...

    def ask(self, request: Request[Reply], patience_s: float | None = None) -> Reply:
        """Raises WorkerFailure if the worker dies, or is silent past the timeout or a shorter `patience_s`."""


def attempt(worker: Worker, request: Request[Reply]) -> Reply | Failed:
    """Asks, and gives the worker's death as a reply."""
    try:
        return worker.ask(request)
    except WorkerFailure as failure:
        return Failed(failure.status, failure.reason)


def _read_messages(stream: IO[bytes], messages: "queue.Queue[Message | None]") -> None:
    with stream, suppress(Exception):
        while True:
            messages.put(pickle.load(stream))
    messages.put(None)


def _read_log(stream: IO[bytes], log: deque[str]) -> None:
    with stream:
        for line in stream:
            log.append(line.decode(errors="replace").strip())
            if os.environ.get("GPUBENCH_DEBUG"):
                sys.stderr.write(line.decode(errors="replace"))


class Supervisor:
    """`opening` is what every new worker is sent first. A worker in the background yields its core to others."""

    def __init__(
        self,
        opening: Open | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        warn: Callable[[str], None] = lambda message: None,
        in_background: bool = False,
    ) -> None:
        self._opening, self._warn, self._in_background = opening, warn, in_background
        self._timeout_s, self._setup_timeout_s = timeout_s, max(timeout_s, DEFAULT_TIMEOUT_S)
        self._process: subprocess.Popen[bytes] | None = None
        self._hello: Hello | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def hello(self) -> Hello:
        """The answer to the opening request."""
        if self._hello is None:
            self._start()
        assert self._hello is not None
        return self._hello

    def _start(self) -> None:
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _checkout()]))
        defaults = {"NUMBA_NUM_THREADS": str(core_count()), "NUMBA_CUDA_LOW_OCCUPANCY_WARNINGS": "0"}
        defaults["OPENBLAS_THREAD_TIMEOUT"] = "20"  # or its threads spin on after a reference, while a kernel is timed
        environment = defaults | os.environ | {"PYTHONPATH": search_path}
        version = self._opening.version if self._opening else None
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpubench.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=version.folder() if version else None,
            env=version.environment(environment) if version else environment,
            start_new_session=True,  # so that its helpers can be killed with it
        )
        if self._in_background:
            with suppress(psutil.Error, OSError):
                psutil.Process(process.pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))
        self._messages: queue.Queue[Message | None] = queue.Queue()
        self._log: deque[str] = deque(maxlen=200)
        self._logger = threading.Thread(target=_read_log, args=(process.stderr, self._log), daemon=True)
        self._logger.start()
        threading.Thread(target=_read_messages, args=(process.stdout, self._messages), daemon=True).start()
        if self._opening:
            try:
                self._hello = self.ask(self._opening)
            except WorkerFailure as failure:
                raise MachineError(f"the worker process does not start: {failure}") from None

    def ask(self, request: Request[Reply], patience_s: float | None = None) -> Reply:
        """Any failure ends the worker, because CUDA's worst errors stay with a process."""
        if self._process is None:
            self._start()
        assert self._process is not None and self._process.stdin is not None
        self._log.clear()
        with suppress(OSError):  # a dead worker is reported through its messages
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
        timeout_s = (self._setup_timeout_s if request.is_setup else self._timeout_s) + _LEEWAY * request.expected_s
        try:
            ending = self._await(min(timeout_s, patience_s or timeout_s))
        except queue.Empty:
            self.stop()
            if patience_s and patience_s < timeout_s:
                reason = f"no answer in {patience_s:.3g} s, far longer than the kernel's other tiles take"
            else:
                reason = f"no answer in {timeout_s:.3g} s; if it is only slow, raise --timeout"
            raise WorkerFailure("timeout", reason) from None
        if isinstance(ending, Answered):
            return cast(Reply, ending.reply)
        if isinstance(ending, Refused):
            raise ending.error
        reason = ending.reason if ending else self._cause_of_death()
        self.stop()
        raise WorkerFailure("crashed", reason[:2000])

    def _await(self, timeout_s: float) -> Answered | Refused | Raised | None:
        """The message that ends a request, or None if the worker died. A reference stops the clock."""
        deadline, left_s = time.monotonic() + timeout_s, timeout_s
        while True:
            message = self._messages.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            if isinstance(message, Warned):
                self._warn(message.message)
            elif not isinstance(message, ReferenceWork):
                return message
            elif message.has_begun:
                deadline, left_s = time.monotonic() + self._setup_timeout_s, deadline - time.monotonic()
            else:
                deadline = time.monotonic() + left_s

    def _cause_of_death(self) -> str:
        assert self._process is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        if code < 0:
            hint = ", probably for lack of memory" if -code == signal.SIGKILL else ""
            return f"the worker was killed by {signal.Signals(-code).name}{hint}"
        self._logger.join(1)
        last_words = next((line for line in reversed(list(self._log)) if line), "")
        return f"the worker exited with code {code}" + (f": {last_words}" if last_words else "")

    def kill(self) -> None:
        """Safe from another thread, whose request then fails."""
        if process := self._process:
            with suppress(OSError):
                if hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()

    def stop(self) -> None:
        """Waits until the worker is gone, since a GPU in exclusive-process mode admits no other before."""
        self.kill()
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(OSError, subprocess.TimeoutExpired):
            process.wait(30)
            assert process.stdin is not None
            process.stdin.close()

    def finish(self) -> None:
        """Lets the worker end by itself, which gives an attached profiler the time to save its report."""
        if self._process and self._process.stdin:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(5)
        self.stop()


def _checkout() -> str | None:
    """The folder to import gpubench from, when it runs from a checkout that was never installed."""
    return str(PACKAGE.parent) if (PACKAGE.parent / "pyproject.toml").exists() else None
