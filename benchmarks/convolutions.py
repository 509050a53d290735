"""Times the CPU's forward convolutions beside PyTorch's on many networks' shapes, and holds them to the targets."""

import argparse
import statistics
from pathlib import Path

from benchmarks.peer import BRIEF, interleaved_ms, open_beside_pytorch, tuned
from gpubench.results.roofline import VENDOR

SUITES = [str(Path(__file__).with_name(f"{name}.toml")) for name in ("convolutions", "convolutions_held_out")]
LEAST_MEAN, LEAST_CASE = 1.0, 0.8


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--layer", action="append", default=[])
    parser.add_argument("--budget", type=float, help="seconds of tuning for each suite")
    parser.add_argument("--no-tune", action="store_true", help="time the default tiles")
    arguments = parser.parse_args()
    options = {"layers": arguments.layer, "budget": arguments.budget, "tune": not arguments.no_tune}
    device, met = open_beside_pytorch("cpu"), []
    for suite in arguments.suites:
        speeds = {}
        for case, results in tuned(suite, device, backends=["cpu", VENDOR], passes=["forward"], **options):
            name, times = f"{results[0].layer} at batch {case.op.batch}", interleaved_ms(device, case, results, BRIEF)
            speeds[name] = times[VENDOR] / times["cpu"]
            print(f"{name}: {times['cpu']:.3f} ms, PyTorch {times[VENDOR]:.3f}; {speeds[name]:.2f}x", flush=True)
        worst, mean = min(speeds, key=speeds.__getitem__), statistics.geometric_mean(speeds.values())
        print(
            f"{Path(suite).stem}: {len(speeds)} cases, geometric mean {mean:.2f} (target {LEAST_MEAN}), "
            f"least {speeds[worst]:.2f} (target {LEAST_CASE}; {worst})"
        )
        met.append(mean >= LEAST_MEAN and speeds[worst] >= LEAST_CASE)
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
