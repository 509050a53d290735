"""Every total says what it leaves out."""

import json
from pathlib import Path

import pytest

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from tests.runs import case, save

LAYERS = [{"name": f"layer{index}", "passes": ["forward"]} for index in range(2)]
LEFT_OUT = {"what": ["MatMulInteger"], "flops_share": 0.95, "bytes_share": 0.5, "products": True}


def totals(cli, cases, **suite):
    save(Path("r.json"), 0, cases, suite={"name": "net", "layers": LAYERS} | suite)
    lines = cli("report", "r.json").stdout.split("cases, in ms")[1].splitlines()
    return lines[1].split(), lines[3].split()


def test_a_selection_is_called_that_and_has_no_rate(cli):
    assert totals(cli, [1.0, 3.0]) == (["backend", "forward", "sum", "samples/s"], ["cupy", "4.00", "4.00", "2,000"])
    assert totals(cli, [1.0]) == (
        ["backend", "forward", "selection", "cases"],
        ["cupy", "1.00", "1.00", "1", "of", "2"],
    )


def test_tokens_a_second_come_from_the_whole_step(cli):
    cases = [
        case(index, ms, tokens=8 * steps, shape={"input": {"steps": steps}})
        for index, (ms, steps) in enumerate([(1, 10), (3, 1)])
    ]
    assert totals(cli, cases) == (["backend", "forward", "sum", "tokens/s"], ["cupy", "4.00", "4.00", "20,000"])


@pytest.mark.parametrize("format_", ["table", "markdown", "html", "csv", "json", "junit", "github-benchmark"])
def test_products_that_were_left_out_stand_in_every_format_and_take_the_rate_away(cli, format_):
    assert totals(cli, [1.0, 3.0], left_out=LEFT_OUT)[0] == ["backend", "forward", "sum"]
    for command in (("report", "r.json"), *[("compare", "r.json", "r.json")] * (format_ in ("table", "csv"))):
        assert "95.0% of the model" in " ".join(cli(*command, "--format", format_).stdout.split())


def test_a_quantised_model_warns_and_its_suite_keeps_what_it_lacks(cli):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[1,2] x) => (int32[1,2] y) <int8[2,2] w = {1,2,3,4}> {
        t = Tanh(x)  q, scale, zero = DynamicQuantizeLinear(t)  y = MatMulInteger(q, w) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    assert "NOT the model's time" in cli("import", "m.onnx").stderr
    left_out = load_suite("m.toml").left_out
    assert left_out.what[0] == "MatMulInteger" and left_out.flops_share == pytest.approx(10 / 12)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((f"llama3-8b-{mode}", 8_030_261_248) for mode in ("prefill", "decode", "training")),
        ("gpt2", 124_439_808),
        ("vit-b16", 86_567_656),
        ("resnet50-full", 25_557_032),
    ],
)
def test_each_whole_model_has_its_parameters(name, parameters):
    assert load_suite(name).parameters == parameters


def configured(mode=None, steps=None, **config):
    Path("config.json").write_text(json.dumps(config))
    return read_source(Path("config.json"), mode=mode, steps=steps).layers


SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}


def test_a_config_keeps_what_sets_its_family_apart(workdir):
    def one(name, **config):
        return next(layer.op for layer in configured("decode", 100, **SMALL | config) if layer.name == name)

    assert one("query", model_type="qwen2").bias and not one("query", model_type="llama").bias
    attention = one("attention", model_type="mistral", sliding_window=30, head_dim=16)
    assert (attention.steps, attention.keys, attention.window, attention.head_size) == (1, 100, 30, 16)
    assert sum(layer.repeat * layer.op.parameters for layer in configured(model_type="bert")) == 109_482_240


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "'t5' is not one of"),
        ({"model_type": "llama"}, "hidden_size is missing"),
        ({"model_type": "bert", "mode": "decode"}, "does not decode"),
        ({"model_type": "gpt2", "steps": 5000}, "only 1024 positions"),
        ({"format": 1}, "not a Hugging Face config"),
    ],
)
def test_a_config_that_cannot_be_built_says_why(workdir, config, message):
    with pytest.raises(InputError, match=message):
        configured(**config)
