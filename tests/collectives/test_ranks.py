"""Real ranks on gloo: how they start, are timed, fail and end."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import gpubench
from gpubench.backends.distributed import kernels
from gpubench.devices.conditions import Conditions
from gpubench.devices.driver import Driver
from gpubench.measure.timing import Reading
from gpubench.ops import Case
from gpubench.results.steps import totals
from gpubench.results.table import read_table
from gpubench.runner.api import verify
from gpubench.runner.progress import Progress
from gpubench.worker import Job, collective, turns
from gpubench.worker.replies import RankSample, RankWatch
from gpubench.worker.requests import SampleRank, Sampling
from gpubench.worker.subject import time_subject
from tests.collectives.test_ops import NAMES
from tests.collectives.test_ops import collective as op_of

DENSE = {"name": "up", "op": "dense", "units": 48, "passes": ["forward"], "repeat": 3}
QUICK = {"device": "cpu", "tune": False, "samples": 3}


def suite_of(*layers):
    tables = ("[[layer]]\n" + "".join(f"{key} = {json.dumps(one[key])}\n" for key in one) for one in layers)
    Path("suite.toml").write_text("batch = 4\ninput = { steps = 3, features = 48 }\n" + "".join(tables))
    return "suite.toml"


class Watcher(Progress):
    """Notes the ranks after each case, and sends the last of them a signal after those that it is told to."""

    def __init__(self, **signals):
        self.signals, self.ranks, self.listening = signals, {}, set()
        self._earlier = set(psutil.Process().children())

    def finished(self, case):
        workers = set(psutil.Process().children()) - self._earlier
        self.ranks[case.layer] = ranks = [rank for worker in workers for rank in worker.children()]
        self.listening |= {one.laddr.ip for rank in ranks for one in rank.net_connections() if one.status == "LISTEN"}
        if case.layer in self.signals:
            ranks[-1].send_signal(self.signals[case.layer])

    @property
    def survivors(self):
        return [rank for ranks in self.ranks.values() for rank in ranks if rank.is_running()]


@pytest.fixture
def two_cores(workdir, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")


def test_collectives_join_a_run_unasked_and_are_added_to_its_step(two_cores, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "a-cluster-network")
    layers = [{"name": name, "op": name, "ranks": 2, "repeat": 2} for name in NAMES]
    narrow = {"name": "narrow", "op": "all_reduce", "ranks": 2, "dtype": "bfloat16", "batch": 999, "aside": True}
    watcher = Watcher()
    run = gpubench.run(suite_of(layers[0], DENSE, *layers[1:], narrow), progress=watcher, step=True, **QUICK)

    dense, *others = run.cases
    assert (dense.backend, {(one.backend, one.status, one.check.exact) for one in others}) == (
        "cpu", {("distributed", "ok", "passed")},
    )  # fmt: skip
    assert [one.layer for one in others] == [*NAMES, "narrow"] and all(len(one.samples_ms) == 3 for one in others)
    (total,), (step,) = totals(read_table(run)), run.steps
    added = sum(2 * one.median_ms for one in others[:-1])
    assert (step.launches, step.parts_ms) == ({"cpu": 3}, pytest.approx(3 * dense.median_ms))
    assert total.measured_ms == pytest.approx(step.median_ms + added)
    assert len(watcher.ranks["narrow"]) == 2 and watcher.ranks["narrow"] == watcher.ranks["all_reduce"]
    assert watcher.listening and all(ipaddress.ip_address(one).is_loopback for one in watcher.listening)
    assert not watcher.survivors


def test_a_rank_that_dies_or_hangs_fails_only_its_case_and_leaves_nothing_behind(two_cores):
    pytest.importorskip("torch")
    names = "first", "dies", "next", "hangs"
    layers = ({"name": name, "op": "all_reduce", "ranks": 2, "batch": 1 + at} for at, name in enumerate(names))
    watcher = Watcher(first=signal.SIGKILL, next=signal.SIGSTOP)
    run = verify(suite_of(*layers), progress=watcher, device="cpu", timeout=4)
    assert [one.status for one in run.cases] == ["ok", "crashed", "ok", "timeout"] and run.exit_code == 1
    assert "killed by SIGKILL" in run.cases[1].reason and "no answer from rank" in run.cases[3].reason
    assert watcher.ranks["dies"] == watcher.ranks["hangs"] == watcher.survivors == []


def test_with_more_ranks_than_devices_the_step_is_measured_and_says_what_it_lacks(two_cores, cli):
    suite = suite_of(DENSE, {"name": "sum", "op": "all_reduce", "ranks": 8})
    run = gpubench.run(suite, step=True, **QUICK)
    assert [(one.backend, one.status) for one in run.cases] == [("cpu", "ok"), ("distributed", "skipped")]
    assert run.cases[1].reason == "8 ranks need a core each, but only 2 are in use"
    assert (run.steps[0].status, run.exit_code) == ("ok", 0)
    assert "measured as one launch" in (shown := " ".join(cli("report", run.path).stdout.split()))
    assert "Communication is left out." in shown and "tokens/s" not in shown
    assert "sum needs the inputs of other ranks" in cli("verify", suite, "--chain", code=2).stderr


@pytest.mark.thorough
def test_three_ranks_pass_in_every_dtype(workdir, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    dtypes = ["float32", "tf32", "float16", "bfloat16"]
    layers = ({"op": name, "ranks": 3, "dtype": dtypes, "batch": [1, 999], "aside": True} for name in NAMES)
    assert [one.status for one in verify(suite_of(*layers), device="cpu").cases] == ["ok"] * 32


@pytest.mark.thorough
def test_the_ranks_end_with_a_worker_that_is_killed(two_cores):
    pytest.importorskip("torch")

    class Killer(Watcher):
        def finished(self, case):
            super().finished(case)
            os.kill(self.ranks[case.layer][0].ppid(), signal.SIGKILL)

    verify("all_reduce features=8 ranks=2", progress=(killer := Killer()), device="cpu")
    _, alive = psutil.wait_procs(killer.ranks["all_reduce"], 5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)


def kernel_on(ranks, **device):
    info = SimpleNamespace(**{"kind": "cpu", "units": 2, "index": 0} | device)
    return kernels.CollectiveKernel(Case(op_of("all_reduce", ranks), "forward"), info)


def test_what_cannot_run_says_why(monkeypatch):
    monkeypatch.setattr(kernels, "query_driver", lambda: Driver(capabilities=(90,) * 4))
    assert kernel_on(8, kind="cuda").unsupported() == "8 ranks need a GPU each, but only 4 are visible"
    assert kernel_on(2, kind="cuda", index=3).places()[:2] == ["cuda:3", "cuda:0"]
    assert kernel_on("gpus").unsupported() == "it runs only between GPUs"
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    assert "pip install '.[torch]'" in kernel_on(2).unsupported()


class MadeUpRanks:
    """Three, of which the second is slow, and goes wrong in one launch."""

    def __init__(self, wrong_launch=None, others=(0, 0, 0)):
        self._launches, self._wrong_launch, self._others = 0, wrong_launch, others

    def ask(self, request):
        if not isinstance(request, SampleRank):
            return [RankWatch(Conditions(other_processes=count), 0) for count in self._others]
        self._launches += 1
        faults = None, "it is wrong" if self._launches == self._wrong_launch else None, None
        return [RankSample(Reading(ms, False, 0), fault) for ms, fault in zip((1, 5, 2), faults, strict=True)]


def subject_of(cpu, ranks):
    return collective.CollectiveSubject(cpu, ranks, Job(Case(op_of("all_reduce", 3), "forward"), "distributed"), False)


def test_a_sample_is_the_slowest_ranks_and_any_ranks_fault_in_any_launch_fails_the_case(cpu):
    right = time_subject(cpu, subject_of(cpu, MadeUpRanks()), Sampling(samples=4, energy=True))
    assert (right.samples_ms, right.energy_j) == ([5] * 4, None)
    for launch in (1, 4):
        wrong = time_subject(cpu, subject_of(cpu, MadeUpRanks(launch)), Sampling(samples=4))
        assert (wrong.status, wrong.reason) == ("wrong", "rank 1: it is wrong")


@pytest.mark.parametrize(
    ("seen", "waiting", "others"), [((1, 0, 0), 0, 0), ((1, 0, 1), 0, 1), ((1, 1, 1), 2, 0), ((1, 2, 1), 2, 1)]
)
def test_a_stranger_on_any_ranks_gpu_counts_but_a_waiting_worker_does_not(cpu, monkeypatch, seen, waiting, others):
    monkeypatch.setattr(collective, "others_waiting", lambda: waiting)
    monitor = SimpleNamespace(conditions=lambda: Conditions(other_processes=seen[0]))
    assert subject_of(cpu, MadeUpRanks(others=seen)).conditions(monitor).other_processes == others


@pytest.mark.thorough
def test_a_worker_that_waits_for_its_turn_is_counted(workdir, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(workdir))
    monkeypatch.setattr(tempfile, "tempdir", str(workdir))
    script = "from gpubench.worker.turns import turn\nwith turn(False): pass"
    with turns.turn(is_alone=True):
        assert turns.others_waiting() == 0
        waiter, deadline = subprocess.Popen([sys.executable, "-c", script]), time.monotonic() + 60
        while not (waiting := turns.others_waiting()) and time.monotonic() < deadline:
            time.sleep(0.2)
    assert (waiting, waiter.wait(60), turns.others_waiting()) == (1, 0, 0)
