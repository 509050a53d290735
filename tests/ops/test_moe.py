"""A mixture of experts' fields, counts, reference and test data."""

import tracemalloc

import numpy as np
import pytest

from gpubench.measure.check import check
from gpubench.measure.data import data_for, real_inputs
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.reference import SEEDED, Reference
from gpubench.measure.repeats import repeated
from gpubench.measure.standard import bounds_for
from gpubench.ops import Case, Moe, Vector
from gpubench.ops.activation import FUNCTIONS
from gpubench.ops.quantised import FORMATS
from gpubench.report.shapes import shape_text
from gpubench.suite import expand, load_suite
from tests.conftest import some
from tests.examples import experts, sequences

QWEN3, DEEPSEEK = "features=2048 units=768 experts=128 active=8", "features=7168 units=2048 experts=256 active=8"


def entry_of(fields):
    (entry,) = expand(load_suite(f"moe dtype=bfloat16 {fields}"))
    return entry


def small(features=24, **fields):
    return Moe(**{"input": Vector(features=features), "batch": 9, "experts": 5, "active": 2, "units": 16} | fields)


def in_float64(op):
    return {name: v.astype(float) if v.dtype.kind == "f" else v for name, v in real_inputs(Case(op, "forward")).items()}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ("active=9", "active: a token cannot choose 9 of 8"),
        ("active=0", "active"),
        ("active=2 skew=-1", "skew"),
        ("active=2 function=swish", "function"),
        ("active=2 nonzeros=3", "input"),
        ("active=2 weights=int3", "'int3' is not supported"),
        ("active=2 weights=int4", "group: 128 does not divide the 96 units"),
        ("active=2 group=32", "group"),
    ],
)
def test_a_bad_field_is_refused_by_its_name(cli, fields, named):
    said = cli("show", f"moe features=256 experts=8 units=96 {fields}", code=2).stderr
    assert "layer 'moe'" in said and named in " ".join(said.split())


def test_flops_count_the_active_experts_bytes_the_chosen_and_weights_all():
    expert, one, many = 3 * 2048 * 768, entry_of(QWEN3), entry_of(f"{QWEN3} batch=2 steps=2048")
    assert (one.case.flops, many.case.flops) == (2 * 8 * expert, 2 * 8 * expert * 4096)
    of_a_token = 2 * 2 * 2048 + 2 * 4 * 8
    assert (one.case.bytes, many.case.bytes) == (2 * 8 * expert + of_a_token, 2 * 128 * expert + 4096 * of_a_token)
    assert one.case.op.parameters == 128 * expert and one.held_bytes["weight_bytes"] == 2 * 128 * expert
    packed = entry_of(f"{QWEN3} weights=int4")
    assert packed.held_bytes["weight_bytes"] == 128 * (expert // 2 + 2 * expert // 128)
    assert packed.case.bytes == packed.held_bytes["weight_bytes"] // 16 + of_a_token
    assert shape_text("moe", many.case.shape) == "8 of 128 experts 2048\u2192768 @2048"


def test_tokens_choose_different_experts_evenly_or_by_a_power_law():
    even, skewed = (small(batch=20_000, experts=16, active=1, skew=skew).integers()["choices"] for skew in (0, 1))
    np.testing.assert_allclose(np.bincount(even[:, 0]), 20_000 / 16, rtol=0.1)
    law = 1 / np.arange(1, 17)
    np.testing.assert_allclose(np.sort(np.bincount(skewed[:, 0]))[::-1], 20_000 * law / law.sum(), rtol=0.15)
    assert (np.sort(small(active=5, skew=50).integers()["choices"]) == np.arange(5)).all()


def test_hard_data_has_empty_crowded_and_first_and_last_experts():
    case = Case(small(batch=200, experts=40), "forward")
    same, uneven, *_ = (real_inputs(case, hard=one)["choices"] for one in case.op.hard_data("forward", case.precision))
    assert np.unique(same).tolist() == [0, 39]
    counts = np.bincount(uneven.reshape(-1), minlength=40)
    assert {0, 1} <= {*counts} and counts.max() > 150


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_matches_pytorch(function):
    torch, op = pytest.importorskip("torch"), small(function=function, gated=len(function) % 2 == 0, bias=True)
    inputs = in_float64(op)
    expected = experts.pytorch(torch, op, {name: torch.tensor(values) for name, values in inputs.items()})
    np.testing.assert_allclose(op.reference("forward", inputs)["y"], expected, rtol=1e-10, atol=1e-12)


def test_the_reference_matches_transformers():
    torch, op = pytest.importorskip("torch"), small(input=sequences(4, 24))
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe", reason="needs torch's models extra")
    config = qwen.Qwen3MoeConfig(hidden_size=24, moe_intermediate_size=16, num_experts=5, num_experts_per_tok=2)
    config._experts_implementation, inputs = "eager", in_float64(op)
    block, given = qwen.Qwen3MoeSparseMoeBlock(config), {name: torch.tensor(v) for name, v in inputs.items()}
    router = torch.randn(5, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    weights = {"gate.weight": router, "experts.gate_up_proj": given["w_up"], "experts.down_proj": given["w_down"]}
    block.load_state_dict(weights, assign=True)
    with torch.no_grad():
        (_, shares, choices), expected = block.gate(given["x"].flatten(0, 1)), block(given["x"])
    found = op.reference("forward", inputs | {"choices": choices.numpy(), "shares": shares.numpy()})
    np.testing.assert_allclose(found["y"], expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("weights", FORMATS)
def test_quantised_experts_multiply_their_dequantised_values(weights):
    op = small(160, units=96, bias=True, weights=weights, group=32 if "int" in weights else None)
    inputs = in_float64(op)
    plain = inputs | {matrix.name: matrix.dequantised(inputs) for matrix in op.quantised.values()}
    expected = small(160, units=96, bias=True).reference("forward", plain)["y"]
    np.testing.assert_allclose(op.reference("forward", inputs)["y"], expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("weights", [None, "nvfp4", "fp8_block"])
def test_weights_that_repeat_give_the_result_of_the_whole(monkeypatch, weights):
    monkeypatch.setattr("gpubench.ops.moe_data._DRAWN_WEIGHTS", 1)
    monkeypatch.setattr("gpubench.ops.case.tensors_of", Moe.tensors)
    case = Case(small(688, units=384, batch=2, experts=2, bias=True, weights=weights), "forward")
    for hard in (one for one in (None, *case.op.hard_data("forward", case.precision)) if not one or not one.turn):
        inputs = real_inputs(case, hard=hard)
        whole = {name: repeated(values, case.inputs[name].shape) for name, values in inputs.items()}
        assert inputs["w_up"].shape[1] <= 23 and case.op.dumped(inputs)["w_up"].shape[1] == 768
        short, long = data_for(case, inputs), data_for(case, whole)
        np.testing.assert_allclose(short.expected["y"], long.expected["y"], rtol=1e-9, atol=1e-11)
        np.testing.assert_allclose(short.magnitudes["y"], long.magnitudes["y"], rtol=1e-4)


@pytest.mark.parametrize(
    ("fields", "most_bytes"), [some(True, QWEN3, 6e8), some(False, f"{DEEPSEEK} weights=fp8_block batch=64", 2e9)]
)
def test_a_whole_models_experts_take_the_host_little_memory(fields, most_bytes):
    case = entry_of(fields).case
    tracemalloc.start()
    Reference(case).data(SEEDED)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes <= host_bytes(case) <= most_bytes


def test_rows_that_repeat_in_the_timed_data_differ_in_the_hard_data():
    case = entry_of(DEEPSEEK).case
    reference, period = Reference(case), case.inputs["w_down"].as_drawn.shape[1]
    others = [reference.inputs(one)["w_down"].shape[1] for one in reference.hard_sets[:2]]
    assert np.lcm.reduce([period, *others]) >= 7168


def swapped_halves(op, inputs):
    return inputs | {"w_up": np.roll(inputs["w_up"], op.units, 1)}


def renormalised(op, inputs):
    return inputs | {"shares": inputs["shares"] / inputs["shares"].sum(-1, keepdims=True)}


def with_a_capacity(op, inputs):
    """Each expert drops the tokens beyond twice its fair share."""
    choices = inputs["choices"].reshape(-1)
    seats = np.cumsum(choices[:, None] == np.arange(op.experts), 0)[np.arange(op.pairs), choices]
    return inputs | {"shares": inputs["shares"] * (seats <= 2 * op.pairs / op.experts).reshape(-1, op.active)}


def shares_in_the_experts_order(op, inputs):
    return inputs | {"choices": np.sort(inputs["choices"])}


@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("fault", [swapped_halves, renormalised, with_a_capacity, shares_in_the_experts_order])
def test_faults_of_routing_fail_in_bfloat16(fault, weights):
    case = Case(small(batch=64, experts=8, weights=weights), "forward", "bfloat16")
    reference, bounds = Reference(case), bounds_for(case, inexact=True)
    sets = (reference.data(one) for one in (SEEDED, *reference.hard_sets))
    assert any(
        check(case, case.op.reference("forward", fault(case.op, one.inputs)), one, bounds).failure for one in sets
    )
