import json
import math
import subprocess
import sys
import time
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from benchmarks import race
from benchmarks.race_track import fill_with_noise
from gpubench import load_suite
from gpubench.backends import kernel_for
from gpubench.devices import open_device
from gpubench.ops import Case, Matmul
from gpubench.suite import expand
from tests.backends.test_compile import device
from tests.conftest import ROOT

PRODUCT = "matmul m=48 n=32 k=40"


def run_race(workdir, *arguments):
    out = workdir / "race.jsonl"
    command = [sys.executable, "-m", "benchmarks.race", *map(str, arguments), "--out", out]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, [json.loads(line) for line in out.read_text().splitlines()]


def record(layer, backend, ms, round_=1, op="attention"):
    facts = {"layer": layer, "batch": 1, "pass": "forward", "dtype": "bfloat16", "op": op, "flops": 1}
    return facts | {"backend": backend, "round": round_, "ms": ms, "method": "graph"}


def test_its_own_shapes_cover_every_target():
    cases = [entry.case for entry in expand(load_suite(ROOT / "benchmarks" / "race.toml"))]
    records = [
        record(str(number), backend, 1, op=case.op.name) | {"dtype": case.dtype, "flops": case.flops}
        for number, case in enumerate(cases)
        for backend in ("cupy", "torch")
    ]
    assert race.summary_of(records, device(90), 0)[0].count(") met") == 3


def test_the_spread_has_the_cheapest_tiles_and_dearer_ones_than_the_tuner_tries():
    kernel = kernel_for("cpu", Case(Matmul(m=512, n=512, k=512), "forward", "float32"), open_device("cpu").info)
    kernel.space, kernel.cost = lambda: {"x": list(range(10, 60))}, lambda tile: tile["x"]
    kernel.default_tile, kernel.impossible = lambda given: {"x": 11}, lambda tile: "odd" * (tile["x"] == 13)
    kernel.costs = lambda tiles: np.where(tiles["x"] == 13, math.inf, tiles["x"])
    assert [tile["x"] for tile in race.spread_of_tiles(kernel, 6)] == [10, 12, 14, 15, 22, 30]
    assert race.spread_of_tiles(kernel, 0) == []


def test_our_fastest_backend_and_tile_stand_against_pytorch():
    records = [record("a", "cupy", 8), record("a", "triton", 5), record("a", "torch", 1), record("a", "cupy", 4, 2)]
    records += [record("b", "cupy", 1), record("b", "torch", 1), record("c", "cupy", 1)]
    table = race.standings(records)
    assert (table["over PyTorch"][:2].tolist(), table["over default"].tolist()) == ([0.25, 1], [1.25, 1, 1])
    (whole, is_well), (cut, is_well_so_far) = (race.summary_of(records, device(90), left) for left in (0, 3))
    assert "attention, 2 cases: 0.50 of PyTorch's speed (target 0.7) MISSED" in whole and not is_well
    assert "float32 conv: not measured" in cut and "3 heats are left" in cut and is_well_so_far


def test_noise_fills_a_buffer_of_many_periods():
    array = np.full((7, 500_001), np.nan, ml_dtypes.bfloat16)
    fill_with_noise(open_device("cpu"), array, is_positive=False)
    assert array.astype(np.float32).std(axis=1) == pytest.approx([3**-0.5] * 7, rel=0.01)


def test_a_heat_that_fails_is_recorded_and_the_race_goes_on():
    cpu = open_device("cpu").info
    (heat,) = race.heats_of("add batch=2 features=64 pass=forward", cpu, ["cpu"], 1)
    broken = replace(heat, facts=heat.facts | {"backend": "missing"})
    records = list(race.results_of([broken, heat], cpu, time.monotonic() + 120))
    summary, is_well = race.summary_of(records, cpu, 0)
    assert records[1]["ms"] > 0 and "missing: FAILED" in summary and not is_well


def test_a_race_that_was_cut_short_resumes_and_splits_pytorchs_launch(workdir):
    pytest.importorskip("torch")
    arguments = PRODUCT, "--device", "cpu", "--backend", "torch"
    assert "1 heats are left" in run_race(workdir, *arguments, "--seconds", 0)[0]
    _, (heat,) = run_race(workdir, *arguments, "--resume")
    assert any(name.startswith("aten::") and us > 0 for name, us in heat["parts_us"].items())
    assert run_race(workdir, *arguments, "--resume")[1] == [heat]


@pytest.mark.gpu
def test_a_gpus_tiles_are_timed_as_graphs(workdir):
    summary, heats = run_race(workdir, PRODUCT, "--device", "cuda", "--backend", "cupy", "--tiles", 3)
    assert [(heat["round"], len(heat["trials"]), heat["method"]) for heat in heats] == [
        (1, 1, "graph"),
        (2, 2, "graph"),
    ]
    assert all(trial["usage"]["registers"] for heat in heats for trial in heat["trials"]) and "cupy" in summary
