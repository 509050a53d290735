"""In the worker: a collective as a subject, whose every sample is taken and checked by all of its ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from gpubench.backends import Launch
from gpubench.backends.distributed.kernels import CollectiveKernel
from gpubench.devices import Device
from gpubench.devices.conditions import Conditions, Monitor
from gpubench.measure.timing import Reading, Samples, Timer
from gpubench.worker.group import RankGroup
from gpubench.worker.probing import EXACT, SelfChecking, checking_itself
from gpubench.worker.requests import Job, LoadRank, SampleRank, WatchRank
from gpubench.worker.subject import Findings
from gpubench.worker.turns import others_waiting
from gpubench.worker.workbench import Workbench

# Before any is timed. The first makes the library's connections, and the second shows any output that is left stale.
_FIRST_LAUNCHES = 2


class GroupTimer(Timer):
    """The ranks start together, each times itself on its own device, and the sample is the slowest's."""

    def __init__(self, device: Device, group: RankGroup, flush: bool) -> None:
        super().__init__(device, Launch(lambda stream: self.sample(Samples()), capturable=False), flush)
        self._group = group
        self.fault: str | None = None  # the first that any rank found

    def read(self, delay_ms: float) -> Reading:
        replies = self._group.ask(SampleRank(delay_ms, self.flush))
        faults = (f"rank {rank}: {one.fault}" for rank, one in enumerate(replies) if one.fault)
        self.fault = self.fault or next(faults, None)
        return Reading(*map(max, zip(*(one.reading for one in replies), strict=True)))


class CollectiveSubject(SelfChecking):
    is_metered = False

    def __init__(self, device: Device, group: RankGroup, job: Job, flush: bool) -> None:
        self.label, self._group = job.label, group
        group.ask(LoadRank(job))
        self.timer = self._timer = GroupTimer(device, group, flush)
        for _ in range(_FIRST_LAUNCHES):
            self._timer.read(0)
        self._began, self._busy_s = time.monotonic(), sum(one.busy_s for one in group.ask(WatchRank()))

    def conditions(self, monitor: Monitor) -> Conditions:
        """Of all the ranks' devices, to which neither the ranks nor this worker are strangers."""
        own, window_s = monitor.conditions(), time.monotonic() - self._began
        watched = self._group.ask(WatchRank())
        if own.other_cores is not None:
            ranks_cores = (sum(one.busy_s for one in watched) - self._busy_s) / window_s
            own = replace(own, other_cores=round(max(own.other_cores - ranks_cores, 0), 2))
        if own.other_processes is not None:
            others = max(sum(one.conditions.other_processes or 0 for one in watched) - 1, 0)
            own = replace(own, other_processes=others and max(others - others_waiting(), 0))
        reasons = (reason for one in watched for reason in one.conditions.throttle_reasons)
        return replace(own, throttle_reasons=tuple(dict.fromkeys(reasons)))

    def finish(self) -> Findings:
        return Findings(self._timer.fault, None if self._timer.fault else EXACT)

    def findings(self, samples_ms: list[float], is_overwritten: bool) -> Findings:
        return self.finish()


@checking_itself.register(CollectiveKernel)
@contextmanager
def _collective(kernel: CollectiveKernel, workbench: Workbench, job: Job) -> Iterator[CollectiveSubject]:
    group = workbench.ranks(job, tuple(kernel.places()[: kernel.op.devices]))
    yield CollectiveSubject(workbench.device, group, job, workbench.flush)
