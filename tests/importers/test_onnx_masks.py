"""An ONNX model's masks are worked out from its constants."""

from pathlib import Path

import numpy as np
import pytest

from gpubench.importers import read_source

onnx = pytest.importorskip("onnx")

STEPS = 48  # at which a mask is too large to be loaded with the graph
BACK = np.arange(STEPS)[:, None] - np.arange(STEPS)
POSITIONS = """zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
    axes = Constant<value = int64[1] {1}>()  sizes = Shape(s)  steps = Gather(sizes, one)
    column = Range(zero, steps, one)  row = Unsqueeze(column, axes)  low = Constant<value = float {-1e9}>()"""


def read(inputs, body, opset=17, save=None, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g ({inputs}) => (y) {{{body}}}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in constants.items())
    onnx.save(model, "m.onnx", **save or {})
    return reread()


def reread():
    """The attention's pattern, and the words that tell which doubts were noted."""
    found = read_source(Path("m.onnx"))
    (op,) = (draft.op for draft in found.layers if draft.op.name == "attention")
    doubts = [word for word in ("not known", "more work") if word in " ".join(found.notes)]
    return op.causal, op.window, op.key_count, *doubts


def spelt_out(masking, steps=STEPS, inputs="", **options):
    body = f"t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  {masking}  p = Softmax(masked)  y = MatMul(p, x)"
    return read(f"float[2,{steps},4] x{inputs}", body, **options)


def added(seen):
    return np.where(seen, 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("seen", "pattern"),
    [
        (BACK >= 0, (True, None, STEPS)),
        ((BACK >= 0) & (BACK < 8), (True, 8, STEPS)),
        (abs(BACK) < 8, (False, 8, STEPS)),
        (np.arange(STEPS) < 40, (False, None, 40)),
        (BACK <= 0, (False, None, STEPS, "more work")),
        (np.stack([BACK >= 0, BACK == 0]), (True, None, STEPS, "more work")),
    ],
)
def test_a_stored_mask_is_read_however_it_is_applied(workdir, seen, pattern):
    assert spelt_out("masked = Add(s, m)", m=added(seen)) == pattern
    assert spelt_out("masked = Where(m, s, low)", m=seen, low=np.float32(-1e4)) == pattern
    assert read(f"float[1,2,{STEPS},4] x", "y = Attention(x, x, x, m)", 23, m=seen) == pattern


def test_a_mask_in_a_file_of_its_own_is_read_if_that_is_there(workdir):
    save = {"save_as_external_data": True, "location": "m.bin"}
    assert spelt_out("masked = Add(s, m)", save=save, m=added(abs(BACK) < 8)) == (False, 8, STEPS)
    Path("m.bin").unlink()
    assert reread() == (False, None, STEPS, "not known")


@pytest.mark.parametrize("steps", [STEPS, 2100])  # which is read in two slabs
def test_a_mask_that_the_graph_computes_is_worked_out(workdir, steps):
    near = f"{POSITIONS}  back = Sub(row, column)  far = Abs(back)  m = Less(far, reach)  masked = Where(m, s, low)"
    assert spelt_out(near, steps, reach=np.int64(5)) == (False, 5, steps)
    band = """sizes = Shape(s)  ones = ConstantOfShape<value = float[1] {-1e9}>(sizes)
        later = Trilu(ones, above)  earlier = Trilu<upper = 0>(ones, below)
        m = Add(later, earlier)  masked = Add(s, m)"""
    assert spelt_out(band, steps, above=np.int64(1), below=np.int64(-6)) == (True, 6, steps)


def test_a_mask_among_the_inputs_is_noted_and_spoils_no_other(workdir):
    padding = ", int64[2,1,48] kept"
    alone = f"{POSITIONS}  m = Cast<to = 9>(kept)  masked = Where(m, s, low)"
    assert spelt_out(alone, inputs=padding) == (False, None, STEPS, "not known")
    joined = f"{POSITIONS}  c = Greater(column, row)  e = Equal(kept, zero)  m = Or(c, e)  masked = Where(m, low, s)"
    assert spelt_out(joined, inputs=padding) == (True, None, STEPS, "not known")
    counted = f"{POSITIONS}  m = Less(column, lengths)  masked = Where(m, s, low)"
    assert spelt_out(counted, inputs=", int64[2,1,1] lengths") == (False, None, STEPS, "not known")


def test_an_attention_node_lines_its_first_query_up_with_the_end_of_its_past(workdir):
    inputs = "float[1,2,3,4] x, float[1,2,9,4] c"
    assert read(inputs, "y = Attention<is_causal = 1>(x, c, c)", 23) == (True, None, 3)
    assert read(inputs, 'y, k, v = Attention<is_causal = 1>(x, x, x, "", c, c)', 23) == (True, None, 12)
    windowed = 'y, k, v = Attention<is_causal = 1, left_window_size = 4>(x, x, x, "", c, c)'
    assert read(inputs, windowed, 25) == (True, 5, 12)
