"""Histories that could keep the gate from seeing a regression."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpubench.tracking.judging import Judge
from tests.runs import case, made_up, save

GRAPH = {"method": "graph", "flush": True}


@pytest.fixture
def history(workdir):
    def fill(cases_of=lambda day: [1.0, 2.0], changes_of=lambda day: {}, nights=12):
        for day in range(nights):
            save(Path(f"h/{day}.json"), day, cases_of(day), **changes_of(day))

    return fill


def judged(day, cases, **changes):
    """Adds a night, and gives the findings by layer, and the warnings."""
    save(Path(f"h/{day}.json"), day, cases, **changes)
    judge = Judge(made_up(day, cases, **changes), Path("h"), 0.06, print)
    return {finding.layer: finding for finding in judge.findings().itertuples()}, " ".join(judge.warnings)


@pytest.mark.parametrize("slow_days", [(3, 9), (2, 3, 4, 5, 6, 12, 13, 14, 15, 16)])
def test_after_spikes_or_mended_regressions_a_lasting_slowdown_fails(history, slow_days):
    history(lambda day: [2.0 if day in slow_days else 1.0, 2.0], nights=24)
    findings = [judged(day, [2.0, 2.0])[0]["layer0"] for day in range(24, 29)]
    assert findings[-1].verdict == "regression" and all(one.suspect and one.limit < 1.1 for one in findings)


def test_a_slowdown_that_comes_with_another_way_of_timing_fails_and_names_it(history):
    history()
    findings, _ = judged(12, [case(0, 5.0, timing=GRAPH | {"method": "launch"}), 2.0])
    assert (findings["layer0"].verdict, findings["layer0"].coincides) == ("regression", ["timing graph -> launch"])


def step(ms, **changes):
    facts = {"backend": "cupy", "dtype": "float32", "batch": 8, "status": "ok", "timing": GRAPH, "median_ms": ms}
    return {"steps": [facts | changes]}


def test_the_whole_step_is_judged_like_a_case(history, cli):
    history(changes_of=lambda day: step(3.0))
    assert [judged(day, [1, 2], **step(9.0))[0]["whole"].verdict for day in (12, 13)] == ["inconclusive", "regression"]
    assert judged(14, [1, 2], **step(None, status="wrong", reason="NaN", timing=None))[0]["whole"].verdict == "wrong"
    for command, code in ((("gate", "h/14.json", "--history", "h"), 1), (("report", "h/14.json"), 0)):
        tests = ElementTree.fromstring(cli(*command, "--format", "junit", code=code).stdout).iter("testcase")
        assert [test.get("name") for test in tests if test.find("failure") is not None] == [
            "whole step float32 b8 cupy"
        ]


@pytest.mark.parametrize(
    ("change", "named"), [({"units": 54}, "SMs 108 -> 54"), ({"architecture": "sm_86"}, "architecture sm_80 -> sm_86")]
)
def test_other_hardware_under_one_name_is_named(history, change, named):
    history(changes_of=lambda day: {"hardware": {"units": 108, "architecture": "sm_80"}})
    changed = {"hardware": {"units": 108, "architecture": "sm_80"} | change}
    found = [judged(day, [2.0, 4.0], **changed)[0]["layer0"] for day in (12, 13)][-1]
    assert (found.verdict, found.coincides) == ("regression", [named])


@pytest.mark.parametrize("host_of", [lambda day: day % 2, lambda day: day // 6], ids=["in turn", "one after the other"])
def test_unlike_hosts_in_one_history_are_judged_apart(history, cli, host_of):
    history(
        lambda day: [1 + host_of(day) * 0.3, 2 + host_of(day) * 0.6],
        lambda day: {"machine": {"name": f"host{host_of(day)}"}},
    )
    assert judged(12, [1.3, 2.6], machine={"name": "host1"})[0]["layer0"].verdict == "same"
    found = [judged(day, [1.15, 2.3], machine={"name": "host0"})[0]["layer0"] for day in (13, 14)][-1]
    assert (found.verdict, found.baseline_ms) == ("regression", 1)
    rows = json.loads(cli("history", "h", "--format", "json").stdout)
    assert {(row["history"], row["gate"]) for row in rows} == {("Card A", "regression"), ("Card A on host1", "same")}


def test_a_regression_that_reaches_every_host_sets_none_apart(history):
    history(lambda day: [1.0, 2.0] if day < 7 else [1.5, 3.0], lambda day: {"machine": {"name": f"host{day // 3}"}}, 16)
    assert judged(16, [1.5, 3.0], machine={"name": "host5"})[0]["layer0"].verdict == "regression"


def test_a_case_whose_limit_would_hide_a_doubling_is_not_the_same(history, cli):
    history(lambda day: [1.0 + day * 7 % 5 / 3])
    found = judged(12, [1.7])[0]["layer0"]
    assert found.limit > 1.5 and (found.verdict, "too noisy" in found.reason) == ("inconclusive", True)
    assert "passes" not in cli("gate", "h/12.json", "--history", "h", code=3).stdout


@pytest.mark.parametrize("flag", ["other_stream", "above_ceiling"])
def test_work_that_escaped_the_clock_is_neither_an_improvement_nor_a_baseline(history, cli, flag):
    history()
    escaped = [judged(day, [case(0, 0.05, flags=[flag]), 2.0])[0]["layer0"] for day in range(12, 24)]
    assert {one.verdict for one in escaped} == {"inconclusive"}
    assert {"other_stream": "off-stream", "above_ceiling": "over roof"}[flag] in cli(
        "gate", "h/23.json", "--history", "h"
    ).stdout
    assert [judged(day, [1.0, 2.0])[0]["layer0"].verdict for day in (24, 25)] == ["same", "same"]


def test_a_shared_time_is_not_called_the_same_or_faster(history):
    history()
    findings, _ = judged(12, [case(0, 1.0, flags=["shared"]), case(1, 1.0, samples_ms=[0.1, 0.2, 1, 3, 9])])
    assert [one.verdict for one in findings.values()] == ["inconclusive"] * 2


def test_a_step_of_other_cases_is_not_held_to_the_old_ones_times(history):
    history(changes_of=lambda day: step(3.0))
    findings = [judged(day, [case(0, 1.0, repeat=9), 2.0], **step(11.0))[0] for day in (12, 13)][-1]
    assert (findings["whole"].verdict, findings["whole"].runs) == ("inconclusive", 1)


def test_a_clock_that_is_a_year_back_is_named(history):
    history()
    assert "12 runs dated after this one" in judged(-365, [5.0, 5.0])[1]


def test_a_renamed_suites_lost_case_has_vanished_until_that_is_accepted(history, cli):
    history(lambda day: [1.0, 2.0, 3.0], lambda day: step(6.0))
    for day, name in ((12, "net2"), (13, "net2"), (14, "net3")):
        findings, _ = judged(day, [1.0, 2.0], suite={"name": name})
        assert [one.verdict for one in findings.values()] == ["same", "same", "vanished"]
    cli("accept", "h/14.json", "--history", "h")
    assert len(judged(15, [1.0, 2.0], suite={"name": "net3"})[0]) == 2


def test_two_suites_that_share_cases_and_a_history_lose_nothing(history):
    history(lambda day: [1.0, 2.0, 3.0][: 2 + day % 2], lambda day: {"suite": {"name": f"net{day % 2}"}})
    assert len(judged(12, [1.0, 2.0], suite={"name": "net0"})[0]) == 2


def test_an_acceptance_of_the_first_release_still_holds(history):
    history(lambda day: [1.0 if day < 9 else 2.0])
    work = '["dense",{"batch":8,"units":1},"forward","float32"]'
    cases = [{"layer": "layer0", "key": [work, "cupy", "builtin", "graph", True], "median_ms": 2.0}]
    stored = {
        "format": 1,
        "station": ["Card A", None],
        "run_started": "2025-01-11T00:00:00Z",
        "reason": "",
        "cases": cases,
    }
    assert judged(12, [2.0])[0]["layer0"].verdict == "regression"
    Path("h/old.accept").write_text(json.dumps(stored))
    assert judged(12, [2.0])[0]["layer0"].verdict == "same"


def test_a_microsecond_case_needs_a_change_of_a_microsecond(history):
    history(lambda day: [0.004, 0.004])
    findings = [judged(day, [0.0048, 0.008])[0] for day in (12, 13)][-1]
    assert [findings[name].verdict for name in ("layer0", "layer1")] == ["same", "regression"]


def test_a_night_on_a_shared_device_does_not_fail(history):
    history()
    findings = [judged(day, [case(0, 2.0, flags=["shared"]), 4.0])[0] for day in (12, 13)][-1]
    assert [findings[name].verdict for name in ("layer0", "layer1")] == ["inconclusive", "regression"]


def test_history_gives_the_range_of_commits_the_latest_time_the_gate_and_the_reason(history, cli):
    history(lambda day: [1.0 if day < 9 else 1.5 + day / 1000, 2.0])

    def row():
        return json.loads(cli("history", "h", "--format", "json").stdout)[0]

    before = row()
    assert (before["changes"][0]["commits"], before["latest_ms"], before["gate"]) == (
        "c0000008..c0000009",
        1.511,
        "regression",
    )
    cli("accept", "h/11.json", "--history", "h", "--reason", "exact softmax")
    assert (row()["gate"], row()["changes"][0]["accepted"]) == ("same", "exact softmax")
    assert "exact softmax" in " ".join(cli("history", "h", COLUMNS="140").stdout.split())
