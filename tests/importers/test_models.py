"""Whole models, from PyTorch, ONNX and configs, and the totals that they give."""

import json
import warnings
from collections import Counter
from pathlib import Path

import pytest

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.saving import as_suite
from gpubench.results import read_run
from gpubench.suite import Selection, expand

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.importers import models  # noqa: E402

nn = torch.nn
BUILD = """
import torch
from tests.importers.models import *

def build():
    return {}
"""
CONFIG = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
CONFIG |= {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 50}


def suite_of(name, **options):
    return as_suite(read_source(Path(name), **options), Path(name))[0]


def built(expression, **options):
    Path("model.py").write_text(BUILD.format(expression))
    return suite_of("model.py:build", **options)


def exported(module, x, **options):
    pytest.importorskip("onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), "m.onnx", dynamo=False, **options)
    return suite_of("m.onnx")


def configured(config, **options):
    pytest.importorskip("transformers", reason="needs torch and transformers")
    Path("config.json").write_text(json.dumps(config))
    return suite_of("config.json", **options)


def ops_of(suite):
    return sum((Counter({layer.op: layer.repeat}) for layer in suite.layers), Counter())


def counted_flops(module, x):
    with FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops()


def product_flops(suite):
    """As PyTorch counts them, which takes no notice of a mask."""
    products = [(layer.repeat, layer.op) for layer in suite.layers if layer.op.is_product]
    return sum(
        repeat * (op.model_copy(update={"causal": False}) if op.name == "attention" else op).flops("forward")
        for repeat, op in products
    )


@pytest.mark.parametrize("fused", [False, True])
def test_every_road_from_a_llama_gives_the_layers_of_its_config(workdir, fused):
    wanted, model, tokens = (
        ops_of(configured(CONFIG, batch=3, steps=7)),
        models.Llama(fused=fused),
        torch.zeros(3, 7).long(),
    )
    assert ops_of(built(f"Llama(fused={fused}).eval(), torch.zeros(3, 7).long()")) == wanted
    assert ops_of(exported(model, tokens, opset_version=17)) == wanted
    if fused:
        torch.export.save(torch.export.export(model, (tokens,)), "m.pt2")
        assert ops_of(suite_of("m.pt2")) == wanted


@pytest.mark.parametrize("opset", [14, 17])
def test_spelt_out_norms_and_activations_are_recognised_and_tokens_stay_steps(workdir, opset):
    suite = exported(models.Block(16, 2, causal=True), torch.zeros(2, 5, 16), opset_version=opset)
    assert ops_of(suite) == ops_of(built("Block(16, 2, causal=True), torch.zeros(2, 5, 16)"))
    assert {op.name for op in ops_of(suite)} == {"layer_norm", "dense", "attention", "add", "activation"}
    before, after = (expand(suite, Selection(batches=[batch])) for batch in (2, 6))
    assert [3 * entry.case.flops for entry in before] == [entry.case.flops for entry in after]


def test_a_layer_that_cannot_follow_the_batch_is_named(cli):
    layers = 'op = "add"\ninput = { features = 4 }', 'name = "scores"\nop = "matmul"\nm = 2\nn = 2\nk = 4'
    Path("s.toml").write_text("\n[[layer]]\n".join(["model = true\nbatch = 2", *layers]))
    assert "cannot change scores" in cli("show", "s.toml", "--batch", 4, code=2).stderr
    assert "warning: --batch cannot change qkv" in cli("show", "bert-base", "--batch", 64).stderr


@pytest.mark.parametrize(
    ("name", "build", "shape"),
    [
        ("alexnet-original", models.alexnet, (3, 227, 227)),
        ("vgg16", models.vgg16, (3, 224, 224)),
        ("resnet50", models.resnet50, (3, 224, 224)),
        ("resnet50-full", models.resnet50, (3, 224, 224)),
        ("mobilenetv2", models.mobilenetv2, (3, 224, 224)),
    ],
)
def test_each_convolutional_suite_has_the_flops_that_pytorch_counts(name, build, shape):
    suite = load_suite(name)
    with torch.device("meta"):
        assert product_flops(suite) == counted_flops(build(), torch.zeros(suite.layers[0].op.batch, *shape))


def test_each_transformer_suite_has_the_flops_that_pytorch_counts():
    def blocks(count, shape):
        return count * counted_flops(models.Block(768, 12), torch.zeros(*shape, 768))

    def llama(*sizes, steps):
        return counted_flops(models.Llama(*sizes), torch.zeros(1, steps).long())

    with torch.device("meta"):
        patches = counted_flops(nn.Conv2d(3, 768, 16, 16), torch.zeros(32, 3, 224, 224))
        bare = llama(4096, 32, 32, 11008, 1, 1, steps=1024) - llama(4096, 32, 32, 11008, 0, 1, steps=1024)
        wanted = {
            "bert-base": blocks(1, (32, 128)),
            "gpt2": blocks(12, (1, 256)) + counted_flops(nn.Linear(768, 50257), torch.zeros(256, 768)),
            "vit-b16": patches + blocks(12, (32, 197)) + counted_flops(nn.Linear(768, 1000), torch.zeros(32, 768)),
            "llama3-8b-prefill": llama(4096, 32, 8, 14336, 32, 128256, steps=2048),
            "decoder-7b-prefill": bare,
            "decoder-7b-decode": bare * 8 // 1024,  # a token's share, for 8 sequences
        }
    wanted["llama3-8b-training"], wanted["llama3-8b-decode"] = (
        wanted["llama3-8b-prefill"],
        wanted["llama3-8b-prefill"] * 8 // 2048,
    )
    assert {name: product_flops(load_suite(name)) for name in wanted} == wanted


def test_a_module_runs_beside_the_sum_of_its_layers(cli):
    Path("model.py").write_text(BUILD.format("nn.Sequential(nn.LayerNorm(8), nn.GELU()), torch.rand(2, 3, 8)"))
    shown = cli("run", "model.py:build", "--device", "cpu", "--no-tune", "--samples", 3, "--out", "r.json").stdout
    run = read_run("r.json")
    *layers, step = run.steps
    assert [(one.backend, one.status) for one in layers] == [("best", "ok"), ("torch", "ok")]
    assert (step.backend, step.status) == ("module", "ok") and "tokens/s" in shown and "sum ms" in shown
    assert step.parts_ms == pytest.approx(sum(case.median_ms for case in run.cases if case.backend == "torch"))
    assert {case.pass_ for case in run.cases} == {"forward", "gradient"}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("nn.ReLU()", r"must return \(module, example_inputs\)"),
        ("nn.Linear(3, 3), torch.zeros(2, 4)", "raised RuntimeError"),
    ],
)
def test_a_mistake_in_a_models_file_is_named(workdir, expression, message):
    with pytest.raises(InputError, match=message):
        built(expression)


def test_a_product_with_no_layer_is_weighed(workdir):
    suite = built("nn.Sequential(nn.Conv3d(2, 4, 3), nn.Flatten(), nn.Linear(4, 1)).eval(), torch.zeros(1, 2, 3, 3, 3)")
    assert suite.left_out.products and suite.left_out.flops_share == pytest.approx(432 / 440)


def test_pytorchs_own_transformer_layer_is_read_with_its_relu_folded_in(workdir):
    suite = built("nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.zeros(3, 5, 8)")
    layers = {layer.name: layer.op for layer in suite.layers}
    assert layers["linear1"].relu and layers["self_attn.attention"].heads == 2 and layers["self_attn.dense"].batch == 3


def test_an_rnn_with_relu_is_noted(workdir):
    Path("model.py").write_text(BUILD.format("nn.RNN(8, 6, nonlinearity='relu'), torch.rand(5, 2, 8)"))
    assert "activations of its own" in read_source(Path("model.py:build")).notes[0]


def test_a_step_that_trains_only_weights_cannot_be_quantised(workdir):
    with pytest.raises(InputError, match="add --mode inference"):
        built("nn.Linear(128, 8), torch.rand(2, 128)", weights="int4")


def test_a_recurrent_layer_has_pytorchs_parameters_and_a_projected_one_is_left_out(workdir):
    (layer,) = built("nn.LSTM(8, 6, bidirectional=True), torch.rand(5, 2, 8)").layers
    assert layer.op.parameters == sum(one.numel() for one in nn.LSTM(8, 6, bidirectional=True).parameters())
    projected = "nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 6, proj_size=4)), torch.rand(5, 2, 8)"
    assert [layer.op.name for layer in built(projected).layers] == ["dense"]
