"""Scores the gate's rule on a real CI history: a CSV file with the columns series and value, oldest first.

Every third run from the 20th on is judged with the one after it against the 20 before, wherever the level is steady
(the medians of ten runs before, of the ten before those, and of ten after lie within 2%). An alarm is false; an
alarm with both runs made 10% slower is a catch.

As in the gate, the limit depends on the number of cases, and the spikes of all the series on that night count. The
values have no unit, so the gate's least change of a microsecond is left out.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from gpubench.analysis.judgement import judge, machine_spike_share

CASES, MOST_FALSE, LEAST_CAUGHT = 29, 0.0025, 0.94
HISTORY, SLOWDOWN = 20, 1.1


def is_steady(times: np.ndarray, night: int) -> bool:
    levels = [np.median(times[first : first + 10]) for first in (night - 20, night - 10, night + 2)]
    return bool(max(levels) <= 1.02 * min(levels))


def alarms(series: list[np.ndarray], cases: int, offset: int) -> np.ndarray:
    """For each steady window, whether it fails as it is, and whether it fails when it is made slower."""
    found = []
    for night in range(HISTORY + offset, max(map(len, series)), 3):
        running = [times for times in series if night < len(times) - 12]
        alone = [judge(times[night - HISTORY : night], times[night], cases=cases) for times in running]
        share = machine_spike_share((one.spike_share for one in alone), HISTORY)
        for times in running:
            if is_steady(times, night):
                past, new = times[night - HISTORY : night], times[night : night + 2]
                found.append([judge(past, new * by, cases=cases, spike_share=share).verdict for by in (1, SLOWDOWN)])
    return np.array(found) == "regression"


def noisier(times: np.ndarray, power: float) -> np.ndarray:
    """The same levels, with each run's ratio to its level raised to this power."""
    levels = pd.Series(times).rolling(21, center=True, min_periods=1).median().to_numpy()
    return np.asarray(times * (times / levels) ** (power - 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--offset", type=int, default=0, help="1 or 2 takes other windows")
    parser.add_argument("--noise", type=float, default=1, help="2 doubles every run's distance from its level")
    arguments = parser.parse_args()
    if not arguments.file.exists():
        print(f"skipped: there is no {arguments.file}")
        return 0
    table = pd.read_csv(arguments.file)
    series = [noisier(rows["value"].to_numpy(float), arguments.noise) for _, rows in table.groupby("series")]
    scores = {}
    for cases in (1, CASES, 188):
        found = alarms(series, cases, arguments.offset)
        if not len(found):
            parser.error(f"{arguments.file} has no steady window; a series needs at least 33 runs")
        false, caught = scores[cases] = found.mean(0)
        print(f"{cases:3} cases, {len(found)} windows: {false:.2%} false alarms, {caught:.1%} of 10% slowdowns caught")
    print(f"target at {CASES} cases: at most {MOST_FALSE:.2%} false alarms, and at least {LEAST_CAUGHT:.0%} caught")
    false, caught = scores[CASES]
    return int(false > MOST_FALSE or caught < LEAST_CAUGHT)


if __name__ == "__main__":
    raise SystemExit(main())
