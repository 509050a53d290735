"""Stand-ins for the clock and the pool of compilers, on which the real tuner runs in no time."""

import heapq
from collections.abc import Callable, Iterable

from gpubench.worker.replies import PackedBuild


class VirtualClock:
    """Moves when told to, and with `also`, such as the process's own CPU time."""

    def __init__(self, also: Callable[[], float] = lambda: 0.0) -> None:
        self._seconds, self._also = 0.0, also

    def __call__(self) -> float:
        return self._seconds + self._also()

    def advance(self, seconds: float) -> None:
        self._seconds += seconds


class VirtualCompilers:
    """Each build takes the next free core for as long as `cost_s` says."""

    def __init__(self, clock: VirtualClock, cores: int, cost_s: Callable[[PackedBuild], float]) -> None:
        self._clock, self._cost_s = clock, cost_s
        self._free_at, self._ends = [0.0] * cores, dict[str, float]()

    def submit(self, builds: Iterable[PackedBuild]) -> None:
        for build in builds:
            if build.key not in self._ends:
                self._ends[build.key] = max(self._free_at[0], self._clock()) + self._cost_s(build)
                heapq.heapreplace(self._free_at, self._ends[build.key])

    def wait(self, builds: Iterable[PackedBuild], timeout_s: float | None = None) -> bool:
        needed_s = max([0.0, *(self._ends[build.key] - self._clock() for build in builds)])
        self._clock.advance(needed_s if timeout_s is None else min(needed_s, timeout_s))
        return timeout_s is None or needed_s <= timeout_s

    def pause(self, seconds: float) -> None:
        """Something else has every core for this long."""
        now = self._clock()
        self._ends = {key: end + seconds * (end > now) for key, end in self._ends.items()}
        self._free_at = [max(at, now) + seconds for at in self._free_at]
        self._clock.advance(seconds)

    def stop(self) -> None:
        self._ends = {key: end for key, end in self._ends.items() if end <= self._clock()}
        self._free_at = [0.0] * len(self._free_at)
