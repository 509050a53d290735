import json
from pathlib import Path

import pytest

from gpubench.suite import Selection, expand, load_suite
from gpubench.suite.reader import bundled_suites


def test_the_classic_layers_have_their_outputs():
    outputs = [layer.op.output_shape for layer in load_suite("convnet-benchmarks").layers]
    assert outputs == [(96, 118, 118), (128, 56, 56), (128, 24, 24), (128, 10, 10), (384, 11, 11)]


def test_the_workloads_have_their_shapes():
    assert [layer.op.input.features for layer in load_suite("gru-ctc").layers] == [
        24,
        129,
        172,
        129,
        172,
        129,
        172,
        134,
        134,
    ]
    assert load_suite("gru-ctc").layers[-1].op.input.steps == 120314
    assert [layer.op.output_shape[-1] for layer in load_suite("sparse-dnn").layers[:6]] == [512] * 5 + [888]
    assert [e.layer for e in expand(load_suite("padded-tagger")) if e.variant_of == "lstm"][::3] == [
        f"lstm@{n}" for n in (10, 20, 35, 50)
    ]


def test_suites_lists_every_bundled_one_with_a_description(cli):
    rows = json.loads(cli("suites", "--format", "json").stdout)
    assert [row["name"] for row in rows if row["description"]] == list(bundled_suites())


def test_init_writes_a_suite_that_runs_and_never_replaces_one(cli):
    cli("init")
    assert "10 ok" in cli("verify", "suite.toml", "--device", "cpu", "--batch", 2, "--layer", "[cp]*").stdout
    Path("suite.toml").write_text("mine")
    assert "--force" in cli("init", code=2).stderr and Path("suite.toml").read_text() == "mine"


@pytest.mark.parametrize("name", bundled_suites())
def test_every_bundled_suite_takes_another_batch(name):
    entries = expand(load_suite(name), Selection(batches=[3]))
    assert {entry.case.op.batch for entry in entries if not entry.case.op.stands_alone} <= {3}
    assert len(entries) == len(expand(load_suite(name)))
