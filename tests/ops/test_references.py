import numpy as np
import pytest

from gpubench.measure import data
from gpubench.ops import AvgPool, Case, Conv, Dense, Lrn, Matmul, MaxPool
from tests.shapes import AWKWARD, image, random_op

OPS = [*AWKWARD.values(), *map(random_op, range(64))]


def layer(op):
    """Float64 inputs for every pass, with the forward outputs that the backward passes read."""
    rng, tensors = np.random.default_rng(0), op.tensors()
    values = {name: rng.uniform(-1, 1, tensors[name].shape) * tensors[name].limit for name in op.reads("forward")}
    values |= op.reference("forward", values)
    return values | {"dy": rng.uniform(-1, 1, values["y"].shape)}


def gradients(op, values):
    found = {}
    for pass_ in op.passes[1:]:
        found |= op.reference(pass_, {name: values[name] for name in op.reads(pass_)})
    return found


@pytest.mark.parametrize("op", [op for op in OPS if len(op.passes) > 1], ids=lambda op: op.name)
def test_gradients_match_finite_differences(op):
    values, rng = layer(op), np.random.default_rng(1)
    for name, gradient in gradients(op, values).items():
        source = name[1:]
        step = rng.normal(size=gradient.shape) * 1e-7 * op.tensors()[source].limit
        up, down = (op.reference("forward", values | {source: values[source] + sign * step})["y"] for sign in (1, -1))
        expected = ((up - down) * values["dy"]).sum() / 2
        assert (gradient * step).sum() == pytest.approx(expected, abs=1e-5 * np.abs(gradient * step).sum() + 1e-18)


def pytorch_forward(torch, op, t):
    functional = torch.nn.functional
    if isinstance(op, Matmul):
        return (t["x"].mT if op.transpose_a else t["x"]) @ (t["w"].mT if op.transpose_b else t["w"])
    if isinstance(op, Lrn):
        parts = t["x"].chunk(op.groups, 1)
        return torch.cat([functional.local_response_norm(part, op.size, op.alpha, op.beta, op.k) for part in parts], 1)
    if isinstance(op, Dense):
        y = functional.linear(t["x"], t["w"], t.get("b"))
    elif isinstance(op, Conv):
        padded = functional.pad(t["x"], (*op.padding[1], *op.padding[0]))
        y = functional.conv2d(padded, t["w"], t.get("b"), op.stride, 0, op.dilation, op.groups)
    else:
        window = op.kernel, op.stride, (op.padding[0][0], op.padding[1][0])
        if isinstance(op, MaxPool):
            return functional.max_pool2d(t["x"], *window, ceil_mode=op.ceil_mode)
        return functional.avg_pool2d(t["x"], *window, op.ceil_mode, count_include_pad=False)
    return y.relu() if op.relu else y


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_references_match_pytorch(op):
    torch = pytest.importorskip("torch")
    if isinstance(op, MaxPool | AvgPool):  # PyTorch pads evenly, and by at most half the kernel
        margins = [min(max(sides), kernel // 2) for sides, kernel in zip(op.padding, op.kernel, strict=True)]
        larger = image(op.input.channels, op.input.height + 4, op.input.width + 4)
        op = type(op).model_validate(dict(op) | {"padding": margins, "input": larger})
    values = layer(op)
    tensors = {name: torch.tensor(values[name], requires_grad=True) for name in op.reads("forward")}
    y = pytorch_forward(torch, op, tensors)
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


@pytest.mark.parametrize("pass_", Conv.passes)
def test_working_through_the_batch_in_chunks_changes_nothing(pass_, monkeypatch):
    case = Case(AWKWARD["conv-strided"], pass_)
    whole = data.real_data(case)
    monkeypatch.setattr("gpubench.measure.evaluation._CHUNK", 1)
    for name, values in data.real_data(case).expected.items():
        np.testing.assert_allclose(values, whole.expected[name], rtol=1e-12, atol=1e-13)
