"""On a real scheduler and worker processes, bound to 127.0.0.1."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from gpubench.results import read_run
from tests.conftest import some

distributed = pytest.importorskip("distributed")

QUICK = ("--layer", "matmul", "--no-tune", "--samples", 3)
# It logs when it runs, and waits for as long as a file tells it to.
PLUGIN = """
import os, time, numpy as np
from pathlib import Path
from gpubench import plugin

@plugin.kernel("matmul", backend="cpu")
def waits(case, tile, buffers):
    here = Path(__file__).parent
    (here / f"began-{os.getppid()}").touch()
    while (here / f"hold-{os.getppid()}").exists():
        time.sleep(0.05)
    return lambda stream: np.matmul(buffers["x"], buffers["w"].T, out=buffers["y"])
"""


@contextmanager
def cluster(hosts=None, **settings):
    """Two workers. With `hosts`, each takes itself for a machine of that name."""

    def rename(host):
        import platform

        platform.node = lambda: host
        return os.getpid()

    arguments = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(**arguments, dashboard_address="127.0.0.1:0", **settings) as local,
        distributed.Client(local) as client,
    ):
        pairs = zip(hosts or (), client.nthreads(), strict=False)
        client.pids = {host: client.run(rename, host, workers=[worker])[worker] for host, worker in pairs}
        yield client


def start(client, *arguments):
    Path("p.py").write_text(PLUGIN)
    options = ["--cluster", client.scheduler.address, "--device", "cpu", "--plugin", "p.py", *QUICK, *arguments]
    command = [sys.executable, "-m", "gpubench", "run", "smoke", *map(str, options)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def results(folder="out"):
    return [read_run(path) for path in sorted(Path(folder).rglob("*.json"))]


def test_each_machine_gives_a_result_and_they_are_compared(cli):
    with cluster(["ant", "bee"]) as client:
        done = cli("run", "smoke", "--cluster", client.scheduler.address, "--device", "cpu", *QUICK, "--out", "out")
    assert [(run.machine.name, run.complete) for run in results()] == [("ant", True), ("bee", True)]
    assert "bee cpu against ant cpu" in done.stdout and "ant cpu: saved" in done.stderr


def test_like_machines_run_the_tiles_that_one_of_them_tuned(cli):
    with cluster(["ant", "bee"]) as client:
        options = "--device", "cpu", "--layer", "matmul", "--trials", 4, "--retune", "--out", "out"
        cli("run", "smoke", "--cluster", client.scheduler.address, *options)
    first, second = sorted((run.cases[0] for run in results()), key=lambda case: case.tile_source)
    assert (first.tile_source, first.trials, second.tile_source, second.tile) == ("file", [], "tuned", first.tile)


@pytest.mark.thorough
def test_a_device_runs_once_for_two_workers_and_never_for_two_commands_at_once(workdir):
    with cluster(["cow", "cow"]) as client:
        holds = [Path(f"hold-{pid}") for pid in client.run(os.getpid).values()]
        for hold in holds:
            hold.touch()
        commands = [start(client, "--out", "out"), start(client, "--out", "out")]
        until(lambda: "waiting for another run" in str(client.get_events()) and list(Path().glob("began-*")))
        workers = [psutil.Process(int(hold.name[5:])) for hold in holds]
        assert sum("gpubench.worker" in child.cmdline() for w in workers for child in w.children()) == 1
        for hold in holds:
            hold.unlink()
        assert [command.wait(240) for command in commands] == [0, 0]
    assert len(results()) == 2


@pytest.mark.parametrize(("blow", "said"), [(signal.SIGKILL, "died"), some(False, signal.SIGSTOP, "stalled")])
def test_a_lost_machine_is_named_and_costs_no_other_result(workdir, blow, said):
    with cluster([f"ant{blow}", f"bee{blow}"]) as client:
        victim = client.pids[f"bee{blow}"]
        Path(f"hold-{victim}").touch()
        command = start(client, "--out", "out", "--stall", 12 if blow == signal.SIGSTOP else 240)
        until(lambda: Path(f"began-{victim}").exists() and results())  # the other's has arrived already
        os.kill(victim, blow)
        shown = command.communicate(timeout=120)[0]
        if blow == signal.SIGSTOP:
            os.kill(victim, signal.SIGKILL)
    assert command.returncode == 1 and "Traceback" not in shown
    assert any(f"bee{blow} cpu: failed" in line and said in line for line in shown.splitlines())
    assert [(run.machine.name, run.complete) for run in results()] == [(f"ant{blow}", True)]


def test_another_version_is_refused_before_any_work(cli):
    def age():
        import gpubench

        gpubench.__version__ = "0.0.1"

    with cluster(["ant", "bee"]) as client:
        client.run(age, workers=list(client.nthreads())[1:])
        assert "bee has 0.0.1" in cli("run", "smoke", "--cluster", client.scheduler.address, code=3).stderr
    assert not results("results")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.thorough
def test_tls_settings_reach_dask(cli):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1 -keyout key.pem -out cert.pem"
    subprocess.run(request.split(), check=True, capture_output=True)
    files = {
        f"tls_{role}_{part}": str(Path(f"{part}.pem").resolve())
        for role in ("client", "scheduler", "worker")
        for part in ("cert", "key")
    }
    security = distributed.Security(require_encryption=True, tls_ca_file=files["tls_client_cert"], **files)
    with cluster(["elk", "elk"], security=security, protocol="tls") as client:
        command = ["run", "smoke", "--cluster", client.scheduler.address, "--device", "cpu", *QUICK]
        assert "--cluster" in cli(*command, code=2).stderr
        cli(*command, "--tls-ca-file", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem")
    assert len(results("results")) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("on_cluster", [False, True])
def test_every_gpu_gets_one_run(cli, monkeypatch, on_cluster):
    monkeypatch.setenv("SIMGPU_DEVICES", "2")
    gpus = [row["uuid"] for row in json.loads(cli("devices", "--format", "json").stdout) if row["kind"] == "cuda"]
    arguments = ["run", "smoke", "--backend", "cupy", "--layer", "matmul", "--trials", 2, "--out", "out"]
    if on_cluster:
        with cluster() as client:
            done = cli(*arguments, "--cluster", client.scheduler.address)
    else:
        done = cli(*arguments, "--device", "all")
    assert sorted(run.device.uuid for run in results()) == sorted(gpus)
    if len(gpus) < 2:
        pytest.skip("sharing tiles needs two GPUs")
    assert len({str(run.cases[0].tile) for run in results()}) == 1
    assert sum(run.cases[0].tile_source == "tuned" for run in results()) == 1
    assert "against" in done.stdout
