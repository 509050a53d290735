"""Kernels that fault, hang or lie, and caches and disks that fail, through the real command and worker."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import gpubench
from benchmarks import kills
from gpubench.cache import trim_cache
from gpubench.errors import RunWarning
from gpubench.results import read_run
from gpubench.runner import recorder
from tests.conftest import some

LAYER = '[[layer]]\nname = "{}"\nop = "matmul"\nm = {}\nn = 8\nk = 8\n'
OPTIONS = ["--device", "cpu", "--plugin", "faulty.py", "--kernel", "faulty", "--samples", "15"]


@pytest.fixture(autouse=True)
def files(workdir):
    Path("suite.toml").write_text(LAYER.format("only", 8))
    shutil.copy(kills.PLUGIN, "faulty.py")


@pytest.fixture
def run(cli):
    def run(*arguments, code=0, **environment):
        done = cli("run", "suite.toml", *OPTIONS, "--out", "result.json", *arguments, code=code, **environment)
        run.stdout, run.stderr = done.stdout, done.stderr
        return read_run("result.json").cases[0]

    return run


def outcomes(case):
    return {trial.tile["n"]: trial.status for trial in case.trials}


def fresh(case):
    return sorted(trial.tile["n"] for trial in case.trials if not trial.cached)


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("crash", "crashed", "SIGSEGV"),
        some(False, "killed", "crashed", "lack of memory"),
        ("raise", "crashed", "too many resources"),
        ("hang", "timeout", "--timeout"),
        ("half", "wrong", "nan instead of"),
        some(False, "integers", "wrong", "on integer data"),
        ("later", "wrong", "after repeated launches"),
    ],
)
def test_a_tile_that_faults_costs_one_trial_and_one_that_is_wrong_fails_the_case(run, fault, status, reason):
    case = run("--timeout", 4 if fault == "hang" else 300, FAULTS=f"2:{fault}", code=int(status == "wrong"))
    assert (case.status, case.tile) == (("wrong", {"n": 2}) if status == "wrong" else ("ok", {"n": 1}))
    assert outcomes(case) == {1: "ok", 2: status, 3: "ok"}
    assert reason in next(trial.reason for trial in case.trials if trial.status != "ok")


@pytest.mark.parametrize(("fault", "status"), [("crash", "crashed"), ("half", "wrong"), some(False, "hang", "timeout")])
def test_a_failed_case_has_no_time_exits_1_and_stops_no_other(run, fault, status):
    Path("suite.toml").write_text(LAYER.format("first", 8) + LAYER.format("second", 9))
    run("--kernel", "builtin", "--no-tune", "--timeout", 3 if fault == "hang" else 300, code=1, FAULTS=f"1:{fault}")
    cases = read_run("result.json").cases
    assert [(case.status, case.median_ms) for case in cases if case.kernel == "faulty"] == [(status, None)] * 2
    assert len(cases) == 4 and (
        fault == "hang" or {case.status for case in cases if case.kernel == "builtin"} == {"ok"}
    )


def test_the_gain_and_the_time_come_from_a_fresh_measurement(run):
    case = run(TILES="6,7", UNIT_S="0.005")
    assert case.tile == {"n": 7} and case.baseline.tile == {"n": 6} and case.baseline.gain > 1
    assert len(case.samples_ms) == 15 and case.median_ms not in [trial.median_ms for trial in case.trials]


def test_trials_are_cached_until_the_source_changes_or_retune(run):
    assert fresh(run()) == [1, 2, 3]
    assert fresh(run()) == []
    assert fresh(run(TILES="1,2,3,4")) == [4]
    assert fresh(run("--retune")) == [1, 2, 3]
    with Path("faulty.py").open("a") as file:
        file.write("# edited\n")
    assert fresh(run()) == [1, 2, 3]


def test_equal_layers_are_measured_once_and_counted_for_each(run):
    Path("suite.toml").write_text(LAYER.format("first", 8) + LAYER.format("second", 8))
    run()
    first, second = read_run("result.json").cases
    assert (first.layer, second.layer) == ("first", "second") and first.samples_ms == second.samples_ms


@pytest.mark.thorough
def test_the_trials_and_a_budget_of_nothing_cap_the_search(run):
    assert len(run("--trials", 5, TILES=",".join(map(str, range(1, 400)))).trials) == 5
    case = run("--budget", 0, "--retune")
    assert (case.trials, case.tile_source) == ([], "default") and "untuned: no other tile" in run.stdout


def test_a_crash_is_tried_again_and_an_edited_helper_starts_afresh(run):
    Path("helper.py").write_text("")
    with Path("faulty.py").open("a") as file:
        file.write("import helper\n")
    assert outcomes(run(FAULTS="2:raise"))[2] == "crashed" and "tries again" in " ".join(run.stdout.split())
    assert fresh(run()) == [2]
    Path("helper.py").write_text("EDITED = True")
    assert fresh(run()) == [1, 2, 3]


@pytest.mark.thorough
def test_a_beaten_ceiling_is_measured_again(run):
    Path("cache/ceilings").unlink()
    run()
    (log,) = Path("cache/ceilings").iterdir()
    log.write_text('{"copy": 1000.0, "float32": 1e-6}')
    case, ceilings = run(), read_run("result.json").ceilings
    assert ceilings["float32"] > 0.1 and ceilings["copy"] == 1000 and "above_ceiling" not in case.flags
    assert run() and read_run("result.json").ceilings == ceilings


@pytest.mark.parametrize(("ending", "kept_bytes"), [some(False, "nbi", 0), ("nbc", 200)])
def test_damaged_compiled_code_costs_a_warning_and_is_replaced(cli, ending, kept_bytes):
    command = "verify", "smoke", "--layer", "avg", "--pass", "forward", "--device", "cpu"
    cli(*command)
    shutil.copytree("cache/cpu", "own/cpu", ignore=shutil.ignore_patterns("*.tmp*"))
    for file in Path("own").rglob(f"*.{ending}"):
        file.write_bytes(file.read_bytes()[:kept_bytes])
    assert "was corrupt" in cli(*command, GPUBENCH_CACHE_DIR="own").stderr
    assert "corrupt" not in cli(*command, GPUBENCH_CACHE_DIR="own").stderr


def test_a_cache_disk_that_fills_while_code_is_saved_costs_a_warning(monkeypatch):
    from gpubench.backends.cpu.register_tile import register_tile

    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", no_space)
    with pytest.warns(RunWarning, match="No space left"):
        assert register_tile(1, 5)()


def test_the_cache_sheds_its_oldest_files_and_no_one_elses(workdir, monkeypatch):
    monkeypatch.setenv("GPUBENCH_CACHE_DIR", "small")
    for age, name in enumerate(["trials/new.jsonl", "cubins/middle.bin", "checks/old.jsonl", "notes/mine.bin"]):
        (path := Path("small", name)).parent.mkdir(parents=True)
        path.write_bytes(bytes(100))
        os.utime(path, (0, 1e9 - age))
    trim_cache(250)
    assert {path.stem for path in Path("small").glob("*/*")} == {"new", "middle", "mine"}


def test_tiles_from_reuses_winners_without_tuning(run, cli):
    run(TILES="5,7,3")
    Path("result.json").rename("earlier.json")
    case = run("--tiles-from", "earlier.json", TILES="5,7,3", GPUBENCH_CACHE_DIR="elsewhere")
    assert (case.tile, case.tile_source, case.trials) == ({"n": 7}, "file", [])
    listing = cli("report", "earlier.json", "--trials").stdout
    assert all(f"n={n}" in listing for n in (5, 7, 3)) and "chosen" in listing


def test_a_corrupt_cache_loses_only_its_bad_lines_and_says_so(run):
    run()
    (log,) = Path("cache/trials").iterdir()
    lines = log.read_bytes().split()
    log.write_bytes(b"\n".join([lines[0], lines[1][:20] + b"\xff\x00"]))
    assert fresh(run()) == [2, 3] and "corrupt" in run.stderr


def test_a_cache_that_cannot_be_written_costs_only_the_reuse(run):
    Path("file").touch()
    assert run(GPUBENCH_CACHE_DIR="file/cache").status == "ok"
    assert run.stderr.count("cannot write to the cache") == 1


@pytest.mark.thorough
def test_two_runs_can_share_a_cache(run):
    command = [sys.executable, "-m", "gpubench", "run", "suite.toml", *OPTIONS]
    both = [subprocess.Popen(command, env=os.environ | {"TILES": tiles}) for tiles in ("1,2,3", "1,4,5")]
    assert [process.wait() for process in both] == [0, 0]
    assert len(list(Path("results").rglob("*.json"))) == 2
    assert fresh(run(TILES="1,2,3,4,5")) == [] and "corrupt" not in run.stderr


def test_a_full_disk_keeps_the_last_whole_file_and_saves_elsewhere(monkeypatch, workdir):
    Path("suite.toml").write_text(LAYER.format("first", 8) + LAYER.format("second", 9))
    sync, write = os.fsync, recorder.write_run

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def filling(run, path):
        monkeypatch.setattr(os, "fsync", no_space if len(run.cases) > 1 and path.name == "result.json" else sync)
        write(run, path)

    monkeypatch.setattr(recorder, "write_run", filling)
    monkeypatch.setattr("tempfile.tempdir", str(workdir / "cache"))
    with pytest.warns(UserWarning, match="No space left|saved as") as warned:
        result = gpubench.run("suite.toml", device="cpu", tune=False, out="result.json")
    assert len(warned) == 2 and not list(workdir.glob(".*.tmp"))
    assert not read_run("result.json").complete and len(read_run(result.path).cases) == 2


@pytest.mark.parametrize(
    "number", [some(one != signal.SIGTERM, one) for one in kills.SIGNALS], ids=lambda number: number.name
)
def test_an_endless_kernel_is_interrupted_and_the_run_resumes(run, number):
    Path("bound.log").touch()
    command = [sys.executable, "-m", "gpubench", "run", "suite.toml", *OPTIONS]
    process = subprocess.Popen(command, env=os.environ | {"FAULTS": "3:hang"})
    while not Path("bound.log").read_text().endswith(" 3\n"):
        assert process.poll() is None
        time.sleep(0.05)
    worker = psutil.Process(int(Path("bound.log").read_text().split()[-3]))
    time.sleep(0.2)
    process.send_signal(number)
    assert process.wait(120) == (-number if number == signal.SIGKILL else 130)
    psutil.wait_procs([worker], timeout=60)
    assert not worker.is_running() or worker.status() == "zombie"
    assert fresh(run()) == [3]


@pytest.mark.thorough
def test_kills_at_random_moments_lose_nothing():
    assert kills.main(["--kills", "2", "--seed", "5"]) == 0
