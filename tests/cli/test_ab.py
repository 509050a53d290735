"""`ab` and the bisect recipe, on kernels that sleep."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import typer

from gpubench.analysis.paired import THRESHOLD, is_settled, paired
from gpubench.analysis.verdict import verdict as one_verdict
from gpubench.cli.app import app
from tests.conftest import ROOT

PLUGIN = """
import time
import numpy as np
from gpubench import plugin
from settings import MS, SCALE

@plugin.kernel("matmul", backend="cpu")
def mine(case, tile, buffers):
    def launch(stream):
        time.sleep(MS / 1e3)
        buffers["y"][...] = SCALE * np.matmul(buffers["x"], buffers["w"])
    return launch
"""
AB = ("ab", "suite.toml", "--plugin", "mine.py", "--device", "cpu")


def git(*arguments):
    names = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *names, *arguments], capture_output=True, text=True, check=True).stdout.strip()


def set_kernel(ms, scale=1):
    Path("settings.py").write_text(f"MS, SCALE = {ms}, {scale}\n")


@pytest.fixture
def repository(workdir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(workdir)]))
    Path("suite.toml").write_text('[[layer]]\nop = "matmul"\nm = 8\nn = 8\nk = 8\n')
    Path("mine.py").write_text(PLUGIN)
    Path(".gitignore").write_text("cache\n__pycache__\nout\n")
    set_kernel(1)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")


def test_a_slower_helper_fails_against_the_commit_and_the_tree_is_left_alone(repository, cli):
    set_kernel(20.0)
    Path("staged.txt").write_text("x")
    git("add", "staged.txt")
    before = git("status", "--porcelain")
    done = cli(*AB, "--base", "HEAD", "--save", "out/ab.md", "--save", "out/ab.xml", "--format", "json", code=1)
    (row,) = json.loads(done.stdout)
    assert row["verdict"] == "slower" and 1 < row["low"] < row["ratio"] < row["high"]
    assert "| slower |" in Path("out/ab.md").read_text().replace("**", "")
    assert ElementTree.parse("out/ab.xml").find("testsuite").get("failures") == "1"
    assert (
        git("status", "--porcelain") == before
        and git("stash", "list") == ""
        and "20.0" in Path("settings.py").read_text()
    )


def test_a_wrong_kernel_fails_and_a_mended_or_new_one_passes(repository, cli):
    set_kernel(1, scale=2)
    assert "1 wrong" in cli(*AB, "--base", "HEAD", code=1).stdout
    git("commit", "-qam", "broken")
    set_kernel(1.0)
    assert "1 mended" in cli(*AB, "--base", "HEAD").stdout
    Path("empty.py").touch()
    assert "1 new" in cli(*AB, "--base", "empty.py").stdout


def test_a_base_that_is_neither_a_file_nor_a_commit_is_named(repository, cli):
    assert "'nowhere' is neither a file nor a commit" in cli(*AB, "--base", "nowhere", code=2).stderr
    assert "--plugin" in cli("ab", "suite.toml", "--base", "HEAD", code=2).stderr


@pytest.mark.thorough
def test_the_documented_bisect_recipe_finds_the_commit(repository):
    for name, ms in (("harmless", 1.0), ("culprit", 30), ("later", 30.00)):
        set_kernel(ms)
        git("commit", "-qam", name)
    recipe = re.search(r"```sh\n(git bisect.*?)```", (ROOT / "docs/pull-requests.md").read_text(), re.DOTALL)[1]
    recipe = recipe.replace("GOOD", git("rev-parse", "HEAD~3")).replace("BAD", "HEAD").replace("10%", "200%")
    recipe = recipe.replace("gpubench ab", f"{sys.executable} -P -m gpubench ab --device cpu")
    done = subprocess.run(["sh", "-e", "-c", recipe], capture_output=True, text=True, check=True)
    assert f"{git('rev-parse', 'HEAD~1')} is the first bad commit" in done.stdout


def verdict(factor, noise, generator):
    """With one pair in twelve hit by a disturbance on either side."""
    ratios = []
    while not is_settled(ratios, THRESHOLD):
        ratios.append(factor * np.exp(generator.normal(0, noise)) * generator.choice([1.5, 1 / 1.5, *[1] * 22]))
    return one_verdict(paired(ratios), THRESHOLD)


@pytest.mark.parametrize("noise", [0.01, 0.04])
def test_equal_kernels_seldom_fail_and_one_that_is_15_percent_slower_seldom_passes(noise):
    generator = np.random.default_rng(0)
    equal, slower = (
        np.mean([verdict(factor, noise, generator) == "slower" for _ in range(300)]) for factor in (1, 1.15)
    )
    assert equal < 0.02 and slower > 0.95


def test_the_pull_request_job_gives_ab_real_options_and_files():
    job = (ROOT / ".github/workflows/pull-request.yml").read_text()
    known = {flag for parameter in typer.main.get_command(app).commands["ab"].params for flag in parameter.opts}
    assert {"--plugin", "--base"} <= set(re.findall(r"--[a-z-]+", job)) <= known
    assert [(ROOT / name).is_file() for name in re.findall(r"(?:SUITE|PLUGIN): (.*)", job)] == [True, True]
