import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpubench.cli.app import exit_code_of
from gpubench.devices.driver import query_driver

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("GPUBENCH_TEST_DATA") or ROOT.parent / "shared" / "data")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that mostly repeat others")
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the gpu tests rather than skip them without a GPU"
    )
    parser.addoption(
        "--list-torch", type=Path, help="write to this file the tests that were skipped for lack of PyTorch"
    )


def pytest_terminal_summary(terminalreporter, config):
    if listing := config.getoption("--list-torch"):
        skipped = terminalreporter.stats.get("skipped", ())
        names = {report.nodeid for report in skipped if "torch" in report.longrepr[2].lower()}
        listing.write_text("".join(f"{name}\n" for name in sorted(names)))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def some(usual, *values):
    """Parameters that are tested every time if `usual`, and otherwise only with --thorough."""
    return pytest.param(*values, marks=() if usual else pytest.mark.thorough)


def public(name):
    """A file of public data, without which the test is skipped."""
    return DATA / name if (DATA / name).exists() else pytest.skip(f"needs {name} in GPUBENCH_TEST_DATA")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (query_driver().capabilities and find_spec("cupy")):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("needs an NVIDIA GPU and a cuda extra")


def pytest_configure(config):
    """Compiled code is shared by the whole session, and nothing goes to the user's own cache."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of commands would compile the package
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # it takes seconds a case; its own tests switch it on
    if not hasattr(config, "workerinput"):
        import tempfile

        folder = tempfile.TemporaryDirectory(prefix="gpubench-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["GPUBENCH_CACHE_DIR"] = folder.name


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working folder with a trial cache of its own."""
    shared, own = Path(os.environ["GPUBENCH_CACHE_DIR"]), tmp_path / "cache"
    own.mkdir()
    for name in ("cpu", "cubins", "ceilings"):
        (shared / name).mkdir(exist_ok=True)
        (own / name).symlink_to(shared / name)
    monkeypatch.setenv("GPUBENCH_CACHE_DIR", str(own))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def needs_its_own_process(words, environment):
    """Starting one takes a second. A plugin or a model is code that would stay loaded, and Dask keeps its threads."""
    return bool(environment or {"--cluster", "--confirm"} & {*words} or any(".py" in word for word in words))


def in_this_process(words):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        code = exit_code_of(words)
    return subprocess.CompletedProcess(words, code or 0, out.getvalue(), err.getvalue())


@pytest.fixture
def cli(workdir):
    def run(*arguments, code=0, **environment):
        words = list(map(str, arguments))
        if needs_its_own_process(words, environment):
            command = [sys.executable, "-m", "gpubench", *words]
            done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=900)
        else:
            done = in_this_process(words)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def cpu():
    from gpubench.devices import open_device

    return open_device("cpu")


@pytest.fixture(scope="session")
def gpu():
    from gpubench.devices import open_device

    return open_device("cuda")
