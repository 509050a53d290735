"""compare, gate, accept and history as a user runs them."""

import errno
import json
import os
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec import structs

import gpubench
from benchmarks.kills import PLUGIN
from gpubench.cli.options import share
from gpubench.errors import GpubenchError, InputError
from gpubench.report.render import render
from gpubench.report.run import run_page
from gpubench.results import read_run, write_run
from gpubench.tracking.night import Night
from tests.runs import case, save


@pytest.fixture
def night(cli):
    """Ten steady nights, and a function that adds another and gates it."""
    days = iter(range(10, 99))
    for day in range(10):
        save(Path(f"h/{day}.json"), day, [1 + day % 3 / 200, 2.0])

    def add(cases, code=0, **changes):
        day = next(days)
        add.path = save(Path(f"h/{day}.json"), day, cases, **changes)
        rows = json.loads(cli("gate", add.path, "--history", "h", "--format", "json", code=code).stdout)
        add.rows = {row["layer"]: row for row in rows}
        return [add.rows[name]["verdict"] for name in sorted(add.rows)]

    return add


def test_a_slowdown_is_suspect_then_fails_until_it_is_accepted(night, cli):
    slow, updated = (
        [case(0, 1.3, tile={"x": 4, "y": 4, "z": 16}), 1.5],
        {"software": {"driver": "590", "commit": "bad"}},
    )
    assert night(slow, **updated) == ["inconclusive", "improvement"]
    assert night(slow, 1, **updated) == ["regression", "improvement"]
    assert night.rows["layer0"]["coincides"] == ["tile x=8 y=8 z=64 -> x=4 y=4 z=16", "driver 580 -> 590"]
    assert "since 2025-01-11, commits c0000009..bad" in night.rows["layer0"]["reason"]
    shown = cli("gate", night.path, "--history", "h", "--save", "j.xml", code=1).stdout
    assert "FAILS" in shown and "gpubench accept" in shown
    assert ElementTree.parse("j.xml").find("testsuite").attrib["failures"] == "1"
    cli("gate", night.path, "--history", "h", "--threshold", "50%")
    cli("accept", night.path, "--history", "h", "--reason", "more precise")
    cli("gate", night.path, "--history", "h")
    assert night(slow)[0] == "same"
    assert [night([1.6, 1.5], code)[0] for code in (0, 1)] == ["inconclusive", "regression"]


def test_an_acceptance_whose_numbers_were_respelled_still_counts(night, cli):
    night([2, 2]), night([2, 2], 1)
    cli("accept", night.path, "--history", "h")
    (path,) = Path("h/accepted").iterdir()
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float, parse_float=str)))
    assert night([2, 2]) == ["same", "same"]


def test_a_wrong_or_vanished_case_and_an_incomplete_run_fail(night, cli):
    assert night([1, case(1, None, status="wrong", reason="NaN")], 1) == ["same", "wrong"]
    assert night([1, 2], 1, complete=False) == ["same", "same"]
    assert night([1, case(1, None, status="skipped", reason="no memory", timing=None)], 1) == ["same", "vanished"]
    assert night([1], 1) == ["same", "vanished"]
    cli("accept", night.path, "--history", "h")
    assert night([1]) == ["same"]


def test_a_case_that_did_not_fit_is_no_pass(night):
    too_large = case(2, None, status="skipped", reason="no memory", flags=["too_large"], timing=None)
    assert night([1, 2, too_large], 3) == ["same", "same", "skipped"]


def test_a_history_is_of_one_device_label_and_timing_mode_but_any_host_or_layer_name(night):
    assert night([case(0, 1, layer="a"), case(1, 2, layer="b")]) == ["same", "same"]
    hot = [case(index, 9, timing={"method": "graph", "flush": False}) for index in range(2)]
    for cases, changes in (
        ([9, 9], {"device": "Card B"}),
        ([9, 9], {"machine": {"name": "x", "label": "x"}}),
        (hot, {}),
    ):
        assert night(cases, **changes) == ["inconclusive"] * 2
        assert "too little history" in night.rows["layer0"]["reason"]


def test_bad_files_are_skipped_in_a_folder_and_refused_when_named(night, cli):
    whole = Path("h/9.json").read_text()
    bad = {"cut.json": whole[:300], "foreign.json": "[1]", "newer.json": whole.replace('"format": 1', '"format": 2')}
    for name, text in bad.items():
        Path("h", name).write_text(text)
        assert name in cli("compare", "h/0.json", f"h/{name}", code=2).stderr
    Path("h/copy.json").write_text(whole, "utf-16")
    done = cli("history", "h", "--format", "json")
    assert all(f"skipped h/{name}" in done.stderr for name in bad) and "copy" not in done.stderr
    assert [row["runs"] for row in json.loads(done.stdout)] == [10, 10]


def test_history_shows_the_level_and_what_changed_with_it(night, cli):
    for day in range(10, 16):
        save(Path(f"h/{day}.json"), day, [1.5, 2.0], software={"driver": "590", "commit": f"new{day}"})
    moved, steady = json.loads(cli("history", "h", "--format", "json").stdout)
    (change,) = moved["changes"]
    assert (moved["level_ms"], steady["changes"]) == (1.5, [])
    assert (change["date"][:10], change["commit"], change["also"]) == ("2025-01-11", "new10", ["driver 580 -> 590"])
    assert "▁▁▁▁▁▁▁▁▁▁██████" in cli("history", "h").stdout


def test_compare_totals_only_what_every_side_shares(cli):
    save(Path("a.json"), 0, [8, 1, 100])
    save(
        Path("b.json"), 1, [2, 1, case(2, None, status="crashed", reason="fault")], "Card B", software={"driver": "590"}
    )
    shown = cli("compare", "a.json", "b.json").stdout
    assert ["Card", "B", "float32", "sum", "2", "of", "3", "3.00", "3.00x", "2.00x"] in map(
        str.split, shown.splitlines()
    )
    assert "crashed on Card B: fault" in shown and "590" in shown and max(map(len, shown.splitlines())) <= 80


# The command, without its minute of waiting for a disturbance to pass.
IMPATIENT = "from gpubench.cli import main; from gpubench.tracking import judging; judging._CONFIRMATION_S = 0; main()"


def test_a_night_confirms_a_slower_plugin_at_once_and_every_command_agrees(cli, workdir):
    Path("s.toml").write_text('[[layer]]\nop = "matmul"\nm = 8\nn = 8\nk = 8\n')
    shutil.copy(PLUGIN, "mine.py")
    options = ["--device", "cpu", "--plugin", "mine.py", "--kernel", "faulty", "--no-tune", "--samples", "15"]
    cli("run", "s.toml", *options, "--out", "first.json")
    run = read_run("first.json")
    for year in range(2010, 2020):
        run.started = run.started.replace(year=year, day=1)
        write_run(run, Path(f"h/{year}.json"))
    command = [sys.executable, "-P", "-c", IMPATIENT, "nightly", "s.toml", "--history", "h", "--reports", "out"]
    done = subprocess.run([*command, *options], env=os.environ | {"UNIT_S": "0.04"}, check=False)
    assert done.returncode == 1 and "measured again" in Path("out/summary.md").read_text()
    assert {path.name for path in Path("out").iterdir()} == {
        "summary.md",
        "junit.xml",
        "run.html",
        "index.html",
        "benchmark.json",
    }
    (slow,) = Path("h").glob("*Z-*.json")
    assert "The gate FAILS now" in Path("out/index.html").read_text() and "FAILS" in cli("history", "h").stdout
    assert "1 regression" in cli("gate", slow, "--history", "h", code=1).stdout
    cleared = cli("gate", slow, "--history", "h", "--confirm", "--plugin", "mine.py", "--threshold", "100%")
    assert (
        "Nothing fails" in cleared.stdout
        and "Nothing fails" in cli("gate", slow, "--history", "h", "--threshold", "100%").stdout
    )


TINY = ("smoke", "--layer", "matmul", "--no-tune", "--samples", 3, "--history", "h", "--reports", "out")


def failures(path="out/junit.xml"):
    return [failure.get("message") for failure in ElementTree.parse(path).iter("failure")]


def test_a_night_on_all_devices_is_judged(cli):
    cli("nightly", *TINY, "--device", "all", CUDA_VISIBLE_DEVICES="")
    (first,) = Path("h").iterdir()
    run = read_run(first)
    run.cases.append(structs.replace(run.cases[0], layer="gone", shape={"m": 1}))
    write_run(run, first)
    cli("nightly", *TINY, "--device", "all", code=1, CUDA_VISIBLE_DEVICES="")
    assert [message.partition(":")[0] for message in failures()] == ["vanished"]


def test_a_night_that_could_not_be_kept_or_judged_fails(workdir, monkeypatch):
    def no_room(run, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    def night(suite):
        def measure(out):
            return {"": gpubench.run(suite, device="cpu", layers=["matmul"], tune=False, samples=3, out=out)}

        return Night(Path("h"), Path("out"), None, print, print).run(suite, measure, ())

    monkeypatch.setattr("gpubench.runner.recorder.write_run", no_room)
    assert night("smoke") == 3 and "could not be saved" in failures()[0]
    assert night("absent.toml") == 2
    assert "absent.toml" in failures()[0] and "not judged" in Path("out/summary.md").read_text()


def stored_night(outcomes_of, threshold=None):
    return Night(Path("h"), Path("out"), threshold, print, print).run("net", outcomes_of, None)


def made(day, cases=(1, 2), **changes):
    return read_run(save(Path(f"h/{day}{changes.get('device', '')}.json"), day, list(cases), **changes))


def test_last_nights_reports_are_withdrawn_when_a_night_starts_and_stay_so_for_a_lost_device(night):
    assert stored_night(lambda out: {"a": made(10), "b": made(10, device="Card B")}) == 0
    assert not failures() and Path("out/benchmark-b.json").exists()

    def killed(out):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stored_night(killed)
    assert all("not judged" in path.read_text() for path in Path("out").iterdir()) and len(failures()) == 1
    assert stored_night(lambda out: {"a": made(11), "b": GpubenchError("its worker was lost")}) == 1
    assert all("not judged" in Path("out", name).read_text() for name in ("run-b.html", "index.html", "summary.md"))
    assert "not judged" not in Path("out/run-a.html").read_text() and not Path("out/benchmark-b.json").exists()


def test_a_night_keeps_other_files_and_does_not_start_if_one_is_in_the_way(night):
    stored_night(lambda out: {"": made(10)})
    theirs = {"junit.xml": "<testsuites/>", "run-notes.html": "<p>Mine", "benchmark-cpp.json": "[]"}
    for name, text in theirs.items():
        Path("out", name).write_text(text)
    with pytest.raises(InputError, match=r"^out.junit\.xml: not written by gpubench"):
        stored_night(lambda out: pytest.fail("it measured"))
    assert all(Path("out", name).read_text() == text for name, text in theirs.items())
    assert "not judged" in Path("out/summary.md").read_text()
    assert (
        Night(Path("h"), Path("out"), None, print, print).run("net", lambda out: {"": made(11)}, None, force=True) == 0
    )
    assert [name for name, text in theirs.items() if Path("out", name).read_text() != text] == ["junit.xml"]


def test_a_night_replaces_the_unsealed_reports_of_the_first_release_but_not_one_with_notes(night, cli):
    night([1, 2])
    Path("out").mkdir()
    for name, format_ in (("run.html", "html"), ("benchmark.json", "github-benchmark")):
        with Path("out", name).open("w", encoding="utf-8") as file:
            render(run_page(made(10)), format_, file)
    Path("out/junit.xml").write_text(cli("gate", night.path, "--history", "h", "--format", "junit").stdout)
    summary = "## net on Card A: the gate passes\n\nNothing fails.\n\n2 same.\n"
    shutil.copytree("out", "released")
    Path("out/summary.md").write_text(f"{summary}\nAsk about the driver.\n")
    with pytest.raises(InputError, match=r"^out.summary\.md: not"):
        stored_night(lambda out: {"": made(11)})
    shutil.copytree("released", "out", dirs_exist_ok=True)
    Path("out/summary.md").write_text(summary)
    assert stored_night(lambda out: {"": made(11)}) == 0


def test_overlapping_nights_are_both_judged_but_a_run_in_the_future_is_a_wrong_clock(night):
    now = datetime.now(UTC)
    earlier, later = (made(day, started=now - timedelta(seconds=ago)) for day, ago in ((10, 9), (11, 5)))
    assert [stored_night(lambda out, run=run: {"": run}) for run in (later, earlier)] == [0, 0]
    made(12, started=now + timedelta(days=2))
    assert stored_night(lambda out: {"": later}) == 2 and "a clock is wrong" in failures()[0]


def test_a_nights_threshold_is_kept_with_it(night, cli):
    made(10, [1.05, 2])
    assert stored_night(lambda out: {"": made(11, [1.05, 2])}, threshold=0.02) == 1
    cli("gate", "h/11.json", "--history", "h", code=1)
    assert "FAILS" in cli("history", "h").stdout


def test_the_printed_accept_command_works_for_a_folder_that_starts_with_a_dash(night, cli):
    night([2, 2]), night([2, 2], 1)
    Path("h").rename("-h")
    command = cli("gate", "./-h/11.json", "--history", "./-h", code=1).stdout.splitlines()[-1].split()
    cli(*command[1:])
    cli("gate", "./-h/11.json", "--history", "./-h")


def test_compare_can_fail_a_slower_or_wrong_case(cli):
    save(Path("a.json"), 0, [1, 1, 1])
    save(Path("b.json"), 1, [2, 1, case(2, None, status="wrong", reason="NaN")])
    cli("compare", "a.json", "b.json")
    cli("compare", "a.json", "b.json", "--fail-on-slower", "--out", "j.xml", code=1)
    assert [message.partition(":")[0] for message in failures("j.xml")] == ["slower", "failed"]
    cli("compare", "b.json", "a.json", "--fail-on-slower")
    save(Path("c.json"), 2, [case(7, 1)])
    assert "nothing was judged" in cli("compare", "a.json", "c.json", "--fail-on-slower", code=2).stderr


@pytest.mark.parametrize(
    ("text", "size", "warns"),
    [("0.5", 0.5, True), ("1", 0.01, True), ("0.05", 0.05, False), ("5", 0.05, False), ("0.5%", 0.005, False)],
)
def test_a_threshold_that_could_mean_two_things_says_which(capsys, text, size, warns):
    assert share(text, 0) == size and ("is taken as" in capsys.readouterr().err) == warns
