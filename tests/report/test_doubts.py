"""No page shows a doubtful time as a plain gain, or sets a measured step against a sum."""

from pathlib import Path

import pytest

import gpubench
from tests.report.test_one_step import flat, steps
from tests.runs import case, made_up, save

SHARED, ESCAPED = {"flags": ["shared"]}, {"flags": ["other_stream"]}
WARM = {"timing": {"method": "graph", "flush": False}}


def report(cli, cases, **changes):
    return flat(cli("report", save(Path("a.json"), 0, cases, **changes)))


def compare(cli, base, other, *options):
    return flat(cli("compare", save(Path("a.json"), 0, base), save(Path("b.json"), 1, other), *options))


def fleet(cli, usual, last, **changes):
    for day in range(7):
        save(Path(f"fleet/{day}.json"), day, usual)
    save(Path("fleet/7.json"), 7, last, **changes)
    return flat(cli("compare", "fleet"))


def nights(earlier, *latest):
    return [save(Path(f"h/{day}.json"), day, cases) for day, cases in enumerate([*[earlier] * 6, *latest])][-1]


def measured(**times):
    return {"steps": [steps(ms, backend=name)["steps"][0] for name, ms in times.items()]}


@pytest.mark.parametrize("doubted", ["cupy", "torch"])
def test_a_ratio_to_the_vendor_is_marked_whichever_time_is_disturbed(cli, doubted):
    times = {"cupy": 1.0, "torch": 20.0}
    cases = [case(0, ms, backend=name, **(SHARED if name == doubted else {})) for name, ms in times.items()]
    shown = report(cli, [*cases, case(0, 1.0, kernel="mine", **SHARED)])
    assert shown.count("20.00x") == shown.count("20.00x?") > 2 and "? marks a figure" in shown
    assert gpubench.load_results("a.json")["vendor_usable"][0] == (doubted == "cupy")


def test_a_disturbed_total_is_no_speedup_no_bargain_and_makes_no_other_card_slow(cli):
    base, other = ([case(0, 2.0), case(0, ms, dtype="bfloat16", **more)] for ms, more in ((1.0, {}), (0.2, SHARED)))
    shown = compare(cli, base, other, "--price", "Card=1")
    assert "(unclear in cupy, bfloat16)" in shown and shown.count("5.00x") == shown.count("5.00x?") == 4
    assert "slow" not in shown


def test_a_card_that_stands_out_only_by_disturbed_times_is_unclear(cli):
    assert "unclear, shared" in fleet(cli, [1, 1, 1], [1, 1, case(2, 9.0, **SHARED)])
    assert "slow, shared" in fleet(cli, [1, 1, 1], [2, 2, case(2, 9.0, **SHARED)])
    assert "too noisy to set against Card A" in fleet(cli, [1], [case(0, 0.1, **SHARED)], device="Card B")


def test_a_fleet_survives_a_warm_card_escaped_work_and_a_wrong_step(cli):
    shown = fleet(cli, [1], [case(0, 0.5, **WARM)])
    assert "sum to 1.00 ms" in shown and "in common with their kind: runner-7" in shown
    assert "no case" not in shown and "0 cases in common" in fleet(cli, [1], [case(0, 0.5, **WARM)], device="Card B")
    assert "no usable time" in fleet(cli, [case(0, 1.0, **ESCAPED)], [case(0, 1.0, **ESCAPED)])
    assert "runner-7 (1 failed case)" in fleet(cli, [1], [1], **steps(0, status="wrong"))


def test_sweeps_densities_and_buckets_heed_flags(cli):
    def sparse(**more):
        return [case(0, 4.0), case(1, 0.01, variant_of="layer0", density=0.1, **more)]

    assert "400.00x" not in report(cli, sparse(**ESCAPED)) and "400.00x?" in report(cli, sparse(**SHARED))
    whole = case(0, 4.0, tokens=100, shape={"input": {"steps": 20}})
    bucket = case(1, 0.5, tokens=100, shape={"input": {"steps": 15}}, variant_of="layer0", batch_share=1.0)
    assert "8.00x" not in report(cli, [whole, bucket | ESCAPED]) and "8.00x?" in report(cli, [whole, bucket | SHARED])
    points = [case(n, 1 / n, variant_of="mm", sweep={"mm.units": n}) for n in (1, 2)]
    shown = report(cli, [points[0], points[1] | SHARED])
    assert "1 1.00 1,000 2 0.500? 2,000?" in shown and "Some of the times were shared or noisy." in shown


def test_the_gate_and_the_history_call_a_shared_gain_no_gain(cli):
    tonight = nights([1, 1], *[[1, case(1, 0.1, **SHARED)]] * 2)
    assert "Not settled: layer1 fwd (inconclusive)" in flat(cli("gate", tonight, "--history", "h"))
    assert "-90% on 2025-01-07, with shared or noisy times" in flat(cli("history", "h"))


def test_a_new_case_does_not_excuse_a_gate_that_judged_nothing(cli):
    tonight = nights([1], [case(0, 0.1, **ESCAPED), 1])
    assert "has judged nothing" in flat(cli("gate", tonight, "--history", "h", code=3))
    assert "off-stream" in flat(cli("history", "h"))


@pytest.mark.parametrize("backend", ["cupy", "best"])
def test_a_step_that_holds_escaped_work_is_too_low_itself(cli, backend):
    runs = (
        made_up(0, [1, 2], **measured(**{backend: 2.0})),
        made_up(1, [1, case(1, 0.1, **ESCAPED)], **measured(**{backend: 1.0})),
    )
    assert list(gpubench.compare(*runs)["verdict"]) == ["same", "unclear", "unclear"]
    assert gpubench.load_results(runs[1])["measured_step_ms"].isna().all()


def test_a_step_that_avoids_escaped_work_stands():
    run = made_up(0, [1, case(0, 0.1, backend="numba", **ESCAPED)], **measured(best=0.9))
    assert gpubench.load_results(run)["measured_step_ms"][0] == 0.9


def test_steps_of_single_backends_give_report_and_compare_one_headline(cli):
    shown = report(cli, [1, case(0, 2.0, backend="torch")], **measured(cupy=4.0, torch=3.0))
    assert "One step takes 3.00 ms on torch" in shown and "At their fastest, its cases sum to 1.00 ms" in shown
    assert "a measured step takes 3.00 ms against 3.00 ms" in flat(cli("compare", "a.json", "a.json"))


def test_a_measured_step_is_neither_divided_by_a_sum_nor_ranked_against_one(cli):
    layers = [case(0, 4.0, backend="torch")]
    assert "3.00x" not in report(cli, layers, **measured(module=12.0))
    assert "Not every side" not in flat(cli("compare", "a.json", "a.json"))
    assert "2.00x as long as its layers" in report(cli, layers, **measured(torch=6.0, module=12.0))
    shown = report(cli, [case(0, 2.0), case(0, 1.0, dtype="bfloat16")], **measured(cupy=4.0))
    assert "One step takes 4.00 ms at float32" in shown and "8,000 samples/s by the sum at bfloat16" in shown


def test_the_range_by_case_is_of_the_cases_that_were_summed(cli):
    vendor = [case(at, 9.0, backend="torch") for at in range(2)]
    assert "(from 2.00x to 4.00x by case)" in compare(cli, [2, 4, *vendor], [1, 1, *vendor])


def test_a_joint_time_serves_for_both_backward_passes_if_one_has_no_other(cli):
    joint = [case(0, 6.0, backend="torch", flags=["joint"], **{"pass": name}) for name in ("coefficient", "gradient")]
    assert "sum to 6.00 ms on torch" in report(cli, [case(0, 1.0, **{"pass": "coefficient"}), *joint])


def test_a_time_of_zero_is_called_no_time(cli):
    assert "ok on runner-0: it has no time" in compare(cli, [case(0, 0.0)], [1])


def test_a_backend_that_stands_in_for_a_disturbed_one_does_not_make_its_side_slower(cli):
    vendor = case(0, 2.0, backend="torch")
    files = save(Path("a.json"), 0, [1, vendor]), save(Path("b.json"), 1, [case(0, 1.0, **SHARED), vendor])
    shown = flat(cli("compare", *files, "--best", "--fail-on-slower", code=2))
    assert "too noisy to set against" in shown and "unclear, shared" in shown
