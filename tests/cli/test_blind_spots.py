"""Histories that could keep the gate from seeing a regression."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpubench.cli.judging import Judge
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
    judge = Judge(made_up(day, cases, **changes), Path("h"), 0.06)
    return {finding.layer: finding for finding in judge.findings()}, " ".join(judge.warnings)


@pytest.mark.parametrize("slow_days", [(3, 9), (2, 3, 4, 5, 6, 12, 13, 14, 15, 16)])
def test_after_spikes_or_mended_regressions_a_lasting_slowdown_fails(history, slow_days):
    history(lambda day: [2.0 if day in slow_days else 1.0, 2.0], nights=24)
    findings = [judged(day, [2.0, 2.0])[0]["layer0"] for day in range(24, 29)]
    assert findings[-1].verdict == "regression" and all(one.suspect and one.judgement.limit < 1.1 for one in findings)


def test_a_slowdown_that_comes_with_another_way_of_timing_fails_and_names_it(history):
    history()
    findings, _ = judged(12, [case(0, 5.0, timing=GRAPH | {"method": "launch"}), 2.0])
    assert (findings["layer0"].verdict, findings["layer0"].changes) == ("regression", ("timing graph -> launch",))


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
    assert (found.verdict, found.changes) == ("regression", (named,))


def test_two_unlike_hosts_in_one_history_get_a_warning_with_the_fix(history, cli):
    history(lambda day: [1 + day % 2 / 10, 2 + day % 2 / 5], lambda day: {"machine": {"name": f"host{day % 2}"}})
    _, warning = judged(12, [1.15, 2.3], machine={"name": "host0"})
    assert "host1 is 10% slower than host0" in warning and "--machine" in warning
    assert "mixes hosts" in cli("history", "h").stdout


def test_a_clock_that_is_a_year_back_is_named(history):
    history()
    assert "12 runs in the history are dated after this one" in judged(-365, [5.0, 5.0])[1]


def test_a_renamed_suite_that_has_lost_a_case_says_so(history):
    history(lambda day: [1.0, 2.0, 3.0])
    findings, warning = judged(12, [1.0, 2.0], suite={"name": "net2"})
    assert findings["layer0"].verdict == "same" and "renamed, it has lost layer2 forward" in warning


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
