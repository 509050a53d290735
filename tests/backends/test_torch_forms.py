"""The forms that race as PyTorch's tile: attention's, and compiled formulas."""

from contextlib import contextmanager

import pytest

from gpubench.backends import kernel_for
from gpubench.backends.kernel import Declined
from gpubench.backends.tiles import TileTable
from gpubench.devices import DeviceInfo
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import Activation, Attention, BatchNorm, Case, GroupNorm, LayerNorm, Lrn, RmsNorm, Rotary, Vector
from gpubench.plugin.kernels import function_maker
from tests.conftest import some
from tests.examples import image, sequences
from tests.shapes import WORKLOADS, assert_right, cases

torch = pytest.importorskip("torch")

H100 = DeviceInfo(kind="cuda", name="H100", architecture="sm_90", memory_bytes=80 << 30)


def attention(steps, size=16, **fields):
    return Attention(input=sequences(steps, 4 * size), batch=2, heads=4, kv_heads=2, **fields)


ATTENTIONS = {
    "windowed decoding": attention(1, keys=300, causal=True, window=40),
    "a few queries on a cache": attention(3, keys=50, causal=True),
    "a long window on a cache": attention(300, keys=400, causal=True, window=40),
    "a window on both sides": attention(270, window=9),
    "causal": attention(140, causal=True),
    "fewer keys than queries": attention(9, keys=5),
}
FUSABLE = {
    "rotary": Rotary(input=sequences(16, 128), batch=2, heads=2),
    "gated": Activation(input=sequences(16, 256), batch=2, function="silu", gated=True),
    "rms_norm": RmsNorm(input=Vector(features=512), batch=9),
    "layer_norm": LayerNorm(input=sequences(7, 200), batch=5),
    "group_norm": GroupNorm(input=image(12, 12, 12), batch=3, groups=4),
    "batch_norm": BatchNorm(input=image(3, 21, 20), batch=12, relu=True),
    "lrn": Lrn(input=image(16, 9, 9), batch=4, size=5),
    "softmax_loss": WORKLOADS["softmax-1000"],
}


def possible(kernel):
    return [tile for tile in TileTable.of(kernel.space()) if not kernel.impossible(tile)]


def bind(cpu, kernel, tile):
    return Bench(cpu, kernel, Reference(kernel.case, kernel.recomputes_forward)).bind(tile)


@pytest.fixture
def compiler(monkeypatch):
    """torch.compile as a new process has it, whatever the environment says."""
    from torch._dynamo import config

    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    torch.compiler.reset()
    with config.patch(disable=False, recompile_limit=8):
        yield


@pytest.fixture
def sdpa_calls(monkeypatch):
    calls, real = [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, **keywords):
        calls.append((q.shape[1:3], k.shape[1:3], keywords.get("attn_mask")))
        return real(q, k, v, **keywords | {"attn_mask": None})

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize("dtype", ["float32", some(False, "bfloat16")])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_every_form_of_attention_is_right(cpu, name, dtype):
    for case in cases(ATTENTIONS[name], dtype):
        kernel = kernel_for("torch", case, cpu.info)
        assert kernel.default_tile({}) in possible(kernel)
        for tile in possible(kernel):
            assert_right(cpu, kernel, tile)


def test_windowed_decoding_reads_only_its_window_and_needs_no_mask(cpu, sdpa_calls):
    kernel = kernel_for("torch", Case(ATTENTIONS["windowed decoding"], "forward"), cpu.info)
    for grouping in range(3):
        bind(cpu, kernel, {"sdpa": 0, "grouping": grouping})
    assert sdpa_calls == [((4, 1), (2, 40), None), ((4, 1), (4, 40), None), ((2, 2), (2, 40), None)]


def test_a_gpu_s_causal_mask_on_a_cache_is_lower_right_and_is_right(cpu):
    op = attention(200, keys=260, causal=True)
    kernel = kernel_for("torch", Case(op, "forward", "bfloat16"), H100)
    operands = {name: torch.randn(op.tensors()[name].shape) for name in "qkv"}
    assert {"sdpa": 2, "grouping": 0} in possible(kernel)  # the flash kernel, which takes no other mask
    seen = torch.ones(200, 260, dtype=torch.bool).tril(60)
    expected = torch.nn.functional.scaled_dot_product_attention(*operands.values(), seen, enable_gqa=True)
    torch.testing.assert_close(kernel.call(kernel.default_tile({}), operands)(), expected)


def test_grouped_heads_in_float32_start_from_repeated_keys_on_a_gpu():
    kernel = kernel_for("torch", Case(ATTENTIONS["causal"], "forward"), H100)
    assert kernel.default_tile({}) == {"sdpa": 0, "grouping": 1}
    assert {tile["sdpa"] for tile in possible(kernel)} == {0, 3}


def test_no_form_of_attention_may_exhaust_the_memory():
    from torch.nn.attention import SDPBackend

    decoding = Attention(input=sequences(1, 8192), batch=32, heads=64, kv_heads=8, keys=131072)
    kernel = kernel_for("torch", Case(decoding, "forward", "bfloat16"), H100)
    assert "more memory" in kernel.impossible({"sdpa": 3, "grouping": 1})
    assert "more memory" in kernel.impossible({"sdpa": 4, "grouping": 0})
    kernel = kernel_for("torch", Case(attention(65536, causal=True), "forward"), H100)
    assert SDPBackend.MATH not in kernel._kernels(kernel.default_tile({}))


def test_a_kernel_that_sdpa_refuses_is_declined_and_a_stored_one_that_it_lacks_is_impossible(cpu):
    kernel = kernel_for("torch", Case(ATTENTIONS["causal"], "forward"), cpu.info)
    assert kernel.impossible({"sdpa": 1, "grouping": 0}) and kernel.impossible({"sdpa": 99, "grouping": 0})
    with pytest.raises(Declined, match="PyTorch cannot run this form"):
        bind(cpu, kernel, {"sdpa": 1, "grouping": 0})


@pytest.mark.parametrize("dtype", ["float32", some(False, "bfloat16")])
@pytest.mark.parametrize("name", [some(name == "rms_norm", name) for name in FUSABLE])
def test_a_compiled_formula_is_right_and_compiles_once_and_off_the_clock(cpu, compiler, name, dtype):
    from torch._dynamo.utils import counters

    unclocked = []

    @contextmanager
    def off_the_clock():
        before = counters["stats"]["unique_graphs"]
        yield
        unclocked.append(counters["stats"]["unique_graphs"] - before)

    for case in cases(FUSABLE[name], dtype):
        before, kernels = counters["stats"]["unique_graphs"], [kernel_for("torch", case, cpu.info) for _ in range(2)]
        tile = kernels[0].default_tile({"compiled": 1})
        if reason := kernels[0].impossible(tile):
            pytest.skip(reason)
        for kernel in kernels:
            kernel.off_the_clock = off_the_clock
            assert_right(cpu, kernel, tile)
        assert unclocked[-2:] == [1, 0] and counters["stats"]["unique_graphs"] == before + 1
        kernels[0].release()


@pytest.mark.parametrize("name", FUSABLE)
def test_without_a_compiler_only_the_eager_form_is_offered(cpu, monkeypatch, name):
    monkeypatch.delenv("TORCH_COMPILE_DISABLE", raising=False)
    kernel = kernel_for("torch", Case(FUSABLE[name], "forward"), cpu.info)
    monkeypatch.setenv("CXX", "sh")
    assert kernel.space()["compiled"] == [0, 1] and kernel.default_tile({})["compiled"] == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert kernel.space()["compiled"] == [0] and "C++ compiler" in kernel.impossible({"compiled": 1})


def test_the_compiled_tile_never_runs_the_eager_form(cpu, compiler):
    kernel = kernel_for("torch", Case(FUSABLE["rotary"], "forward"), cpu.info)
    with torch.compiler.set_stance("force_eager"), pytest.raises(Declined, match="switched off"):
        bind(cpu, kernel, {"compiled": 1})


def test_a_plugin_s_function_is_still_compiled_at_its_ninth_shape(cpu, compiler):
    graphs = []
    function = torch.compile(lambda x, w: x * w, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for batch in range(1, 11):
        case = Case(RmsNorm(input=Vector(features=4), batch=batch), "forward")
        bind(cpu, function_maker(function, name="mine")(case, cpu.info), {})
    assert len(graphs) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", [*ATTENTIONS.values(), *FUSABLE.values()], ids=[*ATTENTIONS, *FUSABLE])
def test_on_a_gpu_every_form_is_a_right_graph_or_is_declined(gpu, compiler, op, dtype):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    for case in cases(op, dtype):
        kernel = kernel_for("torch", case, gpu.info)
        for tile in possible(kernel):
            try:
                assert assert_right(gpu, kernel, tile).bound.timer.method == "graph"
            except Declined:
                assert tile != kernel.default_tile({})
