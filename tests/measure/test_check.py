"""The checks pass right kernels and fail wrong ones."""

import numpy as np
import pytest

from gpubench.backends import Kernel, Launch
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.check import check
from gpubench.measure.data import Data, chained_data
from gpubench.measure.standard import bounds_for
from gpubench.ops import DTYPES, Case, Conv, Lrn, Matmul
from tests.datasets import exact_data, real_data
from tests.shapes import AWKWARD, cases, image

CONV = Conv(input=image(4, 9, 9), batch=3, filters=6, kernel=3, padding=1)


class Planted(Kernel):
    """The reference in float32, with a fault."""

    def __init__(self, case, device, fault):
        super().__init__(case, device)
        self.fault = fault

    def bind(self, tile, buffers):
        def run(stream):
            inputs = {name: buffers[name].copy() for name in self.case.inputs}
            self.fault(self.case, inputs, buffers)

        return Launch(run)


def right(case, inputs, buffers):
    for name, values in case.op.reference(case.pass_, inputs).items():
        buffers[name][...] = values


def first_output(case, buffers):
    return buffers[next(iter(case.outputs))]


def dropped_edge_term(case, inputs, buffers):
    next(iter(inputs.values()))[..., -1, -1] = 0
    right(case, inputs, buffers)


def unwritten_row(case, inputs, buffers):
    before = first_output(case, buffers)[..., -1, :].copy()
    right(case, inputs, buffers)
    first_output(case, buffers)[..., -1, :] = before


def swapped_axes(case, inputs, buffers):
    right(case, inputs, buffers)
    out = first_output(case, buffers)
    out[...] = out.swapaxes(-1, -2).reshape(out.shape).copy()


def one_nan(case, inputs, buffers):
    right(case, inputs, buffers)
    first_output(case, buffers).flat[17] = np.nan


def all_zeros(case, inputs, buffers):
    for name in case.outputs:
        buffers[name][...] = 0


def adds_to_its_output(case, inputs, buffers):
    for name, values in case.op.reference(case.pass_, inputs).items():
        buffers[name] += values.astype(buffers[name].dtype)


def changes_its_input(case, inputs, buffers):
    right(case, inputs, buffers)
    buffers[next(iter(inputs))].flat[3] += 1


def writes_past_the_end(case, inputs, buffers):
    right(case, inputs, buffers)
    out = first_output(case, buffers).reshape(-1)
    np.lib.stride_tricks.as_strided(out, (out.size + 1,))[-1] += 1e6


FAULTS = [
    dropped_edge_term, unwritten_row, swapped_axes, one_nan, all_zeros, adds_to_its_output, changes_its_input,
    writes_past_the_end,
]  # fmt: skip
CASES = [
    case for op in (CONV, AWKWARD["max-overlap"], AWKWARD["avg-uneven"], AWKWARD["lrn-even"]) for case in cases(op)
]


def failure(cpu, case, fault):
    return verify(Bench(cpu, Planted(case, cpu.info, fault), Reference(case)), {}).verdict.failure


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op.name}-{case.pass_}")
def test_each_planted_fault_is_caught(cpu, case):
    assert failure(cpu, case, right) is None
    assert [fault.__name__ for fault in FAULTS if not failure(cpu, case, fault)] == []


def test_a_failure_names_the_count_the_place_and_both_values(cpu):
    message = failure(cpu, Case(CONV, "forward"), one_nan)
    assert "1 of 1,458 elements of y" in message and "y[0, 0, 1, 8] = nan instead of" in message


def test_an_lrn_that_does_nothing_is_caught(cpu):
    case = Case(Lrn(input=image(8, 3, 3), batch=2, size=5), "forward")
    assert "beyond" in failure(cpu, case, lambda case, inputs, buffers: np.copyto(buffers["y"], inputs["x"]))


def test_inputs_are_restored_after_a_tile_that_changed_them(cpu):
    case = Case(CONV, "forward")
    kernel = Planted(case, cpu.info, changes_its_input)
    bench = Bench(cpu, kernel, Reference(case))
    assert "changed its input x" in bench.inspect(bench.bind({}), bounds_for(case)).failure
    kernel.fault = right
    assert bench.inspect(bench.bind({}), bounds_for(case)).failure is None


def one_by_one(a, b):
    """The least accurate order that a float32 kernel could sum in."""
    return np.array([[np.cumsum(row * column, dtype=np.float32)[-1] for column in b.T] for row in a])


@pytest.mark.parametrize("terms", [27, 9216, 1_600_000])
def test_the_bound_passes_float32_and_fails_tf32_and_zeros(terms):
    case = Case(Matmul(m=8, n=8, k=terms), "forward")
    data = real_data(case)
    a, b = data.inputs["x"], data.inputs["w"]

    def verdict(y, of=case):
        return check(of, {"y": y.astype(np.float32)}, data, bounds_for(of)).failure

    assert verdict(one_by_one(a, b)) is None
    assert verdict(DTYPES["tf32"].round(a).astype(np.float64) @ DTYPES["tf32"].round(b))
    for dtype in DTYPES:
        zeros = Case(case.op, "forward", dtype)
        assert verdict(np.zeros((8, 8)), zeros)
        assert check(zeros, {"y": np.zeros((8, 8), np.float32)}, data, bounds_for(zeros, inexact=True)).failure


def test_the_exact_check_finds_one_term_dropped_from_1_6_million():
    case = Case(Matmul(m=2, n=2, k=1_600_000), "forward")
    data = exact_data(case)
    a, b = data.inputs["x"], data.inputs["w"]
    assert (a != 0).all() and (np.abs(a) @ np.abs(b)).max() < 2**24
    assert check(case, {"y": one_by_one(a, b)}, data, bounds_for(case)).failure is None
    assert "4 of 4" in check(case, {"y": one_by_one(a[:, 1:], b[1:])}, data, bounds_for(case)).failure


def test_float32_that_silently_runs_as_tf32_is_caught():
    case, w = Case(Matmul(m=16, n=16, k=16), "forward"), np.full((16, 16), 1 + 2**-12, np.float32)
    data = Data({}, {"y": w.astype(np.float64)}, {"y": w})
    assert check(case, {"y": np.eye(16, dtype=np.float32) @ DTYPES["tf32"].round(w)}, data, bounds_for(case)).failure


@pytest.mark.parametrize("classes", [128, 4096])
def test_in_a_chain_a_sum_with_a_dominant_term_passes_in_float32_but_not_in_tf32_or_as_zeros(classes):
    case, rng = Case(Matmul(m=40, n=64, k=classes), "forward", "float32"), np.random.default_rng(0)
    x = np.full((40, classes), 1 / classes, np.float32)
    x[np.arange(40), rng.integers(0, classes, 40)] -= 1
    w = rng.uniform(-1, 1, (classes, 64)).astype(np.float32)
    inputs = {"x": x.reshape(case.inputs["x"].shape), "w": w.reshape(case.inputs["w"].shape)}
    data, coarse = chained_data(case, inputs), DTYPES["tf32"].round

    def failure(y):
        return check(case, {"y": y.reshape(case.outputs["y"].shape)}, data, bounds_for(case)).failure

    assert failure(sum(x[:, k, None] * w[k] for k in range(classes))) is None
    assert failure(coarse(x) @ coarse(w)) and failure(np.zeros((40, 64), np.float32))
