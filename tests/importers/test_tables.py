import json
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.saving import write_results, write_suite
from gpubench.ops import Conv, Matmul
from gpubench.results import read_run
from tests.conftest import DATA
from tests.shapes import image

GEMM = "set,m,n,k,a_t,b_t,sparsity\ntrain,64,16,32,0,1,0\ntrain,1760,8,20,0,0,0.95\n"
CONV = "w,h,c,n,k,filter_w,filter_h,pad_w,pad_h,stride_w,stride_h"


def layers(text, name="in.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    write_suite(read_source(Path(name)), Path(name), Path("out.toml"), force=False)
    return load_suite("out.toml").layers


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (GEMM, "utf-8-sig"),
        ("Größen für die Prüfung,,\n" + GEMM, "cp1252"),
        (GEMM, "utf-16-be"),
        (GEMM, "utf-32"),
        (GEMM.replace("\n", "\r\n"), "utf-16"),
        (GEMM.replace(",", "\t").replace("\n", "\r"), "utf-16-le"),
        ("sep=;\n" + GEMM.replace(",", ";").replace(".", ","), "utf-8"),
        (GEMM.replace("0.95", '"0,95"').replace("64", "64.0"), "utf-8"),
        ("Größen, 2024,,\n,,\n" + GEMM.replace("\n", ",\n\n,,,\n"), "utf-8"),
        ("K , Sparsity,B T,A_T,N,M,Set\n32,0,T,N,16,64,train\n20,95%,false,0,8,1760,train", "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(workdir, text, encoding):
    read = layers(text, "größen 表.csv", encoding)
    assert read == layers(GEMM)
    assert [layer.op for layer in read] == [
        Matmul(m=64, n=16, k=32, transpose_b=True),
        Matmul(m=1760, n=8, k=20, density_a=0.05),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GEMM.replace("1760", "1.760"), "line 3: m: 1.760 could be a fraction or thousands"),
        (GEMM.replace("0.95", "0,95"), "line 3: it has 8 cells.*decimal comma"),
        (GEMM.replace(",0,0.95", ""), "line 3: b_t: the cell is blank"),
        (GEMM.replace("64", "6.5"), "line 2: m: expected a whole number"),
        (GEMM.replace("0.95", "95"), "sparsity: expected a share"),
        (GEMM.replace(",k,", ",depth,"), "has no column k"),
        (GEMM.replace("set", "M"), "M and m say the same"),
        ("hidden,batch,timesteps,cell\n8,2,3,lsmt", "line 2: cell: .*did you mean 'lstm'"),
        (f"{CONV}\n4,4,1,1,1,9,9,0,0,1,1", "line 2: kernel"),
        ('device,m,n,k,time_ms\nA,1,1,1,"1,234"', "could be a fraction or thousands"),
        (GEMM + "Total,1824,24,52,0,1,0.95", "line 4: 'Total' looks like a row of totals"),
        ("m,n,k\n", "no layer"),
        ("", "the file is empty"),
        ("hello", "not an ONNX model"),
    ],
)
def test_what_is_unclear_in_a_table_is_named(workdir, text, message):
    with pytest.raises(InputError, match=message):
        layers(text)


def test_columns_are_width_first_and_equal_rows_merge(workdir):
    (layer,) = layers(f"{CONV},note\n" + "700,161,1,4,32,20,5,1,0,2,3,a\n" * 3)
    assert layer.repeat == 3 and "Columns not used: note" in Path("out.toml").read_text()
    assert layer.op == Conv(
        input=image(1, 161, 700), batch=4, filters=32, kernel=(5, 20), stride=(3, 2), padding=(0, 1), bias=False
    )


def test_benchdnn_descriptors_follow_its_rules(workdir):
    text = '# a list\n--dir=FWD_B\ng2mb5ic4ih13oc6oh13kh3n"net:same*4" # note\n'
    text += "ic3ih224oc8oh112kh3sh2ph0\nmb1_ic2iw9_oc2_kw3dw1 ic1id4oc1kd1"
    same, uneven, line = layers(text, "shapes")
    assert (same.name, same.repeat, same.op.groups, same.op.padding, same.op.output_shape) == (
        "same",
        4,
        2,
        ((1, 1), (1, 1)),
        (6, 13, 13),
    )
    assert (uneven.op.batch, uneven.op.padding, uneven.op.output_shape) == (2, ((0, 1), (0, 1)), (8, 112, 112))
    assert (line.op.dilation, line.op.output_shape) == ((1, 2), (2, 1, 5))
    assert same.op.bias and same.passes == ("forward",) and "3D convolution x1" in Path("out.toml").read_text()
    with pytest.raises(InputError, match="line 2: oh2 does not follow"):
        layers("\nic1ih9oc1oh2kh1ph0", "shapes")


def test_a_benchdnn_product_loses_no_option_silently(workdir):
    (layer,) = layers('--attr-post-ops=relu 8x4:4x2n"proj"*3', "shapes")
    assert (layer.name, layer.repeat) == ("proj", 3) and "post-op relu x1" in Path("out.toml").read_text()
    with pytest.raises(InputError, match="the layout ba"):
        layers("--wtag=ba 8x4:4x2", "shapes")


def test_a_long_note_is_kept_whole(workdir):
    layers("m,n,k," + ",".join(f"remark{number}" for number in range(40)) + "\n1,2,3")
    assert "remark39" in Path("out.toml").read_text()


def test_one_devices_times_for_a_shape_in_two_dtypes_have_the_names_of_its_suite(workdir):
    Path("t.csv").write_text("device,precision,m,n,k,time_ms\nA 1,fp32,1,2,3,0.5\nA\xa01,fp16,1,2,3,0.25", "utf-8")
    (path,) = write_results(read_source(Path("t.csv")), Path("t.csv"), Path("a.json"), None, force=False)
    assert [(case.layer, case.dtype) for case in read_run(path).cases] == [
        ("matmul-1", "float32"),
        ("matmul-2", "float16"),
    ]


def test_an_import_replaces_only_what_an_import_left(cli):
    Path("in.csv").write_text(GEMM)
    for _ in range(2):
        assert "2 layers" in cli("import", "in.csv", "--out", "mine.toml").stdout
    Path("mine.toml").write_text(edited := Path("mine.toml").read_text().replace("64", "65"))
    assert "--force" in cli("import", "in.csv", "--out", "mine.toml", code=2).stderr
    assert Path("mine.toml").read_text() == edited


def test_published_times_stand_beside_a_run_of_the_same_shapes(cli):
    rows = ["Old;fp32;9;8;2;2;4;3;3;1;1;1;1;0,5;;2", "New;fp32;9;8;2;2;4;3;3;1;1;1;1;0,25;1,125;1"]
    Path("t.csv").write_text(
        "\n".join([f"device,precision,{CONV},fwd_ms,bwd_data_ms,bwd_filter_ms".replace(",", ";"), *rows])
    )
    cli("import", "t.csv", "--out", "theirs")
    cli("import", "t.csv", "--out", "t.toml")
    cli("run", "t.toml", "--device", "cpu", "--no-tune", "--samples", 3, "--out", "mine.json")
    found = json.loads(cli("compare", "theirs/t/old.json", "theirs/t/new.json", "mine.json", "--format", "json").stdout)
    assert [row["speedup"] for row in found if row["other"] == "New"] == [2, 2, None]
    assert sum(row["speedup"] is not None for row in found if row["other"] != "New") == 2
    assert "imported from t.csv" in cli("compare", "theirs/t/new.json", "mine.json").stdout
    assert "(imported)" in cli("report", "theirs/t/new.json").stdout


@pytest.mark.skipif(not (DATA / "deepbench").is_dir(), reason="needs DeepBench's tables at GPUBENCH_TEST_DATA")
def test_deepbench_matches_its_own_answers_and_benchdnns_copy():
    answers = pd.read_csv(DATA / "deepbench" / "known_answers_conv.csv")
    ops = [draft.op for draft in read_source(DATA / "deepbench" / "known_answers_conv.csv").layers]
    assert [[op.output.width, op.output.height, op.flops("forward")] for op in ops] == answers[
        ["out_w", "out_h", "fwd_flops"]
    ].to_numpy().tolist()
    assert {draft.op for draft in read_source(DATA / "benchdnn" / "shapes_deepbench_training").layers} == set(ops)
    for path in (DATA / "deepbench").glob("problems_*.csv"):
        assert len(read_source(path).layers) == len(pd.read_csv(path))


PIECES = st.sampled_from(
    [*',;\t\n"0.-% #*', "1", "99999999999", "1e99", "\0", "é", "m", "ic3", "ih0", "kh", "sh0", "oh1", "n", "T", ""]
)


@settings(max_examples=400)
@given(
    st.sampled_from(
        [
            GEMM,
            f"device,{CONV},fwd_ms\nA,8,8,1,1,1,3,3,0,0,1,1,0.5",
            "hidden,batch,timesteps,cell\n8,2,3,gru",
            'g1mb2ic3ih8oc4oh8kh3ph1n"a*2"',
        ]
    ),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 3), PIECES), max_size=4),
)
def test_any_text_gives_a_suite_or_a_clean_error(workdir, text, edits):
    for at, length, piece in edits:
        text = text[: at % (len(text) + 1)] + piece + text[at % (len(text) + 1) + length :]
    with suppress(InputError):
        assert layers(text, "in.txt")
