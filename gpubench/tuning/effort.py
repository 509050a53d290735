"""How hard the tuner tries: its budgets, rounds, samples and margins. The search's model is in `surrogate`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpubench.measure.stopping import Stopping

DEFAULT_TRIALS = 64  # by then the search is within a few percent of the best on recorded spaces
# A kernel's cost is a rough guess, so only tiles this much dearer than the cheapest are left untried.
WORTH_A_TRIAL = 1.6
# Before anything is timed, moving a byte is taken to cost this many FLOPs. Any device is within a few times of it.
FLOPS_A_BYTE = 10
FROM_THE_LEADER = 4  # of its fastest tiles that a follower tries, before it turns to their neighbours
FROM_KIN = 1  # winners on other shapes that a turn has
SHARE_IN_A_TURN = 1 / 3  # of the jobs that are left, those that take a turn before the order is worked out again

TRIAL = Stopping(1, 7, seconds=0.03, precision=0.01)
LONG_TRIAL_S = 0.01  # of launches, the first among them, that a built-in CPU kernel's trial needs


class Round(NamedTuple):
    """Brings each job of one kind up to this many trials. A follower tries the tiles that won for another backend."""

    trials: int
    of_followers: bool = False


@dataclass(frozen=True)
class Profile:
    """The policy for one kind of device."""

    budget_s: float  # of tuning, for the whole run
    # Every job has a round before any has the next. After the last, turns go where the step's time is.
    rounds: tuple[Round, ...]
    # Tiles that are chosen, and compiling, ahead of their trials. A CPU's cores must be idle while it is timed.
    ahead: int
    race: Stopping
    # Unless --budget or --trials asks for more, turns stop once tuning has taken this many steps, or `least_s`.
    steps: float = math.inf
    least_s: float = 0.0

    turn: int = 4  # trials; a follower's tiles take about as many times longer to compile, so its turn is one
    # A search that ends before this many trials is starved, and the next run takes it up again.
    enough: int = 12
    enough_for_followers: int = 3
    # A rerun searches further only if it would give a job this many times the time that it had.
    more_effort: float = 1.5
    # Once one trial has worked, another has this many times as long, and at least these seconds, before it is hung.
    patience: float = 30.0
    least_patience_s: float = 20.0

    finalists: int = 3  # tiles in a race, the baseline among them
    race_share: float = 0.25  # of the budget, the most that screening leaves for the races
    # A tile must beat the baseline by this much to replace it, so that noise does not pick the winner.
    margin: float = 1.005
    slice_margin: float = 1.03  # wider, since a slice ranks tiles only nearly as the whole case does
    # A winner that is this much slower than its rival when both are timed afresh has lost after all.
    upset: float = 1.05
    # A remembered winner whose time has moved by this factor races again.
    drift: float = 1.5
    fallbacks: int = 4  # tiles that may fail at full size before the case does

    def turn_for(self, is_follower: bool) -> int:
        return 1 if is_follower else self.turn


PROFILES = {
    "cuda": Profile(
        budget_s=240.0,
        rounds=(Round(4), Round(1, True), Round(8), Round(12), Round(3, True), Round(18), Round(24), Round(4, True)),
        ahead=48,
        race=Stopping(3, 40, seconds=0.3, precision=0.003),
    ),
    "cpu": Profile(
        budget_s=85.0,
        rounds=(Round(4), Round(8), Round(12)),
        ahead=0,
        race=Stopping(3, 40, seconds=0.1, precision=0.003),
        steps=4.0,
        least_s=8.0,
    ),
}


@dataclass(frozen=True)
class Effort:
    """What a run asks of the tuner."""

    profile: Profile
    tunes: bool = True
    trials: int = DEFAULT_TRIALS
    given_budget_s: float | None = None
    seed: int = 0
    retune: bool = False

    @property
    def budget_s(self) -> float:
        return self.profile.budget_s if self.given_budget_s is None else self.given_budget_s

    def worthwhile_s(self, step_s: float) -> float:
        """How much of the budget a suite whose step takes this long is worth, once every job has had its rounds."""
        if self.given_budget_s is not None or self.trials != DEFAULT_TRIALS or math.isinf(self.profile.steps):
            return self.budget_s
        return min(self.budget_s, max(self.profile.least_s, self.profile.steps * step_s))
