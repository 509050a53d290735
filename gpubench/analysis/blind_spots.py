"""What could keep the gate from seeing a regression, each as a sentence for the user."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

import pandas as pd

from gpubench.results import Run
from gpubench.results.history import Key, Series, Station
from gpubench.results.table import RunFacts, rows_of
from gpubench.units import listing

# Machines of one history are told apart once each has this many runs, and their times differ by this much.
_LEAST_RUNS, _LEAST_GAP = 2, 0.04


def later_runs(run: Run, table: pd.DataFrame) -> str | None:
    later = [one for one in table["run"].unique() if one.station == Station.of(run) and one.started > run.started]
    if not later:
        return None
    return (
        f"{len(later)} runs in the history are dated after this one ({run.started:%Y-%m-%d}), up to "
        f"{later[-1].started:%Y-%m-%d}, and are left out. If this run is the newest, a clock is wrong."
    )


def renamed_suite(run: Run, history: Mapping[Key, Series]) -> str | None:
    """Warns if a new suite looks like an earlier one that was renamed and has lost cases."""
    latest: dict[str, RunFacts] = {}
    for row in sorted((row for series in history.values() for row in series), key=lambda row: row.run.started):
        latest[row.run.suite] = row.run
    if run.suite.name in latest:
        return None
    own = {row.key.job for row in rows_of(run)}
    for name, last in reversed(latest.items()):
        theirs = {key.job: row for key, series in history.items() for row in series if row.run is last}
        if 2 * len(own & theirs.keys()) > len(own) and (lost := [row for job, row in theirs.items() if job not in own]):
            names = listing([f"{row.layer} {row.key.columns['pass']}" for row in lost], 6)
            return (
                f"the history has no run of '{run.suite.name}', but '{name}' had most of its cases. If the suite was "
                f"renamed, it has lost {names}."
            )
    return None


def mixed_machines(history: Mapping[Key, Series]) -> str | None:
    """Warns if the history mixes hosts of unlike speed, which widens its limits and hides slowdowns."""
    excess: dict[str, dict[RunFacts, list[float]]] = defaultdict(lambda: defaultdict(list))
    for series in history.values():
        recent = series[-60:]
        typical = statistics.median(row.median_ms for row in recent)
        for row in recent:
            excess[row.run.host][row.run].append(math.log(row.median_ms / typical))
    levels = {
        host: statistics.median(map(statistics.median, runs.values()))
        for host, runs in excess.items()
        if len(runs) >= _LEAST_RUNS
    }
    if len(levels) < 2:
        return None
    fastest, *_, slowest = sorted(levels, key=levels.__getitem__)
    if (gap := math.expm1(levels[slowest] - levels[fastest])) < _LEAST_GAP:
        return None
    return (
        f"this history mixes hosts: {slowest} is {gap:.0%} slower than {fastest}, which can hide a slowdown. "
        "Give each its own history by running it with --machine NAME."
    )
