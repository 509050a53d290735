"""The tuner's policy, on a virtual clock."""

import statistics

import pytest

from gpubench.backends.kernel import Origin
from gpubench.tuning import search
from gpubench.worker import Failed, Skipped, requests
from tests.runner.model import Model, job

pytestmark = pytest.mark.usefixtures("workdir")


def test_it_finds_the_best_tile_and_times_it_beside_the_baseline():
    (found,) = Model().run(job(), trials=30)
    assert (found.tile, found.tile_source, len(found.trials), found.notes) == ({"n": 7}, "tuned", 30, [])
    assert found.outcome.baseline.tile == {"n": 1} and found.outcome.baseline.gain == pytest.approx(1.6)


@pytest.mark.parametrize("seed", [0, 1])
def test_it_tries_the_tiles_that_the_public_search_tries(seed):
    def ms(n):
        return None if n % 11 == 0 else 1 + abs(n - 70) / 50 + n % 7 / 10

    model, tiles = Model(lambda job, n: ms(n) or "wrong", tiles=300), [{"n": n} for n in range(1, 301)]
    model.run(job(), trials=42, seed=seed)
    found = search(tiles, lambda tile: ms(tile["n"]), trials=42, seed=seed, start=tiles[:1])
    assert [n for _, n in model.tried] == [tile["n"] for tile, _ in found.trials]


def test_without_a_cost_model_the_first_trials_are_not_just_the_first_tiles():
    model = Model(tiles=1000)
    model.run(job(), trials=8)
    assert max(n for _, n in model.tried) > 100


def test_the_winner_among_100_equal_tiles_is_not_reported_at_its_lucky_time():
    found = [Model(lambda job, n: 1, noise=0.03, seed=seed).run(job(), trials=40, retune=True)[0] for seed in range(20)]
    assert statistics.mean(min(trial.median_ms for trial in one.trials) for one in found) < 0.95
    assert statistics.mean(one.outcome.median_ms for one in found) == pytest.approx(1, abs=0.02)


def test_the_budget_caps_the_search():
    model = Model()
    model.run(job(), given_budget_s=20)
    assert 19 <= len(model.tried) <= 20 and model.budget.spent_s <= 20


def test_every_case_has_a_first_round_before_any_has_a_second():
    model, jobs = Model(), [job(size) for size in (8, 4096, 64, 512)]
    model.run(*jobs, given_budget_s=16.5)
    assert [model.counts[one] >= 4 for one in jobs] == [True] * 4


def test_what_is_left_goes_where_the_steps_time_is():
    model, (large, small) = Model(lambda one, n: one.case.op.m + n / 100), (job(900), job(100))
    model.run(small, large, given_budget_s=80)
    assert model.counts[small] >= 24 and model.counts[large] > 1.5 * model.counts[small]


def test_tiles_compile_ahead_of_their_trials_and_across_cases():
    model, jobs = Model(cores=8), [job(size) for size in range(64, 76)]
    model.compile_s, model.trial_s = 1.0, 0.01
    model.run(*jobs, trials=24)
    assert len(model.tried) == 12 * 24 and model.budget.spent_s < 1.1 * 12 * 24 / 8


def test_numba_tries_the_tiles_that_won_for_cupy_and_then_their_neighbours():
    model = Model(tiles=12)
    cupy, numba = model.run(job(), job(backend="numba"), trials=12)
    tried = [trial.tile["n"] for trial in numba.trials]
    assert tried[:2] == [1, 7] and tried[2] in (6, 8) and len(tried) == 12
    assert numba.tile == cupy.tile and numba.outcome.baseline.tile == {"n": 1}
    assert sum(isinstance(request, requests.ListCandidates) for request in model.asked) == 1


def test_a_case_that_the_budget_never_reached_runs_the_default_and_says_that_it_is_untuned():
    model = Model()
    model.suggested = {"n": 50}
    reached, starved = model.run(job(4096), job(8), given_budget_s=4)
    assert (starved.tile, starved.tile_source, starved.outcome.flags) == ({"n": 1}, "default", ["untuned"])
    assert "ran out first" in starved.notes[0] and "ran out after" in reached.notes[0]


def test_a_starved_search_is_taken_up_again_until_it_has_had_enough():
    model, counts = Model(), []
    for _ in range(4):
        model.run(job(), given_budget_s=5)
        counts.append(len(model.tried))
    assert counts == [5, 5, 5, 0]


def test_a_rerun_searches_further_only_with_more_effort():
    model = Model()
    (first,) = model.run(job(), given_budget_s=20)
    (again,) = model.run(job(), given_budget_s=25)
    assert not model.tried and (again.tile, again.outcome.baseline) == (first.tile, first.outcome.baseline)
    model.run(job(), given_budget_s=40)
    assert model.tried and not {n for _, n in model.tried} & {trial.tile["n"] for trial in first.trials}


def test_a_rerun_gives_a_new_case_its_own_share_and_not_the_whole_budget():
    model = Model()
    model.run(job(4096), given_budget_s=60)
    model.run(job(4096), job(8), given_budget_s=60)
    assert model.counts == {job(8): 24}


def test_a_cpu_stops_at_a_few_steps_unless_it_is_asked_for_more():
    model = Model(lambda job, n: 5000 + n, kind="cpu")
    model.run(job())
    assert 12 <= len(model.tried) <= 30
    model.run(job(), given_budget_s=85)
    assert len(model.tried) > 30


@pytest.mark.parametrize("fault", ["crashed", "timeout"])
def test_a_failure_that_may_have_been_chance_is_announced_and_tried_again(fault):
    model = Model(lambda job, n: fault if n == 2 else [8, 2, 14][n - 1], tiles=3)
    (found,) = model.run(job())
    assert found.tile == {"n": 1} and "n=2 crashed or hung; the next run tries again" in found.notes[0]
    model.ms = lambda job, n: [8, 2, 14][n - 1]
    (found,) = model.run(job())
    assert (found.tile, found.notes, model.tried) == ({"n": 2}, [], [(job(), 2)])


def test_a_remembered_winner_that_is_killed_once_wins_again_afterwards():
    model, usual = Model(tiles=9), Model().ms
    model.run(job())
    model.ms = lambda job, n: "crashed" if n == 7 else usual(job, n)
    assert model.run(job())[0].tile in ({"n": 6}, {"n": 8})
    model.ms = usual
    assert model.run(job())[0].tile == {"n": 7}


def test_a_wrong_tile_fails_its_case_until_it_has_been_tried_again_and_is_right():
    model = Model(lambda job, n: "wrong" if n == 2 else n, tiles=3)
    for options in ({}, {}, {"given_budget_s": 0}):
        (found,) = model.run(job(), **options)
        assert (found.outcome.status, found.tile) == ("wrong", {"n": 2}) and "with the tile n=2" in found.outcome.reason
    model.ms = lambda job, n: 0.5 if n == 2 else n
    (found,) = model.run(job())
    assert (found.tile, found.outcome.median_ms, model.tried) == ({"n": 2}, 0.5, [(job(), 2)])


def test_a_tile_that_was_wrong_on_hard_data_is_not_cleared_by_a_trial_though_another_wins():
    model = Model(lambda job, n: [3, 1, 2][n - 1], tiles=3)
    model.wrong_on_hard_data = {2}
    assert model.run(job())[0].outcome.status == "wrong"
    model.ms = lambda job, n: [3, 4, 2][n - 1]
    assert "with the tile n=2: on hard data" in model.run(job())[0].outcome.reason
    model.wrong_on_hard_data = set()
    assert [model.run(job())[0].outcome.median_ms for _ in range(2)] == [2, 2]
    assert not any(isinstance(request, requests.Verify) for request in model.asked)


def test_a_baseline_that_is_wrong_when_it_would_take_over_fails_its_case():
    model = Model(lambda one, n: 1 / n if one.case.op.m == 8 else n, tiles=3)
    model.slice, model.wrong_on_hard_data = {"m": 8}, {1}
    assert "with the tile n=1: on hard data" in model.run(job())[0].outcome.reason


@pytest.mark.parametrize(("kernel", "later"), [("builtin", [4, 20]), ("mine", [1, 2])])
def test_a_fresh_time_is_believed_over_a_cached_one(kernel, later):
    model = Model(lambda job, n: [8, 2][n - 1], tiles=2)
    assert model.run(job(kernel=kernel))[0].tile == {"n": 2}
    model.ms = lambda job, n: later[n - 1]
    (found,) = model.run(job(kernel=kernel))
    assert (found.tile, found.outcome.baseline.gain) == ({"n": 1}, 1) and "tuned again" in found.notes[0]


def test_a_spell_that_slows_every_tile_alike_causes_no_retuning():
    model, usual = Model(tiles=9), Model().ms
    model.run(job())
    model.ms = lambda job, n: 2 * usual(job, n)
    assert model.run(job())[0].tile == {"n": 7} and not model.tried


def test_a_resumed_search_knows_how_long_a_trial_should_take():
    model = Model(tiles=2)
    model.trial_s = 0.1
    model.run(job(), trials=1)
    assert model.patience == [None]
    model.run(job(), trials=2)
    assert model.patience == [20]


def test_one_backends_software_does_not_retune_another():
    model = Model(tiles=3)
    model.run(job())
    model.versions = {"torch": {"torch": "2.13"}}
    model.run(job(), job(backend="torch"))
    assert set(model.counts) == {job(backend="torch")}


@pytest.mark.parametrize("refusal", [Failed("wrong", "on hard data"), Skipped("no compiler")])
@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_vendor_s_case_passes_if_any_of_its_forms_does(refusal, is_remembered):
    model = Model(lambda one, n: 1 / n, tiles=8)
    model.origin = Origin.VENDOR
    if is_remembered:
        model.run(job())
    ask = model.ask
    model.ask = lambda one, *more: (
        refusal if isinstance(one, requests.Confirm) and one.tile["n"] > 1 else ask(one, *more)
    )
    (found,) = model.run(job())
    assert (found.tile, found.outcome.median_ms) == ({"n": 1}, 1)


def test_a_slices_winner_that_loses_at_full_size_gives_way_to_the_baseline():
    model = Model(lambda one, n: 1 / n if one.case.op.m == 8 else n, tiles=3)
    model.slice = {"m": 8}
    (found,) = model.run(job())
    assert (found.tile, found.outcome.median_ms, found.outcome.baseline.gain) == ({"n": 1}, 1, 1)
    assert all(0 < trial.share < 0.5 for trial in found.trials)


@pytest.mark.parametrize(("lead", "races", "winner"), [(0.99, 0, 1), (0.9, 1, 2)])
def test_on_a_slice_only_a_clear_lead_over_the_baseline_is_raced(lead, races, winner):
    model = Model(lambda one, n: lead if n == 2 else 1, tiles=2)
    model.slice = {"m": 8}
    (found,) = model.run(job())
    assert (sum(isinstance(request, requests.Race) for request in model.asked), found.tile) == (races, {"n": winner})
