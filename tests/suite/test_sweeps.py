from pathlib import Path

import pytest

from gpubench import load_suite
from gpubench.analysis.sides import read_timed
from gpubench.errors import InputError
from gpubench.report.comparing import Question, page_of_table
from gpubench.report.run import run_page
from gpubench.results.format import case_facts
from gpubench.suite import Selection, expand
from gpubench.suite.reader import parse_suite
from tests.runs import case, made_up, save

CHAIN = """batch = { sweep = [2, 4] }
input = { steps = { sweep = [8, 16] }, features = 6 }
[[layer]]
op = "dense"
units = { sweep = [10, 20] }
[[layer]]
op = "dense"
units = 5
[[layer]]
op = "dense"
units = 3
"""


def timed(suite, speed=1, backends=("cupy", "numba"), **selection):
    """As if every FLOP took a microsecond on cupy, and two on numba."""
    return [
        case(0, entry.case.flops / 1e3 * slower / speed, backend=backend, **entry.place, **case_facts(entry.case))
        for entry in expand(load_suite(suite), Selection(**selection))
        for slower, backend in enumerate(backends, 1)
    ]


def test_a_swept_size_reaches_the_layers_that_depend_on_it_and_no_others():
    first, second, third = parse_suite(CHAIN, Path("s.toml")).layers
    assert first.batches == (2, 4) and first.sweep == {"input.steps": 8, "dense1.units": 10}
    assert [(one.op.input.steps, one.op.input.features) for one in second.variants] == [(8, 20), (16, 10), (16, 20)]
    assert [one.name(third.name) for one in third.variants] == ["dense3@steps=16"]


def test_an_inline_layer_is_the_suite_that_it_spells():
    inline = load_suite("conv channels=3 height=9 width=7 filters=4, 8 kernel=3x1 relu=true dtype=fp16,tf32")
    text = """batch = 1\ndtype = ["fp16", "tf32"]\n[[layer]]\nname = "conv"\nop = "conv"\nkernel = [3, 1]\nrelu = true
    filters = { sweep = [4, 8] }\ninput = { channels = 3, height = 9, width = 7 }"""
    assert expand(inline) == expand(parse_suite(text, Path("s.toml"))) and len(expand(inline)) == 12


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("matmul m=1,024 n=8 k=8", "thousands"),
        ("matmul m=1,1 n=8 k=8", "'1' is listed twice"),
        ("matmul m=1,0 n=8 k=8", "at m=0: m: must be at least 1"),
        ("matmul m=1,a n=8 k=8", "m: sweep: expected whole numbers, got 'a'"),
        ("matmul m=1 n=8", "k: this key is required"),
        ("matmul m=1 n=8 k=8 m=2", "m is set twice"),
        ("matmull m=1 n=8 k=8", "'matmul'"),
        ("dense units=8", "needs its input"),
        ("matmul", "needs its sizes"),
    ],
)
def test_a_mistake_in_an_inline_layer_is_named(source, cause):
    with pytest.raises(InputError, match=cause):
        load_suite(source)


@pytest.mark.parametrize(
    ("suite", "selection", "sizes"),
    [("matmul m=10,1,5 n=5 k=10", {}, [1, 5, 10]), ("alexnet", {"batches": [1, 2, 4, 8, 16]}, [1, 2, 4, 8, 16])],
)
def test_a_sweep_is_one_table_and_one_curve_with_a_line_for_each_backend(suite, selection, sizes):
    page = run_page(made_up(0, timed(suite, **selection)))
    table = next(block for block in page.blocks if hasattr(block, "rows"))
    assert [row[0].value for row in table.rows] == sizes
    assert [row[2].value / row[1].value for row in table.rows] == pytest.approx([2] * len(sizes))
    curve, _roofline = page.charts()
    assert [(line["name"], line["x"]) for line in curve.traces] == [("cupy", sizes), ("numba", sizes)]


@pytest.mark.parametrize(
    ("text", "joined"),
    [
        *((f"{size:,}", str(size)) for size in (14336, 11008, 8192, 1536, 16384, 32768, 50257, 151936, 4194304)),
        ("4096,14,336", "4096,14336"),
        ("2048,4,096", "2048,4096"),
    ],
)
@pytest.mark.parametrize("layer", ["matmul m=8 k=8 n=", "dense features=8 units=8 batch="])
def test_commas_that_may_mark_thousands_are_refused_with_both_spellings(layer, text, joined):
    with pytest.raises(InputError, match="ambiguous") as refusal:
        load_suite(layer + text)
    assert f"={joined} if" in str(refusal.value) and f"={{{text}}} for" in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "1,8,64",
        "128,256",
        "64,128,256",
        "1,128",
        "96,192",
        "384,512,768",
        "100,500",
        "1,10,100",
        "{14,336}",
        "{ 9, 336 }",
    ],
)
def test_a_series_or_a_list_in_braces_is_a_sweep(text):
    entries = expand(load_suite(f"matmul m=8 n={text} k=8"), Selection())
    assert [entry.case.op.n for entry in entries] == [int(size) for size in text.strip("{}").split(",")]


def test_a_point_that_may_mark_thousands_is_refused_only_in_a_whole_number(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text('[[layer]]\nop = "matmul"\nm = 8\nn = 32.000\nk = 8')
    with pytest.raises(InputError, match=r"n: expected a whole number, got '32\.000'"):
        load_suite(path)
    path.write_text(
        'batch = 1\ninput = { channels = 8, height = 2, width = 2 }\n[[layer]]\nop = "lrn"\nsize = 3\nbeta = 1.000'
    )
    assert load_suite(path).layers[0].op.beta == 1


def test_a_comparison_of_sweeps_has_a_column_for_each_device(cli):
    for name, speed in (("A", 1), ("B", 4)):
        save(Path(f"{name}.json"), 0, timed("matmul m=10,20 n=5 k=10", speed), f"Card {name}")
    shown = cli("compare", "A.json", "B.json").stdout
    assert "Card B is 4.00x as fast as Card A" in shown.splitlines()[1]
    assert shown.split("matmul by m")[1].splitlines()[4].split()[:3] == ["20", "2.00", "0.500"]


def test_a_summary_of_many_devices_has_a_line_for_each_at_its_fastest_backend(workdir):
    paths = [save(Path(f"{n}.json"), 0, timed("matmul m=10,20 n=5 k=10", n), f"Card {n}") for n in range(1, 9)]
    curve = next(
        chart for chart in page_of_table(read_timed(paths, print), Question()).charts() if "by m" in chart.title
    )
    assert [(line["name"], line["y"]) for line in curve.traces] == [(f"Card {n}", [1 / n, 2 / n]) for n in range(1, 9)]
