"""A config's shapes, whatever the model calls its modules."""

import pytest

from gpubench.errors import InputError
from gpubench.llm.deployment import deploy
from gpubench.llm.shapes import bundled_models, load_shapes
from scripts.bundle_models import MODELS, traced
from tests.configs import DEEPSEEK, LLAMA, saved
from tests.conftest import public, some

pytest.importorskip("transformers", reason="needs torch and transformers")
pytestmark = pytest.mark.usefixtures("workdir")
PUBLISHED = {"llama-3.1-8b": "Meta-Llama-3.1-8B", "llama-3.1-70b": "Meta-Llama-3.1-70B"}


def deployed(config, gpus=1, weights=None, prompt=10, generate=6):
    return deploy(load_shapes(str(saved(config)), prompt, generate), "bfloat16", weights, gpus)


def require_alike(bundled, fresh):
    for gpus in (1, 2):
        one, other = (deploy(shapes, "bfloat16", None, gpus) for shapes in (bundled, fresh))
        for name in ("weights", "weight_bytes", "cache_bytes", "rank_weight_bytes", "rank_cache_bytes"):
            assert getattr(one, name) == getattr(other, name)
        for ours, theirs in ((one.prefill(), other.prefill()), (one.decode(3), other.decode(3))):
            assert ours.layers == theirs.layers
            moved = [{lack.what: lack.bytes for lack in work.omissions} for work in (ours, theirs)]
            assert moved[0] == pytest.approx(moved[1], rel=0.01)


@pytest.mark.parametrize("name", [some(name == "gpt-oss-20b", name) for name in bundled_models()])
def test_a_bundled_model_is_its_config_traced_at_another_length(name):
    require_alike(load_shapes(name, 100, 300), traced(MODELS[name], 100, 300))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in MODELS if name != "qwen3-32b"])
def test_a_bundled_model_is_the_published_one(name):
    bundled = load_shapes(name, 300, 2)
    require_alike(bundled, load_shapes(str(public(f"configs/{PUBLISHED.get(name, bundled.name)}")), 300, 2))


@pytest.mark.parametrize(
    ("config", "units", "reduces"),
    [
        ({"model_type": "phi3"}, (1 + 2) * 16, 5),  # its projections are one already
        ({"model_type": "falcon", "multi_query": True, "parallel_attn": True}, (1 + 2) * 16, 3),
        some(False, {"model_type": "gpt2", "num_key_value_heads": 4}, 3 * 16, 5),
        some(False, {"model_type": "opt", "ffn_dim": 96, "word_embed_proj_dim": 64}, 3 * 16, 5),
    ],
)
def test_what_is_divided_follows_from_the_graph(config, units, reduces):
    model = deployed(LLAMA | config, gpus=4)
    layers = {draft.name: draft for draft in model.decode(2).layers}
    assert (layers["qkv"].op.units, layers["all_reduce"].repeat, model.notes) == (units, reduces, [])
    assert layers["head"].op.units == 13  # of 50, padded


def test_a_norm_over_all_heads_exchanges_its_sums():
    layers = {draft.name: draft.op for draft in deployed(LLAMA | {"model_type": "olmo2"}, gpus=2).decode(3).layers}
    assert (layers["q_norm"].features, layers["q_norm_all_reduce"].input.features) == (32, 1)


def test_a_latent_cache_and_its_down_projections_are_repeated():
    model = deployed(DEEPSEEK, gpus=2)
    layers = {draft.name: draft.op for draft in model.decode(3).layers}
    assert (layers["latent_down"].units, layers["absorb_k"].count, layers["absorb_k"].m) == (48 + 32 + 8, 2, 3)
    assert model.rank_cache_bytes == model.cache_bytes == 2 * 16 * (32 + 8) * 2


def test_a_window_caps_the_cache_though_decoding_has_not_reached_it():
    assert deployed(LLAMA | {"model_type": "mistral", "sliding_window": 15}).cache_bytes == 2 * 15 * 2 * 2 * 16 * 2


def test_a_scans_state_is_its_cache_and_its_work_is_left_out():
    sizes = {"model_type": "mamba2", "num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 4, "chunk_size": 8}
    model = deployed(LLAMA | sizes | {"dtype": "bfloat16"}, gpus=2)
    convolved, carried = 4 * (128 + 2 * 2 * 4), 8 * 16 * 4
    assert model.cache_bytes == 2 * model.rank_cache_bytes == 2 * (2 * convolved + 4 * carried)
    one, five = ([lack.flops for lack in model.decode(batch).omissions if lack.products] for batch in (1, 5))
    assert five == [5 * one[0]]


def test_a_format_that_is_not_supported_is_refused_only_if_it_would_be_used():
    shapes = load_shapes(str(saved(LLAMA | {"quantization_config": {"quant_method": "hqq"}})), 4, 4)
    with pytest.raises(InputError, match="the format hqq is not supported"):
        deploy(shapes, "bfloat16", None, 1)
    assert deploy(shapes, "bfloat16", "fp8", 1).weights == "fp8"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "no decoder that generates text"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no decoder that generates text"),
        ({"model_type": "gpt2", "n_positions": 8}, "--prompt and --generate: the model has only 8 positions"),
        ({"model_type": "gpt2", "n_positions": 12}, "--prompt and --generate: the model has only 12 positions"),
        ({"intermediate_size": 40}, "cannot be stored as mxfp4: down: .* the 40 features"),
    ],
)
def test_a_model_that_cannot_be_served_says_why(config, message):
    with pytest.raises(InputError, match=message):
        deployed(LLAMA | config, weights="mxfp4")
