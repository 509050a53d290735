"""Every total says what it leaves out."""

from pathlib import Path

import pytest

from gpubench import load_suite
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


def test_work_of_unknown_size_is_given_no_share_and_takes_the_rate_away(cli):
    left_out = LEFT_OUT | {"what": ["mine::ffn", "cat"], "unknown": ["mine::ffn"], "is_weighed": False}
    assert totals(cli, [1.0, 3.0], left_out=left_out)[0] == ["backend", "forward", "sum"]
    shown = " ".join(cli("report", "r.json").stdout.split())
    assert "work of unknown size (mine::ffn), and cat" in shown and "95.0%" not in shown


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
