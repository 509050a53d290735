"""The health probes find one flipped bit."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gpubench.backends import Launch, kernel_for
from gpubench.ops import Case
from gpubench.ops.probes import MemoryCopy, MemoryTest, SustainedProduct
from gpubench.worker import Failed, Measured
from gpubench.worker.probing import ProbeSubject
from gpubench.worker.requests import Sampling
from gpubench.worker.subject import time_subject

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def probe(device, op, dtype="float32"):
    return kernel_for("cpu" if device.info.kind == "cpu" else "cupy", Case(op, "forward", dtype), device.info)


def time_probe(device, kernel, sampling):
    with kernel.rig(device) as rig:
        return time_subject(device, ProbeSubject(device, kernel, rig, "probe"), sampling)


def flip(device, memory):
    """The lowest bit of a byte near the end."""
    values = device.download(memory[-64:]).copy()
    values[6] ^= 1
    device.upload(memory[-64:], values)


@pytest.fixture
def allocations(request, device, monkeypatch):
    """The device, with little free memory, and what it allocates."""
    opened, made = request.getfixturevalue(device), []
    allocate = opened.allocate
    monkeypatch.setattr(opened, "allocate", lambda size: made.append(allocate(size)) or made[-1])
    monkeypatch.setattr(opened, "free_bytes", lambda: 8 * 2**20)
    return opened, made


@each_device
@pytest.mark.parametrize("op", [MemoryCopy(megabytes=1), SustainedProduct(side=128, count=2)], ids=lambda op: op.name)
def test_a_bit_that_flips_in_one_launch_of_many_fails_the_probe(allocations, op, monkeypatch):
    (device, made), launches = allocations, []
    kernel = probe(device, op)
    assert isinstance(time_probe(device, kernel, Sampling(samples=4, seconds=0)), Measured)
    sound = kernel.rig

    @contextmanager
    def flipping(device):
        with sound(device) as rig:

            def run(stream):
                rig.launch(stream)
                launches.append(stream)
                if len(launches) == 2:
                    flip(device, made[-1])

            yield replace(rig, launch=Launch(run, capturable=False))

    monkeypatch.setattr(kernel, "rig", flipping)
    outcome = time_probe(device, kernel, Sampling(samples=4, seconds=0))
    assert isinstance(outcome, Failed) and "silent corruption: 1 of" in outcome.reason and len(launches) > 2


@each_device
def test_a_bit_that_flips_in_the_free_memory_is_found_and_placed(allocations, monkeypatch):
    device, made = allocations
    kernel, checks = probe(device, MemoryTest(megabytes=1)), []
    if device.info.kind == "cpu":
        from gpubench.backends.cpu.probes import _Patterns as Checker
    else:
        from gpubench.backends.cupy.inspector import Inspector as Checker
    check = Checker.check

    def flip_then_check(self, *arguments):
        if not checks:
            checks.append(flip(device, made[-1]))
        check(self, *arguments)

    monkeypatch.setattr(Checker, "check", flip_then_check)
    with kernel.rig(device) as rig:
        assert rig.fault().endswith(f"was wrong, the first at byte {int(rig.figures['tested_bytes']) - 60:,}")


def test_on_a_cpu_health_runs_what_applies(cli):
    rows = json.loads(cli("health", "--device", "cpu", "--seconds", 0, "--format", "json").stdout)
    ran = {row["check"]: row["value"] for row in rows if row["verdict"] != "not run"}
    assert ran["memory bandwidth"] > 0 < ran["float32 peak"] and "memory patterns" in ran and "PCIe link" not in ran


@pytest.mark.gpu
@pytest.mark.skipif("SIMGPU" not in os.environ, reason="it would take a real GPU's memory from the other tests")
def test_health_measures_every_gpu_and_each_pair(cli):
    done = cli("health", "--seconds", 0, "--format", "json", SIMGPU_DEVICES="2", SIMGPU_MEMORY_MB="96")
    rows = [row for row in json.loads(done.stdout) if row["verdict"] != "not run"]
    assert sum(row["check"].startswith("copy to cuda:") for row in rows) == 2
    for check in ("copy to the host", "float16 peak", "memory patterns"):
        assert len({row["name"] for row in rows if row["check"] == check}) == 2
