"""Races each backend's kernels at many tiles beside PyTorch's. It computes no references, so it checks nothing.

A heat is one backend on one case. The first round times every case at its default tile, and the second a spread of
other tiles, so a race that is cut short still covers the most shapes. Each heat adds a line of JSON to --out, with each
tile's time and guessed cost, and the best launch split into its kernels.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpubench
from benchmarks.race_track import run_heat
from gpubench.backends import Kernel, Tile, kernel_for, load_backend
from gpubench.backends.kernel import Build, Origin
from gpubench.backends.registry import backends, baseline_backend
from gpubench.backends.tiles import TileTable
from gpubench.devices import DeviceInfo
from gpubench.errors import GpubenchError
from gpubench.runner.doctor import find_devices
from gpubench.suite import expand
from gpubench.suite.limits import SEARCH_SPACE

_FARTHEST = 3  # times the cheapest tile's cost. The tuner stops sooner, and the race shows whether it should
_TILES_S = 20  # after which a heat of ours starts no more tiles
_HEAT_LIMIT_S = 90  # after which it is taken to hang
_MOST_COMPILERS = 16
_LARGE_FLOPS = 1e11
# A GPU's cases as a query, and the least geometric mean of their speed over PyTorch's.
_TARGETS = {
    "float32 conv": ("op == 'conv' and dtype == 'float32'", 0.9),
    "large bfloat16 products": (f"op in ('dense', 'matmul') and dtype == 'bfloat16' and flops >= {_LARGE_FLOPS}", 0.9),
    "attention": ("op == 'attention'", 0.7),
}
_CASE = ["layer", "batch", "pass", "dtype"]

Record = dict[str, Any]


@dataclass(frozen=True)
class Heat:
    facts: Record  # which tell it from every other
    kernel: Kernel
    tiles: list[Tile]


def spread_of_tiles(kernel: Kernel, count: int) -> list[Tile]:
    """Other tiles than the default: half of them the cheapest by the kernel's guess, and half spaced over the rest."""
    table, default = TileTable.of(kernel.space(), SEARCH_SPACE), kernel.default_tile({})
    costs = kernel.costs(table)
    order = np.argsort(costs, kind="stable")
    order = order[np.isfinite(costs[order]) & (costs[order] <= _FARTHEST * costs.min())]
    cheapest, rest = np.split(order[order != table.find(default)], [count - count // 2])
    spaced = rest[np.unique(np.linspace(len(rest) - 1, 0, min(count // 2, len(rest)), dtype=int))]
    return [table.tile(row) for row in (*cheapest, *spaced)]


def heats_of(suite: str, device: DeviceInfo, names: list[str], tiles: int) -> list[Heat]:
    """PyTorch tries all of its forms in the first round, as every ratio rests on its best."""
    first, second = [], []
    for entry in expand(gpubench.load_suite(suite)):
        case = entry.case
        for name in (name for name in names if case.op.name in load_backend(name)):
            kernel = kernel_for(name, case, device)
            if kernel.unsupported():
                continue
            facts = dict(zip(_CASE, (entry.layer, case.op.batch, case.pass_, case.dtype), strict=True))
            facts |= {"op": case.op.name, "flops": case.flops, "bytes": case.bytes, "backend": name}
            facts |= {"device": device.name}
            is_vendor = kernel.origin is Origin.VENDOR
            others = spread_of_tiles(kernel, SEARCH_SPACE if is_vendor else tiles - 1)
            first.append(Heat(facts | {"round": 1}, kernel, [kernel.default_tile({}), *others * is_vendor]))
            second += [Heat(facts | {"round": 2}, kernel, others)] if others and not is_vendor else []
    return first + second


def results_of(heats: list[Heat], device: DeviceInfo, ends: float) -> Iterator[Record]:
    """Other processes compile ahead. One process times, and a fresh one takes over after a fault or a hang."""
    spawn, compilers = multiprocessing.get_context("spawn"), min(max((os.cpu_count() or 1) - 1, 1), _MOST_COMPILERS)
    with ExitStack() as stack:
        track = stack.enter_context(spawn.Pool(1))
        needs = [{build.key: build for tile in heat.tiles for build in heat.kernel.builds(tile)} for heat in heats]
        builds = {key: build for need in needs for key, build in need.items()}
        pool = stack.enter_context(spawn.Pool(compilers, os.nice, (10,))) if builds else track
        built = {key: pool.apply_async(Build.run, (build,)) for key, build in builds.items()}
        for heat, need in zip(heats, needs, strict=True):
            for key in need:
                built[key].wait(min(max(ends - time.monotonic(), 0), _HEAT_LIMIT_S))
            if (left_s := ends - time.monotonic()) <= 0:
                return
            seconds = _HEAT_LIMIT_S if heat.kernel.origin is Origin.VENDOR else _TILES_S
            arguments = device.label, heat.facts["backend"], heat.kernel.case, heat.tiles, seconds
            try:
                found = track.apply_async(run_heat, arguments).get(min(left_s, _HEAT_LIMIT_S))
            except Exception as error:
                if time.monotonic() >= ends:
                    return
                found = {"error": str(error) or f"its process died, or gave no answer in {_HEAT_LIMIT_S} s"}
                track.terminate()
                track = stack.enter_context(spawn.Pool(1))
            yield heat.facts | found


def standings(records: list[Record]) -> pd.DataFrame:
    """A row a case: each backend's least milliseconds, and our fastest's speed over PyTorch and over our defaults."""
    timed, baseline = pd.DataFrame([record for record in records if "ms" in record]), baseline_backend()
    index = [*_CASE, "op", "flops"]
    table = timed.pivot_table("ms", index, "backend", "min", sort=False)
    ours = timed[timed["backend"] != baseline]
    best, default = (rows.groupby(index)["ms"].min() for rows in (ours, ours[ours["round"] == 1]))
    table["over default"] = default / best
    table["over PyTorch"] = table.get(baseline, np.nan) / best
    return table.rename_axis(columns=None).reset_index()


def verdicts(table: pd.DataFrame, is_complete: bool) -> tuple[list[str], bool]:
    """A line a target, and whether any was missed. Only a whole race can miss one."""
    lines, is_missed = [], False
    for name, (query, least) in _TARGETS.items():
        if not (speeds := table.query(query)["over PyTorch"].dropna().tolist()):
            lines.append(f"{name}: not measured")
            continue
        mean = statistics.geometric_mean(speeds)
        verdict = "met" if mean >= least else "MISSED" if is_complete else "not yet met"
        lines.append(f"{name}, {len(speeds)} cases: {mean:.2f} of PyTorch's speed (target {least}) {verdict}")
        is_missed |= verdict == "MISSED"
    return lines, is_missed


def summary_of(records: list[Record], device: DeviceInfo, heats_left: int) -> tuple[str, bool]:
    """The text, and whether all is well."""
    lines, is_missed = [f"{device.name}: median ms. Nothing here was checked against a reference."], False
    if any("ms" in record for record in records):
        table = standings(records)
        lines.append(table.drop(columns=["op", "flops"]).to_string(index=False, na_rep="", float_format="%.4g"))
        targets, is_missed = verdicts(table, not heats_left) if device.kind == "cuda" else ([], False)
        lines += targets
    if records and all(record["backend"] != baseline_backend() for record in records):
        lines.append("PyTorch took no part. On a GPU it needs a CUDA build, which make bench installs.")
    if len({record["method"] for record in records if "method" in record}) > 1:
        direct = {record["backend"] for record in records if record.get("method") == "launch"}
        lines.append(f"Some launches of {', '.join(sorted(direct))} were timed directly, and the rest as graphs.")
    for record in records:
        for why in {"error", "declined"} & record.keys():
            name = " ".join(str(record[key]) for key in (*_CASE, "backend"))
            lines.append(f"{name}: {'FAILED' if why == 'error' else 'skipped'}: {record[why].strip()[:200]}")
    if heats_left:
        lines.append(f"{heats_left} heats are left; --resume runs them.")
    return "\n".join(lines) + "\n", not (is_missed or any("error" in record for record in records))


def _device(name: str) -> DeviceInfo:
    for device in find_devices(gpus=name != "cpu"):
        if name in ("auto", device.kind, device.label):
            return device
    raise SystemExit(f"there is no device '{name}'; gpubench devices lists them")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", default=str(Path(__file__).with_suffix(".toml")))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--backend", action="append", choices=list(backends()), help="by default all but numba")
    parser.add_argument("--tiles", type=int, default=12, help="of each of our kernels, with its default")
    parser.add_argument("--seconds", type=float, default=3600, help="after which the race is cut short")
    parser.add_argument("--out", type=Path, default=Path("results/race.jsonl"))
    parser.add_argument("--resume", action="store_true", help="keep the heats that --out has, and run the rest")
    parser.add_argument("--summary", type=Path, help="also write the table here")
    arguments = parser.parse_args()
    ends, device = time.monotonic() + arguments.seconds, _device(arguments.device)
    # numba's kernels have cupy's design, and take many times as long to compile.
    names = arguments.backend or [name for name, one in backends().items() if one.is_installed and name != "numba"]
    names = [name for name in names if device.kind in backends()[name].devices and not backends()[name].spans_devices]
    heats = heats_of(arguments.suite, device, names, max(arguments.tiles, 1))
    if not heats:
        raise SystemExit(f"no backend here has a kernel for these cases on {device.label}")
    earlier = arguments.out.read_text().splitlines() if arguments.resume and arguments.out.exists() else []
    done = {tuple(map(record.get, heats[0].facts)): record for record in map(json.loads, earlier)}
    records = [done[key] for heat in heats if (key := tuple(heat.facts.values())) in done]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("a" if arguments.resume else "w") as log:
        for record in results_of([heat for heat in heats if tuple(heat.facts.values()) not in done], device, ends):
            records.append(record)
            print(json.dumps(record), file=log, flush=True)
            print(f"{len(records)}/{len(heats)}", *(record[key] for key in (*_CASE, "backend")), file=sys.stderr)
    summary, is_well = summary_of(records, device, len(heats) - len(records))
    print(summary, end="")
    if arguments.summary:
        arguments.summary.write_text(summary)
    return int(not is_well)


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except GpubenchError as error:
        raise SystemExit(f"error: {error}") from None
