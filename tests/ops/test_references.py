import tracemalloc

import numpy as np
import pytest

from gpubench import ops
from gpubench.measure import data
from gpubench.ops import AvgPool, Case, Conv, MaxPool
from gpubench.ops.probes import Probe
from gpubench.threads import spans
from tests.datasets import real_data
from tests.examples import images
from tests.shapes import AWKWARD, WORKLOADS, cases, image, random_op, sequences

OPS = [*AWKWARD.values(), *map(random_op, range(64))]


def layer(op):
    """Float64 inputs for every pass, with the forward outputs that the backward passes read."""
    rng, tensors = np.random.default_rng(0), op.tensors()
    values = {name: rng.uniform(-1, 1, tensors[name].shape) * tensors[name].limit for name in op.reads("forward")}
    values |= op.reference("forward", values)
    return values | {"dy": rng.uniform(-1, 1, values["y"].shape)}


def gradients(op, values):
    found = {}
    for pass_ in op.all_passes()[1:]:
        found |= op.reference(pass_, {name: values[name] for name in op.reads(pass_)})
    return found


@pytest.mark.parametrize("op", [op for op in OPS if len(op.all_passes()) > 1], ids=lambda op: op.name)
def test_gradients_match_finite_differences(op):
    values, rng = layer(op), np.random.default_rng(1)
    for name, gradient in gradients(op, values).items():
        source = name[1:]
        step = rng.normal(size=gradient.shape) * 1e-7 * op.tensors()[source].limit
        up, down = (op.reference("forward", values | {source: values[source] + sign * step})["y"] for sign in (1, -1))
        expected = ((up - down) * values["dy"]).sum() / 2
        assert (gradient * step).sum() == pytest.approx(expected, abs=1e-5 * np.abs(gradient * step).sum() + 1e-18)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_references_match_pytorch(op):
    torch = pytest.importorskip("torch")
    if isinstance(op, MaxPool | AvgPool):  # PyTorch pads evenly, and by at most half the kernel
        margins = [min(max(sides), kernel // 2) for sides, kernel in zip(op.padding, op.kernel, strict=True)]
        larger = image(op.input.channels, op.input.height + 4, op.input.width + 4)
        op = type(op).model_validate(dict(op) | {"padding": margins, "input": larger})
    values = layer(op)
    tensors = {name: torch.tensor(values[name], requires_grad=True) for name in op.reads("forward")}
    y = images.pytorch(torch, op, tensors)
    y.backward(torch.tensor(values["dy"]))
    np.testing.assert_allclose(values["y"], y.detach(), rtol=1e-10, atol=1e-12)
    for name, gradient in gradients(op, values).items():
        np.testing.assert_allclose(gradient, tensors[name[1:]].grad, rtol=1e-10, atol=1e-12)


def test_height_and_width_are_not_swapped():
    op = Conv(input=image(1, 161, 700), batch=4, filters=32, kernel=(5, 20), stride=2)
    assert op.output_shape == (32, 79, 341)
    assert op.flops("forward") == 2 * 4 * 32 * 79 * 341 * 5 * 20


def test_useful_flops_leave_out_the_padding():
    op = Conv(input=image(2, 4, 5), batch=3, filters=4, kernel=3, padding=1, stride=(1, 2), bias=False)
    ones = {name: np.ones(op.tensors()[name].shape) for name in ("x", "w")}
    assert op.useful_flops("forward") == 2 * op.reference("forward", ones)["y"].sum() < op.flops("forward")


def test_every_op_has_examples():
    assert {op.name for op in (AWKWARD | WORKLOADS).values()} >= {
        name for name, kind in ops.OPS.items() if ops.is_built_in(kind) and not issubclass(kind, Probe)
    }


@pytest.mark.parametrize("op", [*AWKWARD.values(), *WORKLOADS.values()], ids=lambda op: op.name)
def test_no_op_changes_with_the_size_of_its_chunks(op, monkeypatch):
    for case in cases(op):
        whole = real_data(case)
        with monkeypatch.context() as patch:
            patch.setattr("gpubench.measure.evaluation._CHUNK", 1)
            patch.setattr("gpubench.measure.evaluation._LARGEST_CHUNK", 1)
            patch.setattr("gpubench.measure.evaluation._LEAST_RUN", 1)
            patch.setattr("gpubench.ops.conv._WINDOW_ELEMENTS", 1)
            patch.setattr("gpubench.ops.conv._LEAST_PIXELS", 3)
            parts = real_data(case)
        for name, values in whole.expected.items():
            np.testing.assert_allclose(parts.expected[name], values, rtol=1e-12, atol=1e-13)
        for name, values in whole.magnitudes.items():
            np.testing.assert_allclose(parts.magnitudes[name], values, rtol=1e-5)


@pytest.mark.parametrize(
    "op",
    [*AWKWARD.values(), *WORKLOADS.values(), ops.SoftmaxLoss(input=sequences(7, 5), batch=2)],
    ids=lambda op: op.name,
)
def test_every_axis_that_an_op_offers_gives_the_result_of_the_whole(op, monkeypatch):
    for case in cases(op):
        inputs = data.real_inputs(case)
        with monkeypatch.context() as patch:
            patch.setattr("gpubench.measure.evaluation._split", lambda case: None)
            whole = data.data_for(case, inputs)
            patch.setattr("gpubench.measure.evaluation._chunks", lambda case, split: spans(split.length, 3))
            for split in op.splits(case.pass_):
                patch.setattr("gpubench.measure.evaluation._split", lambda case, split=split: split)
                parts = data.data_for(case, inputs)
                for name in case.outputs:
                    np.testing.assert_allclose(parts.expected[name], whole.expected[name], rtol=1e-12, atol=1e-13)
                    np.testing.assert_allclose(parts.magnitudes[name], whole.magnitudes[name], rtol=1e-5)


def test_a_wide_window_on_one_large_image_takes_little_memory():
    case = Case(Conv(input=image(16, 128, 128), batch=1, filters=1, kernel=9, padding=4), "forward")
    tracemalloc.start()
    real_data(case)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * 16 * 128 * 128 * 81 / 8
