"""What served models have: experts, latent caches, quantised weights and fp8."""

import json
from pathlib import Path

import pytest

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.ops import Matmul
from tests.configs import DEEPSEEK, LLAMA, MIXTRAL, saved
from tests.conftest import in_this_process, some

pytest.importorskip("transformers", reason="needs torch and transformers")
import torch
from torch import nn

from tests.importers.models import Does, give

pytestmark = pytest.mark.usefixtures("workdir")
INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 32}, "targets": ["Linear"]}


def layers(config, **options):
    return {draft.name: draft for draft in read_source(saved(config), **{"steps": 4} | options).layers}


def formats(config, **options):
    found = read_source(saved(config), steps=4, **options).layers
    return [(one.name, one.op.weights, one.op.group) for one in found if one.op.weight_format]


def by_masks(m, x):
    rows = x.flatten(0, 1)
    shares, choices = m.router(rows).softmax(-1).topk(2)
    y = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        tokens, slots = torch.where(choices == number)
        y.index_add_(0, tokens, expert(rows[tokens]) * shares[tokens, slots, None])
    return m.after(y)


def by_sorting(m, x):
    rows = x.flatten(0, 1)
    shares, choices = m.router(rows).softmax(-1).topk(2)
    order, counts = choices.flatten().argsort(), choices.flatten().bincount(minlength=4).tolist()
    results = torch.cat([expert(own) for expert, own in zip(m.experts, rows[order // 2].split(counts), strict=True)])
    return m.after((results[order.argsort()].view(-1, 2, 8) * shares[..., None]).sum(1))


def looping(run, device="cpu", steps=5):
    def build():
        with torch.device(device):
            experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8)) for _ in range(4))
            module = Does(run, router=nn.Linear(8, 4), experts=experts, after=nn.Linear(8, 3))
            return module.eval(), torch.randn(1, steps, 8)

    return Path(give(build))


@pytest.mark.parametrize(
    ("run", "device", "steps"),
    [(by_masks, "cpu", 5), (by_masks, "cpu", 1), (by_sorting, "cpu", 5), (by_masks, "meta", 5)],
)
def test_a_loop_over_experts_is_one_layer(run, device, steps):
    found = read_source(looping(run, device, steps))
    router, experts, after = (draft.op for draft in found.layers if draft.op.is_product)
    wanted = {"experts": 4, "active": 2, "units": 24, "function": "gelu", "gated": False, "bias": True}
    assert experts.describe().items() >= wanted.items() and (router.units, experts.rows, after.units) == (4, steps, 3)


def test_made_up_choices_decide_nothing_but_which_experts_run():
    def run(m, x):
        return m.after(x[:, : int(m.router(x).topk(2).indices.max())])

    with pytest.raises(InputError, match="values that the meta device lacks"):
        read_source(looping(run, "meta"))


def test_training_leaves_out_only_the_backward_pass_of_stacked_experts():
    found = read_source(saved(MIXTRAL), mode="training", steps=4)
    forward = sum(draft.op.flops("forward") for draft in found.layers if draft.op.name == "moe")
    assert [(one.what, one.backward, one.flops) for one in found.omissions.values() if one.products] == [
        ("moe", True, 2 * forward)
    ]


@pytest.mark.parametrize("model_type", ["cohere", some(False, "llama4_text")])
def test_rotary_is_found_where_neighbours_are_its_pairs(model_type):
    found = read_source(saved(MIXTRAL | {"model_type": model_type, "head_dim": 16}), steps=4).layers
    assert [(one.op.heads, one.op.pairs) for one in found if one.op.name == "rotary"] == [(4, 8), (2, 8)] * 2


def test_a_soft_cap_is_part_of_attention():
    found = layers(LLAMA | {"model_type": "gemma2", "head_dim": 16, "attn_logit_softcapping": 50.0})
    assert found["self_attn.attention"].op.softcap == 50


def test_decoding_keeps_a_latent_cache_latent():
    found = read_source(saved(DEEPSEEK), mode="decode", steps=100, batch=3)
    ops = {draft.op.name: draft.op for draft in found.layers}
    attention = ops["attention"]
    assert (attention.heads, attention.key_heads, attention.head_size, attention.value_size) == (4, 1, 32 + 8, 32)
    assert attention.shared_values and attention.cached_elements == 3 * 100 * ops["cache_write"].token_elements
    absorbing = {draft.op for draft in found.layers if draft.op.name == "matmul"}
    assert absorbing == {Matmul(m=3, k=16, n=32, count=4), Matmul(m=3, k=32, n=24, count=4)}
    assert {draft.op.rows for draft in found.layers if draft.op.name == "dense"} == {3}
    assert "FLOPs differ from transformers'" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("stated", "weights", "group"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block", None),
        ({"quant_method": "awq", "bits": "4", "group_size": 32.0}, "int4", 32),
        some(False, {"quant_method": "gptq", "bits": 8, "group_size": 16}, "int8", 16),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": INT4}, "ignore": ["re:.*head"]}, "int4", 32),
        some(False, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", None),
    ],
)
def test_a_configs_format_is_that_of_every_product_but_the_router_and_the_head(stated, weights, group):
    names = [*(f"self_attn.{side}_proj" for side in "qkvo"), "mlp.experts"]
    assert formats(MIXTRAL | {"quantization_config": stated}) == [(name, weights, group) for name in names] * 2


def test_the_file_beside_a_config_exempts_modules_by_whole_words():
    exempt = ["model.language_model.layers.0*", "mlp.gate", "self_attn", "up_proj"]
    Path("hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8", "exclude_modules": exempt}})
    )
    assert formats(LLAMA) == [("mlp.gate_proj", "fp8", None), ("mlp.down_proj", "fp8", None)]


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 in e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"fp8 in blocks of \[64, 64\]"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": INT4 | {"input_activations": {"num_bits": 8}}},
            },
            ".*W4A8.*",
        ),
    ],
)
def test_a_format_that_is_not_supported_is_refused_by_its_name(stated, name):
    with pytest.raises(InputError, match=f"quantization_config: the format {name} is not supported. --weights"):
        formats(LLAMA | {"quantization_config": stated})


def test_weights_overrides_any_format_and_needs_inference():
    config = LLAMA | {"quantization_config": {"quant_method": "hqq"}}
    assert formats(config, weights="none") == []
    assert [rest for _, *rest in formats(config, weights="INT4")] == [["int4", 32]] * 14  # 96 units allow no more
    with pytest.raises(InputError, match="no backward pass"):
        formats(config, weights="int4", mode="training")
    with pytest.raises(InputError, match="--weights: the format 'int3' is not supported"):
        formats(config, weights="int3")


def test_importing_in_fp8_leaves_all_but_the_products_in_bfloat16():
    assert (
        in_this_process(["import", str(saved(MIXTRAL)), "--dtype", "fp8", "--steps", "4", "--out", "s.toml"]).returncode
        == 0
    )
    suite = load_suite("s.toml")
    kinds = {(layer.op.name, layer.op.weight_format, *layer.dtypes) for layer in suite.layers if layer.op.is_product}
    assert kinds == {("dense", None, "float8_e4m3"), ("moe", "fp8", "bfloat16"), ("attention", None, "bfloat16")}
    assert {layer.dtypes for layer in suite.layers if not layer.op.is_product} == {("bfloat16",)}
