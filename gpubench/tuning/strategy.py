"""Finds a fast tile in few trials. It sees only numbers, so a recorded table can stand in for a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpubench.tuning.encoding import encode
from gpubench.tuning.surrogate import Surrogate

Candidate = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    best: Candidate | None  # None if every trial failed
    best_ms: float | None
    trials: list[tuple[Candidate, float | None]]  # in the order tried


def search(
    candidates: Sequence[Candidate],
    measure: Callable[[Any], float | None],
    *,
    trials: int,
    seed: int = 0,
    start: Sequence[Candidate] = (),
    batch: int = 1,
    prepare: Callable[[list[Any]], object] | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Measures at most `trials` candidates, none twice. `measure` gives milliseconds, or None for a failure.

    `start` is tried first. Candidates are chosen `batch` at a time and shown to `prepare` before they are measured,
    so that they can compile together. `stop` is asked before each batch and each trial.
    """
    numbers: dict[Any, int] = {}
    distinct: list[Candidate] = []
    for candidate in (*start, *candidates):
        if numbers.setdefault(_identity(candidate), len(distinct)) == len(distinct):
            distinct.append(candidate)
    queue = list(range(len({_identity(candidate) for candidate in start})))
    model = Surrogate(encode(distinct), np.random.default_rng(seed))
    tried: list[tuple[Candidate, float | None]] = []
    while (left := min(trials, len(distinct)) - len(tried)) > 0 and not stop():
        count = min(max(batch, 1), left)
        chosen, queue = queue[:count], queue[count:]
        chosen += model.propose(count - len(chosen), chosen)
        if prepare:
            prepare([distinct[number] for number in chosen])
        for position, number in enumerate(chosen):
            if position and stop():
                break
            ms = measure(distinct[number])
            ms = float(ms) if ms is not None and np.isfinite(ms) and ms >= 0 else None
            model.observe(number, ms)
            tried.append((distinct[number], ms))
    best, best_ms = min(((c, ms) for c, ms in tried if ms is not None), key=lambda pair: pair[1], default=(None, None))
    return Outcome(best, best_ms, tried)


def _identity(candidate: Candidate) -> Any:
    try:
        return frozenset(candidate.items())
    except TypeError:
        return repr(sorted(candidate.items()))
