"""Finds a fast tile in few trials. It sees only numbers, so a recorded table can stand in for a device."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpubench.tuning.effort import PROFILES
from gpubench.tuning.encoding import Encoding, encode
from gpubench.tuning.surrogate import Surrogate

Candidate = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    best: Candidate | None  # None if every trial failed
    best_ms: float | None
    trials: list[tuple[Candidate, float | None]]  # in the order tried


def next_turn(
    space: Encoding, times: Mapping[int, float | None], first: Sequence[int], count: int, seed: int
) -> list[int]:
    """The `count` candidates to measure next, by their numbers: the untried of `first`, then the model's picks.

    `times` are the trials so far, None for a failure. Nothing else is kept between turns, so the tuner can take many
    searches in turn, and a later run can go on with one. Fewer come back only if no more are left.
    """
    chosen = [number for number in first if number not in times][:count]
    model = Surrogate(space, times, np.random.default_rng([seed, len(times)]))
    return chosen + model.propose(count - len(chosen), chosen)


def search(
    candidates: Sequence[Candidate],
    measure: Callable[[Any], float | None],
    *,
    trials: int,
    seed: int = 0,
    start: Sequence[Candidate] = (),
) -> Outcome:
    """Measures at most `trials` candidates, none twice, in the turns that a GPU's tuner gives one case.

    `measure` gives milliseconds, or None for a failure. `start` is tried first, as the tuner tries the default tile.
    """
    by_identity = {_identity(candidate): candidate for candidate in (*candidates, *start)}
    distinct, numbers = list(by_identity.values()), dict(zip(by_identity, itertools.count()))
    space, first = encode(distinct), list(dict.fromkeys(numbers[_identity(candidate)] for candidate in start))
    profile, most = PROFILES["cuda"], min(trials, len(distinct))
    rounds = (one.trials for one in profile.rounds if not one.of_followers)
    times: dict[int, float | None] = {}
    while len(times) < most:
        end = min(next(rounds, len(times) + profile.turn), most)
        for number in next_turn(space, times, first, end - len(times), seed):
            ms = measure(distinct[number])
            times[number] = float(ms) if ms is not None and np.isfinite(ms) and ms >= 0 else None
    tried = [(distinct[number], ms) for number, ms in times.items()]
    best, best_ms = min(((c, ms) for c, ms in tried if ms is not None), key=lambda pair: pair[1], default=(None, None))
    return Outcome(best, best_ms, tried)


def _identity(candidate: Candidate) -> Any:
    try:
        return frozenset(candidate.items())
    except TypeError:
        return repr(sorted(candidate.items()))
