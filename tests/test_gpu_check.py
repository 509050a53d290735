"""make gpu-check, with stand-ins for NVIDIA's two tools that run the command which they are given."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

TOOL = """#!{python}
import pathlib, subprocess, sys
words = sys.argv[1:]
pathlib.Path(sys.argv[0] + ".arguments").write_text(" ".join(words))
if "-o" in words:
    pathlib.Path(words[words.index("-o") + 1] + ".ncu-rep").touch()
sys.exit(subprocess.call(words[words.index("gpubench") - 2 :]))
"""


@pytest.fixture
def gpu_check(workdir):
    def run(steps="", *arguments, **environment):
        Path("tiny.toml").write_text('[[layer]]\nop = "matmul"\nm = 16\nn = 16\nk = 16\n')
        tiny = workdir / "tiny.toml"
        suites = ["--small-suite", tiny, "--race-suite", tiny]
        words = shlex.join(map(str, ["--out", workdir / "out", *suites, "--trials", 1, "--seconds", 0, *arguments]))
        command = ["make", "-C", ROOT, "gpu-check", f"VENV={sys.prefix}", f"SUITE={tiny}", f"STEPS={steps}"]
        return subprocess.run([*command, f"ARGS={words}"], capture_output=True, text=True, env=os.environ | environment)

    return run


@pytest.mark.gpu
def test_a_step_sums_up_its_run(gpu_check):
    done = gpu_check("run")
    assert "Summary: run ok" in done.stdout and "cupy float32: 1 ok" in done.stdout, done.stdout


@pytest.mark.gpu
@pytest.mark.thorough
def test_it_runs_to_its_end(gpu_check, workdir):
    for name in ("ncu", "compute-sanitizer"):
        Path(name).write_text(TOOL.format(python=sys.executable))
        Path(name).chmod(0o755)
    done = gpu_check(
        "", "--tests", "tests/measure/test_ledger.py -k digest -n 0", PATH=f"{workdir}:{os.environ['PATH']}"
    )
    summary = next(line for line in done.stdout.splitlines() if line.startswith("Summary"))
    opening = "Summary: doctor ok, health ok, race ok, run ok, tests ok, race-rest ok, tensor-cores ok, pytorch "
    assert summary.startswith(opening), done.stdout
    assert summary.endswith("ncu ok, sanitizer ok") and "energy FAILED" not in summary, done.stdout
    assert "memory bandwidth" in done.stdout and "Nothing here was checked" in done.stdout
    assert "numba float32: 1 ok" in done.stdout and "cupy bfloat16: 1 ok" in done.stdout
    assert "--clock-control none" in Path("ncu.arguments").read_text()


def test_a_failed_step_does_not_stop_the_rest(gpu_check):
    done = gpu_check("doctor race run", CUDA_VISIBLE_DEVICES="")
    assert (
        done.returncode
        and "Summary: doctor FAILED, race FAILED, run FAILED" in done.stdout
        and "no NVIDIA GPU" in done.stdout
    )


def test_a_step_ends_at_its_limit(gpu_check):
    assert "stopped at its limit" in gpu_check("doctor", "--limit", 0.01).stdout
