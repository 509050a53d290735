"""Which backends get each case of a run."""

from types import SimpleNamespace

import pytest

from gpubench.backends.backend import Backend
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Dense, Matmul, Vector
from gpubench.runner.coverage import covering
from gpubench.runner.options import Options
from gpubench.suite import Entry
from gpubench.worker import Job
from gpubench.worker.replies import Hello

A100 = DeviceInfo(kind="cuda", name="any", architecture="sm_80")


def chosen(having, opened=("cupy", "numba"), reserves=("triton",), warn=pytest.fail, **options):
    """The backends that get each case, from those that have it, and all that the worker was asked about."""
    entries = [Entry(f"layer{m}", Case(Matmul(m=m + 1, n=1, k=1), "forward", "bfloat16")) for m in range(len(having))]
    asked = set()

    def ask(request):
        asked.update(job.backend for job in request.jobs)
        return [job for job in request.jobs if job.backend in having[job.case.op.m - 1].split()]

    worker = SimpleNamespace(hello=lambda: Hello(A100, {}, {}, reserves), ask=ask)
    jobs = [(entry, Job(entry.case, name)) for entry in entries for name in opened]
    kept = covering(jobs, worker, Options(**options), warn)
    return [" ".join(sorted(job.backend for one, job in kept if one == entry)) for entry in entries], asked


def test_a_case_goes_to_the_defaults_that_have_it_or_else_to_the_reserve():
    having = ["cupy numba triton", "cupy triton", "triton", ""]
    assert chosen(having)[0] == ["cupy numba", "cupy", "triton", "cupy numba"]


def test_a_reserve_is_not_loaded_while_the_defaults_have_every_case():
    assert chosen(["cupy triton"]) == (["cupy"], {"cupy", "numba"})


def test_the_baseline_does_not_keep_the_reserve_out_and_lists_what_it_skips():
    found, _ = chosen(["torch triton", "triton"], ("cupy", "torch"), backends=["torch"])
    assert found == ["torch triton", "torch triton"]


def test_on_a_cpu_pytorch_fills_in_only_for_quantised_weights():
    ops = [Dense(input=Vector(features=128), batch=1, units=1, weights=weights) for weights in ("int4", None)]
    entries = [Entry(str(op.weights), Case(op, "forward", "bfloat16")) for op in ops]
    worker = SimpleNamespace(
        hello=lambda: Hello(DeviceInfo(kind="cpu", name="any"), {}, {}, ("torch",)),
        ask=lambda request: [job for job in request.jobs if job.backend == "torch"],
    )
    kept = covering([(entry, Job(entry.case, "cpu")) for entry in entries], worker, Options(), pytest.fail)
    assert [(entry.layer, job.backend) for entry, job in kept] == [("int4", "torch"), ("None", "cpu")]


def test_a_backend_that_was_named_lists_what_it_skips():
    assert chosen(["cupy"], reserves=(), backends=["cupy", "numba"])[0] == ["cupy numba"]


def test_a_gap_names_the_extra_that_may_fill_it(monkeypatch):
    monkeypatch.setattr(Backend, "is_installed", False)
    said = []
    chosen(["cupy", ""], reserves=(), warn=said.append)
    assert len(said) == 1 and "1 case" in said[0] and "'.[triton]'" in said[0]


def test_a_result_lists_a_reserves_version_only_if_it_ran():
    hello = Hello(A100, {"cupy": {"cupy": 14}, "triton": {"triton": 3}}, {}, ("triton",))
    assert (hello.using({"cupy"}).software, hello.using({"triton"}).software) == ({"cupy": 14}, hello.software)
