"""The commands on the CPU, as a user runs them."""

import json
import statistics
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gpubench
from gpubench.suite import expand
from tests.conftest import ROOT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_run_without_a_gpu_says_so_and_saves_a_whole_result(cli):
    done = cli("run", "smoke", "--machine", "rig", "--tag", "night=1", **NO_GPU)
    assert "No NVIDIA GPU" in done.stderr and "CPU results" in done.stdout
    assert f"{len(expand(gpubench.load_suite('smoke')))} ok." in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80 and "…" not in done.stdout
    (path,) = Path("results/smoke").glob("*/*.json")
    run = json.loads(path.read_text())
    assert (run["format"], run["complete"], run["tags"], run["machine"]["name"]) == (1, True, {"night": "1"}, "rig")
    assert run["device"]["kind"] == "cpu" and run["ceilings"].keys() == {"copy", "float32"}
    for case in run["cases"]:
        assert case["median_ms"] == statistics.median(case["samples_ms"]) > 0
        assert case["check"]["error"] <= case["check"]["bound"] and case["timing"] == {
            "method": "clock",
            "flush": False,
        }
        assert case["tile"] in [trial["tile"] for trial in case["trials"]] and case["conditions"]["load_average"] >= 0
    assert cli("report", path).stdout == done.stdout
    frame = gpubench.load_results("results")
    assert list(frame["median_ms"]) == [
        row["median_ms"] for row in json.loads(cli("report", path, "--format", "json").stdout)
    ]


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_the_vendor_joins_a_run_and_gives_ratios(cli):
    done = cli(
        "run",
        "smoke",
        "--layer",
        "conv",
        "--backend",
        "torch",
        "--no-tune",
        "--format",
        "json",
        "--out",
        "r.json",
        **NO_GPU,
    )
    rows = json.loads(done.stdout)
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        assert (ours["backend"], theirs["backend"]) == ("cpu", "torch")
        assert ours["vs_vendor"] == pytest.approx(theirs["median_ms"] / ours["median_ms"])
    assert "/torch" in cli("report", "r.json").stdout
    assert {
        row["tile"]["channels_last"]
        for row in json.loads(cli("report", "r.json", "--trials", "--format", "json").stdout)
    } == {0, 1}


def test_profile_explains_each_case(cli):
    rows = json.loads(cli("profile", "smoke", "--no-tune", "--format", "json", **NO_GPU).stdout)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert {row["limit"] for row in rows if "pool" in row["op"]} == {"memory"}
    assert all(row["roofline"] == pytest.approx(row["roofline_ms"] / row["median_ms"]) for row in rows)


def test_a_dump_reproduces_its_case(cli):
    cli("verify", "smoke", "--layer", "dense", "--layer", "conv", "--batch", 3, "--batch", 5, "--dump", "d", **NO_GPU)
    assert len(list(Path("d").iterdir())) == 12 and not Path("results").exists()
    d = np.load("d/dense.coefficient.float32.cpu.b5.npz")
    np.testing.assert_allclose(d["y"], d["x"] @ d["w"].T + d["b"], atol=1e-5)
    np.testing.assert_allclose(d["dw"], d["dy"].T @ d["x"], atol=1e-5)
    d = np.load("d/conv.coefficient.float32.cpu.b3.npz")
    np.testing.assert_allclose(d["db"], (d["dy"] * (d["y"] > 0)).sum((0, 2, 3)), atol=1e-4)


def test_a_case_too_large_for_memory_is_exit_3_with_its_size_and_stops_no_other(cli):
    Path("big.toml").write_text("".join(f'[[layer]]\nop = "matmul"\nm = {m}\nn = {m}\nk = 8\n' for m in (4_000_000, 8)))
    huge, small = json.loads(cli("run", "big.toml", "--no-tune", "--format", "json", code=3, **NO_GPU).stdout)
    assert huge["status"] == "skipped" and " TB of memory" in huge["reason"] and small["status"] == "ok"


def test_a_dtype_that_the_backend_lacks_is_skipped_and_no_case_run_is_exit_3(cli):
    assert (
        "1 ok, 1 skipped"
        in cli("verify", "smoke", "--layer", "matmul", "--dtype", "float32", "--dtype", "half", **NO_GPU).stdout
    )
    assert "float16 is not implemented" in cli("run", "smoke", "--dtype", "half", code=3, **NO_GPU).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["run", "alexnt"], 2, "did you mean 'alexnet'"),
        (["run", "smoke", "--backend", "cuppy"], 2, "did you mean 'cupy'"),
        (["run", "smoke", "--backend", "cupy", "--device", "cpu"], 2, "does not run on"),
        (["run", "smoke", "--device", "gpu0"], 2, "--device"),
        (["run", "smoke", "--tag", "night"], 2, "KEY=VALUE"),
        (["run", "smoke", "--budget", "nan"], 2, "--budget"),
        (["run", "smoke", "--out", "notes.txt"], 2, "left as it is"),
        (["run", "smoke", "--out", "notes.txt/r.json"], 2, "cannot write"),
        (["run", "smoke", "--tiles-from", "notes.txt"], 2, "not a result file"),
        (["run", "smoke", "--plugin", "broken.py"], 2, "broken.py, line 2: ValueError: unknown op 'matmull'"),
        (["run", "smoke", "--device", "cuda"], 3, "no NVIDIA GPU is visible"),
        (["report", "newer.json"], 2, "has format 2"),
    ],
)
def test_bad_usage_is_refused_before_any_work(cli, arguments, code, words):
    Path("notes.txt").write_text("keep me")
    Path("newer.json").write_text('{"format": 2, "cases": []}')
    Path("broken.py").write_text(
        'from gpubench import plugin\nplugin.kernel("matmull", backend="cpu")(lambda *a: None)'
    )
    assert words in cli(*arguments, code=code, **NO_GPU).stderr
    assert Path("notes.txt").read_text() == "keep me" and not Path("results").exists()


def test_show_devices_and_doctor(cli):
    first = json.loads(cli("show", "alexnet", "--format", "json").stdout)[0]
    assert first.items() >= {"layer": "conv1", "pass": "forward", "batch": 128, "output": [96, 111, 111]}.items()
    assert (first["flops"], first["bytes"]) == (44_511_731_712, 4 * (128 * (3 * 225**2 + 96 * 111**2) + 96 * 148))
    assert [row["device"] for row in json.loads(cli("devices", "--format", "json", **NO_GPU).stdout)] == ["cpu"]
    assert {row["check"]: row["status"] for row in json.loads(cli("doctor", "--format", "json", **NO_GPU).stdout)}[
        "cpu"
    ] == "ok"


def test_the_cpu_example_plugin_is_tuned_beside_the_builtin(cli):
    arguments = ["--layer", "matmul", "--plugin", ROOT / "examples/cpu_matmul.py", "--format", "json"]
    rows = json.loads(cli("run", "smoke", *arguments, **NO_GPU).stdout)
    assert [(row["kernel"], row["status"], row["tile_source"]) for row in rows] == [
        ("builtin", "ok", "tuned"),
        ("by_rows", "ok", "tuned"),
    ]


def test_a_plugin_can_be_installed_as_an_entry_point(cli, workdir, monkeypatch):
    (info := workdir / "site" / "mine-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gpubench.plugins]\nmine = cpu_matmul\n")
    monkeypatch.setenv("PYTHONPATH", f"{info.parent}:{ROOT / 'examples'}", prepend=":")
    assert "cpu/by_rows" in cli("verify", "smoke", "--kernel", "by_rows", **NO_GPU).stdout


def test_only_the_worker_imports_kernel_libraries(workdir):
    code = "import sys, gpubench; gpubench.run('smoke', device='cpu', layers='avg'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gpubench.runner.api" in loaded and not {"numba", "cupy", "torch"} & set(loaded)
