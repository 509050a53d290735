import itertools
import math
import statistics

import pytest

from gpubench.tuning import search

SIZES = [1, 2, 3, 4, 6, 8, 12, 16]
SPACE = [
    {"a": a, "b": b, "c": c, "mode": mode}
    for a, b, c in itertools.product(SIZES, repeat=3)
    for mode in ("row", "column")
]


def two_valleys(tile):
    """A broad valley, a better and narrower one far from it, and a third of the space that fails."""
    if tile["a"] * tile["b"] > 48:
        return None
    a, b, c = (math.log2(tile[name]) for name in "abc")
    broad = 1.3 + 0.1 * (a**2 + (b - 1) ** 2 + c**2)
    narrow = 1 + 0.25 * ((a - 3) ** 2 + (b - 2) ** 2 + (c - 4) ** 2) + (tile["mode"] == "row")
    return min(broad, narrow)


def test_it_leaves_a_local_optimum_and_avoids_failures():
    start = [{"a": 1, "b": 2, "c": 1, "mode": "row"}]
    runs = [search(SPACE, two_valleys, trials=80, seed=seed, start=start) for seed in range(7)]
    assert statistics.median(run.best_ms for run in runs) == 1
    failed = statistics.mean(ms is None for run in runs for _, ms in run.trials[20:])
    assert failed < 0.5 * statistics.mean(two_valleys(tile) is None for tile in SPACE)


def test_it_is_seeded_keeps_to_its_trials_and_repeats_none():
    first, again, other = (search(SPACE, two_valleys, trials=33, seed=seed).trials for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == len({tuple(tile.values()) for tile, _ in first}) == 33


def test_the_start_comes_first_even_if_it_is_long_or_no_candidate():
    start = [*SPACE[5:11], SPACE[5], {"a": 5, "b": 5, "c": 5, "mode": "row"}]
    tried = [tile for tile, _ in search(SPACE, two_valleys, trials=9, seed=0, start=start).trials]
    assert tried[:7] == [*start[:6], start[7]]


def test_a_shorter_search_is_the_start_of_a_longer_one():
    assert search(SPACE, two_valleys, trials=15).trials == search(SPACE, two_valleys, trials=30).trials[:15]


@pytest.mark.parametrize("space", [[], [{}], SPACE[:1], SPACE[:20], SPACE[:9] * 2, [{"a": [n]} for n in range(12)]])
@pytest.mark.parametrize("outcome", [None, math.nan, 0.0, 2.0])
def test_a_small_space_is_exhausted_whatever_the_outcomes(space, outcome):
    found = search(space, lambda tile: outcome, trials=50, seed=0)
    assert len(found.trials) == len({repr(tile) for tile in space})
    assert found.best_ms == (outcome if space and outcome in (0.0, 2.0) else None)
