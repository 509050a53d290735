"""What changes the work is used or refused, and never passed over."""

import sys
from pathlib import Path

import pytest

from gpubench.errors import InputError, MachineError
from gpubench.importers import read_source


def read(text, name="list", batch=None, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return read_source(Path(name), batch).layers


def flops(layers):
    return [layer.repeat * layer.op.flops("forward") for layer in layers]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--mb=8\nmb2ic2ih5oc3kh3", [2 * 8 * 9 * 3 * 18]),
        ("--mb=1,4 ic2ih5oc3kh3 --reset ic2ih5oc3kh3", [972, 4 * 972, 2 * 972]),
        ("--attr-post-ops=sum, \\\n  tanh \\\n ic2ih5oc3kh3", [2 * 972]),
        ("kw3oc3_iw5mb1ic2", [2 * 3 * 3 * 6]),
        ('--ip mb3ic4ih2oc5n"fc*2"', [2 * 2 * 3 * 16 * 5]),
        ("--matmul 6x3x4:1x4x5", [2 * 6 * 3 * 4 * 5]),
        ("--match=second ic2ih5oc3kh3nfirst mb1ic2ih5oc3kh3nsecond", [972]),
    ],
)
def test_a_benchdnn_lists_options_and_drivers_set_its_work(workdir, text, expected):
    assert flops(read(text)) == expected


def test_a_benchdnn_lists_types_and_directions_are_kept(workdir):
    first, second = read("--dt=bf16,f16:f16:f32,u8:s8:u8 --dir=BWD_WB ic2ih5oc3kh3")
    assert (first.dtype, second.dtype, first.passes, first.op.bias) == ("bfloat16", "float16", ("coefficient",), True)


def test_included_lists_are_followed_under_the_options_before_them(workdir):
    Path("inner").write_text("ic2ih5oc3kh3")
    assert flops(read("--mb=1 --batch=inner --mb=3 --batch=inner")) == [972, 3 * 972]
    for text, message in (("--batch=list", "includes itself"), ("--batch=absent", "no such file")):
        with pytest.raises(InputError, match=message):
            read(text)


@pytest.mark.parametrize(
    ("text", "name", "driver"),
    [
        ("--deconv ic2ih5oc3oh7kh3", "list", "deconv"),
        ("ic2ih5oc3oh7kh3", "deconv/shapes_2d", "deconv"),
        ("mb1ic6iw7oc3ow21kw3sw3pw0", "list", "deconv"),
        ("ic2ih4oc3oh8kh4sh2", "list", "deconv"),
        ("mb2ic4ih8kh2sh2", "list", "pool"),
        ("l1t8mb2sic16", "list", "rnn"),
        ("--softmax 8x16", "list", "softmax"),
    ],
)
def test_a_list_for_another_driver_is_refused_by_that_drivers_name(workdir, text, name, driver):
    with pytest.raises(InputError, match=f"benchdnn's {driver} driver"):
        read(text, name)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("batch_count,M,N,K\n5,2,3,4", {"count": 5}),
        ("[0]:transA,transB,m,n,k\n  T,N,2,3,4", {"transpose_a": True, "transpose_b": False}),
        ("m,n,k,A,B\n2,3,4,f16:column,f16:row", {"transpose_a": True, "transpose_b": False}),
        ("n,h,w,c,k,r,s,Filter\n2,8,9,4,6,3,1,f16:nhwc", {"output_shape": (6, 6, 9)}),
        (
            "Input Height,Input Width,Kernel Size,In Channels,Out Channels,Stride\n9,9,3,2,5,2",
            {"output_shape": (5, 4, 4)},
        ),
    ],
)
def test_other_tools_headings_are_used(workdir, text, fields):
    (layer,) = read(text, "t.csv")
    assert {name: getattr(layer.op, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,num_batches_total\n2,3,4,8", "num_batches_total.* seems to change the work"),
        ("w,h,c,n,k,kernel,pad_left\n8,8,1,1,1,3,1", "pad_left.* seems to change the work"),
        ("w,h,c,n,k,kernel,out_h,out_w\n8,8,1,1,1,3,8,8", "given as 8, but .* make it 6"),
        ("m\tn\tk\tdevice\tms\n8\t8\t8\tA\t512\n9\t9\t9\tA\t2,048", "could be a fraction or thousands"),
    ],
)
def test_a_column_that_changes_the_work_and_is_not_understood_is_refused(workdir, text, message):
    with pytest.raises(InputError, match=message):
        read(text, "t.csv")


def test_a_config_names_the_extra_that_it_needs(workdir, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpubench.importers.hugging_face.model", None)
    with pytest.raises(MachineError, match="needs the models extra"):
        read('{"model_type": "llama"}', "config.json")


def test_a_hash_starts_a_name_unless_it_comments_a_row_out(workdir):
    text = "name,m,n,k\n#1,1,1,1\n# old,2,2,2\n# a remark\nlast,3,3,3"
    assert [layer.name for layer in read(text, "t.csv")] == ["#1", "last"]
    assert read_source(Path("t.csv")).left_out == {"a row that is commented out": 1}


@pytest.mark.parametrize("name", ["Größe", "café", "naïve \N{EN DASH} 5 €", "Señal"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
def test_a_name_survives_the_encoding(workdir, name, encoding):
    assert read(f"name;m;n;k\r\n{name};2;3;4\r\n", "t.csv", encoding=encoding)[0].name == name


@pytest.mark.parametrize(
    ("name", "opening", "what"),
    [("m.safetensors", b"\x10\0\0", "safetensors"), ("t.xlsx", b"PK\3\4", "Excel"), ("weights", b"GGUF", "GGUF")],
)
def test_another_format_is_refused_by_its_name_whatever_its_size(workdir, name, opening, what):
    with Path(name).open("wb") as file:
        file.write(opening)
        file.truncate(10**8)
    with pytest.raises(InputError, match=what):
        read_source(Path(name))
