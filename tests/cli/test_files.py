"""No file is lost, and no text from outside reaches a terminal or a spreadsheet raw."""

import csv
import json
import os
import subprocess
import sys
from io import StringIO
from pathlib import Path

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
