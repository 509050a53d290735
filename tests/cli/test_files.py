"""No file is lost, and no text from outside reaches a terminal or a spreadsheet raw."""

import csv
import json
import os
import subprocess
import sys
from io import StringIO
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import gpubench
from gpubench.errors import InputError
from gpubench.results import read_run
from gpubench.results.destination import Content, require_room
from gpubench.results.store import encoded
from gpubench.runner import Progress
from tests.runs import case, made_up, save

QUICK = ("smoke", "--layer", "matmul", "--device", "cpu", "--no-tune")
MINIFIED = encoded(made_up(0, [1])).decode()


@pytest.mark.parametrize(
    ("name", "text", "new"),
    [
        ("settings.json", '{"format": 1, "theme": "dark"}', Content.RESULT),
        ("settings.json", '{"format": 1, "theme": "dark"}', Content.REPORT),
        ("cut.json", MINIFIED[:200], Content.RESULT),
        ("newer.json", MINIFIED.replace('"format":1', '"format":2'), Content.RESULT),
        ("min.json", MINIFIED, Content.REPORT),
        ("min.txt", MINIFIED, Content.REPORT),
        ("min.json", MINIFIED, Content.CHECKS),
        ("suite.toml", '[[layer]]\nop = "dense"', Content.REPORT),
        ("mine.py", "import numpy", Content.REPORT),
        ("notes.md", "# Notes", Content.RESULT),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_is_replaced_only_by_its_own_kind(workdir, name, text, new):
    Path(name).write_text(text)
    with pytest.raises(InputError, match="left as it is"):
        require_room(Path(name), new)


def test_every_command_asks_before_it_writes(cli):
    Path("min.json").write_text(MINIFIED)
    for command in (
        ("report", "min.json"),
        ("verify", *QUICK),
        ("gate", "min.json", "--history", "."),
        ("history", "."),
    ):
        assert "a timed result" in cli(*command, "--out", "min.json", code=2).stderr
    assert Path("min.json").read_text() == MINIFIED
    assert "gpubench report report.json --out report.html" in cli("run", *QUICK, "--out", "report.html", code=2).stderr
    assert not Path("report.html").exists()


FORMATS = ("table", "markdown", "html", "csv", "json", "junit", "github-benchmark")
USERS_FILES = {
    "NOTES.md": "## net on Card A\n\nMy notes.\n",
    "data.csv": "layer,median_ms\nconv1,2\n",
    "coco.json": '[{"name": "cat", "value": 1}]\n',
    "Makefile": "all:\n\ttrue\n",
    ".env": "A=1\n",
    "junit.xml": '<?xml version="1.0"?>\n<testsuites><testsuite name="pytest"/></testsuites>\n',
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_replaced_only_with_force(cli, name):
    save(Path("h/r.json"), 0, [1])
    Path(name).write_text(USERS_FILES[name])
    for command in ("report h/r.json", "show smoke", "suites", "devices", "doctor", "history h", "compare h h", "init"):
        assert "--force" in cli(*command.split(), "--out", name, code=2).stderr
    assert not cli("gate", "h/r.json", "--history", "h", "--save", name, code=2).stdout
    assert Path(name).read_text() == USERS_FILES[name]
    cli("report", "h/r.json", "--out", name, "--force")
    assert "layer0" in Path(name).read_text()


@pytest.mark.parametrize("format_", FORMATS)
def test_a_report_is_replaced_after_a_checkout_but_not_after_an_edit(cli, format_):
    save(Path("r.json"), 0, [1, 2])
    command = ("report", "r.json", "--format", format_, "--out")
    cli(*command, "first")
    text = Path("first").read_text("utf-8")
    Path("copy").write_bytes("\r\n".join(line.rstrip() for line in text.split("\n")).encode())
    cli(*command, "copy")
    for edited in (text.replace("layer1", "layer7"), f"{text}Slow.\n", f"Monday\n{text}", text * 2):
        Path("copy").write_text(edited, "utf-8")
        cli(*command, "copy", code=2)
        assert Path("copy").read_text("utf-8") == edited


def test_a_seal_does_not_disturb_a_reports_readers(cli):
    save(Path("r.json"), 0, [1, 2])
    for format_, parse in {
        "json": json.loads,
        "github-benchmark": json.loads,
        "junit": ElementTree.canonicalize,
        "csv": lambda text: pd.read_csv(StringIO(text)).drop(columns="written_by", errors="ignore").to_json(),
    }.items():
        shown = cli("report", "r.json", "--format", format_).stdout
        cli("report", "r.json", "--format", format_, "--out", "file")
        assert parse(Path("file").read_text("utf-8")) == parse(shown) and "gpubench-" not in shown


@pytest.mark.parametrize("name", ["trials.csv", "trials.json"])
def test_a_report_with_no_rows_is_replaced(cli, name):
    save(Path("r.json"), 0, [1])
    for _ in range(2):
        cli("report", "r.json", "--trials", "--out", name)
    assert len(Path(name).read_text().splitlines()) == 1


def test_a_dump_replaces_only_a_dump(cli):
    command = ("verify", *QUICK, "--dump", "d")
    cli(*command), cli(*command)
    first, *_ = Path("d").iterdir()
    np.savez(first, **np.load(first), mine=[1])
    assert "[1/" not in cli(*command, code=2).stderr and "mine" in np.load(first)
    cli(*command, "--force")
    assert "mine" not in np.load(first)


def test_a_timed_result_gives_way_only_to_a_finished_timed_one(cli):
    class Interrupted(Progress):
        def finished(self, case):
            assert read_run("out/good.json").id == "run0"  # what a kill would leave
            raise KeyboardInterrupt

    save(Path("out/good.json"), 0, [1])
    assert (
        "is kept"
        in cli("run", "matmul m=900000 n=900000 k=900000", *QUICK[3:], "--out", "out/good.json", code=3).stderr
    )
    with pytest.raises(KeyboardInterrupt):
        gpubench.run("smoke", layers=["matmul"], device="cpu", tune=False, out="out/good.json", progress=Interrupted())
    others = list(Path("out").glob("good-*.json"))
    assert read_run("out/good.json").id == "run0"
    assert sorted(read_run(path).cases[0].status for path in others) == ["ok", "skipped"]
    cli("run", *QUICK, "--samples", 3, "--out", "out/good.json")
    assert read_run("out/good.json").suite.name == "smoke" and len(list(Path("out").iterdir())) == 3


def test_a_fleet_asks_before_any_device_starts(cli):
    command = ("run", *QUICK[:3], "--no-tune", "--samples", 3, "--device", "all", "--out", "f/r.json")
    cli(*command, CUDA_VISIBLE_DEVICES="")
    (path,) = Path("f").iterdir()
    path.write_text("[1]")
    assert "left as it is" in cli(*command, code=2, CUDA_VISIBLE_DEVICES="").stderr and path.read_text() == "[1]"


def test_a_pipe_is_never_replaced_by_a_suite(cli):
    os.mkfifo("pipe")
    cli("init", "pipe", "--force", code=2)
    assert Path("pipe").is_fifo()


def test_a_link_is_followed(cli):
    save(Path("kept/result.json"), 0, [1])
    Path("link.json").symlink_to("kept/result.json")
    cli("run", *QUICK, "--samples", 3, "--out", "link.json")
    assert Path("link.json").is_symlink() and read_run("kept/result.json").suite.name == "smoke"


def test_two_runs_with_one_out_are_both_kept(workdir):
    class Intruder(Progress):
        def started(self, device, cases):
            save(Path("r.json"), 0, [1])

    run = gpubench.run(
        "smoke", layers=["matmul"], device="cpu", tune=False, samples=3, out="r.json", progress=Intruder()
    )
    assert read_run("r.json").id == "run0" and read_run(run.path).id == run.id


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "code"), [(">/dev/full", 3), (">&-", 0), ("2>/dev/full", 0)])
def test_a_full_or_closed_stream_does_not_abandon_a_run(workdir, redirection, code):
    command = f"{sys.executable} -m gpubench run {' '.join(QUICK)} --samples 3 --out r.json {redirection}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True, check=False, env=os.environ)
    assert done.returncode == code and "Traceback" not in done.stderr and read_run("r.json").complete


def test_control_characters_reach_neither_a_spreadsheet_nor_a_terminal(cli):
    save(Path("r.json"), 0, [case(0, 1, layer="\r=cmd()\x1b[2J")], machine={"name": "a\r=1+1"})
    shown = cli("report", "r.json", "--format", "csv").stdout
    cells = [cell for row in csv.reader(StringIO(shown)) for cell in row]
    assert (
        "\x1b" not in shown
        and len(shown.splitlines()) == 2
        and not any(cell.lstrip().startswith("=") for cell in cells)
    )
    assert "\x1b" not in cli("run", "smoke", "--layer", "\x1b[2J", code=2).stderr


@pytest.mark.parametrize("name", ["conv\N{NO-BREAK SPACE}1", "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER}"])
def test_a_no_break_space_or_a_joined_emoji_is_part_of_a_name(cli, name):
    Path("s.toml").write_text(f'[[layer]]\nname = "{name}"\nop = "matmul"\nm = 1\nn = 1\nk = 1\n', "utf-8")
    assert json.loads(cli("show", "s.toml", "--format", "json").stdout)[0]["layer"] == name
    assert name in cli("show", "s.toml", "--format", "csv").stdout
