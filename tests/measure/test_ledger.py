"""Bytes that have passed need no reference, and nothing else escapes one."""

import numpy as np
import pytest

from gpubench.backends import kernel_for
from gpubench.backends.layouts import Layout
from gpubench.measure import data
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.shelf import Shelf
from gpubench.measure.standard import bounds_for
from gpubench.ops import Case, Matmul
from tests.measure.test_check import CONV, Planted, one_nan, right

CASE = Case(CONV, "forward")


@pytest.fixture
def references(workdir, monkeypatch):
    """A list that grows with every reference computed."""
    calls, evaluate = [], data.evaluate
    monkeypatch.setattr(data, "evaluate", lambda *given, **named: calls.append(1) or evaluate(*given, **named))
    return calls


def verified(cpu, fault, case=CASE):
    return verify(Bench(cpu, Planted(case, cpu.info, fault), Reference(case)), {})


def test_a_later_run_with_the_same_output_computes_no_reference_and_reports_the_same(cpu, references):
    first, computed = verified(cpu, right), len(references)
    again = verified(cpu, right)
    assert computed == len(references) > 0
    assert (again.verdict, again.exact) == (first.verdict, "passed") and again.verdict.error > 0


def test_other_bytes_are_checked_in_full_and_a_failure_is_never_remembered(cpu, references):
    verified(cpu, right)
    assert verified(cpu, one_nan).verdict.failure and verified(cpu, one_nan).verdict.failure


def test_a_pass_under_wide_bounds_does_not_count_under_narrow_ones(cpu, references):
    def rough(case, inputs, buffers):
        right(case, inputs, buffers)
        buffers["y"] *= np.float32(1 + 2e-6)

    bench = Bench(cpu, Planted(CASE, cpu.info, rough), Reference(CASE))
    bound = bench.bind({})
    assert bench.inspect(bound, bounds_for(CASE, inexact=True), for_later_runs=True).failure is None
    assert bench.inspect(bound, bounds_for(CASE)).failure


def test_the_same_bytes_do_not_pass_in_another_layout(cpu, references):
    class Relabelled(Planted):
        buffer_layout = Layout(("n", "m"))  # of y alone

    case = Case(Matmul(m=8, n=8, k=8), "forward")

    def by_rows(case, inputs, buffers):
        np.matmul(inputs["x"], inputs["w"], out=buffers["y"])

    assert verified(cpu, by_rows, case).verdict.failure is None
    assert verify(Bench(cpu, Relabelled(case, cpu.info, by_rows), Reference(case)), {}).verdict.failure


def test_a_damaged_ledger_costs_only_the_references(cpu, references, workdir):
    verified(cpu, right)
    computed = len(references)
    (page,) = (workdir / "cache/checks").iterdir()
    page.write_bytes(b'[]\n7\n["key", "x"]\n\xff' + page.read_bytes()[:20])
    assert verified(cpu, right).verdict.failure is None and len(references) == 2 * computed


def test_a_full_shelf_keeps_what_it_has():
    shelf, made = Shelf(100), []
    for name in "abab":
        shelf.get("case", name, lambda name=name: made.append(name) or {"x": np.zeros(10)})
    assert made == ["a", "b", "b"]


def test_a_large_tensors_noise_is_uniform_cancels_and_has_no_two_rows_alike():
    case = Case(Matmul(m=2048, n=8, k=2048), "forward")
    x, integers = data.real_inputs(case)["x"], data.exact_inputs(case)["x"]
    assert x.std() == pytest.approx(3**-0.5, rel=0.01) and abs(x.sum(dtype=np.float64)) < 4 * x.size**0.5
    assert len(np.unique(x[:, :8], axis=0)) > 0.99 * len(x)
    assert np.unique(integers).tolist() == [-4, -3, -2, -1, 1, 2, 3, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_gpu_scores_an_output_as_the_host_does_without_reading_it_back(gpu, workdir, monkeypatch, dtype):
    case = Case(CONV, "coefficient" if dtype == "float32" else "forward", dtype)
    kernel = kernel_for("cupy", case, gpu.info)
    if reason := kernel.unsupported():
        pytest.skip(reason)

    def verdict(spoil=None):
        bench = Bench(gpu, kernel, Reference(case))
        bound = bench.bind(kernel.default_tile({}))
        if spoil is not None:
            target = bound.arrays[next(iter(case.outputs))].reshape(-1)[-1:]
            gpu.upload(target.view(np.uint8), np.array([spoil]).astype(target.dtype).view(np.uint8))
        return bench.inspect(bound, bounds_for(case))

    assert all(verdict(spoil).failure for spoil in (np.nan, np.inf, 100.0))
    with monkeypatch.context() as patch:
        patch.setattr("gpubench.measure.examiner.check", pytest.fail)
        on_device = verdict()
    monkeypatch.setattr(gpu, "scorer", None)
    on_host = verdict()
    assert on_device.failure is None
    assert (on_device.error, on_device.rms_error) == pytest.approx((on_host.error, on_host.rms_error), 1e-3, 1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_digest_sees_a_sign_a_swap_and_the_last_byte(device, request):
    device, words = request.getfixturevalue(device), np.arange(5001, dtype=np.uint64)
    forms = [words.copy() for _ in range(4)]
    forms[1][[3, 9]] ^= np.uint64(1 << 63)
    forms[2][[3, 9]] = 9, 3
    forms[3].view(np.uint8)[-4] = 1
    target, digests = device.allocate(words.nbytes - 3), []
    for form in (*forms, words):
        device.upload(target, form.view(np.uint8)[:-3])
        digests.append(device.digest(target))
    assert len(set(digests)) == 4 and digests[0] == digests[-1]
