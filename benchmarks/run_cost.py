"""What the main job costs on the CPU, with empty caches and run again, in steps: sums of that run's own medians."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpubench.results import read_run
from gpubench.tuning.effort import PROFILES

MOST_STEPS = {"empty caches": 30, "run again": 12}
MOST_GB = 6
LEAST_TILES = PROFILES["cpu"].enough  # or all that a kernel has; a case with fewer says so in a note


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the results and the cache")
    arguments, is_met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        for name, most_steps in MOST_STEPS.items():
            out, began = folder / f"{name.replace(' ', '-')}.json", time.monotonic()
            command = [sys.executable, "-m", "gpubench", "run", "alexnet", "--device", "cpu", "--out", str(out)]
            environment = os.environ | {"GPUBENCH_CACHE_DIR": str(folder / "cache")}
            subprocess.run(command, env=environment, capture_output=True, check=True)
            seconds, run = time.monotonic() - began, read_run(out)
            step_s = sum(case.median_ms or 0 for case in run.cases) / 1e3
            gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
            tiles = [len(case.trials) for case in run.cases if case.is_product]
            starved = sum(any("budget ran out" in note for note in case.notes) for case in run.cases)
            print(
                f"{name}: {sum(case.status == 'ok' for case in run.cases)} ok in {seconds:.0f} s, of which "
                f"{run.settings['tuning_s']:.0f} s tuning; a step of {step_s:.2f} s, so {seconds / step_s:.1f} steps "
                f"(target {most_steps}); {gigabytes:.1f} GB (target {MOST_GB}); {min(tiles)} to {max(tiles)} tiles for "
                f"each of {len(tiles)} products, and {starved} cut short of {LEAST_TILES} (target 0)",
                flush=True,
            )
            is_met &= seconds <= most_steps * step_s and gigabytes <= MOST_GB and not starved
    return int(not is_met)


if __name__ == "__main__":
    raise SystemExit(main())
