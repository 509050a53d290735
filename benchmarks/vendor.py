"""Times gpubench's tuned kernels beside PyTorch's, interleaved in one process, and holds them to the targets."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import gpubench
from benchmarks.peer import interleaved_ms, open_beside_pytorch
from gpubench.backends import kernel_for
from gpubench.cli.progress import ConsoleProgress
from gpubench.results import Run
from gpubench.results.roofline import VENDOR
from gpubench.runner.doctor import find_devices
from gpubench.suite import Selection, expand


def targets(times: pd.DataFrame, run: Run) -> list[tuple[str, float, float]]:
    """Each target's name, figure and least allowed value. A case that is missing makes its figure NaN."""

    def speed(rows: pd.DataFrame, ours: str, theirs: str = VENDOR) -> float:
        sums = rows.reindex(columns=[ours, theirs]).sum(skipna=False)
        return float(sums[theirs] / sums[ours]) if len(rows) else float("nan")

    conv, dense, pools = (times[times["op"].str.contains(op)] for op in ("conv", "dense", "pool"))
    if run.device.kind == "cpu":
        return [
            ("conv passes summed, over PyTorch", speed(conv, "cpu"), 1.0),
            ("worst conv pass, over PyTorch", (conv[VENDOR] / conv["cpu"]).min(skipna=False), 0.7),
            ("dense passes summed, over PyTorch", speed(dense, "cpu"), 0.8),
            ("pool passes summed, over PyTorch", speed(pools, "cpu"), 1.0),
        ]
    floors = {"float32": 0.9, "tf32": 0.6, "float16": 0.6}
    single, pools = times[times["dtype"] == "float32"], pools[pools["dtype"] == "float32"]
    bandwidth = pools["bytes"].sum() / pools["cupy"].sum(skipna=False) / 1e6
    return [
        *(
            (f"{dtype} {name} passes summed, over PyTorch", speed(rows[rows["dtype"] == dtype], "cupy"), floor)
            for dtype, floor in floors.items()
            for name, rows in (("conv", conv), ("dense", dense))
        ),
        ("float32 pool passes summed, over PyTorch", speed(pools, "cupy"), 1.0),
        ("pools, over copy bandwidth", bandwidth / run.ceilings["copy"], 0.8),
        ("numba, over cupy", speed(single, "numba", "cupy"), 0.6),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="alexnet")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--budget", type=float)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--summary", type=Path, help="also write the verdicts here")
    arguments = parser.parse_args()
    suite, on_cpu = gpubench.load_suite(arguments.suite), arguments.device == "cpu" or find_devices()[0].kind == "cpu"
    dtypes = ["float32"] if on_cpu else ["float32", "tf32", "float16"]
    with tempfile.TemporaryDirectory() as folder:  # this run tunes and checks; its times are not used
        options: dict[str, Any] = {"device": arguments.device, "backends": [VENDOR], "dtypes": dtypes}
        options |= {"budget": arguments.budget, "trials": arguments.trials, "samples": 1}
        run = gpubench.run(suite, progress=ConsoleProgress(True), out=Path(folder, "tuned.json"), **options)
    device = open_beside_pytorch(arguments.device)  # only now: a GPU in exclusive-process mode admits one process
    rows = []
    for entry in expand(suite, Selection(dtypes=dtypes)):
        case = entry.case
        wanted = entry.layer, case.pass_, case.dtype, case.op.batch, "ok"
        passed = [r for r in run.cases if (r.layer, r.pass_, r.dtype, r.batch, r.status) == wanted]
        facts = {"layer": entry.layer, "op": case.op.name, "pass": case.pass_, "dtype": case.dtype, "bytes": case.bytes}
        rows.append(facts | (interleaved_ms(device, case, passed) if passed else {}))
        for result in passed:
            kernel_for(result.backend, case, device.info).release()
    times = pd.DataFrame(rows)
    if VENDOR not in times:
        print(f"The torch backend ran nothing: {next(r.reason for r in run.cases if r.backend == VENDOR)}")
        return 3
    shown = times.drop(columns=["op", "bytes"]).assign(speed=times[VENDOR] / times["cpu" if "cpu" in times else "cupy"])
    print(f"{device.info.name}, {device.info.architecture}; median ms\n{shown.round(3).to_string(index=False)}\n")
    verdicts = targets(times, run)
    summary = "".join(
        f"{name}: {figure:.2f} (target {least}) {'met' if figure >= least else 'MISSED'}\n"
        for name, figure, least in verdicts
    )
    print(summary, end="")
    if arguments.summary:
        arguments.summary.write_text(summary)
    return run.exit_code or int(not all(figure >= least for _, figure, least in verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
