"""The second stage: times a job's best few tiles in turn, so that a drifting clock or a lucky trial picks none."""

import math

from gpubench.backends import Tile
from gpubench.measure.stopping import WARM_UP_S
from gpubench.runner.tuner.lab import Lab
from gpubench.runner.tuner.state import Tuning
from gpubench.tuning.cache import tile_key
from gpubench.tuning.effort import Profile
from gpubench.worker import WorkerFailure
from gpubench.worker.requests import Race


def finalists(tuning: Tuning, profile: Profile) -> list[Tile]:
    """The fastest in screening. The baseline is always among them."""
    best, baseline = tuning.ranked[: profile.finalists], tuning.baseline
    return best if baseline is None or baseline in best else [*best[:-1], baseline]


def _contenders(tuning: Tuning, profile: Profile) -> list[Tile]:
    """The finalists. Where launches are dear enough to need a slice, a tile has to be clearly ahead of the baseline."""
    best, baseline = finalists(tuning, profile), tuning.baseline
    if tuning.screened == tuning.job or baseline is None:
        return best
    times = {tile_key(trial.tile): trial.median_ms or math.inf for trial in tuning.trials}
    to_beat_ms = times[tile_key(baseline)] / profile.slice_margin
    return [tile for tile in best if tile == baseline or times[tile_key(tile)] < to_beat_ms]


def race_s(tuning: Tuning, profile: Profile) -> float:
    """What the job's race is expected to take: a lap to bind its tiles, the warm-up, and the timed laps."""
    count, rule = len(_contenders(tuning, profile)), profile.race
    if count < 2:
        return 0.0
    lap_s = count * tuning.best_ms / 1e3
    return lap_s + WARM_UP_S + max(rule.least * lap_s, min(rule.most * lap_s, rule.seconds))


def race_times(tuning: Tuning, tiles: list[Tile], lab: Lab) -> list[float] | None:
    """Times the tiles in turn and returns their medians, or None if one failed."""
    lab.report(tuning.job, "finalists")
    try:
        with lab.budget.spending():
            return lab.worker.ask(Race(tuning.screened, tuple(tiles)))
    except WorkerFailure:
        return None


def race(tuning: Tuning, lab: Lab) -> list[Tile]:
    """Every tile that worked, best first. Without a race the order is the screening's."""
    profile = lab.effort.profile
    entrants = _contenders(tuning, profile)
    others = [tile for tile in tuning.ranked if tile not in entrants]
    if len(entrants) < 2:
        return [*entrants, *others]
    times = race_times(tuning, entrants, lab) if lab.budget.left_s > 0 else None
    if times is None:  # confirming takes the tiles one at a time, and finds the one that failed
        return tuning.ranked
    margin = profile.margin if tuning.screened == tuning.job else profile.slice_margin
    scores = [ms / (margin if tile == tuning.baseline else 1) for ms, tile in zip(times, entrants, strict=True)]
    order = sorted(range(len(entrants)), key=scores.__getitem__)
    return [*(entrants[index] for index in order), *others]
