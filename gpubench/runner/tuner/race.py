"""The second stage: times a job's best few tiles in turn, so that a drifting clock or a lucky trial picks none."""

from gpubench.backends import Tile
from gpubench.measure.stopping import RACE, WARM_UP_S
from gpubench.runner.tuner.lab import Lab
from gpubench.runner.tuner.state import Tuning
from gpubench.tuning.effort import Profile
from gpubench.worker import WorkerFailure
from gpubench.worker.requests import Race


def finalists(tuning: Tuning, profile: Profile) -> list[Tile]:
    """The fastest in screening. The baseline is always among them."""
    best, baseline = tuning.ranked[: profile.finalists], tuning.baseline
    return best if baseline is None or baseline in best else [*best[:-1], baseline]


def _entrants(tuning: Tuning, profile: Profile) -> list[Tile]:
    """Where launches are dear enough to need a slice, only tiles that were screened ahead of the baseline race it."""
    best, baseline = finalists(tuning, profile), tuning.baseline
    if tuning.screened != tuning.job and baseline in best:
        best = best[: best.index(baseline) + 1]
    return best if len(best) > 1 else []


def race_s(tuning: Tuning, lab: Lab) -> float:
    """What the job's race is expected to take."""
    lap_s = len(_entrants(tuning, lab.effort.profile)) * tuning.best_ms / 1e3
    rule = RACE[lab.worker.hello().device.kind]
    return lap_s and WARM_UP_S + lap_s + max(rule.least * lap_s, min(rule.most * lap_s, rule.seconds))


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
    entrants = _entrants(tuning, profile)
    times = race_times(tuning, entrants, lab) if entrants and lab.budget.left_s > 0 else None
    if times is None:  # confirming takes the tiles one at a time, and finds the one that failed
        return tuning.ranked
    margin = profile.margin if tuning.screened == tuning.job else profile.slice_margin
    scores = [ms / (margin if tile == tuning.baseline else 1) for ms, tile in zip(times, entrants, strict=True)]
    order = sorted(range(len(entrants)), key=scores.__getitem__)
    return [*(entrants[index] for index in order), *(tile for tile in tuning.ranked if tile not in entrants)]
