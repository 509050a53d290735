"""Whether the CPU's slices rank tiles as the full size does.

Tiles from across a case's candidates are timed in turn at both sizes. The figures are the rank correlation between the
two, and how much slower at full size the slice's winner is than the full size's own. A second timing at full size gives
what noise alone makes of both.
"""

import argparse
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from gpubench.backends import Tile, kernel_for
from gpubench.devices import Device, open_device
from gpubench.devices.memory import keep_freed_memory
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.stopping import Stopping
from gpubench.measure.timing import measure
from gpubench.ops import Case
from gpubench.suite import Selection, expand, load_suite
from gpubench.worker import Job, planning
from gpubench.worker.replies import Plan
from gpubench.worker.requests import MakePlan

LEAST_CORRELATION, MOST_LOSS = 0.8, 0.03


def samples_ms(device: Device, case: Case, tiles: list[Tile], count: int) -> np.ndarray:
    """Times the tiles in turn, and gives their milliseconds as [tile, sample]."""
    bench = Bench(device, kernel_for("cpu", case, device.info), Reference(case))
    bound = [bench.bind(tile) for tile in tiles]
    return np.array([series.samples_ms for series in measure([one.timer for one in bound], Stopping(count, count))])


def agreement(guess: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    return float(spearmanr(guess, truth).statistic), float(truth[np.argmin(guess)] / truth.min() - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="alexnet")
    parser.add_argument("--layer", action="append", default=[])
    parser.add_argument("--tiles", type=int, default=8)
    parser.add_argument("--samples", type=int, default=2)
    arguments, device, rows = parser.parse_args(), open_device("cpu"), list[dict[str, Any]]()
    keep_freed_memory()
    for entry in expand(load_suite(arguments.suite), Selection(layers=arguments.layer)):
        kernel = kernel_for("cpu", entry.case, device.info)
        plan = planning.plan(kernel, device, MakePlan(Job(entry.case, "cpu")))
        if not isinstance(plan, Plan) or plan.trial_case == entry.case or not entry.case.op.is_product:
            continue
        candidates = planning.candidates(kernel, plan).tiles
        picks = np.random.default_rng(0).permutation(len(candidates))[: arguments.tiles - 1]
        tiles = [plan.default, *map(candidates.tile, picks)]
        # The least of a tile's samples, since a disturbance only adds time.
        first, second = samples_ms(device, entry.case, tiles, 2 * arguments.samples).reshape(len(tiles), 2, -1).min(2).T
        sliced = samples_ms(device, plan.trial_case, tiles, 2 * arguments.samples).min(1)
        row = {"case": f"{entry.layer} {entry.case.pass_}", "share": plan.trial_case.flops / entry.case.flops}
        figures = *agreement(sliced, np.minimum(first, second)), *agreement(first, second)
        rows.append(
            row | dict(zip(("correlation", "loss", "noise's correlation", "noise's loss"), figures, strict=True))
        )
    frame = pd.DataFrame(rows).set_index("case")
    means = frame.mean()
    print(frame.round(3).to_string(), "\nmeans:", ", ".join(f"{name} {value:.3f}" for name, value in means.items()))
    print(f"targets: a correlation of {LEAST_CORRELATION}, and a loss of at most {MOST_LOSS:.0%}")
    return int(means["correlation"] < LEAST_CORRELATION or means["loss"] > MOST_LOSS)


if __name__ == "__main__":
    raise SystemExit(main())
