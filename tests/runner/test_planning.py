import random
import statistics
from types import SimpleNamespace

import pytest
from gpubench.runner.budget import Budget
from gpubench.runner.jobs import JobRunner
from gpubench.runner.messages import Hello, Job

from gpubench.backends import Kernel
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.devices import DeviceInfo
from gpubench.files import source_digest
from gpubench.results import Trial
from gpubench.runner import planning
from gpubench.runner.options import Options
from gpubench.suite import expand, load_suite

INFO = DeviceInfo(
    kind="cuda", name="any", architecture="sm_90", units=132, shared_bytes_per_unit=233472, threads_per_unit=2048
)
GPU = SimpleNamespace(info=INFO, free_bytes=lambda: 80e9)
ENTRIES = [entry for entry in expand(load_suite("alexnet")) if entry.tile]


@pytest.fixture(autouse=True)
def plenty_of_host_memory(monkeypatch):
    monkeypatch.setattr(planning, "free_host_bytes", lambda: 80e9)


def planned(entry, tile=None, ranges=None):
    kernel = SimtProduct(entry.case, INFO)
    return kernel, planning.plan(kernel, GPU, entry.tile if tile is None else tile, ranges or {}, None)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry.layer}-{entry.case.pass_}")
def test_a_run_starts_from_exactly_the_suites_tile(entry):
    _, plan = planned(entry)
    assert plan.start.items() >= entry.tile.items() and (plan.start_source, plan.notes) == ("suite", ())


def test_candidates_are_all_possible_and_range_beyond_the_suites_tile():
    kernel, plan = planned(ENTRIES[5])
    tiles = planning.candidates(kernel, plan)
    assert not any(map(kernel.impossible, tiles))
    assert max(tile["z"] for tile in tiles) >= 192 and max(tile["x"] * tile["y"] for tile in tiles) >= 128


def test_a_search_table_narrows_and_pins_and_keeps_every_listed_combination():
    kernel, plan = planned(ENTRIES[5], {}, {"x": [1, 8], "y": [4], "z": [30, 32, 64]})
    assert {(t["x"], t["y"], t["z"]) for t in planning.candidates(kernel, plan)} == {
        (x, 4, z) for x in (1, 8) for z in (32, 64)
    }
    assert plan.start["y"] == 4


def test_an_impossible_tile_gives_way_to_the_default_and_says_why():
    _, plan = planned(ENTRIES[0], {"x": 4, "y": 6, "z": 32})
    assert plan.start == plan.default and "z must be a multiple of y" in plan.notes[0]


def test_the_budget_follows_the_suites_time_and_passes_on_what_is_left():
    budget = Budget(100, {"small": 1, "large": 90, "middle": 9})
    assert budget.allowed_s("large") > 5 * budget.allowed_s("middle") > 5 * budget.allowed_s("small") > 0
    budget.close("large", 10, 30)
    assert budget.allowed_s("middle") + budget.allowed_s("small") == pytest.approx(90)


def test_a_job_that_overspends_takes_from_the_large_jobs_and_not_from_the_small():
    budget = Budget(20, {"first": 500, "large": 500} | dict.fromkeys(range(4), 0.001))
    budget.close("first", 12, 12)
    assert budget.allowed_s(0) >= 1.5 and budget.allowed_s("large") < budget.planned_s("large") / 2


def test_editing_a_header_changes_the_fingerprint(tmp_path):
    (tmp_path / "core.cuh").write_text("// one")
    before = source_digest.__wrapped__(tmp_path)
    (tmp_path / "core.cuh").write_text("// two")
    assert source_digest.__wrapped__(tmp_path) != before


def test_a_builtin_kernels_fingerprint_covers_its_headers_and_its_lowering():
    kernels = pytest.importorskip("gpubench.backends.cupy").KERNELS
    folders = {path.name for path in kernels["conv"](ENTRIES[0].case, INFO).sources()}
    assert folders == {"backends", "cuda", "cupy"}


class EqualTiles(Kernel):
    def space(self):
        return {"n": list(range(100))}

    def bind(self, tile, buffers):
        raise AssertionError("only its times are used")


class NoisyWorker:
    """Every tile takes 1 ms, and every measurement has 3% of noise."""

    timeout_s = setup_timeout_s = 10

    def __init__(self, kernel, seed):
        self.kernel, self.rng = kernel, random.Random(seed)

    def start(self):
        return Hello(INFO, {}, {})

    def call(self, method, job, *arguments, timeout_s=None):
        ms = self.rng.gauss(1, 0.03)
        return {
            "plan": lambda: planning.plan(self.kernel, GPU, {}, {}, None),
            "candidates": lambda: planning.candidates(self.kernel, *arguments),
            "trial": lambda: Trial(tile=arguments[0], status="ok", median_ms=ms),
            "race": lambda: [self.rng.gauss(1, 0.03) for _ in arguments[0]],
            "conclude": lambda: {"status": "ok", "median_ms": ms},
        }.get(method, lambda: None)()


def test_the_winner_among_100_equal_tiles_is_not_reported_at_its_lucky_time(workdir):
    entry, reported, luckiest = ENTRIES[0], [], []
    job = Job(entry.case, "cupy")
    for seed in range(20):
        runner = JobRunner(NoisyWorker(EqualTiles(entry.case, INFO), seed), Options(retune=True), None, pytest.fail)
        found = runner.measure(job, entry, 100, Budget(600, {job: 1}), lambda stage: None)
        reported.append(found["median_ms"])
        luckiest.append(min(trial.median_ms for trial in found["trials"]))
    assert statistics.mean(luckiest) < 0.94 and statistics.mean(reported) == pytest.approx(1, abs=0.02)


class SlicedTiles(EqualTiles):
    def trial_batch(self):
        return 32


class RaceWatcher(NoisyWorker):
    def call(self, method, job, *arguments, timeout_s=None):
        if method == "race":
            self.raced_at = job.case.op.batch
        return super().call(method, job, *arguments)


@pytest.mark.parametrize(("seconds", "batch"), [(600, 128), (0.25, 32)])
def test_finalists_race_on_the_slice_only_where_full_size_is_too_dear(workdir, monkeypatch, seconds, batch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    entry = ENTRIES[0]
    job, worker = Job(entry.case, "cupy"), RaceWatcher(SlicedTiles(entry.case, INFO), 0)
    JobRunner(worker, Options(), None, pytest.fail).measure(job, entry, 5, Budget(seconds, {job: 1}), lambda _: None)
    assert worker.raced_at == batch


def test_a_rerun_tunes_a_starved_case_with_its_own_share_alone(workdir):
    tuned, starved = jobs = [Job(entry.case, "cupy") for entry in ENTRIES[:2]]

    def measure(job, budget, spent_s):
        runner = JobRunner(NoisyWorker(EqualTiles(job.case, INFO), 0), Options(), None, pytest.fail)
        found = runner.measure(job, ENTRIES[jobs.index(job)], 5, budget, lambda _: None)
        budget.close(job, spent_s, spent_s)
        return found

    first, second = (Budget(100, {tuned: 9, starved: 1}) for _ in range(2))
    measure(tuned, first, 100)
    assert "the tuning budget ran out" in measure(starved, first, 0)["notes"][-1]
    measure(tuned, second, 0)
    assert second.allowed_s(starved) == pytest.approx(second.planned_s(starved))
    assert len(measure(starved, second, 1)["trials"]) == 5 and second.spent_s == 1
