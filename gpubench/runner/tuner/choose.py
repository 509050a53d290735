"""Which tiles a job tries next."""

from collections.abc import Iterable

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.tiles import TileTable
from gpubench.runner.tuner.state import Tuning
from gpubench.tuning.cache import tile_key
from gpubench.tuning.effort import FROM_KIN, FROM_THE_LEADER
from gpubench.tuning.encoding import encode_columns
from gpubench.tuning.strategy import next_turn
from gpubench.worker.replies import Candidates


def choose(tuning: Tuning, candidates: Candidates, count: int, seed: int) -> list[Tile]:
    """At most `count` untried tiles: fewer only if no more are left."""
    if tuning.leader and tuning.leader.ranked:
        return _untried(tuning, _following(tuning, tuning.leader, candidates), count)
    # Nearest in size first, since a tile suits a shape.
    kin = sorted(tuning.kin, key=lambda other: abs(np.log((other.job.case.flops + 1) / (tuning.job.case.flops + 1))))
    winners = (tile for other in kin for tile in other.ranked[:1] if candidates.tiles.find(tile) is not None)
    first = _untried(tuning, [*tuning.baselines, *tuning.to_retry, *_untried(tuning, winners, FROM_KIN)], count)
    return first if len(first) == count else _searched(tuning, candidates, first, count, seed)


def _untried(tuning: Tuning, tiles: Iterable[Tile], count: int) -> list[Tile]:
    chosen: list[Tile] = []
    for tile in tiles:
        if len(chosen) == count:
            break
        if tile not in chosen and not tuning.has_tried(tile):
            chosen.append(tile)
    return chosen


def _following(tuning: Tuning, leader: Tuning, candidates: Candidates) -> Iterable[Tile]:
    """The leader's baseline and winners, then the tiles nearest the follower's own best, cheapest first."""
    yield leader.baseline or tuning.plan.default
    yield from tuning.to_retry
    yield from leader.ranked[:FROM_THE_LEADER]
    best, tiles = (tuning.ranked or leader.ranked)[0], candidates.tiles
    changes = (tiles.values != [best[name] for name in tiles.names]).sum(1)
    yield from map(tiles.tile, np.argsort(changes, kind="stable"))


def _searched(tuning: Tuning, candidates: Candidates, first: list[Tile], count: int, seed: int) -> list[Tile]:
    """The search's next turn, which begins with `first`. The search knows tiles by their numbers."""
    trials, tiles = tuning.trials, candidates.tiles
    known = [*(trial.tile for trial in trials), *first]
    rows = {tile_key(tile): tiles.find(tile) for tile in known}
    # A suite's tile may be too dear to be a candidate. The model still learns from it, as one of the dearest.
    outside = [tile for tile in known if rows[tile_key(tile)] is None]
    numbers = {key: row for key, row in rows.items() if row is not None}
    numbers |= {tile_key(tile): len(tiles) + index for index, tile in enumerate(outside)}
    added = np.array([[tile[name] for name in tiles.names] for tile in outside], np.int64)
    tiles = TileTable(tiles.names, np.vstack([tiles.values, added.reshape(len(outside), len(tiles.names))]))
    costs = np.append(candidates.costs, [candidates.costs.max(initial=1e-30)] * len(outside))

    space = encode_columns([tiles[name] for name in tiles.names], len(tiles), costs)
    times = {numbers[tile_key(trial.tile)]: trial.median_ms for trial in trials}
    turn = next_turn(space, times, [numbers[tile_key(tile)] for tile in first], count, seed)
    return [tiles.tile(row) for row in turn]
