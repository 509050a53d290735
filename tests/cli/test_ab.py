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
from tests.conftest import ROOT, some

# Other tests share the machine, so the flags are the test's own.
PLUGIN = """
import time
import numpy as np
from gpubench import plugin
from gpubench.worker import subject
from settings import FLAGS, MS, SCALE

subject.timing_flags = lambda *anything: FLAGS

def scaled(name, scale, **more):
    @plugin.kernel("matmul", backend="cpu", name=name, **more)
    def bind(case, tile, buffers):
        factor = scale(**tile)
        def launch(stream):
            time.sleep(MS / 1e3)
            buffers["y"][...] = factor * np.matmul(buffers["x"], buffers["w"])
        return launch
"""
MINE = 'scaled("mine", lambda: SCALE)'
AB = ("ab", "suite.toml", "--plugin", "mine.py", "--device", "cpu")


def git(*arguments):
    names = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *names, *arguments], capture_output=True, text=True, check=True).stdout.strip()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def commit(*place):
    git(*place, "add", ".")
    git(*place, "commit", "-qm", "a change")


def set_kernel(ms, scale=1, flags=()):
    write({"settings.py": f"MS, SCALE, FLAGS = {ms}, {scale}, {list(flags)}\n"})


def set_plugin(*lines):
    write({"mine.py": PLUGIN + "\n".join(["from pathlib import Path", "import os, subprocess, tempfile", *lines])})


@pytest.fixture
def repository(workdir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(workdir)]))
    write({"suite.toml": '[[layer]]\nop = "matmul"\nm = 8\nn = 8\nk = 8\n', ".gitignore": "cache\n__pycache__\nout\n"})
    set_plugin(MINE)
    set_kernel(2)
    git("init", "-qb", "main")
    commit()


@pytest.fixture
def ab(repository, cli):
    """Gives each kernel's row, and the messages of the JUnit failures."""

    def run(*more, code, base="HEAD"):
        done = cli(*AB, "--base", base, "--format", "json", "--save", "out/ab.xml", *more, code=code)
        failures = [one.get("message") for one in ElementTree.parse("out/ab.xml").iter("failure")]
        assert bool(failures) == bool(code)
        return {row["kernel"]: row for row in json.loads(done.stdout)}, " ".join(failures)

    return run


def verdicts(rows):
    return {name: row["verdict"] for name, row in rows.items()}


def test_a_slower_helper_fails_against_a_branch_that_shares_a_files_name_and_the_tree_is_left_alone(ab):
    set_kernel(40.0)
    write({"main": "x"})
    git("add", "main")
    before = git("status", "--porcelain")
    row = ab("--save", "out/ab.md", base="main", code=1)[0]["mine"]
    assert row["verdict"] == "slower" and 1 < row["low"] < row["ratio"] < row["high"]
    assert "| slower |" in Path("out/ab.md").read_text().replace("**", "")
    assert git("status", "--porcelain") == before and git("stash", "list") == ""


# As setuptools installs a project for editing.
EDITABLE = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "installed":
            return importlib.util.spec_from_file_location(name, {!r})

sys.meta_path.append(Finder)
"""
ROUTES = {
    "relative": 'int(Path("scale.txt").read_text())',
    "beside": 'int(Path(__file__).with_name("scale.txt").read_text())',
    "variable": 'int(Path(os.environ["SCALE_FILE"]).read_text())',
    "program": 'int(subprocess.check_output(["cat", "scale.txt"]))',
    "late": '__import__("late").SCALE',
    "editable": '__import__("installed").SCALE',
    "cached": 'cached(Path(os.environ["XDG_CACHE_HOME"], "k"))',
    "temporary": 'cached(Path(tempfile.gettempdir(), "t"))',
    "submodule": 'int(Path("vendor/scale.txt").read_text())',
    "nested": 'int(Path("vendor/inner/scale.txt").read_text())',
}
CACHED = """
def cached(path):
    if not path.exists():
        path.write_text(str(SCALE))
    return int(path.read_text())
"""


def test_the_base_runs_its_own_files_however_they_are_reached(ab, workdir, tmp_path_factory, monkeypatch):
    """They make it wrong, so any file of the working tree that it used would hide a `mended`."""
    outside = tmp_path_factory.mktemp("outside")
    write({outside / "sitecustomize.py": EDITABLE.format(str(workdir / "src/installed/__init__.py"))})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], "lib", str(outside)]))
    for name, value in {"SCALE_FILE": workdir / "scale.txt", "XDG_CACHE_HOME": outside, "TMPDIR": outside}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("inner", "vendor"):
        write({outside / name / "scale.txt": "2"})
        git("-C", outside / name, "init", "-q")
        if name == "vendor":
            git("-C", outside / name, "submodule", "add", outside / "inner")
        commit("-C", outside / name)
    git("submodule", "add", outside / "vendor")
    git("submodule", "update", "--init", "--recursive")
    set_plugin(CACHED, *(f"scaled({name!r}, lambda: {route})" for name, route in ROUTES.items()))
    for scale in (2, 1):
        set_kernel(0, scale)
        write(dict.fromkeys(["scale.txt", "vendor/scale.txt", "vendor/inner/scale.txt"], str(scale)))
        write(dict.fromkeys(["lib/late.py", "src/installed/__init__.py"], f"SCALE = {scale}"))
        if scale == 2:
            commit()
    commit("-C", "vendor/inner")
    commit("-C", "vendor")
    assert verdicts(ab("--allow", "mended", code=0)[0]) == dict.fromkeys(ROUTES, "mended")


def test_a_base_that_reads_the_working_trees_changed_files_is_not_compared(ab, workdir):
    write(dict.fromkeys(["read.txt", "compiled.c", "unchanged.txt", "include/k.h"], "1"))
    set_plugin(
        f"Path('{workdir}/read.txt').read_text(), Path('{workdir}/unchanged.txt').read_text()",
        f"subprocess.run('true {workdir}/compiled.c -I{workdir}/include', shell=True)",
        f"open('{workdir.parent}/kernel.cubin', 'a+').close()",
        MINE,
    )
    commit()
    write(dict.fromkeys(["read.txt", "compiled.c", "include/k.h"], "2"))
    rows, failures = ab(code=3)
    assert verdicts(rows) == {"mine": "unmatched"} and "unchanged.txt" not in failures
    assert all(name in failures for name in ("read.txt", "compiled.c", "include", "kernel.cubin"))


def test_a_base_without_an_ignored_build_product_is_not_compared_until_it_is_built(ab):
    set_plugin('scaled("mine", lambda: int(Path("out/k.bin").read_text()) if Path("out/k.bin").exists() else 1)')
    commit()
    write({"out/k.bin": "1"})
    assert "the base lacks out/k.bin" in ab(code=3)[1]
    assert verdicts(ab("--build", "mkdir out; echo 2 > out/k.bin", code=3)[0]) == {"mine": "mended"}
    assert Path("out/k.bin").read_text() == "1"


def test_a_base_that_does_not_load_and_its_unfetched_submodule_are_named(ab):
    write({"vendor/part.py": ""})
    git("-C", "vendor", "init", "-q")
    commit("-C", "vendor")
    set_plugin("import vendor.part", MINE)
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git("commit", "-qm", "a commit that was never fetched", "mine.py")
    git("commit", "-qm", "the submodule")
    rows, failures = ab("--allow", "mended", code=3)
    assert verdicts(rows) == {"mine": "unmatched"} and "vendor.part" in failures and "submodule vendor" in failures


def test_a_renamed_kernel_passes_only_if_both_its_verdicts_are_allowed(ab):
    set_plugin('scaled("renamed", lambda: SCALE)')
    rows, failures = ab("--allow", "new", code=3)
    assert verdicts(rows) == {"renamed": "new", "mine": "removed"} and failures.startswith("removed")
    ab("--allow", "new", "--allow", "removed", code=0)


def test_a_wrong_tile_fails_though_another_wins_and_the_fault_is_in_no_source_file(ab):
    set_plugin('scaled("mine", lambda rows: 1 + (rows == int(Path("bad").read_text())), space={"rows": [16, 64]})')
    write({"bad": "0"})
    commit()
    write({"bad": "64"})
    rows, failures = ab(code=1)
    assert verdicts(rows) == {"mine": "wrong"} and "rows=64" in failures


@pytest.mark.parametrize(
    ("base_flags", "flags", "ms"), [some(True, [], ["other_stream"], 0.5), some(False, ["other_stream"], [], 40.0)]
)
def test_work_that_escaped_the_clock_is_neither_faster_nor_a_baseline(ab, base_flags, flags, ms):
    set_kernel(5, flags=base_flags)
    commit()
    set_kernel(ms, flags=flags)
    rows, failures = ab(code=3)
    assert verdicts(rows) == {"mine": "unclear"} and "other_stream" in failures


@pytest.mark.thorough
def test_a_slowdown_that_every_pair_shows_fails_on_a_shared_device_too(ab):
    set_kernel(40.0, flags=["shared"])
    assert verdicts(ab(code=1)[0]) == {"mine": "slower"}


@pytest.mark.thorough
def test_a_file_in_another_checkout_brings_that_checkout(ab):
    set_kernel(2, scale=2)
    commit()
    git("worktree", "add", "--detach", "out/old")
    set_kernel(2.0)
    assert verdicts(ab(base="out/old/mine.py", code=3)[0]) == {"mine": "mended"}


@pytest.mark.thorough
def test_a_package_that_was_installed_from_the_working_tree_is_named(ab, workdir, tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    origin = json.dumps({"url": workdir.as_uri(), "dir_info": {}})
    facts = {"METADATA": "Name: ours\n", "RECORD": "ours.py,,\n", "direct_url.json": origin}
    write({site / "ours.py": ""} | {site / "ours-1.dist-info" / name: text for name, text in facts.items()})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], str(site)]))
    set_plugin("import ours", MINE)
    commit()
    assert "the installed package ours" in ab(code=3)[1]


@pytest.mark.thorough
def test_the_kernels_of_a_file_that_the_base_lacks_are_new(ab):
    git("rm", "--cached", "mine.py")
    git("commit", "-qm", "no plugin")
    assert verdicts(ab(code=3)[0]) == {"mine": "new"}


def test_bad_options_are_named(repository, cli):
    assert "'nowhere' is neither a Python file nor a commit" in cli(*AB, "--base", "nowhere", code=2).stderr
    assert "--plugin" in cli("ab", "suite.toml", "--base", "HEAD", code=2).stderr
    assert "'slower' is no verdict" in cli(*AB, "--base", "HEAD", "--allow", "slower", code=2).stderr
    assert "--build" in cli(*AB, "--base", "HEAD", "--build", "false", code=2).stderr


@pytest.mark.thorough
def test_the_documented_bisect_recipe_finds_the_commit(repository):
    for name, ms in (("harmless", 2.0), ("culprit", 60), ("later", 60.00)):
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
