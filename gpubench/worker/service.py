"""In the worker: hands each request to the code that serves it."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import singledispatchmethod
from typing import Any

from gpubench.backends.distributed.kernels import CollectiveKernel
from gpubench.backends.kernel import Declined
from gpubench.devices import DeviceInfo, list_devices
from gpubench.measure.ceilings import measure_ceilings, measure_floors
from gpubench.measure.chain import Chain
from gpubench.results.format import Trial
from gpubench.worker import collective, measuring, planning, stepping  # noqa: F401 (collective registers its subject)
from gpubench.worker import requests as ask
from gpubench.worker.rank import Rank
from gpubench.worker.replies import (
    Candidates,
    Failed,
    Hello,
    Measured,
    Message,
    PackedBuild,
    Passed,
    Plan,
    RankSample,
    RankWatch,
    ReferenceWork,
    Skipped,
)
from gpubench.worker.supervisor import WorkerFailure
from gpubench.worker.workbench import Workbench


def _unless_declined(work: Callable[[], ask.Reply]) -> ask.Reply | Skipped:
    try:
        return work()
    except Declined as reason:
        return Skipped(str(reason))


def _unless_a_rank_fails(work: Callable[[], ask.Reply]) -> ask.Reply | Failed | Skipped:
    try:
        return _unless_declined(work)
    except WorkerFailure as failure:
        return Failed(failure.status, failure.reason)


class Service:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send

    @contextmanager
    def _reference_work(self) -> Iterator[None]:
        self._send(ReferenceWork(has_begun=True))
        try:
            yield
        finally:
            self._send(ReferenceWork(has_begun=False))

    @singledispatchmethod
    def answer(self, request: ask.Request[Any]) -> Any:
        raise TypeError(f"the worker does not serve {type(request).__name__}")

    @answer.register
    def _devices(self, request: ask.ListDevices) -> list[DeviceInfo]:
        return list_devices(request.gpus)

    @answer.register
    def _build(self, request: ask.RunBuild) -> None:
        pickle.loads(request.build.pickled).run()

    @answer.register
    def _open(self, request: ask.Open) -> Hello:
        self._workbench = Workbench(request, self._reference_work)
        return self._workbench.hello

    @answer.register
    def _ceilings(self, request: ask.MeasureCeilings) -> dict[str, float]:
        self._workbench.clear()
        return measure_ceilings(self._workbench.device, request.names)

    @answer.register
    def _floors(self, request: ask.MeasureFloors) -> dict[str, float]:
        return measure_floors(self._workbench.device, self._workbench.flush)

    @answer.register
    def _runnable(self, request: ask.ListRunnable) -> list[ask.Job]:
        return list(filter(self._workbench.can_run, request.jobs))

    @answer.register
    def _plan(self, request: ask.MakePlan) -> Plan | Skipped:
        return planning.plan(self._workbench.kernel(request.job), self._workbench.device, request)

    @answer.register
    def _candidates(self, request: ask.ListCandidates) -> Candidates:
        return planning.candidates(self._workbench.kernel(request.job), request.plan)

    @answer.register
    def _builds(self, request: ask.ListBuilds) -> list[list[PackedBuild]]:
        kernel = self._workbench.kernel(request.job)
        kernels = [*filter(None, [kernel, kernel.miniature()])]
        builds = ([build for one in kernels for build in one.builds(tile)] for tile in request.tiles)
        return [[PackedBuild(build.key, pickle.dumps(build)) for build in of_tile] for of_tile in builds]

    @answer.register
    def _compile(self, request: ask.Compile) -> None:
        measuring.compile_tiles(self._workbench, request)

    @answer.register
    def _try(self, request: ask.TryTile) -> Trial:
        return measuring.try_tile(self._workbench, request)

    @answer.register
    def _race(self, request: ask.Race) -> list[float]:
        return measuring.race(self._workbench, request)

    @answer.register
    def _verify(self, request: ask.Verify) -> Passed | Failed | Skipped:
        return _unless_a_rank_fails(lambda: measuring.verify(self._workbench, request))

    @answer.register
    def _confirm(self, request: ask.Confirm) -> Measured | Failed | Skipped:
        return _unless_a_rank_fails(lambda: measuring.confirm(self._workbench, request))

    @answer.register
    def _begin_chain(self, request: ask.BeginChain) -> None:
        self._chain = Chain(request.images)

    @answer.register
    def _link(self, request: ask.VerifyLink) -> Passed | Failed | Skipped:
        return _unless_declined(lambda: measuring.verify_link(self._workbench, self._chain, request))

    @answer.register
    def _step(self, request: ask.TimeStep) -> Measured | Failed | Skipped:
        return _unless_declined(lambda: stepping.time_step(self._workbench, request))

    @answer.register
    def _module(self, request: ask.TimeModule) -> Measured | Failed | Skipped:
        return stepping.time_module(self._workbench, request)

    def _collective(self, job: ask.Job) -> CollectiveKernel:
        kernel = self._workbench.kernel(job)
        assert isinstance(kernel, CollectiveKernel)
        return kernel

    @answer.register
    def _join(self, request: ask.JoinRanks) -> Skipped | None:
        def join() -> None:
            self._rank = Rank(self._workbench.device, self._collective(request.job), request.rank, request.meeting)

        return _unless_declined(join)

    @answer.register
    def _load(self, request: ask.LoadRank) -> Skipped | None:
        return _unless_declined(lambda: self._rank.load(self._collective(request.job)))

    @answer.register
    def _sample(self, request: ask.SampleRank) -> RankSample:
        return self._rank.sample(request.delay_ms, request.flush)

    @answer.register
    def _watch(self, request: ask.WatchRank) -> RankWatch:
        return self._rank.watch()
