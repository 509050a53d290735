"""The commands on a GPU."""

import json
import shlex
from pathlib import Path

import pytest

from gpubench.results import read_run
from gpubench.suite import Selection, expand, load_suite
from tests.conftest import ROOT, some

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layers", ["[mas]*", some(False, "*")])
def test_run_tunes_checks_and_times_smoke_on_both_backends(cli, layers):
    cases = len(expand(load_suite("smoke"), Selection(layers=[layers])))
    done = cli("run", "smoke", "--layer", layers, "--trials", 2, "--out", "r.json")
    assert max(map(len, done.stdout.splitlines())) <= 80 and "CPU" not in done.stdout
    run = read_run("r.json")
    assert run.device.kind == "cuda" and run.device.uuid.startswith("GPU-") and run.ceilings["float32"] > 0
    assert [case.backend for case in run.cases] == ["cupy", "numba"] * cases
    assert run.launch_floor_ms.keys() == {"graph", "launch"} and min(run.launch_floor_ms.values()) > 0
    assert any("near_floor" in case.flags for case in run.cases)
    for case in run.cases:
        assert (case.status, case.timing.method, case.timing.flush, len(case.trials)) == ("ok", "graph", True, 2)
        assert case.median_ms > 0 and case.usage.registers > 0 and 0 < case.usage.occupancy <= 1
        assert case.conditions.temperature_c is not None


def test_profile_prints_an_ncu_command_whose_target_runs(cli):
    done = cli("profile", "smoke", "--layer", "matmul", "--backend", "cupy", "--no-tune", "--no-flush")
    words = shlex.split(next(line for line in done.stdout.splitlines() if line.startswith("  ncu ")))
    assert "matmul_forward_cupy/" in words
    (row,) = json.loads(cli(*words[words.index("gpubench") + 1 :], "--format", "json").stdout)
    assert (row["status"], row["tile_source"]) == ("ok", "file")
    assert "warm L2" in cli("report", "results").stdout


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        ("numba_dense.py", ["smoke", "--layer", "dense", "--backend", "numba", "--kernel", "one_output_a_thread"]),
        ("cupy_leaky_relu.py", [ROOT / "examples/leaky_relu.toml", "--backend", "cupy"]),
    ],
)
def test_the_example_plugins_are_tuned_checked_and_timed(cli, example, arguments):
    cli("run", *arguments, "--plugin", ROOT / "examples" / example, "--out", "r.json")
    (case,) = read_run("r.json").cases
    assert (case.status, case.timing.method, [trial.status for trial in case.trials]) == ("ok", "graph", ["ok"] * 3)


PLUGIN = '''
import cupy, numpy as np
from gpubench import plugin

SOURCE = """extern "C" __global__ void multiply(const float* a, const float* b, float* y, long long shift) {
  float sum = 0;
  for (int k = 0; k < 8; k++) sum += a[threadIdx.x / 8 * 8 + k] * b[k * 8 + threadIdx.x % 8];
  y[threadIdx.x + shift] = sum;
}"""

def launcher(buffers, shift=0):
    kernel = cupy.RawKernel(SOURCE, "multiply")
    arguments = (buffers["x"], buffers["w"], buffers["y"], np.int64(shift))
    return lambda stream: kernel((1,), (64,), arguments, stream=stream)

@plugin.kernel("matmul", backend="cupy", space={"n": [1, 2, 3]})
def illegal(case, tile, buffers):
    return launcher(buffers, 2**42 if tile["n"] == 2 else 0)

@plugin.kernel("matmul", backend="cupy")
def waits(case, tile, buffers):
    launch = launcher(buffers)
    return lambda stream: (launch(stream), stream.synchronize())

@plugin.kernel("matmul", backend="cupy")
def side_stream(case, tile, buffers):
    launch, side = launcher(buffers), cupy.cuda.Stream(non_blocking=True)
    return lambda stream: launch(side)
'''


@pytest.fixture
def misbehaving(cli):
    def run(kernel, code=0):
        Path("mine.py").write_text(PLUGIN)
        Path("s.toml").write_text('[[layer]]\nop = "matmul"\nm = 8\nn = 8\nk = 8\n')
        cli(
            "run",
            "s.toml",
            "--backend",
            "cupy",
            "--plugin",
            "mine.py",
            "--kernel",
            kernel,
            "--out",
            "r.json",
            code=code,
        )
        return read_run("r.json").cases[0]

    return run


def test_an_illegal_address_in_the_middle_of_three_tiles_costs_one_trial(misbehaving):
    case = misbehaving("illegal")
    assert case.status == "ok" and [trial.status for trial in case.trials] == ["ok", "crashed", "ok"]


def test_a_launcher_that_cannot_be_captured_falls_back_to_plain_launches(misbehaving):
    case = misbehaving("waits")
    assert (case.status, case.timing.method) == ("ok", "launch") and "host_bound" in case.flags


def test_a_kernel_on_a_side_stream_gets_no_time(misbehaving):
    case = misbehaving("side_stream", code=1)
    assert (case.status, case.median_ms) == ("wrong", None) and "stream" in case.reason


def test_doctor_and_a_gpu_that_does_not_exist(cli):
    status = {row["check"]: row["status"] for row in json.loads(cli("doctor", "--format", "json").stdout)}
    assert status["cupy"] == status["numba"] == "ok"
    assert "cuda:0" in cli("run", "smoke", "--device", "cuda:99", code=3).stderr
