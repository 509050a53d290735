"""What the tuner works with. Each part can be replaced, so its policy is tested and replayed without a device."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpubench.backends import Tile
from gpubench.tuning.effort import Effort
from gpubench.worker import Job, Worker, WorkerFailure
from gpubench.worker.compilers import Compilers
from gpubench.worker.replies import PackedBuild
from gpubench.worker.requests import ListBuilds

Clock = Callable[[], float]


class Budget:
    """Counts the seconds that pass while the tuner is at work."""

    def __init__(self, seconds: float, clock: Clock = time.monotonic) -> None:
        self.seconds, self.clock = seconds, clock
        self._spent_s = 0.0
        self._since: float | None = None

    @property
    def spent_s(self) -> float:
        return self._spent_s + (0 if self._since is None else self.clock() - self._since)

    @property
    def left_s(self) -> float:
        return self.seconds - self.spent_s

    @contextmanager
    def spending(self) -> Iterator[None]:
        self._since = self.clock()
        try:
            yield
        finally:
            self._spent_s, self._since = self.spent_s, None


@dataclass(frozen=True)
class Lab:
    worker: Worker
    compilers: Compilers
    effort: Effort
    budget: Budget
    report: Callable[[Job, str], None] = lambda job, doing: None


def start_builds(worker: Worker, compilers: Compilers, job: Job, tiles: Sequence[Tile]) -> list[list[PackedBuild]]:
    """Has the pool begin on what each tile needs, and gives that to wait for."""
    try:
        builds = worker.ask(ListBuilds(job, tuple(tiles)))
    except WorkerFailure:  # each tile compiles in its own trial instead, where the culprit shows
        return [[] for _ in tiles]
    compilers.submit(build for of_tile in builds for build in of_tile)
    return builds
