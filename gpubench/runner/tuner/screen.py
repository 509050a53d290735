"""The first stage: times many tiles briefly, across all of a run's jobs, for as long as the budget allows."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpubench.backends import Tile
from gpubench.backends.kernel import Origin
from gpubench.results.format import Trial
from gpubench.runner.tuner.choose import choose
from gpubench.runner.tuner.lab import Lab, start_builds
from gpubench.runner.tuner.race import race_s
from gpubench.runner.tuner.state import Tuning
from gpubench.tuning.effort import SHARE_IN_A_TURN
from gpubench.worker import WorkerFailure
from gpubench.worker.replies import PackedBuild
from gpubench.worker.requests import Compile, ListCandidates, TryTile


@dataclass(frozen=True)
class _Turn:
    tuning: Tuning
    tiles: list[Tile]
    builds: list[list[PackedBuild]]  # for each tile
    limit_s: float  # of the budget, when the turn was given


def screen(tunings: Sequence[Tuning], lab: Lab) -> None:
    """Adds trials to each job that has no conclusion yet."""
    with lab.budget.spending():
        _Screening(tunings, lab).run()


class _Screening:
    def __init__(self, tunings: Sequence[Tuning], lab: Lab) -> None:
        self._all, self._lab, self._profile = tunings, lab, lab.effort.profile
        # Where the budget ends within a round, it is the smallest jobs that go without.
        self._open = sorted((one for one in tunings if not one.remembered), key=lambda one: -one.share)
        self._queued: deque[_Turn] = deque()
        self._limit_s = lab.budget.seconds
        self._races_s: dict[Tuning, float] = {}

    def run(self) -> None:
        for tuning, trials in self._turns():
            # A turn is chosen from the trials before it, so those of its job and its job's leader have to be in.
            while self._queued and (self._is_queued(tuning) or self._tiles_queued() >= self._profile.ahead):
                self._take(self._queued.popleft())
            if self._left_s(self._limit_s) <= 0:
                break
            self._queue(tuning, trials)
        while self._queued:
            self._take(self._queued.popleft())
        for tuning in self._open:
            tuning.allowed_s = tuning.share * self._worthwhile_s()

    def _turns(self) -> Iterator[tuple[Tuning, int]]:
        """Each job in its turn, with the number of trials that it is to reach."""
        for trials, of_followers in self._profile.rounds:
            yield from ((one, trials) for one in self._open if bool(one.leader) == of_followers)
        # A job that an earlier run tuned passes nothing on, so that a rerun does not spend the whole budget again.
        done_share = sum(one.share for one in self._all if one.remembered)
        self._limit_s = min(self._limit_s, self._worthwhile_s() * (1 - done_share))
        while unfinished := [one for one in self._open if not one.is_finished]:
            unfinished.sort(key=self._claim, reverse=True)
            for tuning in unfinished[: math.ceil(SHARE_IN_A_TURN * len(unfinished))]:
                yield tuning, self._granted(tuning) + self._profile.turn_for(bool(tuning.leader))

    def _worthwhile_s(self) -> float:
        return self._lab.effort.worthwhile_s(sum(one.step_ms for one in self._all) / 1e3)

    def _claim(self, tuning: Tuning) -> float:
        """A job's time in the step, for each turn that it has had."""
        return tuning.step_ms / (1 + self._granted(tuning) / self._profile.turn_for(bool(tuning.leader)))

    def _granted(self, tuning: Tuning) -> int:
        return len(tuning.trials) + sum(len(turn.tiles) for turn in self._queued if turn.tuning is tuning)

    def _is_queued(self, tuning: Tuning) -> bool:
        return any(turn.tuning in (tuning, tuning.leader) for turn in self._queued)

    def _tiles_queued(self) -> int:
        return sum(len(turn.tiles) for turn in self._queued)

    def _left_s(self, limit_s: float) -> float:
        for_races_s = min(sum(self._races_s.values()), self._profile.race_share * limit_s)
        return limit_s - for_races_s - self._lab.budget.spent_s

    def _queue(self, tuning: Tuning, trials: int) -> None:
        lab, count = self._lab, max(min(trials, tuning.most) - len(tuning.trials), len(tuning.to_retry))
        if count <= 0 or tuning.is_finished:
            return
        try:
            shared = tuning.candidates or (tuning.leader and tuning.leader.candidates)
            tuning.candidates = shared or lab.worker.ask(ListCandidates(tuning.job, tuning.plan))
        except WorkerFailure as failure:
            tuning.notes.append(f"tuning was cut short: {failure}")
            tuning.is_given_up = True
            return
        if tiles := choose(tuning, tuning.candidates, count, lab.effort.seed):
            # On a CPU the worker compiles for itself, between its trials.
            builds = start_builds(lab.worker, lab.compilers, tuning.screened, tiles) if self._profile.ahead else []
            self._queued.append(_Turn(tuning, tiles, builds or [[] for _ in tiles], self._limit_s))
        else:
            tuning.has_tried_all = True

    def _take(self, turn: _Turn) -> None:
        tuning, lab = turn.tuning, self._lab
        if self._profile.ahead and tuning.plan.origin is Origin.PLUGIN and self._left_s(turn.limit_s) > 0:
            with suppress(WorkerFailure):  # each tile compiles again in its own trial, where the culprit shows
                lab.worker.ask(Compile(tuning.screened, tuple(turn.tiles)))
        for tile, builds in zip(turn.tiles, turn.builds, strict=True):
            lab.report(tuning.job, f"tile {len(tuning.trials) + 1}")
            left_s = self._left_s(turn.limit_s)
            if left_s <= 0 or not lab.compilers.wait(builds, None if math.isinf(left_s) else left_s):
                return
            self._try(tuning, tile)
            self._races_s[tuning] = race_s(tuning, self._profile)
        if tuning.candidates and len(tuning.trials) >= len(tuning.candidates.tiles):
            tuning.has_tried_all = all(map(tuning.has_tried, [*tuning.baselines, *tuning.candidates.tiles]))

    def _try(self, tuning: Tuning, tile: Tile) -> None:
        profile, clock, has_worked = self._profile, self._lab.budget.clock, bool(tuning.ranked)
        patience_s = max(profile.patience * tuning.cache.longest_s, profile.least_patience_s) if has_worked else None
        began = clock()
        try:
            trial = self._lab.worker.ask(TryTile(tuning.screened, tile), patience_s)
        except WorkerFailure as failure:
            trial = Trial(tile=tile, status=failure.status, reason=failure.reason)
        if tuning.screened != tuning.job:
            batch = tuning.screened.case.op.batch
            trial.batch = None if batch == tuning.job.case.op.batch else batch
            trial.share = round(tuning.slice_share, 4)
        tuning.cache.add(trial, clock() - began)
