"""Scores gpubench.tuning.search on search spaces that were timed exhaustively on real GPUs.

A space is a CSV file with a column a parameter and then time_ms, empty where the configuration failed. The score is
the optimum over the best found, as the median over seeds, averaged over the spaces.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd

from gpubench.tuning import search

TARGETS = {50: 0.92, 100: 0.97}
TARGET_MS_A_TRIAL = 20


def score(path: Path, seeds: range) -> tuple[list[float], float]:
    """The median score at each budget, and the search's own milliseconds a trial."""
    table = pd.read_csv(path)
    candidates = [
        {str(name): value for name, value in row.items()} for row in table.drop(columns="time_ms").to_dict("records")
    ]
    times = {id(candidate): ms for candidate, ms in zip(candidates, table["time_ms"], strict=True)}
    began = time.perf_counter()
    # The search does not look at its budget, so a shorter one is the start of a longer one.
    runs = [search(candidates, lambda c: times[id(c)], trials=max(TARGETS), seed=seed).trials for seed in seeds]
    overhead_ms = 1e3 * (time.perf_counter() - began) / sum(map(len, runs))
    found = [[min((ms for _, ms in run[:budget] if ms), default=float("inf")) for run in runs] for budget in TARGETS]
    return [statistics.median(table["time_ms"].min() / ms for ms in best) for best in found], overhead_ms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="more than 1 spoils the time a trial")
    arguments = parser.parse_args()
    tables = sorted(arguments.folder.glob("*.csv*"))
    paths = [
        path for path in tables if pd.read_csv(path, nrows=0).columns[-1] == "time_ms" and "samples" not in path.name
    ]
    if not paths:
        print(f"skipped: {arguments.folder} has no search spaces")
        return 0
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        rows = [[*scores, ms] for scores, ms in pool.map(score, paths, [seeds] * len(paths))]
    frame = pd.DataFrame(rows, [path.name.split(".")[0] for path in paths], [*TARGETS, "ms a trial"])
    means, slowest = frame.mean(), frame["ms a trial"].max()
    print(frame.round(3).to_string())
    for budget, target in TARGETS.items():
        print(f"at {budget} trials: {means[budget]:.3f} (target {target})")
    print(f"slowest: {slowest:.1f} ms a trial (target under {TARGET_MS_A_TRIAL})")
    return int(any(means[budget] < target for budget, target in TARGETS.items()) or slowest >= TARGET_MS_A_TRIAL)


if __name__ == "__main__":
    raise SystemExit(main())
