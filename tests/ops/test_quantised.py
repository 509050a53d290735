"""What each format of quantised weights stores and means, and what a suite may say of it."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from gpubench.errors import InputError
from gpubench.measure.data import data_for, real_inputs
from gpubench.measure.reference import REPEATING, Reference
from gpubench.ops import Case, Dense, Vector
from gpubench.ops.codes import E2M1, E4M3, E8M0, INT4, INT8
from gpubench.ops.quantised import FORMATS, Quantised
from gpubench.report.shapes import shape_text
from gpubench.suite import expand, load_suite
from tests.examples import sequences


def dense(weights, features=256, units=384, batch=3, **fields):
    return Dense(input=Vector(features=features), batch=batch, units=units, weights=weights, **fields)


def as_documented(weights, arrays, features):
    """The weights of one matrix, by ml_dtypes's own conversions."""
    w, scales = arrays["w"], arrays["w_scale"]
    nibbles = np.stack([w & 15, w >> 4], -1).reshape(len(w), -1)
    if weights.startswith("int"):
        values = nibbles - 8.0 if weights == "int4" else w.view(np.int8)
    else:
        values = w.view(ml_dtypes.float8_e4m3fn) if "fp8" in weights else nibbles.view(ml_dtypes.float4_e2m1fn)
    if weights == "mxfp4":
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    if weights == "nvfp4":
        scales = scales.view(ml_dtypes.float8_e4m3fn).astype(float) * arrays["w_tensor_scale"]
    block = (128, 128) if weights == "fp8_block" else (1, features // scales.shape[1])
    return values.astype(float) * np.kron(scales.astype(float), np.ones(block))[: len(w), :features]


@pytest.mark.parametrize(
    "op",
    [
        *(dense(weights, relu=True) for weights in FORMATS),
        dense("int4", 30, 7, group=6, bias=False),
        dense("int8", 100, 5, group=100),
        dense("fp8_block", 300, 130),
        Dense(input=sequences(3, 64), batch=2, units=9, weights="mxfp4"),
    ],
)
def test_the_reference_multiplies_the_dequantised_weights(op):
    case = Case(op, "forward", "bfloat16")
    inputs = real_inputs(case)
    w, x, b = as_documented(op.weights, inputs, op.input_shape[0]), inputs["x"].astype(float), inputs.get("b", 0.0)
    _, expected, magnitudes = data_for(case, inputs)
    np.testing.assert_allclose(expected["y"], np.maximum(x @ w.T + b, 0 if op.relu else -np.inf), 1e-6, 1e-12)
    np.testing.assert_allclose(magnitudes["y"], np.abs(x) @ np.abs(w).T + np.abs(b), 1e-5)


def test_a_wide_layers_parts_give_the_result_of_the_whole():
    case = Case(dense("fp8_block", 512, 128 * 48, batch=1, bias=False), "forward", "bfloat16")
    inputs = real_inputs(case)
    expected = inputs["x"] @ as_documented("fp8_block", inputs, 512).T
    np.testing.assert_allclose(data_for(case, inputs).expected["y"], expected, 1e-6, 1e-12)
    assert Reference(case).part(REPEATING).op.units == 128 * 19


@pytest.mark.parametrize("weights", FORMATS)
def test_each_of_a_stack_is_a_matrix_of_its_own(weights):
    stack, rng = (
        Quantised.of(weights, None, "w", (3, 130, 256), ("expert", "unit", "feature")),
        np.random.default_rng(0),
    )
    arrays = {
        name: rng.integers(100, 127, tensor.shape, np.uint8) if tensor.code else rng.random(tensor.shape)
        for name, tensor in stack.tensors().items()
    }
    second, x = as_documented(weights, {name: v[1] for name, v in arrays.items()}, 256), rng.random((2, 256))
    np.testing.assert_allclose(stack.dequantised(arrays)[1], second)
    np.testing.assert_allclose(stack.product(x, arrays, 1), x @ second.T)


@pytest.mark.parametrize("code", [INT4, INT8, E2M1, E4M3, E8M0], ids=lambda code: code.name)
def test_encoding_finds_the_nearest_value(code):
    levels = np.unique(code.values[np.isfinite(code.values)])
    for share, nearest in ((0, levels[:-1]), (0.49, levels[:-1]), (0.51, levels[1:]), (1, levels[1:])):
        values = np.repeat(levels[:-1] + share * np.diff(levels), 2)
        assert (code.decode(code.encode(values), float) == np.repeat(nearest, 2)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("weights", "bits", "besides"),
    [
        ("int4", 4 + 16 / 128, 0),
        ("int8", 8 + 16 / 128, 0),
        ("mxfp4", 4.25, 0),
        ("nvfp4", 4.5, 4),
        ("fp8", 8 + 32 / 4096, 0),
        ("fp8_block", 8 + 32 / 128**2, 0),
    ],
)
def test_the_counts_are_those_of_the_stored_weights(weights, bits, besides, dtype):
    (entry,) = expand(load_suite(f"dense batch=8 features=4096 units=1024 weights={weights} dtype={dtype}"))
    case, itemsize, stored = entry.case, 4 if dtype == "float32" else 2, 4096 * 1024 * bits / 8 + besides
    assert (case.pass_, case.op.parameters, case.flops) == ("forward", 4097 * 1024, 2 * 8 * 4096 * 1024)
    assert case.op.quantised.stored_bytes == stored
    assert entry.held_bytes["weight_bytes"] == stored + 1024 * itemsize
    assert case.bytes == stored + (1024 + 8 * (4096 + 1024)) * itemsize


def test_a_plain_layer_keeps_its_key_and_a_default_group_has_one():
    assert dense(None).describe().keys() == {"batch", "bias", "relu", "input", "units"}
    assert dense("INT4") == dense("int4", group=128) != dense("int4", group=64)
    assert dense("mxfp4") == dense("mxfp4", group=32)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("features=256 weights=nf4", "weights: the format 'nf4' is not supported"),
        ("features=256 weights=int4 group=96", "group: 96 does not divide the 256 features"),
        ("features=2880 weights=int8", "group: 128 does not divide the 2880 features, as 64 does"),
        ("features=9 weights=int4 group=3", "group: .* must be even"),
        ("features=256 weights=int4 group=0", "group: "),
        ("features=256 group=64", "group: .* sets no weights"),
        ("features=256 weights=fp8 group=64", "group: fp8 has a scale for each unit"),
        ("features=48 weights=mxfp4", "weights: mxfp4 has blocks of 32"),
        ("features=256 nonzeros=3 weights=int8", "weights: int8 cannot go with a sparse input"),
        ("features=256 weights=int8 passes=gradient", "passes: .*weights.* forward"),
    ],
)
def test_a_bad_field_is_refused_by_name(fields, message):
    with pytest.raises(InputError, match=f"layer 'dense': {message}"):
        load_suite(f"dense batch=1 units=8 {fields}")


@pytest.mark.parametrize("weights", ["fp8", "fp8_block"])
def test_quantising_loses_nothing_of_any_sets_activations(weights):
    reference = Reference(Case(dense(weights, 256, 16), "forward", "float16"))
    for dataset in (REPEATING, *reference.hard_sets[:4], *reference.hard_sets[-3:]):
        x = reference.inputs(dataset)["x"].reshape(-1, reference.case.op.quantised.group)
        scales = np.maximum(np.abs(x).max(1, keepdims=True), 1e-4) / 448
        assert ((x / scales).astype(ml_dtypes.float8_e4m3fn).astype(float) * scales == x).all(), dataset.name
        assert (x.astype(np.float16) == x).all()


def test_the_reference_never_holds_the_dequantised_matrix():
    case = Case(dense("int4", 4096, 4096, batch=1), "forward", "bfloat16")
    inputs = real_inputs(case)
    tracemalloc.start()
    case.op.reference("forward", inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs["w"].nbytes / 4


def test_a_shape_names_its_format():
    ops = dense("nvfp4"), dense("int4"), dense("int8", group=64)
    assert [shape_text("dense", op.describe()).removeprefix("256\u2192384 ") for op in ops] == [
        "nvfp4",
        "int4",
        "int8 in groups of 64",
    ]
