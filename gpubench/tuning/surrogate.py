"""Chooses the next candidates from a model of those measured so far."""

from collections.abc import Mapping

import numpy as np
import scipy  # which loads scipy.special only when it is used

from gpubench.threads import blas
from gpubench.tuning.encoding import Encoding
from gpubench.tuning.process import GaussianProcess

_OPENING_TRIALS = 8  # before there is a model
_OPENING_CHOICE = 40  # candidates among which each of those is picked
# In the opening, a size that is no power of two counts against a candidate as much as this many repeated values.
_ODD_SIZE = 2
_POOL = 1000  # candidates scored for one choice
_LOCAL_EVERY = 3  # trials
_MOST_MODELLED = 150  # trials in the model, which keeps a long search's cost a trial flat
_STEPS_A_TRIAL, _MOST_STEPS = 3, 40  # of learning the weights
_LEAST_CHANCE = 0.02  # of running, that a candidate keeps however many of its neighbours have failed
_PRIOR_WEIGHTS = {"size": 0.5, "identity": 0.04, "alignment": 0.1, "product": 0.1, "cost": 0.5}


class Surrogate:
    """Picks by expected improvement, weighted by the chance of running at all.

    Every third pick is among the best candidate's neighbours, which finds the narrow peaks that a smooth model misses.
    The others range over the whole space, which leads out of a local optimum.
    """

    def __init__(self, space: Encoding, times: Mapping[int, float | None], generator: np.random.Generator) -> None:
        self._space, self._generator = space, generator
        self._process = GaussianProcess(space.groups, np.array([_PRIOR_WEIGHTS[kind] for kind in space.kinds]))
        self._tried = list(times)
        self._times = [np.inf if ms is None else max(ms, 1e-12) for ms in times.values()]
        self._changes: dict[int, np.ndarray] = {}

    def propose(self, count: int, taken: list[int]) -> list[int]:
        """`taken` are chosen already, but not yet measured. Fewer than `count` come back if no more are left."""
        free, pending = np.ones(len(self._space.levels), bool), list(taken)
        free[[*self._tried, *taken]] = False
        count = min(count, int(free.sum()))
        has_model = len(self._times) >= _OPENING_TRIALS and np.isfinite(self._times).sum() >= 2
        with blas().limit(limits=1):  # the matrices are small, and idle threads would spin into the next timing
            fit = self._fit() if has_model and count else None
            for _ in range(count):
                pending.append(self._by_model(*fit, free, pending) if fit else self._opening(free, pending))
                free[pending[-1]] = False
        return pending[len(taken) :]

    def _differences(self, number: int) -> np.ndarray:
        """For each candidate, in how many parameters it differs from this one."""
        if number not in self._changes:
            self._changes[number] = (self._space.levels != self._space.levels[number]).sum(1, dtype=np.int16)
        return self._changes[number]

    def _sample(self, mask: np.ndarray, most: int) -> np.ndarray:
        numbers = np.flatnonzero(mask)
        return numbers if len(numbers) <= most else self._generator.choice(numbers, most, replace=False)

    def _opening(self, free: np.ndarray, pending: list[int]) -> int:
        """Of a few candidates, cheap ones where costs are known, that which repeats the fewest values seen so far."""
        levels, costs, seen = self._space.levels, self._space.costs, [*self._tried, *pending]
        if costs is None:
            pool = self._sample(free, _OPENING_CHOICE)
            handicap = _ODD_SIZE * self._space.odd_sizes[pool]
        else:
            pool, handicap = np.flatnonzero(free), 0
            pool = pool[np.argsort(costs[pool], kind="stable")[: _OPENING_CHOICE * max(len(seen) - 1, 1)]]
        repeats = (levels[pool, None] == levels[seen]).sum((1, 2))
        return int(pool[np.argmin(repeats + handicap)])

    def _fit(self) -> tuple[np.ndarray, np.ndarray]:
        """Teaches the model. Gives the trials that are in it, fastest first, and their merits and whether they ran."""
        order = np.argsort(self._times, kind="stable")
        if len(order) > _MOST_MODELLED:
            kept = _MOST_MODELLED // 2
            order = np.concatenate([order[:kept], np.sort(self._generator.choice(order[kept:], kept, replace=False))])
        tried, times = np.array(self._tried)[order], np.array(self._times)[order]
        values = np.array([_merits(times), np.isfinite(times)])
        self._process.learn(self._space.points[tried], values[0], min(_STEPS_A_TRIAL * len(tried), _MOST_STEPS))
        return tried, values

    def _by_model(self, tried: np.ndarray, values: np.ndarray, free: np.ndarray, pending: list[int]) -> int:
        points = self._space.points[tried]
        if pending:  # taken to come out as predicted, which steers the next choice away from them
            guesses, _ = self._process.predict(points, values, self._space.points[pending])
            points, values = np.vstack([points, self._space.points[pending]]), np.hstack([values, guesses])

        pool = self._sample((self._differences(tried[0]) == 1) & free, _POOL)
        if (len(self._times) + len(pending)) % _LOCAL_EVERY or not len(pool):
            close = np.any([self._differences(number) <= 2 for number in tried[:3]], axis=0)
            pool = np.union1d(self._sample(close & free, _POOL // 2), self._sample(free, _POOL))
        (mean, runs), (deviation, _) = self._process.predict(points, values, self._space.points[pool])
        z = (mean - values[0].max()) / deviation
        gain = deviation * (z * scipy.special.ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
        return int(pool[np.argmax(gain * np.clip(runs, _LEAST_CHANCE, 1))])


def _merits(times: np.ndarray) -> np.ndarray:
    """What the model fits, for times in rising order: speed plus rank, each at unit spread.

    Speed spends the model's detail on the fast candidates. Rank keeps them apart on a plateau, and keeps one far ahead
    of the rest from flattening all others. A failure counts as slow.
    """
    ran, speeds = np.isfinite(times), times[0] / times
    speeds[~ran] = np.quantile(speeds[ran], 0.25)
    ranks = (1 - np.searchsorted(times, times) / len(times)) ** 2
    return np.asarray(speeds / (speeds.std() or 1.0) + ranks / (ranks.std() or 1.0))
