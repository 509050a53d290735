import tracemalloc
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.importers import read_source
from gpubench.importers.saving import write_suite

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


def imported(path, batch=None, **sizes):
    found = read_source(Path(path), batch, sizes)
    write_suite(found, Path(path), Path("out.toml"), force=False)
    return load_suite("out.toml").layers, found


def model(nodes, shape, weights, opset=13):
    tensor = onnx.helper.make_tensor_value_info
    initializers = [onnx.numpy_helper.from_array(np.zeros(size, np.float32), name) for name, size in weights.items()]
    graph = onnx.helper.make_graph(
        nodes, "g", [tensor("x", 1, shape)], [tensor(nodes[-1].output[0], 1, None)], initializers
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)]), "m.onnx")
    return "m.onnx"


def export(torch, module, x, **settings):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), "m.onnx", input_names=["x"], dynamo=False, **settings)
    return "m.onnx"


def counted_flops(torch, module, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        module(x)
    return counter.get_total_flops()


def product_flops(layers):
    return sum(layer.repeat * layer.op.flops("forward") for layer in layers if layer.op.is_product)


@pytest.mark.parametrize("opset", [9, 13, 20])
@pytest.mark.parametrize("settings", [{}, {"export_params": False}, {"dynamic_axes": {"x": {0: "n"}}}], ids=str)
def test_a_branching_network_that_pytorch_exports_keeps_its_flops(workdir, opset, settings):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.pool = nn.Conv2d(3, 8, (5, 3), 2, (2, 1)), nn.MaxPool2d(3, 2, 1)
            self.same = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2, bias=False) for _ in range(3))
            self.side, self.fc = nn.Conv2d(8, 4, 1), nn.Linear(12, 10)

        def forward(self, x):
            x = self.pool(self.stem(x).relu())
            for conv in self.same:
                x = (x + conv(x)).relu()
            x = nn.functional.adaptive_avg_pool2d(torch.cat([x, self.side(x)], 1), 1)
            return self.fc(x.view(x.size(0), -1))

    layers, found = imported(export(torch, Net(), torch.zeros(2, 3, 33, 20), opset_version=opset, **settings), batch=6)
    joins = {layer.op.name: layer.repeat for layer in layers if layer.op.name in ("add", "activation")}
    layers = [layer for layer in layers if layer.op.name not in joins]
    assert [(layer.name, layer.op.name, layer.repeat) for layer in layers[:3]] == [
        ("stem", "conv", 1),
        ("pool", "max_pool", 1),
        ("same.0", "conv", 3),
    ]
    assert (layers[0].op.relu, layers[2].op.relu, layers[2].op.bias, layers[4].op.kernel) == (
        True,
        False,
        False,
        (9, 5),
    )
    assert product_flops(layers) == counted_flops(torch, Net(), torch.zeros(6, 3, 33, 20))
    assert (
        joins == {"add": 3, "activation": 3}
        and found.left_out["Concat"] == 1
        and "Concat x1" in Path("out.toml").read_text()
    )


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_stacked_recurrent_layers_with_a_symbolic_batch(workdir, kind, opset):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = getattr(torch.nn, kind)(5, 7, 3, bidirectional=True), torch.nn.Linear(14, 3)

        def forward(self, x):
            return self.out(self.rnn(x)[0]).relu()

    path = export(torch, Net(), torch.zeros(9, 1, 5), opset_version=opset, dynamic_axes={"x": {1: "batch"}})
    first, rest, out = imported(path, batch=4)[0]
    assert (first.op.name, first.op.direction, first.op.batch, first.op.input.shape) == (
        kind.lower(),
        "both",
        4,
        (9, 5),
    )
    assert (rest.repeat, rest.op.input.shape) == (2, (9, 14))
    assert (out.op.name, out.op.batch, out.op.output_shape, out.op.bias, out.op.relu) == (
        "dense",
        4,
        (9, 3),
        True,
        True,
    )


def test_a_transformer_layer_becomes_dense_layers_and_attention(workdir):
    torch = pytest.importorskip("torch")
    block, x = torch.nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True), torch.zeros(2, 5, 16)
    layers, found = imported(export(torch, torch.nn.Sequential(block), x, opset_version=17))
    assert product_flops(layers) == 2 * 10 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 5 * 16)
    assert [layer.op.heads for layer in layers if layer.op.name == "attention"] == [
        4
    ] and "Softmax" not in found.left_out


@pytest.mark.parametrize("opset", [1, 6, 11, 22])
@pytest.mark.parametrize(
    ("settings", "padding"),
    [
        ({"auto_pad": "SAME_UPPER"}, ((0, 1), (1, 1))),
        ({"auto_pad": "SAME_LOWER"}, ((1, 0), (1, 1))),
        ({"auto_pad": "VALID"}, ((0, 0), (0, 0))),
        ({"pads": [1, 0, 2, 0]}, ((1, 2), (0, 0))),
    ],
)
def test_padding_and_lrn_in_old_and_new_opsets(workdir, opset, settings, padding):
    nodes = [
        node("Conv", ["x", "w"], ["a"], strides=[2, 2], **settings),
        node("Relu", ["a"], ["b"]),
        node("LRN", ["b"], ["c"], size=3, alpha=2e-4, bias=2.0),
        node("GlobalMaxPool", ["c"], ["y"]),
    ]
    conv, lrn, pool = (layer.op for layer in imported(model(nodes, [1, 2, 8, 9], {"w": (4, 2, 3, 3)}, opset))[0])
    assert (conv.padding, conv.relu, lrn.alpha, lrn.k, pool.output_shape) == (padding, True, 2e-4, 2, (4, 1, 1))
    assert lrn.input == conv.output


def test_weights_are_never_loaded_whether_inline_external_or_computed(workdir):
    nodes = [
        node("MatMul", ["u", "v"], ["w"]),
        node("MatMul", ["x", "w"], ["a"]),
        node("Gemm", ["a", "big"], ["y"], transB=1),
    ]
    path = model(nodes, ["N", 6], {"u": (6, 2), "v": (2, 4000), "big": (5000, 4000)})
    tracemalloc.start()
    layers, found = imported(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [layer.op.units for layer in layers] == [4000, 5000] and peak < 20e6
    assert found.left_out == {"MatMul (of constants)": 1} and "--batch" in found.notes[0]
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="gone.bin", size_threshold=0)
    Path("gone.bin").unlink()
    assert imported(path)[0] == layers


def test_other_symbolic_dimensions_are_asked_for(workdir):
    path = model([node("Conv", ["x", "w"], ["y"])], ["batch", 2, "time"], {"w": (4, 2, 3)})
    with pytest.raises(InputError, match="--dim time=N"):
        imported(path, 2)
    assert imported(path, 2, time=50)[0][0].op.output_shape == (4, 1, 48)


def test_a_fixed_batch_scales_rows_that_were_flattened_from_it(workdir):
    nodes = [node("Flatten", ["x"], ["rows"], axis=2), node("Gemm", ["rows", "w"], ["y"])]
    assert imported(model(nodes, [2, 5, 3], {"w": (3, 4)}), batch=8)[0][0].op.rows == 40


def test_a_model_with_nothing_to_run_says_what_it_has(workdir):
    with pytest.raises(InputError, match=r"no layer.*Conv \(3D\) x1"):
        imported(model([node("Conv", ["x", "w"], ["y"])], [1, 1, 4, 4, 4], {"w": (1, 1, 2, 2, 2)}))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4), st.integers(0, 1500))
def test_any_damage_gives_a_suite_or_a_clean_error(workdir, changes, length):
    nodes = [node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1]), node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2])]
    nodes += [node("Flatten", ["b"], ["c"]), node("Gemm", ["c", "v"], ["y"])]
    content = bytearray(Path(model(nodes, ["N", 1, 2, 2], {"w": (2, 1, 2, 2), "v": (8, 1)})).read_bytes())
    for at, byte in changes:
        content[at % len(content)] = byte
    Path("m.onnx").write_bytes(content[: 1500 - length])
    with suppress(InputError):
        assert imported("m.onnx")[0]


def test_a_cache_may_be_empty_and_a_node_of_another_domain_is_unknown_work(cli):
    text = """<ir_version: 8, opset_import: ["" : 17, "mine" : 1]>
        g (float[1,3,4] x, float[1,past_len,4] past) => (float[1,3,n] y, float[1,3,n] z) {
        keys = Concat<axis = 1>(past, x)  turned = Transpose<perm = [0, 2, 1]>(keys)  y = MatMul(x, turned)
        z = mine.Fused(y) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    assert "unknown size (Fused" in cli("import", "m.onnx", "--dim", "past_len=0").stderr
    assert [(layer.op.m, layer.op.n) for layer in load_suite("m.toml").layers] == [(3, 3)]
