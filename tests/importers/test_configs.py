"""A Hugging Face config gives the model that transformers builds from it."""

import json
from pathlib import Path

import pytest

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.hugging_face import Step, read_config
from gpubench.importers.saving import as_suite
from gpubench.ops import Case
from gpubench.results import read_run
from tests.conftest import in_this_process, some

transformers = pytest.importorskip("transformers", reason="needs torch and transformers")
import torch  # noqa: E402

from benchmarks.architectures import FAMILIES  # noqa: E402
from benchmarks.imports import judged, training  # noqa: E402
from gpubench.backends.torch.modules import ModuleKernel  # noqa: E402
from tests.importers.models import give  # noqa: E402

pytestmark = pytest.mark.usefixtures("workdir")
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
LLAMA = SMALL | {"model_type": "llama", "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return Path("config.json")


def read(config, **options):
    found = read_source(saved(config), **options)
    return as_suite(found, Path("config.json"))[0], " ".join(found.notes)


def attention_in(suite):
    return [layer.op for layer in suite.layers if layer.op.name == "attention"]


@pytest.mark.parametrize(
    "model_type",
    [some(name in ("gpt_neo", "t5", "whisper"), name) for family in FAMILIES.values() for name in family],
)
def test_an_architecture_has_the_parameters_flops_and_masks_that_it_has_on_a_cpu(model_type):
    fault, share = judged(model_type)
    assert fault is None and share > 0.99


@pytest.mark.thorough
def test_a_llamas_training_steps_have_the_flops_that_pytorch_counts():
    assert training(None)


def test_keys_mean_what_they_do_to_transformers():
    suite, notes = read({"model_type": "gpt2"} | SMALL | {"vocab_size": 100, "n_positions": 16})
    assert suite.parameters == (100 + 16 + 2) * 32 + 2 * (12 * 32 * 32 + 13 * 32) and "default" not in notes
    suite, _ = read(LLAMA | {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}})
    assert suite.layers[-1].op.units == 1
    suite, notes = read({"model_type": "bert", "num_hidden_layers": 1, "is_decoder": True, "add_cross_attention": True})
    assert [op.causal for op in attention_in(suite)] == [True, False] and "defaults: hidden_size = 768" in notes


@pytest.mark.parametrize(("mode", "length"), [("prefill", 100), ("decode", 100), some(False, "prefill", 2**17)])
def test_attention_keeps_its_windows_and_grouped_heads_whatever_implementation_is_asked_for(mode, length):
    windows = {"model_type": "mistral", "sliding_window": 30, "layer_types": ["full_attention", "sliding_attention"]}
    suite, _ = read(LLAMA | windows | {"attn_implementation": "flash_attention_2"}, mode=mode, steps=length, batch=3)
    shapes = [(op.steps, op.key_count, op.causal, op.window, op.kv_heads) for op in attention_in(suite)]
    assert shapes == [(1 if mode == "decode" else length, length, True, window, 2) for window in (None, 30)]


def test_one_build_gives_a_prompt_with_its_last_logits_a_decoding_step_and_a_training_step():
    steps = [Step("prefill", 1, 9, last_logits=True, fills_cache=True), Step("decode", 5, 12), Step("training", 2, 9)]
    prompt, token, trained = read_config(saved(LLAMA | {"tie_word_embeddings": True}), steps)
    for found, batch in ((prompt, 1), (token, 5)):
        head = found.layers[-1]
        assert (head.name, head.op.rows, head.tied, head.passes) == ("lm_head", batch, True, ("forward",))
    written = [
        (one.op.steps, one.op.key_count, one.op.token_elements)
        for one in (*prompt.layers, *token.layers, *trained.layers)
        if one.op.name == "cache_write"
    ]
    assert written == [(9, 9, 32)] * 2 + [(1, 12, 32)] * 2
    assert trained.layers[-1].op.name == "softmax_loss" and {one.passes for one in trained.layers} == {None}


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "gpt_oss"])
def test_experts_are_one_layer_of_the_active_ones(model_type):
    suite, _ = read(EXPERTS | {"model_type": model_type, "head_dim": 8}, steps=7, batch=3)
    (experts,) = (layer for layer in suite.layers if layer.op.name == "moe")
    assert (experts.repeat, experts.op.flops("forward")) == (2, 21 * 2 * 3 * 2 * 32 * 48)
    wanted = {"experts": 4, "active": 2, "units": 48, "function": "silu", "bias": model_type == "gpt_oss"}
    assert experts.op.describe().items() >= wanted.items() and attention_in(suite)[0].causal
    assert attention_in(suite)[0].sinks == (model_type == "gpt_oss" or None)
    assert not any(one.products or one.what == "repeat" for one in suite.omissions)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_decoding_module_sees_as_many_keys_at_every_launch_as_its_layers_have(cpu, is_static):
    config, tokens = transformers.LlamaConfig(**SMALL, num_key_value_heads=2), torch.ones(2, 9, dtype=torch.long)
    model, lengths = transformers.LlamaForCausalLM(config).eval(), []
    cache = transformers.StaticCache(config, max_cache_len=16) if is_static else transformers.DynamicCache()
    with torch.no_grad():
        model(input_ids=tokens, past_key_values=cache)
    model.lm_head.register_forward_hook(lambda *_: lengths.append(int(cache.get_seq_length())))
    source = give(lambda: (model, {"input_ids": tokens[:, :1], "past_key_values": cache}))
    ops = [draft.op for draft in read_source(Path(source)).layers if draft.op.name == "attention"]
    assert {(op.steps, op.keys, op.heads, op.kv_heads) for op in ops} == {(1, 10, 4, 2)}
    launch, _ = ModuleKernel(Case(ops[0], "forward"), cpu.info).launch_of(source, False)
    for _ in range(3):
        launch(cpu.stream)
    assert len(lengths) > 3 and set(lengths) == {10} and cache.get_seq_length() == 9


def test_a_scan_is_left_out_by_name():
    config = {"model_type": "mamba2", "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    suite, _ = read(SMALL | config, steps=16)
    assert [one.what for one in suite.omissions if one.products] == ["a state-space scan"]
    assert "matmul" not in {layer.op.name for layer in suite.layers}


def test_a_multimodal_config_gives_its_text_model():
    whole, notes = read(
        {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": LLAMA}
    )
    text, _ = read(LLAMA)
    assert (whole.layers, whole.parameters) == (text.layers, text.parameters) and "text model alone" in notes


def test_a_folders_suite_has_its_configs_dtype_and_runs_on_a_device_without_it(cli):
    Path("tiny-1.5b").mkdir()
    Path("tiny-1.5b/config.json").write_text(json.dumps(LLAMA | {"torch_dtype": "bfloat16"}))
    assert in_this_process(["import", "tiny-1.5b", "--steps", "4"]).returncode == 0
    assert {layer.dtypes for layer in load_suite("tiny-1.5b.toml").layers} == {("bfloat16",)}
    done = cli("verify", "tiny-1.5b.toml", "--device", "cpu", "--layer", "*norm*", "--out", "r.json")
    assert "runs in float32" in " ".join(done.stderr.split())
    assert {(case.dtype, case.status) for case in read_run("r.json").cases} == {("float32", "ok")}


def test_a_repositorys_own_code_is_never_run():
    Path("modeling_x.py").write_text("open('ran', 'w')\nclass X: ...")
    code = {"auto_map": {"AutoConfig": "modeling_x.X", "AutoModelForCausalLM": "modeling_x.X"}}
    for config in (LLAMA | code, LLAMA | code | {"model_type": "x", "architectures": ["LlamaForCausalLM"]}):
        with pytest.raises(InputError, match=r"auto_map: .*modeling_x\.X.* never runs"):
            read(config)
    code["auto_map"]["AutoModelForCausalLM"] = "modeling_x.LlamaForCausalLM"
    assert "transformers' LlamaForCausalLM" in read(LLAMA | code, steps=4)[1] and not Path("ran").exists()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA | {"id2label": 5}, {}, "id2label: "),
        (LLAMA | {"hidden_act": "sulu"}, {}, "hidden_act: "),
        (LLAMA | {"hidden_size": "wide"}, {}, "hidden_size: "),
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers: "),
        (LLAMA | {"num_key_value_heads": 3}, {}, "num_key_value_heads: "),
        (LLAMA | {"model_type": "lama"}, {}, "model_type: .*did you mean 'llama'"),
        (LLAMA | {"architectures": ["BertModel"]}, {}, "architectures: BertModel is no model of"),
        (SMALL | {"model_type": "bert"}, {"mode": "decode"}, "does not decode"),
        (SMALL | {"model_type": "gpt2"}, {"steps": 5000}, "only 1024 positions"),
        ({"format": 1}, {}, "not a Hugging Face config"),
    ],
)
def test_a_config_that_cannot_be_read_says_why(config, options, message):
    with pytest.raises(InputError, match=message):
        read(config, **options)
