"""Attention's caches, cache_write and residual norms: their fields, their counts, and transformers' own results."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpubench.measure.check import check
from gpubench.measure.data import data_for, real_inputs
from gpubench.measure.standard import bounds_for
from gpubench.ops import Attention, CacheWrite, Case, RmsNorm
from gpubench.report.shapes import shape_text
from gpubench.suite import Selection, expand, load_suite
from tests.examples import caches, sequences

LATENT = {"heads": 128, "kv_heads": 1, "keys": 1000, "page": 64, "value_size": 512, "shared_values": True}


@pytest.mark.parametrize(
    ("op", "fields", "message"),
    [
        ("attention", "page = 0", "page: "),
        ("attention", "softcap = 0", "softcap: "),
        ("attention", "value_size = 9\nshared_values = true", "value_size: 9 shared values do not fit"),
        ("attention", "key_lengths = [9]", "key_lengths: 1 are listed, but the batch is 2"),
        ("attention", "key_lengths = [9, 0]", "key_lengths"),
        ("attention", "key_lengths = [9, 30]\nkeys = 20", "key_lengths: 30 is more than the 20 keys"),
        ("attention", "key_lengths = { min = 30, max = 20 }", "key_lengths: min, 30, is over max"),
        ("attention", "key_lengths = [7, 20]\ncausal = true", "key_lengths: 7 are fewer than the 8 causal"),
        ("attention", 'sinks = true\npasses = ["gradient"]', "passes: attention with sinks has no gradient pass"),
        ("cache_write", "keys = 7", "keys: 7 are fewer than the 8 steps that are written"),
        ("cache_write", "page = 0", "page: "),
    ],
)
def test_a_bad_field_is_named_with_its_layer(cli, op, fields, message):
    layer = f'name = "a"\nop = "{op}"\ninput = {{ steps = 8, features = 32 }}\nheads = 4\n{fields}'
    Path("s.toml").write_text(f"batch = 2\n[[layer]]\n{layer}")
    assert f"layer 'a': {message}" in cli("show", "s.toml", code=2).stderr


def test_a_switch_that_is_off_leaves_a_case_as_it_was():
    plain = {"input": sequences(2, 8), "batch": 1}
    assert RmsNorm(**plain, residual=False).describe().keys() == {"input", "batch", "eps"}
    off = Attention(**plain, heads=2, sinks=False, shared_values=False)
    assert off.describe().keys() == {"input", "batch", "heads", "causal"} and not off.extras


def test_only_the_forms_that_train_have_a_gradient_pass():
    def passes(fields):
        return [
            entry.case.pass_ for entry in expand(load_suite(f"attention batch=1 steps=4 features=8 heads=1 {fields}"))
        ]

    assert passes("softcap=5 value_size=4") == ["forward", "gradient"] and passes("page=2") == ["forward"]


def test_another_batch_repeats_the_listed_lengths():
    suite = load_suite("attention batch=2 steps=1 features=8 heads=1 key_lengths=3,9")
    ops = [entry.case.op for entry in expand(suite, Selection(batches=[1, 3]))]
    assert [(op.key_counts.tolist(), op.key_count) for op in ops] == [([3], 9), ([3, 9, 3], 9)]


def test_a_latent_cache_counts_once_and_without_its_spare_slots():
    fields = " ".join(f"{name}={str(value).lower()}" for name, value in LATENT.items())
    (entry,) = expand(
        load_suite(f"attention batch=2 steps=1 features={128 * 576} {fields}"), Selection(dtypes=["bf16"])
    )
    assert entry.held_bytes == {"weight_bytes": 0, "cache_bytes": 2 * 1000 * 576 * 2}
    assert entry.case.flops == 2 * 2 * 128 * 1000 * (576 + 512)
    assert entry.case.bytes == 2 * (2 * (1000 * 576 + 128 * (576 + 512)) + 4 * (16 + 128))
    assert entry.case.op.output.features == 128 * 512
    assert shape_text("attention", entry.case.shape) == "128/1 heads of 576→512 @1x1000 latent page 64"


def test_ragged_counts_are_those_of_the_sequences_apart():
    op = caches.EXAMPLES["ragged-window"]
    alone = [op.model_copy(update={"batch": 1, "key_lengths": None, "keys": keys}) for keys in (19, 77)]
    assert op.flops("forward") == sum(one.flops("forward") for one in alone)
    assert op.cached_elements == (19 + (19 + 23 - 1)) * 2 * 24  # the keys behind its window are dropped
    assert op.read_share("forward", "k") * op.tensors()["k"].size == pytest.approx((19 + 41) * 24)
    assert shape_text("attention", op.describe()) == "2 heads of 12 @19x19-77 cap 30 sinks"


@pytest.mark.parametrize("page", [None, 1, 16])
def test_a_write_counts_what_it_touches_and_holds_little_of_a_long_cache(page):
    op = CacheWrite(input=sequences(1, 4096), batch=8, heads=32, kv_heads=8, keys=10**6, page=page)
    case = Case(op, "forward", "bfloat16")
    assert case.bytes == 8 * (2 * 2048 * 2 + 4) and case.memory_bytes < 10 * case.bytes
    assert len({*op.integers()["slots"].flat}) == 8 < op.tensors()["k_cache"].size // 1024


def test_a_write_of_the_keys_into_the_values_or_of_one_slot_too_many_is_caught():
    case = Case(caches.EXAMPLES["paged-write"], "forward")
    data = data_for(case, real_inputs(case))
    pages, slots = np.divmod(data.inputs["slots"], 4)
    np.testing.assert_array_equal(data.expected["v_cache"][pages, :, slots], data.inputs["v"])
    stray = np.where(data.expected["v_cache"] == data.inputs["v_cache"], 0, data.expected["v_cache"])
    assert not check(case, data.expected, data, bounds_for(case)).failure
    assert check(case, data.expected | {"v_cache": stray}, data, bounds_for(case)).failure


def test_a_norm_of_the_rounded_sum_is_right_too_but_not_one_of_x_alone():
    case = Case(caches.EXAMPLES["residual-rms-norm"], "forward", "bfloat16")
    data, plain = data_for(case, real_inputs(case)), case.op.model_copy(update={"residual": None})
    total = case.precision.output.round(data.expected["sum"])

    def failure(x):
        y = case.precision.output.round(plain.reference("forward", data.inputs | {"x": x})["y"])
        return check(case, {"y": y, "sum": total}, data, bounds_for(case)).failure

    assert not failure(total) and failure(data.inputs["x"])


@pytest.mark.parametrize(("model", "fields"), [("gpt_oss", {"sinks": True}), ("gemma2", {"softcap": 3.0})])
def test_sinks_and_caps_are_those_of_transformers(model, fields):
    torch = pytest.importorskip("torch")
    attend = pytest.importorskip(f"transformers.models.{model}.modeling_{model}").eager_attention_forward
    op = Attention(input=sequences(5, 64), batch=2, heads=4, kv_heads=2, keys=9, causal=True, **fields)
    inputs = real_inputs(Case(op, "forward"))
    t = {name: torch.tensor(values) for name, values in inputs.items()}
    module = SimpleNamespace(num_key_value_groups=2, sinks=t.get("sinks"), training=False)
    mask = torch.full((1, 1, 5, 9), -torch.inf).triu(5)
    y, _ = attend(module, t["q"], t["k"], t["v"], mask, scaling=0.25, softcap=op.softcap)
    np.testing.assert_allclose(op.reference("forward", inputs)["y"], y.transpose(1, 2), atol=1e-5)
