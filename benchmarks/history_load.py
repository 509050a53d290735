"""Times `gpubench history` on years of nightly runs, made by repeating a real result's cases with noise."""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from msgspec import structs

from gpubench.results import Run, read_run, write_run

CASES, MOST_S, MOST_BYTES = 100, 10, 1e9
# Reports its own peak memory in kilobytes. getrusage would include that of the process which started it.
MEASURED = (
    "import atexit, sys; from gpubench.cli import main; "
    "atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)); "
    "main()"
)


def widened(result: Path) -> Run:
    """A real result with its cases repeated, as distinct ones, to make CASES."""
    run = read_run(result)
    run.cases = [
        structs.replace(case, layer=f"layer{index}", shape=case.shape | {"batch": index + 1})
        for index, case in zip(range(CASES), itertools.cycle(run.cases))
    ]
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    run, generator = widened(parser.parse_args().result), random.Random(0)
    usual = [case.median_ms or 1 for case in run.cases]
    with tempfile.TemporaryDirectory() as folder:
        for night in range(1, 3651):
            run.id, run.started = str(night), run.started + timedelta(days=1)
            for case, ms in zip(run.cases, usual, strict=True):
                case.median_ms = ms * generator.gauss(1.2 if night > 1000 else 1, 0.01)
            write_run(run, Path(folder, f"{night}.json"))
            if night in (1825, 3650):
                began = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, "-c", MEASURED, "history", folder], capture_output=True, check=True
                )
                seconds, peak = time.perf_counter() - began, 1024 * int(done.stderr)
                size = sum(path.stat().st_size for path in Path(folder).iterdir())
                print(
                    f"{night} runs of {CASES} cases, {size / 1e6:.0f} MB of files: {seconds:.1f} s, {peak / 1e6:.0f} MB"
                )
    return int(seconds >= MOST_S or peak >= MOST_BYTES)


if __name__ == "__main__":
    raise SystemExit(main())
