"""Runs what the docs tell a reader to type, and checks that what they point at exists."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

from gpubench import load_suite
from gpubench.cli.app import app
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def needs_torch(script):
    return "import torch" in script


@each_page
def test_its_examples_run(page, workdir):
    for folder in ("docs", "examples", "results/examples", "suites", "scripts"):
        shutil.copytree(ROOT / folder, folder)
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": programs, "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "100"}
    for text in blocks(page, "toml"):
        Path("example.toml").write_text(text)
        assert load_suite("example.toml").layers
    scripts = blocks(page, "python")
    for text in (text for text in scripts if find_spec("torch") or not needs_torch(text)):
        Path("example.py").write_text(text)
        subprocess.run([sys.executable, "example.py"], env=environment, check=True)
    for command, shown in re.findall(
        r"^\$ (.*)\n((?:[^$].*\n|\n)*)", "".join(blocks(page, "console")).replace("\n\n", "\n"), re.MULTILINE
    ):
        done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        if "results/examples" in command:
            assert {*shown.splitlines()} - {"..."} <= {line.rstrip() for line in done.stdout.splitlines()}, command
    if any(map(needs_torch, scripts)):
        pytest.importorskip("torch")


@each_page
def test_commands_that_need_other_machines_have_real_options(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(
        r"(?:^ {4}|`)(?:srun .* )?gpubench ([a-z]+) ([^`\n]*)", page.read_text(), re.MULTILINE
    ):
        known = {
            flag for parameter in commands[name].params for flag in (*parameter.opts, *parameter.secondary_opts)
        } | {"--help"}
        assert {word for word in shlex.split(rest) if word.startswith("--")} <= known, f"{name} {rest}"


@each_page
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", name).lower().replace(" ", "-") for name in headings]
        assert path.exists() and (not anchor or anchor in anchors), target


def test_every_option_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for one in command.params for flag in one.opts if flag.startswith("--")}
    assert not {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)}
