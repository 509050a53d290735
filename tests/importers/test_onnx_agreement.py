"""An imported layer's input agrees with its producer and its weights."""

from pathlib import Path

import numpy as np
import pytest

from gpubench.errors import InputError
from gpubench.importers import read_source

onnx = pytest.importorskip("onnx")


def layers(inputs, body, batch=None, element="float", opset=17, **constants):
    """A constant is a shape of weights, or a list of whole numbers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g ({inputs}) => ({element} y) {{{body}}}'
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    for name, given in constants.items():
        kind = np.float32 if element == "float" else element
        values = np.array(given, np.int64) if isinstance(given, list) else np.zeros(given, kind)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "m.onnx")
    return read_source(Path("m.onnx"), batch).layers


def test_a_ceil_mode_pool_has_no_window_that_starts_in_the_padding(workdir):
    pool = "p = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"
    first, second = layers("float[1,2,5,9] x", f"{pool} y = Conv(p, w)", w=(3, 2, 1, 1))
    assert first.op.output_shape == second.op.input.shape == (2, 3, 5)


@pytest.mark.parametrize("shape", [[1, 4, 3, 3], [1, -1, 3, 3]])
def test_a_batch_that_is_frozen_into_a_reshape_is_refused(workdir, shape):
    with pytest.raises(InputError, match="Reshape"):
        layers("float[n,36] x", "r = Reshape(x, s) y = Conv(r, w)", 5, s=shape, w=(2, 4, 1, 1))


@pytest.mark.parametrize("second", ["b", "text"])
def test_a_second_input_is_data_where_the_model_has_its_weights(workdir, second):
    body = f"p = MatMul(a, u) q = MatMul({second}, v) t = Transpose(q) y = MatMul(p, t)"
    product = layers(f"float[n,5] a, float[n,7] {second}", body, 6, u=(5, 3), v=(7, 3))[-1].op
    assert (product.name, product.m, product.n, product.k) == ("matmul", 6, 6, 3)
    with pytest.raises(InputError, match="symbolic batch"):
        layers(f"float[1,5] a, float[1,7] {second}", body, 6, u=(5, 3), v=(7, 3))


def test_a_gemm_on_more_than_two_axes_takes_its_features_from_its_weights(workdir):
    (rows,), (flat,) = (layers("float[2,5,3] x", "y = Gemm(x, w)", w=(features, 4)) for features in (3, 15))
    assert [(one.op.rows, one.op.input.features) for one in (rows, flat)] == [(10, 3), (2, 15)]


def test_a_models_dtype_is_kept(workdir):
    assert layers("float16[2,3] x", "y = MatMul(x, w)", element="float16", w=(3, 4))[0].dtype == "float16"


def test_an_empty_cache_is_a_size(workdir):
    body = "k = Concat<axis=1>(past, x) t = Transpose<perm=[0,2,1]>(k) y = MatMul(x, t)"
    assert layers("float[1,3,8] x, float[1,0,8] past", body)[0].op.flops("forward") == 2 * 3 * 3 * 8


def test_the_fused_nodes_of_opset_23_are_layers(workdir):
    inputs = "float[2,5,32] x, float[2,9,16] k, float[2,9,16] v, float[2,5,4] c, float[2,5,4] s"
    body = """n = RMSNormalization(x, w)  q = RotaryEmbedding<num_heads=4>(n, c, s)
        y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v)"""
    norm, rotary, attention = (layer.op for layer in layers(inputs, body, opset=23, w=(32,)))
    assert (norm.name, norm.input.shape, rotary.heads, rotary.input.shape) == ("rms_norm", (5, 32), 4, (5, 32))
    assert (attention.batch, attention.heads, attention.kv_heads, attention.keys) == (2, 4, 2, 9)


def test_an_attention_node_keeps_its_soft_cap_and_the_size_of_its_values(workdir):
    (layer,) = layers("float[1,2,3,4] x, float[1,2,3,6] v", "y = Attention<softcap=30.0>(x, x, v)", opset=23)
    assert (layer.op.softcap, layer.op.value_size) == (30, 6)


@pytest.mark.parametrize(("opset", "ops"), [(11, ["conv"]), (13, ["conv", "softmax"])])
def test_an_old_softmax_is_not_over_the_last_axis(workdir, opset, ops):
    read = layers("float[1,2,3,3] x", "c = Conv(x, w) y = Softmax(c)", opset=opset, w=(5, 2, 1, 1))
    assert [layer.op.name for layer in read] == ops


def test_products_that_are_left_out_have_their_true_size(workdir):
    body = (
        """c = ConvTranspose<strides=[2,2,2]>(x, w)  d = Cast<to=11>(a)  g = Gemm<transA=1>(d, d)  y = MatMul(a, v)"""
    )
    layers("float[1,2,3,3,3] x, float[7,3] a", body, w=(2, 5, 2, 2, 2), v=(3, 4))
    flops = {one.what: one.flops for one in read_source(Path("m.onnx")).omissions.values() if one.products}
    assert flops == {"ConvTranspose (3D)": 2 * 27 * 2 * 5 * 8, "Gemm (double)": 2 * 3 * 3 * 7}


def test_another_dtype_changes_the_size_of_what_is_left_out_too(workdir):
    layers("float[2,3] x", "c = Concat<axis=1>(x, x) y = MatMul(c, w)", w=(6, 4))
    (wide,), (narrow,) = (read_source(Path("m.onnx"), dtype=name).omissions.values() for name in (None, "float16"))
    assert (wide.bytes, narrow.bytes) == (24 * 4, 24 * 2)


@pytest.mark.parametrize(
    ("cell", "gates", "is_noted"),
    [
        ('RNN<activations=["Tanh"]>', 1, False),
        ('RNN<activations=["Relu"]>', 1, True),
        ("GRU<linear_before_reset=1>", 3, False),
        ("GRU", 3, True),
    ],
)
def test_a_recurrent_cell_that_is_not_pytorchs_is_noted(workdir, cell, gates, is_noted):
    layers("float[5,2,3] x", f"y = {cell}(x, w, r)", w=(1, 4 * gates, 3), r=(1, 4 * gates, 4))
    assert ("of its own" in " ".join(read_source(Path("m.onnx")).notes)) == is_noted
