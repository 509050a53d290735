"""Files as people write them, sequences and sweeps, and the limits."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubench.errors import InputError
from gpubench.suite import Selection, expand, load_suite
from gpubench.suite.reader import bundled_suites

CLEAN = """batch = 128
dtype = "float16"
input = { channels = 3, height = 9, width = 9 }
[[layer]]
name = "größe"
op = "conv"
filters = 4
kernel = [3, 5]
relu = true
tile.forward = { x = 4, y = 8, z = 32 }
"""
TAGGER = """batch = 4
input = { steps = 9, vocabulary = 5, lengths = [2, 9, 3, 2] }
buckets = [2, 3, 5, 9]
[[layer]]
name = "words"
op = "embedding"
units = 3
[[layer]]
name = "loss"
op = "ctc"
labels = 2
"""
SWEEP = 'batch = 2\n[[layer]]\nname = "fc"\nop = "dense"\nunits = 2\ninput = { features = 10, nonzeros = [1, 2.5] }\n'


def read(text, encoding="utf-8"):
    Path("sü 表.toml").write_bytes(text.encode(encoding))
    return load_suite("sü 表.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_change_nothing(workdir, encoding, ending):
    assert read(CLEAN.replace("\n", ending), encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"conv"', '"Conv"'),
        ("float16", "FP16"),
        ("float16", "half"),
        ("[3, 5]", '"3x5"'),
        ("[3, 5]", '"3 X 5"'),
        ("128", '"128"'),
        ("128", "128.0"),
        ("true", '"True"'),
        ("[[layer]]", "[[layers]]"),
        ("{ x = 4, y = 8, z = 32 }", "[4, 8, 32]"),
    ],
)
def test_other_spellings_change_nothing(workdir, old, new):
    assert read(CLEAN.replace(old, new)) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (CLEAN, "128", "128.5", "batch: expected a whole number"),
        (CLEAN, "128", '"1,024"', "batch: expected a whole number"),
        (CLEAN, "128", "true", "batch: expected a whole number"),
        (CLEAN, "[3, 5]", '"3x3x3"', "kernel"),
        (CLEAN, "{ x = 4, y = 8, z = 32 }", "[4, 8]", "three numbers"),
        (CLEAN, "relu = true", "[[layers]]", "both"),
        (CLEAN, "relu = true", "repeat = 0", "repeat: must be at least 1"),
        (CLEAN, "relu = true", "buckets = [4]", "'größe': buckets: the layer's input is not a sequence"),
        (CLEAN, "height = 9, width = 9", "height = 200000000, width = 200000000", "elements in x is over the limit"),
        (
            CLEAN,
            "relu = true",
            f"search.forward = {{ x = {[*range(1, 600)]}, y = {[*range(1, 600)]} }}",
            "combinations is over",
        ),
        (CLEAN, "relu = true", "a" + ".a" * 5000 + " = 1", "nested too deeply"),
        (CLEAN, "relu = true", "[[layer]]\n" * 10_000, "layers is over the limit"),
        (CLEAN, "relu = true", "#" * 4_000_000, "over the limit of 4 MB"),
        (CLEAN + '[[layer]]\nop = "lrn"\nsize = 1\n' * 60, "128", str([*range(1, 1000)]), "cases after sweeps is over"),
        (TAGGER, "2, 9, 3, 2", "2, 10, 3, 2", "'words': input: lengths: 10 is more than the 9 steps"),
        (TAGGER, "2, 9, 3, 2", "2, 0, 3, 2", "'words': input: lengths: must be at least 1"),
        (TAGGER, "2, 9, 3, 2", "2, 9", "'words': input: lengths: 2 are listed, but the batch is 4"),
        (TAGGER, "[2, 9, 3, 2]", "{ min = 5, max = 4 }", "'words': input: lengths: min"),
        (TAGGER, "[2, 9, 3, 2]", "{ min = 5, max = 6, mean = 2 }", "'words': input: lengths.mean: unknown key"),
        (TAGGER, "[2, 9, 3, 2]", "7", "'words': input: lengths: expected a list"),
        (TAGGER, "2, 3, 5, 9", "3, 2, 9", "'words': buckets: list them from"),
        (TAGGER, "2, 3, 5, 9", "2, 8", "'words': buckets: the last is 8"),
        (TAGGER, "2, 3, 5, 9", "0, 9", "'words': buckets: must be at least 1"),
        (TAGGER, "units = 3", "units = 1", "'loss': input: features: ctc needs 2 classes"),
        (TAGGER, '"embedding"', '"lstm"', "'words': input: lstm needs features"),
        (TAGGER, '"embedding"\nunits = 3', '"lrn"\nsize = 3', "'words': input: lrn needs an image"),
        (TAGGER, '"loss"', '"words@2"', "both called"),
        (SWEEP, "2.5", "11", "'fc': input: nonzeros: must be over 0"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_named(workdir, text, old, new, message):
    with pytest.raises(InputError, match=message):
        read(text.replace(old, new))


@pytest.mark.parametrize("text", [TAGGER, TAGGER.replace(" }\nbuckets = [2, 3, 5, 9]", ", buckets = [2, 3, 5, 9] }")])
def test_a_bucket_is_a_full_batch_of_its_lengths_and_empty_ones_are_dropped(workdir, text):
    entries = expand(read(text), Selection(["loss"], ["forward"]))
    assert [(e.layer, e.share, e.case.op.input.steps, e.case.op.tokens) for e in entries] == [
        ("loss", None, 9, 16), ("loss@2", 0.5, 2, 8), ("loss@3", 0.25, 3, 12), ("loss@9", 0.25, 9, 36),
    ]  # fmt: skip


def test_an_attention_that_gets_lengths_says_that_it_computes_the_padding(cli):
    layer = "attention batch=2 steps=8 features=4 heads=1"
    assert "lengths masks nothing in attention" in cli("show", f"{layer} lengths=3,8").stderr
    assert not cli("show", f"{layer} key_lengths=8,9").stderr


def test_a_sweep_of_density_ends_with_the_dense_layer(workdir):
    text = SWEEP + '[[layer]]\nname = "mm"\nop = "matmul"\nm = 2\nn = 2\nk = 2\ndensity_a = [0.25, 0.5, 1]'
    assert [(e.layer, e.case.op.density) for e in expand(read(text), Selection(passes=["forward"]))] == [
        ("fc", 0.1), ("fc@2.5", 0.25), ("fc@dense", None), ("mm", 0.25), ("mm@0.5", 0.5), ("mm@dense", None),
    ]  # fmt: skip


VALUES = [
    "0",
    "-1",
    "1",
    "2147483647",
    "1e400",
    "nan",
    "0.5",
    "true",
    '""',
    '"3x3"',
    "[]",
    "[[]]",
    "[1, 1]",
    "[{}]",
    "{}",
    "1979-05-27",
]


@settings(max_examples=400)
@given(
    st.sampled_from(["smoke", "sparse-dnn", "padded-tagger", "gru-ctc"]), st.integers(0, 999), st.sampled_from(VALUES)
)
def test_any_value_anywhere_gives_a_suite_or_a_clean_error(workdir, name, which, value):
    text = bundled_suites()[name].read_text()
    places = list(re.finditer(r'(?<== )([\w.]+|"[^"]*"|\[[^]]*\]|\{[^{}]*\})', text))
    start, end = places[which % len(places)].span()
    with suppress(InputError):
        assert all(
            entry.case.bytes > 0 <= entry.case.flops for entry in expand(read(text[:start] + value + text[end:]))
        )
