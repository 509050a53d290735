"""Collectives in made-up results: their bandwidths, their place in a step, and compare, the gate and health."""

import json
from pathlib import Path

import pytest

import gpubench
from gpubench.ops import Case
from gpubench.report.run import run_page
from gpubench.results.format import case_facts
from gpubench.results.steps import totals
from gpubench.results.table import read_table
from gpubench.suite import expand
from tests.analysis.test_health import examined, vitals_of
from tests.collectives.test_ops import collective
from tests.report.test_one_step import flat, steps
from tests.runs import case, made_up, save

SKIPPED = {"status": "skipped", "reason": "8 ranks need a GPU each", "timing": None}


def exchange(op, ms, **changes):
    return case(0, ms, **case_facts(Case(op, "forward")) | {"backend": "distributed", "tile": None} | changes)


def bundled(gb_s=400):
    """Of eight GPUs with a latency of 20 microseconds."""
    fitted = [(entry, entry.case.op.across(8)) for entry in expand(gpubench.load_suite("collectives"))]
    return [exchange(op, 0.02 + op.traffic("float32")["bus_bytes"] / gb_s / 1e6, **one.place) for one, op in fitted]


def sharded(ms, backends=("cupy",), **changes):
    own = [case(at, 1.0 + at, backend=backend) for backend in backends for at in range(2)]
    return [*own, exchange(collective("all_reduce", 8, batch=8), ms, layer="sum", repeat=4, **changes)]


def test_every_format_has_both_bandwidths(cli):
    save(Path("a.json"), 0, [exchange(collective("all_gather", 4, 250_000, 1), 2.0, layer="join")])
    (row,) = json.loads(cli("report", "a.json", "--format", "json").stdout)
    assert [row[name] for name in ("ranks", "message_bytes", "algbw_gb_s", "busbw_gb_s")] == [4, 4e6, 2.0, 1.5]
    assert "algbw_gb_s,busbw_gb_s" in cli("report", "a.json", "--format", "csv").stdout
    shown = flat(cli("report", "a.json"))
    assert "Bus bandwidth on 4 ranks is 1.50 GB/s in join. It takes 2.00 ms for 4.0 MB." in shown
    assert "4 4.0 MB 2.00" in shown and "2.00 1.50 ok" in shown


def test_a_sweep_gives_a_curve_for_each_collective():
    page = run_page(made_up(0, bundled()))
    bandwidth, _ = page.charts()
    assert [line["name"] for line in bandwidth.traces] == ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    for line in bandwidth.traces:
        assert line["x"] == [2**power for power in range(13, 29, 3)] and line["y"] == sorted(line["y"])
    assert page.blocks[0].text.startswith("Bus bandwidth on 8 ranks reaches 393 GB/s in all_reduce, 387 GB/s in")


def test_compare_and_the_gate_find_slower_links(cli):
    for day in range(6):
        save(Path(f"h/{day}.json"), day, bundled())
    for name, gb_s in (("same.json", 400), ("slow.json", 100)):
        save(Path(name), 7, bundled(gb_s))
    shown = flat(cli("compare", "h/5.json", "slow.json"))
    assert "x slower than" in shown and "all_reduce 8 268.4 MB 393 99.6" in shown
    rows = json.loads(cli("compare", "h/5.json", "slow.json", "--format", "json").stdout)
    assert (round(rows[5]["base_busbw_gb_s"]), round(rows[5]["other_busbw_gb_s"])) == (393, 100)
    cli("gate", "same.json", "--history", "h")
    save(Path("h/6.json"), 6, bundled(100))
    assert "regression" in cli("gate", "slow.json", "--history", "h", code=1).stdout


def test_collectives_are_added_to_a_measured_step_by_their_weight_and_said_to_be(cli):
    for name, ms in (("a.json", 0.25), ("b.json", 1.125)):
        save(Path(name), 0, sharded(ms), id=name, **steps(2.5, backend="cupy"))
    shown = flat(cli("report", "a.json"))
    assert "One step takes 3.50 ms, measured as one launch with 1.00 ms of collectives added: 2,286 samples/s" in shown
    assert "cupy 3.50 1.00" in shown and "as if nothing overlapped" in shown
    assert gpubench.load_results("a.json").loc[0, ["measured_step_ms", "collectives_ms"]].tolist() == [3.5, 1.0]
    shown = flat(cli("compare", "a.json", "b.json"))
    assert "a measured step takes 7.00 ms against 3.50 ms" in shown and "collectives' own times are added" in shown


def test_a_step_whose_collectives_have_no_time_says_so_and_has_no_rate(cli):
    save(Path("a.json"), 0, sharded(None, **SKIPPED), **steps(2.5, backend="cupy"))
    save(Path("b.json"), 1, sharded(0.25), **steps(2.5, backend="cupy"))
    shown = flat(cli("report", "a.json"))
    assert "One step takes 2.50 ms, measured as one launch. Communication is left out." in shown
    assert "samples/s" not in shown and gpubench.load_results("a.json")["collectives_ms"].isna().all()
    assert "2.50 ms against 2.50 ms, without communication" in flat(cli("compare", "a.json", "b.json"))


def test_every_backends_step_has_the_collectives():
    found = totals(read_table(made_up(0, sharded(0.25, ("cupy", "torch")))))
    assert [(one.backend, one.sum_ms, one.collectives_ms) for one in found] == [
        (backend, 4.0, 1.0) for backend in ("best", "cupy", "torch")
    ]


def test_ratios_to_the_vendor_have_the_collectives_on_both_sides(cli):
    cases = [case(0, 1.0), case(0, 4.0, backend="torch"), sharded(0.5)[-1]]
    measured = steps(1.0)["steps"] + steps(2.5, backend="torch")["steps"]
    shown = flat(cli("report", save(Path("a.json"), 0, cases, steps=measured)))
    assert "3.00 (2.00x)" in shown and " 1.50x " in shown


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [({}, "measured"), ({"median_ms": 20.0}, "low"), ({"status": "wrong", "reason": "rank 3: ..."}, "fault"),
     ({"status": "timeout"}, "fault"), (SKIPPED, "not run")],
)  # fmt: skip
def test_health_judges_an_all_reduce_across_the_gpus(changes, verdict):
    (vital,) = (one for one in vitals_of(examined(changes={"all-reduce": changes})) if "all-reduce" in one.check)
    assert vital.verdict == verdict and (changes or vital.found == "300 GB/s bus")
