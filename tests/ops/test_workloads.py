"""The references of the sequence and sparse ops."""

import numpy as np
import pytest

from gpubench.measure.data import seeded
from gpubench.ops import Case, Ctc, SoftmaxLoss
from gpubench.ops.ctc import edit_distance
from tests.datasets import real_data
from tests.examples import modules, workloads
from tests.shapes import WORKLOADS, random_workload, sequences

OPS = [*WORKLOADS.values(), *map(random_workload, range(48))]


def passes(op):
    return ("forward",) if op.forward_only else op.passes


def seeded_layer(op):
    names = [*op.reads("forward"), *["dy"] * (len(passes(op)) > 1)]
    return {n: v if v.dtype.kind == "i" else v.astype(float) for n, v in seeded(Case(op, "forward"), names).items()}


def all_passes(op, values):
    values = dict(values)
    for pass_ in ("forward", "gradient", "coefficient"):
        values |= op.reference(pass_, {name: values[name] for name in op.reads(pass_)}) if pass_ in passes(op) else {}
    return values


def pytorch_forward(torch, op, tensors):
    home = next((module for module in modules() if op in module.EXAMPLES.values()), workloads)
    return home.pytorch(torch, op, tensors)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_references_match_pytorch(op):
    torch = pytest.importorskip("torch")
    values = all_passes(op, seeded_layer(op))
    given = seeded_layer(op) | op.dumped(values)
    tensors = {name: torch.tensor(array, requires_grad=array.dtype.kind == "f") for name, array in given.items()}
    y = pytorch_forward(torch, op, tensors)
    np.testing.assert_allclose(values[op.ports.output], y.detach(), rtol=1e-10, atol=1e-12)
    if "dy" in values:
        y.backward(torch.tensor(values["dy"]))
    for name in (name for name in given if f"d{name}" in values):
        np.testing.assert_allclose(values[f"d{name}"], tensors[name].grad, rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("op", [op for op in OPS if len(passes(op)) > 1], ids=lambda op: op.name)
def test_gradients_match_finite_differences(op):
    values, rng = all_passes(op, seeded_layer(op)), np.random.default_rng(1)
    for name in (name for name in op.reads("forward") if f"d{name}" in values):
        step, gradient = rng.normal(size=values[name].shape) * 1e-7, values[f"d{name}"]
        given = {key: values[key] for key in op.reads("forward")}
        up, down = (op.reference("forward", given | {name: values[name] + sign * step})["y"] for sign in (1, -1))
        expected = ((np.nan_to_num(up) - np.nan_to_num(down)) * values["dy"]).sum() / 2
        assert (gradient * step).sum() == pytest.approx(expected, abs=1e-5 * np.abs(gradient * step).sum() + 1e-14)


@pytest.mark.parametrize("name", ["lstm-both", "gru-reverse", "rnn-both", "softmax-steps", "ctc"])
def test_padding_changes_no_output_or_gradient(name):
    op = WORKLOADS[name]
    clean, dirty = seeded_layer(op), seeded_layer(op)
    padding = np.arange(op.input.steps)[:, None] >= clean["lengths"]
    dirty["x"][padding] = 1e6
    if not isinstance(op, Ctc):
        dirty["dy"][padding] = -1e6
    clean, dirty = all_passes(op, clean), all_passes(op, dirty)
    assert padding.any() and not clean["dx"][padding].any()
    for output in (output for pass_ in op.passes for output in op.writes(pass_)):
        np.testing.assert_array_equal(clean[output], dirty[output])


def test_ctc_data_has_repeated_empty_and_impossible_labels():
    op = WORKLOADS["ctc-too-long"]
    values = all_passes(op, seeded_layer(op))
    impossible = np.isinf(values["y"])
    assert 0 < impossible.sum() < op.batch and not values["dx"][:, impossible].any()
    assert values["label_lengths"].min() == 0 and values["labels"][0, 0] == values["labels"][0, 1]


def test_the_best_path_drops_repeats_and_then_blanks():
    op = Ctc(input=sequences(8, 3, [7]), batch=1, labels=2)
    values = seeded_layer(op) | {"x": np.eye(3)[[0, 0, 2, 0, 1, 1, 2, 1]][:, None], "labels": np.array([[0, 1]])}
    outputs = op.reference("forward", values)
    assert outputs["decoded"].tolist() == [[0, 0, 1, 2, 2, 2, 2, 2]] and outputs["edit_distance"] == 1
    assert edit_distance(*(np.array(list(word)) for word in ("kitten", "sitting"))) == 3


def test_sparse_rows_include_empty_repeated_and_unsorted_ones():
    pattern = WORKLOADS["sparse-dense"].integers()
    rows = np.split(pattern["x_indices"], pattern["x_starts"][1:-1])
    assert any(len(row) == 0 for row in rows) and any(len(set(row)) < len(row) for row in rows)
    assert any((np.diff(row) < 0).any() for row in rows)


def test_perplexity_leaves_padding_out():
    op = SoftmaxLoss(input=sequences(9, 50, [9, 1]), batch=2)
    inputs = seeded_layer(op) | {"x": np.zeros((9, 2, 50))}
    assert op.metrics(inputs, op.reference("forward", inputs))["perplexity"] == pytest.approx(50)


@pytest.mark.parametrize("op", [op for name, op in WORKLOADS.items() if name != "rnn-one-step"], ids=lambda op: op.name)
def test_zeros_and_an_error_of_a_thousandth_fail_for_every_output(op):
    from gpubench.measure.check import check
    from gpubench.measure.standard import bounds_for

    for case in (Case(op, pass_) for pass_ in passes(op)):
        data = real_data(case)
        right = {name: v if v.dtype.kind == "i" else v.astype(np.float32) for name, v in data.expected.items()}
        assert check(case, right, data, bounds_for(case)).failure is None
        for name, values in right.items():
            for factor in (0, 1.001) if values.any() else ():
                with np.errstate(invalid="ignore"):
                    assert check(case, right | {name: values * factor}, data, bounds_for(case)).failure, (case, name)
