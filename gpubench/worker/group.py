"""In the worker: a further worker for each rank of a collective, all started, asked and ended together."""

import atexit
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from gpubench.backends.kernel import Declined
from gpubench.errors import MachineError
from gpubench.units import listing
from gpubench.worker.replies import Skipped
from gpubench.worker.requests import Job, JoinRanks, Open, Reply, Request
from gpubench.worker.supervisor import Supervisor, WorkerFailure
from gpubench.worker.turns import turn

_LEAST_START_S = 30.0  # a short --timeout is not meant for loading PyTorch
# Of --timeout. The rest is for ending the ranks, before this worker's own supervisor gives up on it.
_PATIENCE = 0.9
_AFTERMATH_S = 0.3  # in which one rank's failure reaches the others
_REASON_LENGTH = 300


class RankGroup:
    """Ranks take seconds to start, so they stay from one collective to the next, until `close`."""

    def __init__(self, timeout_s: float, off_the_clock: Callable[[], AbstractContextManager[object]]) -> None:
        self._timeout_s, self._off_the_clock = timeout_s, off_the_clock
        self._held = ExitStack()
        self._workers: list[Supervisor] = []
        self._places: Sequence[str] = ()
        self._refusals: dict[tuple[str, ...], str] = {}
        atexit.register(self.close)

    def begin(self, job: Job, places: tuple[str, ...]) -> None:
        """Begins a case, and its time limit, with a rank on each of these devices."""
        if places != self._places and places not in self._refusals:
            self.close()
            with self._off_the_clock():
                try:
                    self._start(job, places)
                except (Declined, MachineError) as refusal:
                    self._refusals[places] = str(refusal)
        if places in self._refusals:
            self.close()
            raise Declined(self._refusals[places])
        self._allow(_PATIENCE * self._timeout_s)

    def _allow(self, seconds: float) -> None:
        self._allowed_s, self._deadline = seconds, time.monotonic() + seconds

    def _start(self, job: Job, places: tuple[str, ...]) -> None:
        if places[0] != "cpu":
            self._held.enter_context(turn(is_alone=True))
        # The file has no name, so nobody else can meet there, and not even a killed run leaves it behind.
        meeting = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._threads = self._held.enter_context(ThreadPoolExecutor(len(places)))
        self._workers = [Supervisor(Open(place, (job.backend,)), 2 * self._timeout_s) for place in places]
        self._allow(max(self._timeout_s, _LEAST_START_S))
        path = f"/proc/{os.getpid()}/fd/{meeting.fileno()}"
        self._each([JoinRanks(job, rank, path) for rank in range(len(places))])
        self._places = places

    def ask(self, request: Request[Reply]) -> list[Reply]:
        """Every rank's reply. If one fails, all are ended. Raises WorkerFailure then, and Declined if one skips."""
        return self._each([request] * len(self._workers))

    def _each(self, requests: Sequence[Request[Any]]) -> list[Any]:
        def ask(worker: Supervisor, request: Request[Any]) -> Any:
            if isinstance(reply := worker.ask(request), Skipped):
                raise Declined(reply.reason)
            return reply

        asked = [self._threads.submit(ask, *pair) for pair in zip(self._workers, requests, strict=True)]
        left_s = min(max(self._deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
        done, _ = wait(asked, left_s, FIRST_EXCEPTION)
        if len(done) == len(asked) and not any(one.exception() for one in done):
            return [one.result() for one in asked]
        wait(asked, _AFTERMATH_S * any(one.exception() for one in done))
        failure = self._failure(asked)
        while not all(one.done() for one in asked):  # a worker that is only now being started escapes the first kill
            for worker in self._workers:
                worker.kill()
            wait(asked, _AFTERMATH_S)
        self.close()
        raise failure

    def _failure(self, asked: list[Future[Any]]) -> BaseException:
        errors = {rank: error for rank, one in enumerate(asked) if one.done() and (error := one.exception())}
        if not errors:
            silent = [f"rank {rank}" for rank, one in enumerate(asked) if not one.done()] or ["the ranks"]
            reason = f"no answer from {listing(silent)} in {self._allowed_s:.3g} s; if it is only slow, raise --timeout"
            return WorkerFailure("timeout", reason)
        if refusal := next((one for one in errors.values() if not isinstance(one, WorkerFailure)), None):
            return refusal
        # A rank that has died is the cause of the errors that the others raise.
        rank = min(errors, key=lambda rank: not str(errors[rank]).startswith("the worker"))
        return WorkerFailure("crashed", f"rank {rank}: {errors[rank]}"[:_REASON_LENGTH])

    def close(self) -> None:
        """Returns once every rank is gone."""
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.stop()
        self._workers, self._places = [], ()
        self._held.close()
