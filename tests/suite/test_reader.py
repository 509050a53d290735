import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubench.errors import InputError
from gpubench.suite import Selection, expand, load_suite
from gpubench.suite.reader import bundled_suites

HEAD = "batch = 4\ninput = { channels = 6, height = 9, width = 11 }\n"
CONV = '[[layer]]\nname = "c"\nop = "conv"\nfilters = 8\nkernel = 3\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "net.toml").write_bytes(text.encode(encoding))
        return load_suite(tmp_path / "net.toml")

    return load


def test_alexnet_has_its_29_cases_and_shapes():
    entries = expand(load_suite("alexnet"))
    assert len(entries) == 29
    assert list({entry.layer: entry.case.op.output_shape for entry in entries}.values()) == [
        (96, 111, 111), (96, 55, 55), (256, 27, 27), (256, 13, 13), (384, 13, 13), (384, 13, 13), (256, 13, 13),
        (256, 6, 6), (4096,), (4096,), (1000,),
    ]  # fmt: skip


def test_sweeps_aliases_and_a_layers_own_settings(load):
    suite = load(HEAD.replace("4", "[2, 4]") + 'dtype = ["FP16", "tf32"]\n' + CONV + 'passes = ["wgrad", "fwd"]\n')
    assert [(e.case.op.batch, e.case.dtype, e.case.pass_) for e in expand(suite)][:3] == [
        (2, "float16", "forward"), (2, "float16", "coefficient"), (2, "tf32", "forward"),
    ]  # fmt: skip
    assert (
        len(expand(suite)) == 8 and len(expand(suite, Selection(batches=[7], dtypes=["bf16"], passes=["fprop"]))) == 1
    )


def test_a_matmul_leaves_the_chain_alone(load):
    suite = load(
        HEAD + CONV + '[[layer]]\nop = "matmul"\nm = 2\nn = 3\nk = 4\n[[layer]]\nop = "max_pool"\nkernel = [7, 3]\n'
    )
    assert [layer.op.output_shape for layer in suite.layers] == [(8, 7, 9), (2, 3), (8, 1, 3)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    assert load((HEAD + CONV).replace("\n", "\r\n"), encoding) == load(HEAD + CONV)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + CONV + "strid = 2", "layer 'c': unknown key 'strid'; did you mean 'stride'?"),
        (HEAD + CONV.replace("conv", "covn"), "layer 'c': op: unknown op 'covn'; did you mean 'conv'?"),
        (HEAD + CONV.replace("filters = 8", ""), "layer 'c': filters: this key is required"),
        (HEAD + CONV.replace("8", "true"), "filters: expected a whole number, got True"),
        (HEAD + CONV.replace("8", "0"), "filters: must be at least 1, got 0"),
        (HEAD + CONV.replace("= 3", "= 10"), "kernel: it spans 10, but the input's height is 9"),
        (HEAD + CONV + "groups = 4", "groups: 4 does not divide the 6 input channels"),
        (HEAD + CONV + "padding = [1, 2, 3]", "padding: expected a number, [height, width] or"),
        (HEAD + CONV + 'passes = ["gradeint"]', "passes: unknown pass 'gradeint'; did you mean 'gradient'?"),
        (HEAD + CONV + "tile.forward = { x = 0 }", "tile.forward: x must be at least 1"),
        (HEAD + CONV + "tile.forward = { dept = 8 }", "did you mean 'depth'?"),
        (HEAD + CONV + "tile.fwd = { x = 1 }\ntile.forward = { x = 2 }", "tile: 'forward' is listed twice"),
        (HEAD + CONV + CONV, "layers 1 and 2 are both called 'c'"),
        (HEAD + 'dtype = "flaot16"\n' + CONV, "dtype: unknown dtype 'flaot16'; did you mean 'float16'?"),
        (HEAD + '[[layer]]\nop = "dense"\nunits = 3\n' + CONV, "layer 'c': input: conv needs an image"),
        (HEAD + '[[layer]]\nop = "lrn"\nsize = 3\npasses = "coefficient"', "lrn has no coefficient pass"),
        (HEAD + '[[layer]]\nop = "lrn"\nsize = 3\nalpha = nan', "layer 1: alpha: expected a finite"),
        (HEAD.replace("height", "hieght") + CONV, "input: unknown key 'hieght'; did you mean 'height'?"),
        (HEAD.replace("batch = 4", "") + CONV, "batch: set it"),
        (HEAD + CONV.replace("[[layer]]", "[layer]"), "double brackets"),
        (HEAD, "no layers"),
        (HEAD + "name = ", "not valid TOML"),
    ],
)
def test_bad_input_names_the_file_the_layer_and_the_field(load, text, words):
    with pytest.raises(InputError, match=r"net\.toml: ") as caught:
        load(text)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("selection", "words"),
    [
        (Selection(layers=["fc*", "covn1"]), "did you mean 'conv1'"),
        (Selection(layers=["conv1"], passes=["dgrad"]), "none of the selected layers runs a gradient pass"),
        (Selection(batches=[0]), "--batch"),
    ],
)
def test_a_selection_that_matches_nothing_is_an_error(selection, words):
    with pytest.raises(InputError, match=words):
        expand(load_suite("alexnet"), selection)


VALUES = [
    "0",
    "-1",
    "2",
    "3.5",
    "nan",
    "true",
    '"x"',
    '""',
    "[]",
    "[1]",
    "[[1, 2], 3]",
    "{}",
    "{ x = 1 }",
    "1e99",
    "9" * 30,
    "1979-05-27",
]


@settings(max_examples=400)
@given(data=st.data())
def test_any_edit_gives_a_suite_or_a_clean_error(tmp_path_factory, data):
    lines = data.draw(st.sampled_from(sorted(bundled_suites().values()))).read_text().splitlines()
    for index in data.draw(st.lists(st.integers(0, len(lines) - 1), min_size=1, max_size=2)):
        key = data.draw(
            st.sampled_from([lines[index].partition("=")[0], "search", "input", "tile", "op", "name", "passes"])
        )
        lines[index] = f"{key} = {data.draw(st.sampled_from(VALUES))}"
    path = tmp_path_factory.getbasetemp() / "edited.toml"
    path.write_text("\n".join(lines))
    try:
        assert all((entry.case.bytes > 0 or entry.case.op.name == "empty_launch") for entry in expand(load_suite(path)))
    except InputError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize(("batches", "selection"), [("[2, 1]", Selection()), ("2", Selection(batches=[1]))])
def test_every_batch_has_to_suit_the_layer(load, batches, selection):
    with pytest.raises(InputError, match="no variance"):
        expand(load(f'batch = {batches}\ninput = {{ features = 8 }}\n[[layer]]\nop = "batch_norm"\n'), selection)
