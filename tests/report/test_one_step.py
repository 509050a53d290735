"""Every command has the same step and the same verdict, and tells a measured step from a sum."""

import json
from pathlib import Path

import pytest

import gpubench
from tests.runs import case, made_up, save

GRAPH = {"method": "graph", "flush": True}
TOKENS = {"tokens": 8, "shape": {"input": {"steps": 1}}}


def flat(done):
    return " ".join(done.stdout.split())


def hopper(name, day=0, scale=1, **changes):
    times = {"cupy": (4.0, 1.0), "triton": (2.0, 3.0)}
    cases = [case(at, scale * ms, backend=one, repeat=at + 1) for one in times for at, ms in enumerate(times[one])]
    return save(Path(name), day, cases, **changes)


def steps(ms, **changes):
    facts = {"backend": "best", "dtype": "float32", "batch": 8, "status": "ok", "timing": GRAPH, "median_ms": ms}
    return {"steps": [facts | {"samples_ms": [ms] * 9} | changes]}


def test_report_and_compare_give_one_sum_and_call_it_that(cli):
    hopper("a.json"), hopper("b.json", 1, 2)
    assert "One step's cases sum to 4.00 ms on triton, cupy: 2,000 samples/s" in flat(cli("report", "a.json"))
    for options in ((), ("--best",)):
        assert "the cases sum to 8.00 ms against 4.00 ms" in flat(cli("compare", "a.json", "b.json", *options))


def test_a_measured_step_gives_the_headline_and_the_rate(cli):
    shown = flat(cli("report", hopper("a.json", **steps(2.5))))
    assert "One step takes 2.50 ms on triton, cupy, measured as one launch: 3,200 samples/s." in shown
    assert "Its cases sum to 4.00 ms" in shown and "2,000" not in shown
    assert "The 2 layers like layer1" in flat(cli("report", save(Path("c.json"), 0, [1, case(1, 1, repeat=2)])))
    assert set(gpubench.load_results("a.json")["measured_step_ms"]) == {2.5}


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (steps(7.5), "3.00x slower than runner-0: a measured step takes 7.50 ms against 2.50 ms"),
        ({}, "2.00x slower than runner-0: the cases sum to 8.00 ms against 4.00 ms"),
        (steps(7.5, timing=GRAPH | {"method": "launch"}), "the cases sum to 8.00 ms against 4.00 ms"),
    ],
)
def test_a_measured_step_is_only_ever_set_against_a_like_one(cli, other, said):
    assert said in flat(cli("compare", hopper("a.json", **steps(2.5)), hopper("b.json", 1, 2, **other)))


def test_a_baseline_that_was_not_a_graph_is_never_divided_silently(cli):
    direct = {"backend": "torch", "timing": GRAPH | {"method": "launch"}}
    both = steps(1.0, backend="cupy")["steps"] + steps(3.0, **direct)["steps"]
    shown = flat(cli("report", save(Path("a.json"), 0, [case(0, 1.0), case(0, 2.0, **direct)], steps=both)))
    assert "2.00x*" in shown and "could not be recorded as a graph" in shown and "3.00x" not in shown


@pytest.mark.parametrize(
    ("held", "said"),
    [
        ({"weight_bytes": 63 * 10**6}, "63.0 GB of weights do not fit"),
        ({"weight_bytes": 10**7, "cache_bytes": 2 * 10**7}, "10.0 GB of weights, 20.0 GB of cache do not fit"),
    ],
)
def test_a_model_that_does_not_fit_has_no_rate(cli, held, said):
    cases = [case(0, 1.0, repeat=1000, **held, **TOKENS)]
    save(Path("a.json"), 0, cases, hardware={"memory_bytes": 24 * 10**9}, **steps(900.0, backend="cupy"))
    shown = flat(cli("report", "a.json"))
    assert said in shown and "tokens/s" not in shown and said in flat(cli("compare", "a.json", "a.json"))


def test_a_models_batch_sweep_gives_each_batchs_rate(cli):
    cases = [
        case(at, ms, batch=batch, tokens=batch, shape={"batch": batch, "units": at, "input": {"steps": 1}})
        for batch, ms in ((1, 1.0), (8, 2.0))
        for at in range(2)
    ]
    shown = flat(cli("report", save(Path("a.json"), 0, cases)))
    assert "at batch 8: 2,000 tokens/s" in shown and "500 tokens/s at batch 1" in shown


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"flags": ["other_stream"]}, "off-stream"),
        ({"flags": ["above_ceiling"]}, "over roof"),
        ({"flags": ["shared"]}, "shared"),
        ({"samples_ms": [0.01, 0.02, 0.05, 0.05, 0.4, 0.9]}, "noisy"),
    ],
)
def test_a_flagged_time_is_shown_and_decides_nothing(cli, changes, word):
    files = save(Path("a.json"), 0, [1.0]), save(Path("b.json"), 1, [case(0, 0.05, **changes)])
    for order in (files, files[::-1]):
        shown = flat(cli("compare", *order, "--fail-on-slower", code=2))
        assert f"unclear, {word}" in shown and "as fast as" not in shown and "x slower" not in shown
        (row,) = json.loads(cli("compare", *order, "--format", "json").stdout)
        assert row["verdict"] == "unclear" and row["base_flags"] + row["other_flags"]


def test_a_time_that_a_warm_cache_explains_is_usable_and_the_fastest_usable_makes_the_step(cli):
    small = {"flops": 0, "bytes": 10**7, "flags": ["above_ceiling"]}
    warm, cold = (case(0, 0.002, **small, timing={"method": "graph", "flush": flush}) for flush in (False, True))
    assert gpubench.load_results(made_up(0, [warm]), made_up(1, [cold]))["usable"].tolist() == [True, False]
    cases = [case(0, 0.1, backend="numba", flags=["other_stream"]), case(0, 2.0)]
    assert "sum to 2.00 ms on cupy" in flat(cli("report", save(Path("a.json"), 0, cases)))
