"""Runs `gpubench ab` 20 times on equal kernels, and 20 times on one that does 15% more work."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.reruns import COMMAND, PLUGIN

RUNS, MOST_FALSE, LEAST_CAUGHT = 20, 1, 19
SUITE = '[[layer]]\nop = "matmul"\nm = 64\nn = 64\nk = 64\n'


def verdict(folder: Path) -> tuple[str, int]:
    """With the exit code."""
    command = [*COMMAND, "ab", "suite.toml", "--plugin", "new.py", "--base", "base.py", "--device", "cpu"]
    done = subprocess.run([*command, "--format", "json"], cwd=folder, capture_output=True, text=True, check=False)
    (row,) = json.loads(done.stdout)
    print(
        f"{row['verdict']}: {row['ratio']:.3f} ({row['low']:.3f} to {row['high']:.3f}) in {row['pairs']} pairs",
        flush=True,
    )
    return row["verdict"], done.returncode


def main() -> int:
    failures = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "suite.toml").write_text(SUITE)
        (folder / "base.py").write_text(PLUGIN.format(200))
        for name, repeats in (("equal", 200), ("15% slower", 230)):
            (folder / "new.py").write_text(PLUGIN.format(repeats))
            began, verdicts = time.monotonic(), Counter(verdict(folder) for _ in range(RUNS))
            print(f"{name}: {dict(verdicts)}, in {(time.monotonic() - began) / RUNS:.0f} s a run")
            # Equal kernels fail by any exit but 0. A slower one is caught only by its own verdict.
            failures.append(
                sum(n for (_, code), n in verdicts.items() if code) if repeats == 200 else verdicts["slower", 1]
            )
    print(f"failed: {failures[0]} equal (target at most {MOST_FALSE}), {failures[1]} slower (target {LEAST_CAUGHT})")
    return int(failures[0] > MOST_FALSE or failures[1] < LEAST_CAUGHT)


if __name__ == "__main__":
    sys.exit(main())
