import numpy as np
import pytest

from gpubench.analysis import change_points, judge
from gpubench.analysis.judgement import machine_spike_share


def noisy(count, noise=0.01, seed=0):
    return np.exp(np.random.default_rng(seed).normal(0, noise, count))


@pytest.mark.parametrize(
    ("recent", "verdict"),
    [
        ([1.1, 1.1], "regression"),
        ([1.0, 1.1, 1.1], "regression"),
        ([1.5], "inconclusive"),
        ([1.0, 1.5], "inconclusive"),
        ([1.5, 1.0], "same"),
        ([1.03, 1.03], "same"),
        ([0.8, 0.8], "improvement"),
        ([], "inconclusive"),
    ],
)
def test_a_regression_takes_two_measurements_beyond_the_threshold(recent, verdict):
    assert judge(noisy(20), recent).verdict == verdict


def test_the_limit_follows_the_noise_the_threshold_and_the_number_of_cases():
    assert judge(noisy(20, 0.1), [1.15, 1.15]).verdict == "same"
    assert judge([1.0] * 20, [1.03, 1.03], threshold=0.02).verdict == "regression"
    assert judge(noisy(20, 0.05), [1], cases=200).limit > judge(noisy(20, 0.05), [1]).limit


@pytest.mark.parametrize("history", [[], [1.0] * 4, [1.0, None, float("nan"), 0.0, 1.0, 1.0]])
def test_too_little_history_is_inconclusive_and_says_so(history):
    found = judge(history, [2, 2])
    assert found.verdict == "inconclusive" and "too little history" in found.reason


def test_one_lucky_night_does_not_make_the_next_a_regression():
    history = [*noisy(19), 0.6]
    assert judge(history, [1, 1]).verdict == "same"


def test_a_regression_never_slides_into_the_baseline():
    history = [*noisy(10), *(1.2 * noisy(500))]
    assert judge(history, [1.2]).verdict == "regression"
    assert judge(history, [1.0]).verdict == "same"
    assert judge(history, [1.2], since=10).verdict == "same"


@pytest.mark.parametrize("steady", [0, 30])
def test_a_drift_of_one_percent_a_night_is_caught_within_two_weeks(steady):
    times = np.concatenate([np.ones(steady), 1.01 ** np.arange(1, 15)]) * noisy(steady + 14, 0.005)
    assert judge(times[:-1], times[-1:], cases=29).verdict == "regression"


@pytest.mark.parametrize("nights", [6, 20, 400])
def test_200_unchanged_series_raise_no_alarm(nights):
    series = [noisy(nights, 0.04, seed) for seed in range(200)]
    assert "regression" not in {judge(s[:-1], s[-1:], cases=200).verdict for s in series}


def test_change_points_find_steps_and_short_episodes_but_not_outliers():
    times = noisy(2000)
    assert change_points(times) == []
    times[700:] *= 1.08
    times[1200:1206] *= 1.2
    times[300] *= 3
    times[-2:] *= 0.7
    assert change_points(times) == [700, 1200, 1206, 1998]


def nights_to_fail(history, factor, **options):
    """How many slow nights it takes."""
    verdicts = (judge([*history, *[factor] * count], factor, **options).verdict for count in range(50))
    return next(count for count, verdict in enumerate(verdicts, 1) if verdict == "regression")


def with_episodes(*episodes):
    history = noisy(30)
    for first, length in episodes:
        history[first : first + length] *= 2
    return history


@pytest.mark.parametrize("episodes", [[(8, 1), (20, 1)], [(5, 2), (15, 3)], [(5, 7), (18, 6)], []])
def test_after_spikes_or_mended_regressions_a_lasting_slowdown_fails_and_a_larger_one_no_later(episodes):
    nights = [nights_to_fail(with_episodes(*episodes), factor, cases=29) for factor in (1.1, 1.3, 1.5, 2, 3, 5, 50)]
    assert nights == sorted(nights, reverse=True) and nights[0] <= 5
    assert judge(with_episodes(*episodes), 2, cases=29).limit < 1.1


def test_a_machine_that_has_had_spikes_needs_more_measurements_and_one_normal_time_clears_it():
    history = [2.0 if day % 4 == 2 else 1 + day % 3 / 100 for day in range(20)]
    assert judge(history, [2, 2]).verdict == "inconclusive"
    assert judge(history, [2, 1.3, 1.3, 1.3, 1.3]).verdict == "regression"
    assert judge(history, [2, 2, 2, 1.02]).verdict == "same"


def test_only_large_spikes_of_other_cases_make_a_steady_case_wait():
    def verdict_beside(size):
        other = judge(noisy(20) * np.where(np.arange(20) % 7 == 3, size, 1), 1, cases=29)
        return judge(noisy(20), [1.1, 1.1], cases=29, spike_share=other.spike_share).verdict

    assert (verdict_beside(1.15), verdict_beside(2)) == ("regression", "inconclusive")


def test_spikes_are_the_machines_only_if_many_cases_have_had_them():
    assert machine_spike_share([0.4] * 4 + [0] * 16, 20) == machine_spike_share([], 20) == 0
    assert machine_spike_share([0.4] * 4 + [0] * 16, 5) == pytest.approx(0.08)
    assert machine_spike_share([0.1] * 16 + [0] * 4, 20) == pytest.approx(0.08)


@pytest.mark.parametrize("size", [0.7, 1.3])
def test_moderate_spikes_and_lucky_nights_leave_the_limit_where_it_was(size):
    history = noisy(20, 0.015) * np.where(np.arange(20) % 7 == 3, size, 1)
    assert judge(history, 1, cases=29).limit == pytest.approx(1.06)


@pytest.mark.parametrize("nights", [20, 400, 3650])
def test_the_luckiest_stretch_of_a_long_history_does_not_become_the_baseline(nights):
    baselines = [judge(noisy(nights, 0.04, seed), 1).baseline_ms for seed in range(30)]
    assert np.mean(baselines) == pytest.approx(1, abs=0.012)


def test_years_of_a_regression_do_not_raise_the_baseline():
    history = [*noisy(30, 0.02), *(1.12 * noisy(3000, 0.02, 1))]
    assert judge(history, 1).baseline_ms < 1.01


@pytest.mark.parametrize("tails", [3, 100])
def test_in_noise_of_3_percent_29_cases_catch_most_slowdowns_with_few_false_alarms(tails):
    series = np.exp(0.03 * np.random.default_rng(0).standard_t(tails, (1000, 22)) * np.sqrt(1 - 2 / tails))
    false, caught = (
        np.mean([judge(one[:20], by * one[20:], cases=29).verdict == "regression" for one in series]) for by in (1, 1.1)
    )
    assert false <= 0.0025 and caught > 0.6


def test_disturbed_runs_are_no_part_of_the_noise_and_fail_only_when_they_last():
    history, flags = [1.0, 1.25] * 10, [False, True] * 10
    assert judge([*history, 1], [1.15, 1.15]).is_blind
    assert judge([*history, 1], [1.15, 1.15], disturbed=[*flags, False, False, False]).verdict == "regression"
    verdicts = [judge(noisy(20), [2] * count, disturbed=[False] * 20 + [True] * count) for count in (2, 5)]
    assert [one.verdict for one in verdicts] == ["inconclusive", "regression"] and "throttled" in verdicts[0].reason


def test_flags_on_every_run_say_nothing():
    assert judge(noisy(20), [1.2, 1.2], disturbed=[True] * 22).verdict == "regression"
