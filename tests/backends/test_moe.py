"""Every backend's mixture of experts, beyond what the shared tests run."""

import json
import runpy

import pytest

from gpubench.backends import kernel_for
from gpubench.backends.registry import PLUGIN_KERNELS
from gpubench.measure.reference import REPEATING, Reference
from gpubench.ops import Case, Moe, Vector
from gpubench.ops.activation import FUNCTIONS
from gpubench.ops.quantised import FORMATS
from tests.backends.contract import required_kernel
from tests.backends.test_compile import device
from tests.conftest import ROOT, some
from tests.shapes import WORKLOADS, assert_right, random_tile, sequences


def moe(features, units, batch, experts, active, **fields):
    return Moe(input=Vector(features=features), units=units, batch=batch, experts=experts, active=active, **fields)


def quantised(weights, batch):
    """Its gate ends inside a block of fp8_block's scales, and its rows inside a step."""
    return moe(320, 160, batch, 3, 2, bias=True, weights=weights, group=32 if "int" in weights else None)


def forward(op, dtype="float32"):
    return Case(op, "forward", dtype)


ALIGNED = moe(128, 64, 40, 6, 2, bias=True, skew=1.0)
QWEN3 = {"features": 2048, "units": 768, "experts": 128, "active": 8}
DEEPSEEK = {"features": 7168, "units": 2048, "experts": 256, "active": 8}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_cpu_has_every_function(cpu, function):
    kernel = kernel_for(
        "cpu", forward(moe(35, 19, 30, 3, 2, function=function, gated=len(function) % 2 == 0)), cpu.info
    )
    assert_right(cpu, kernel, kernel.default_tile({}))


def test_a_tanh_near_zero_may_be_a_difference(cpu):
    kernel = kernel_for("cpu", forward(moe(1, 1, 2000, 4, 2, function="tanh")), cpu.info)
    assert_right(cpu, kernel, kernel.default_tile({}))


def test_the_cpu_adds_up_blocks_of_depth_where_weights_and_tokens_repeat(cpu, monkeypatch):
    monkeypatch.setattr("gpubench.measure.repeats._LEAST_ELEMENTS", 1)
    monkeypatch.setattr("gpubench.ops.moe_data._DRAWN_WEIGHTS", 1)
    kernel = kernel_for("cpu", forward(moe(600, 530, 41, 3, 2, bias=True)), cpu.info)
    assert kernel.case.inputs["w_up"].drawn and Reference(kernel.case).part(REPEATING).op.batch == 19
    assert_right(cpu, kernel, kernel.default_tile({"depth": 512, "x": 32}))


def test_the_cpu_tunes_a_large_layer_on_fewer_experts_with_as_many_tokens_each(cpu):
    kernel = kernel_for("cpu", forward(moe(batch=512, **QWEN3)), cpu.info)
    trial = kernel_for("cpu", kernel.trial_case(), cpu.info)
    assert trial.case.op.experts < 32 and trial.case.op.pairs / trial.case.op.experts == 32
    assert trial.space() == kernel.space() == kernel.miniature().space()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", some(False, "float16")])
@pytest.mark.parametrize("form", range(3))
def test_each_of_pytorchs_forms_is_right(cpu, form, dtype):
    pytest.importorskip("torch")
    assert_right(cpu, kernel_for("torch", forward(ALIGNED, dtype), cpu.info), {"form": form})


@pytest.mark.parametrize("weights", FORMATS)
def test_pytorch_is_right_with_quantised_experts(cpu, weights):
    pytest.importorskip("torch")
    for dtype in ("bfloat16", "float32"):
        kernel = kernel_for("torch", forward(quantised(weights, 5), dtype), cpu.info)
        for packed in kernel.space().get("packed", [0]):
            assert_right(cpu, kernel, kernel.default_tile({"packed": packed}))


def test_pytorchs_grouped_fp8_form_is_right_on_a_stand_in_for_its_product(cpu, monkeypatch):
    torch = pytest.importorskip("torch")

    def one_by_one(a, b, a_scales, b_scales, ends, out_dtype):
        assert a.is_contiguous() and b.mT.is_contiguous() and a_scales.is_contiguous() and ends.dtype == torch.int32
        rows = (a.float() * a_scales[:, None]).tensor_split(ends[:-1].tolist())
        return torch.cat([one @ w.float() * s for one, w, s in zip(rows, b, b_scales, strict=True)]).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", one_by_one)
    assert_right(cpu, kernel_for("torch", forward(quantised("fp8", 9), "bfloat16"), cpu.info), {"form": 0})


def test_the_report_says_what_pytorchs_time_is_of():
    pytest.importorskip("torch")
    for weights, words in ((None, "grouped_mm (form=0)"), ("fp8", "_scaled_grouped_mm"), ("mxfp4", "dequantises")):
        kernel = kernel_for("torch", forward(moe(batch=1, weights=weights, **QWEN3), "bfloat16"), device(90))
        assert "no fused" in kernel.notes()[0] and words in kernel.notes()[0]
        assert kernel.hidden_bytes() < kernel.case.memory_bytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_example_function_passes_every_check(cpu, monkeypatch, dtype):
    pytest.importorskip("torch")
    monkeypatch.setitem(PLUGIN_KERNELS, ("torch", "moe", "forward"), {})
    runpy.run_path(str(ROOT / "examples" / "torch_moe.py"))
    usual = Moe(input=sequences(9, 64), batch=2, experts=8, active=2, units=32)
    assert len(assert_right(cpu, kernel_for("torch", forward(usual, dtype), cpu.info, "padded"), {}).hard_data) == 5
    assert "without biases" in kernel_for("torch", forward(ALIGNED, dtype), cpu.info, "padded").unsupported()


def check_triton(gpu, op, dtype, **given):
    pytest.importorskip("triton")
    kernel = required_kernel("triton", forward(op, dtype), gpu.info)
    assert assert_right(gpu, kernel, kernel.default_tile(given)).bound.timer.method == "graph"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "dtype", "given"),
    [
        some(True, WORKLOADS["moe-uneven"], "bfloat16", {"x": 32, "y": 16, "w": 32}),
        some(True, WORKLOADS["moe-decode"], "tf32", {}),
        some(False, WORKLOADS["moe-uneven"], "float32", {}),
        some(False, moe(64, 32, 40, 4, 1), "float16", {"x": 16}),  # unsorted, with several batches an expert
        some(False, moe(64, 32, 8192, 5, 2, skew=1.0), "bfloat16", {}),
        some(False, moe(32, 16, 70, 300, 2), "bfloat16", {}),
        *(some(False, moe(64, 32, 5, 3, 2, function=function), "float16", {}) for function in FUNCTIONS),
    ],
)
def test_triton_is_right_in_a_graph(gpu, op, dtype, given):
    check_triton(gpu, op, dtype, **given)


@pytest.mark.gpu
@pytest.mark.every_gpu
def test_triton_is_right_on_wide_and_narrow_batches_on_each_generation(gpu):
    check_triton(gpu, moe(192, 64, 140, 2, 2), "bfloat16", x=128, y=64, w=64, z=64, warps=4, stages=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "batch", "dtype"),
    [
        some((weights, batch) == ("int4", 3), weights, batch, dtype)
        for weights in FORMATS
        for batch, dtype in ((3, "bfloat16"), (70, "float16"))
    ],
)
def test_triton_is_right_with_quantised_experts(gpu, weights, batch, dtype):
    check_triton(gpu, quantised(weights, batch), dtype, y=64, w=64, z=64)


@pytest.mark.gpu
@pytest.mark.every_gpu
def test_triton_is_right_with_fp8_experts_on_each_generation(gpu):
    check_triton(gpu, quantised("fp8_block", 3), "bfloat16", y=64, w=64, z=128)


@pytest.mark.gpu
@pytest.mark.every_gpu
@pytest.mark.thorough
def test_a_layer_with_no_options_runs_on_triton_in_float32(gpu, cli):
    pytest.importorskip("triton")
    if gpu.info.sm < 80:
        pytest.skip("moe needs sm_80")
    options = "--no-tune", "--samples", 2, "--format", "json"
    (row,) = json.loads(cli("run", "moe features=48 experts=4 active=2 units=32", *options).stdout)
    assert (row["backend"], row["dtype"], row["status"], row["method"]) == ("triton", "float32", "ok", "graph")


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize("weights", [None, "nvfp4", "fp8_block"])
def test_triton_is_right_where_weights_and_tokens_repeat(gpu, monkeypatch, weights):
    monkeypatch.setattr("gpubench.ops.moe_data._DRAWN_WEIGHTS", 1)
    monkeypatch.setattr("gpubench.measure.repeats._LEAST_ELEMENTS", 1)
    check_triton(gpu, moe(512, 256, 45, 3, 2, bias=True, weights=weights), "bfloat16", y=64, w=64)


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(8))
def test_triton_is_right_at_random_tiles(gpu, seed):
    pytest.importorskip("triton")
    kernel = required_kernel("triton", forward((ALIGNED, WORKLOADS["moe-uneven"])[seed % 2], "float16"), gpu.info)
    assert_right(gpu, kernel, random_tile(kernel, seed))


def test_triton_takes_more_experts_than_32_bit_offsets_reach():
    pytest.importorskip("triton")
    kernel = kernel_for("triton", forward(moe(batch=8192, weights="fp8_block", **DEEPSEEK), "bfloat16"), device(90))
    assert kernel.case.inputs["w_up"].size > 2**32 and kernel.unsupported() is None


@pytest.mark.thorough
@pytest.mark.parametrize("batch", [1, 8192])
@pytest.mark.parametrize(("weights", "sm"), [(None, 80), *((weights, 90) for weights in (None, *FORMATS))])
def test_tritons_default_tiles_use_the_fastest_instructions_and_do_not_spill(weights, sm, batch):
    pytest.importorskip("triton")
    from gpubench.backends.triton.compiler import compile_kernel

    kernel = kernel_for("triton", forward(moe(batch=batch, weights=weights, **QWEN3), "bfloat16"), device(sm))
    tile = kernel.default_tile({})
    for program in (call.program for call in kernel.calls(tile)):
        assert kernel.cubin(program).resources.local_bytes == 0 and kernel.shared_bytes(program) >= 0
        if program.source == "expert_product" and batch > 1:
            ptx = compile_kernel(program, sm).asm["ptx"]
            assert "cp.async" in ptx and ("wgmma.mma_async" if sm == 90 else "mma.sync") in ptx
            assert kernel.tile_fill(tile) > 1 / 1.3
