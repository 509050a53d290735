"""A fleet is ranked by the figure that a comparison of the same files has."""

import json
from pathlib import Path

import pytest

from tests.collectives.test_reports import SKIPPED, bundled, sharded
from tests.llm.test_command import result
from tests.report.test_one_step import flat, steps
from tests.runs import case, save


def cards(*kinds, count=7):
    """The cards take turns at the kinds, each of which is its cases and the rest of its run."""
    for day in range(count):
        cases, changes = kinds[day % len(kinds)]
        save(Path(f"f/{day}.json"), day, cases, f"Card {'AB'[day % len(kinds)]}", **changes)


def rows(cli, *options):
    return json.loads(cli("compare", "f", *options, "--format", "json").stdout)


def test_the_measured_step_ranks_though_the_sums_would_reverse_it(cli):
    cards(([2, 2], steps(1.0)), ([1, 1], steps(3.0)))
    assert "Card A is the fastest in float32, 3.00x as fast as Card B, by the measured" in flat(cli("compare", "f"))
    assert "Card B is 3.00x slower than Card A: a measured step" in flat(cli("compare", "f", "--full"))
    save(Path("f/0.json"), 0, [2, 2])
    assert [(row["step_ms"], row["measured"]) for row in rows(cli)[:3]] == [(None, True), (3, True), (1, True)]


def test_a_kind_that_measured_no_step_puts_every_kind_at_its_sum(cli):
    cards(([2, 2], steps(1.0)), ([1, 1], {}))
    shown = flat(cli("compare", "f"))
    assert "2.00x as fast as Card A, by the sum of the cases" in shown and "Not every side measured" in shown


def test_the_ranking_and_the_price_heed_the_threshold(cli):
    cards(([1.1], {}), ([1.0], {}))
    shown = flat(cli("compare", "f", "--threshold", "20%", "--price", "Card A=1", "--price", "Card B=1"))
    assert "Card B is about as fast as Card A" in shown and "do about as much work for the money" in shown


def test_a_fleet_of_which_half_is_slow_is_not_called_alike(cli):
    for day in range(8):
        save(Path(f"f/{day}.json"), day, [1 + day % 2])
    assert "8 of 8 devices differ from the median one" in flat(cli("compare", "f"))


@pytest.mark.parametrize(
    ("other", "ms", "said"),
    [(sharded(0.5), [3.5, 4.5], "included"), (sharded(None, **SKIPPED), [2.5, 2.5], "left out")],
)
def test_communication_is_in_every_kinds_step_or_in_none(cli, other, ms, said):
    cards((sharded(0.25), steps(2.5)), (other, steps(2.5)))
    assert [(row["step_ms"], row["communication"]) for row in rows(cli)[:2]] == [(one, said) for one in ms]
    for options in ((), ("--full",)):
        assert ("Communication is left out" in flat(cli("compare", "f", *options))) == (said == "left out")


def test_a_step_that_lacks_one_collective_has_none_as_in_its_own_report(cli):
    second = sharded(0.25)[-1] | {"layer": "other", "shape": {"ranks": 8}}
    save(Path("a.json"), 0, [*sharded(0.25), second], **steps(2.5))
    save(Path("b.json"), 1, [*sharded(0.25), second | SKIPPED], **steps(2.5))
    shown = flat(cli("compare", "a.json", "b.json"))
    assert "2.50 ms against 2.50 ms, without communication" in shown and "this row is the launch alone" in shown


def test_one_suites_measured_step_does_not_stand_for_a_folder_of_two(cli):
    for folder, ms in (("a", 1.0), ("b", 2.0)):
        save(Path(f"{folder}/0.json"), 0, [1.0], **steps(0.9))
        save(Path(f"{folder}/1.json"), 1, [case(1, 10 * ms)], suite={"name": "other"}, **steps(9 * ms))
    assert "the cases sum to 21.0 ms against 11.0 ms" in flat(cli("compare", "a", "b"))


def test_a_language_models_steps_are_ranked_apart_in_any_precision_with_their_cost(cli):
    result("a.json", [100, 20], name="NVIDIA A100", batches=[8], generate=101, dtype="float16")
    result("h.json", [50, 5], batches=[8], generate=101)
    for day in range(7):
        run = json.loads(Path("ah"[day % 2] + ".json").read_text()) | {"machine": {"name": f"node{day}"}}
        Path("f").mkdir(exist_ok=True)
        Path(f"f/{day}.json").write_text(json.dumps(run))
    found = {row["step"]: row["device_speedup"] for row in rows(cli) if row["name"] == "node1"}
    assert found == {"prefill": 2, "decode at batch 8": 4}
    shown = flat(cli("compare", "f", "--price", "A100=1.5", "--price", "H100=9"))
    assert "for the money" not in shown
    assert "A million tokens cost 1.44 on NVIDIA A100" in shown and "NVIDIA A100 is in float16" in shown


def test_published_times_are_ranked_by_dtype_whatever_their_rows_are_called(cli):
    cards(*(([1, case(1, ms, dtype="float16")], {"imported": "table.csv"}) for ms in (1, 4)))
    assert {(row["step"], row["step_ms"]) for row in rows(cli)} == {("float32", 1), ("float16", 1), ("float16", 4)}


def test_a_fleets_collectives_get_each_kinds_bandwidth(cli):
    cards((bundled(400), {}), (bundled(100), {}))
    assert "all_reduce 8 268.4 MB 393 99.6" in flat(cli("compare", "f"))
