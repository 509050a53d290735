"""The bundled models' sizes and shards, which need no PyTorch."""

import subprocess
import sys

import pytest

from gpubench.errors import InputError
from gpubench.llm.deployment import deploy, gpu_counts
from gpubench.llm.shapes import bundled_models, load_shapes
from gpubench.ops import Case


def deployed(name, weights=None, gpus=1, dtype="bfloat16", prompt=1000, generate=200):
    return deploy(load_shapes(name, prompt, generate), dtype, weights, gpus)


def ops(work):
    return {draft.name: draft.op for draft in work.layers}


def product_flops(work, but=()):
    drafts = [draft for draft in work.layers if draft.op.is_product and draft.name not in but]
    return sum(draft.repeat * draft.op.flops("forward") for draft in drafts)


def test_a_step_has_what_an_engine_launches():
    model = deployed("llama-3.1-8b", dtype="float16")
    prefill, decode = model.prefill(), model.decode(8)
    block = dict.fromkeys(("qkv", "rotary", "cache_write", "attention", "o", "gate_up", "activation", "down"), 32)
    for work in (prefill, decode):
        counts = {draft.name: draft.repeat for draft in work.layers}
        assert counts == block | {"embedding": 1, "norm": 1, "add_norm": 64, "head": 1} and not work.omissions
        assert {(draft.dtype, draft.passes) for draft in work.layers} == {("float16", ("forward",))}
    assert [(ops(work)["qkv"].rows, ops(work)["head"].rows) for work in (prefill, decode)] == [(1000, 1), (8, 8)]
    attention = ops(decode)["attention"]
    assert (attention.batch, attention.keys, attention.page, ops(decode)["qkv"].units) == (8, 1100, 16, 6144)


@pytest.mark.parametrize(
    ("name", "parameters", "cached"),
    [
        ("qwen3-0.6b", 596_049_920, 28 * 2 * 8 * 128 * 1200),
        ("qwen3-30b-a3b", 30_532_122_624, 48 * 2 * 4 * 128 * 1200),
        ("gpt-oss-20b", 20_914_757_184, 12 * 2 * 8 * 64 * (1200 + 128)),
        ("deepseek-v3", 671_026_404_352, 61 * (512 + 64) * 1200),
    ],
)
def test_memory_counts_tied_weights_once_and_windows_and_latent_caches_at_their_size(name, parameters, cached):
    for dtype, size in (("bfloat16", 2), ("tf32", 4)):
        model = deployed(name, "none", dtype=dtype)
        assert (model.weight_bytes, model.cache_bytes) == (size * parameters, size * cached)
        assert (model.rank_weight_bytes, model.rank_cache_bytes) == (model.weight_bytes, model.cache_bytes)


def test_quantised_weights_take_their_codes_and_scales_and_spare_the_exempt_layers():
    blocks = 32 * 4096 * (6144 + 4096 + 3 * 14_336)
    assert deployed("llama-3.1-8b", "int4").weight_bytes == 2 * (8_030_261_248 - blocks) + blocks // 2 + blocks // 64
    model, experts = deployed("gpt-oss-20b"), 24 * 32 * 3 * 2880 * 2880
    assert model.weight_bytes == 2 * (20_914_757_184 - experts) + experts // 2 + experts // 32
    assert [name for name, op in ops(model.decode(1)).items() if op.weight_format] == ["experts"]
    narrow = deployed("gpt-oss-20b", "int4")
    assert ops(narrow.decode(1))["qkv"].group == 64 and "every 64 features" in narrow.notes[0]


@pytest.mark.parametrize("name", bundled_models())
def test_the_shards_add_up_to_the_whole_but_for_what_is_repeated(name):
    whole, rank, repeated = deployed(name, "none"), deployed(name, "none", 4), ("router", "latent_down")
    for step in (lambda model: model.prefill(), lambda model: model.decode(3)):
        assert 4 * product_flops(step(rank), but=repeated) == product_flops(step(whole), but=repeated)
        assert all(ops(step(rank)).get(layer) == ops(step(whole)).get(layer) for layer in repeated)
    copies = 0
    for draft in rank.prefill().layers:
        if draft.name in repeated or draft.op.name == "rms_norm":
            copies += draft.repeat * Case(draft.op, "forward", "bfloat16").weight_bytes
        elif draft.name in ("o", "experts") and draft.op.bias:
            copies += draft.repeat * 2 * 2880 * getattr(draft.op, "experts", 1)
    assert 4 * rank.rank_weight_bytes == whole.weight_bytes + 3 * copies
    assert rank.rank_cache_bytes * (1 if name == "deepseek-v3" else 4) == whole.cache_bytes == rank.cache_bytes


def test_heads_of_keys_are_repeated_and_each_block_has_two_all_reduces():
    model = deployed("qwen3-30b-a3b", gpus=8)
    work = model.decode(2)
    step, counts = ops(work), {draft.name: draft.repeat for draft in work.layers}
    assert (step["attention"].heads, step["attention"].key_heads, step["qkv"].units) == (4, 1, (4 + 2) * 128)
    assert (counts["all_reduce"], step["all_reduce"].ranks, model.rank_cache_bytes) == (97, 8, model.cache_bytes // 4)
    assert step["all_gather"].output_features == 151_936
    shared = deployed("deepseek-v3", gpus=8).decode(2)
    assert [draft.repeat for draft in shared.layers if draft.name == "all_reduce"] == [2 * 61 + 1]


def test_a_count_that_does_not_divide_names_the_size_and_those_that_do():
    with pytest.raises(InputError, match=r"--gpus: 3 does not divide the 32 heads; .* 1, 2, 4, 8, 16, 32$"):
        deployed("llama-3.1-8b", gpus=3)
    with pytest.raises(InputError, match=r"--gpus: experts on one of 4 devices: .*720 units; .* 1, 2$"):
        deployed("gpt-oss-20b", gpus=4)
    assert gpu_counts(load_shapes("gpt-oss-20b", 8, 8), "none") == [1, 2, 4, 8, 16, 32, 64]


def test_a_window_that_hides_nothing_is_plain_attention():
    work = deployed("gpt-oss-20b", prompt=1, generate=1).decode(1)
    assert [(one.name, one.repeat, one.op.keys) for one in work.layers if "attention" in one.name] == [
        ("attention", 24, 2)
    ]


def test_a_model_or_a_length_that_cannot_be_had_says_why(tmp_path):
    with pytest.raises(InputError, match="--prompt and --generate: together"):
        load_shapes("qwen3-8b", 2**30, 2**30)
    with pytest.raises(InputError, match="did you mean 'qwen3-8b'"):
        load_shapes("qwen3-8", 8, 8)
    with pytest.raises(InputError, match=r"has no config\.json"):
        load_shapes(str(tmp_path), 8, 8)


def test_a_bundled_model_imports_no_pytorch():
    load = "from gpubench.llm import deployment, shapes; shapes.load_shapes('Qwen3-8B', 8, 8)"
    subprocess.run([sys.executable, "-c", f"{load}; import sys; assert 'torch' not in sys.modules"], check=True)
