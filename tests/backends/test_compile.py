"""What the compilers make of the GPU kernels. None of this needs a GPU."""

import re
import subprocess
from importlib import import_module

import pytest

from gpubench.backends import kernel_for
from gpubench.backends.cuda.program import compile_unspilled
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv, Lrn, Matmul
from gpubench.suite import expand, load_suite
from tests.conftest import some
from tests.shapes import cases, image

pytest.importorskip("cuda.core", reason="needs a cuda extra")

ALEXNET = {(entry.layer, entry.case.pass_): entry.case for entry in expand(load_suite("alexnet"))}
WORK = {
    (suite, entry.layer, entry.case.pass_): entry.case
    for suite in (
        "sparse-dnn",
        "gru-ctc",
        "char-lstm",
        "gpt2",
        "resnet50-full",
        "llama3-8b-training",
        "mobilenetv2",
        "decoder-7b-decode",
    )
    for entry in expand(load_suite(suite))
}
# Each family is one source, which each backend compiles in one form for one architecture unless the tests are thorough.
FAMILIES = {
    "simt": [*(ALEXNET["conv2", name] for name in Conv.passes), ALEXNET["conv1", "coefficient"]],
    "pool": [case for (layer, _), case in ALEXNET.items() if layer in ("pool1", "pool5")],
    "lrn": cases(Lrn(input=image(96, 55, 55), batch=128, size=5)),
    "step": [
        WORK[*layer, name]
        for layer in (("char-lstm", "lstm2"), ("gru-ctc", "gru2"))
        for name in ("forward", "gradient")
    ],
    "gather": [WORK["sparse-dnn", "fc1", "forward"], WORK["char-lstm", "embedding", "forward"]],
    "scatter": [WORK["sparse-dnn", "fc1", "coefficient"], WORK["char-lstm", "embedding", "coefficient"]],
    "merge": [WORK["sparse-dnn", "sparse-sparse", "forward"]],
    "softmax": [WORK["char-lstm", "loss", "forward"]],
    "softmax_gradient": [WORK["char-lstm", "loss", "gradient"], WORK["gru-ctc", "ctc", "gradient"]],
    "rowwise": [
        WORK[suite, "norm", name] for suite in ("gpt2", "llama3-8b-training") for name in ("forward", "gradient")
    ],
    "segments": [WORK["resnet50-full", "conv1-norm", name] for name in ("forward", "gradient")],
    "elementwise": [WORK["llama3-8b-training", layer, "gradient"] for layer in ("activation", "rotary-query")],
    "grouped": [WORK["mobilenetv2", "block2_depthwise", name] for name in Conv.passes],
    "thin": [WORK["decoder-7b-decode", layer, "forward"] for layer in ("qkv", "context")],
    "ctc": [WORK["gru-ctc", "ctc", "forward"]],
}
KERNELS = [
    some(number == place % len(forms) and turn == (place + side) % 4, family, case, sm, backend)
    for place, (family, forms) in enumerate(FAMILIES.items())
    for number, case in enumerate(forms)
    for turn, sm in enumerate([75, 80, 90, 120])
    for side, backend in enumerate(["cupy", "numba"])
]


def device(sm):
    shared = {75: 65536, 80: 167936, 90: 233472, 100: 233472, 120: 102400}[sm]
    limits = {
        "shared_bytes_per_unit": shared,
        "shared_bytes_per_block": shared - 1024,
        "threads_per_unit": 1024 if sm == 75 else 1536,
    }
    return DeviceInfo(kind="cuda", name="any", architecture=f"sm_{sm}", units=132, **limits)


def compiled(backend, case, sm, tmp_path, family):
    """The default tile's programs of a family, each with its resources and its SASS."""
    from cuda.pathfinder import find_nvidia_binary_utility

    disassembler = find_nvidia_binary_utility("nvdisasm")
    if not disassembler:
        pytest.skip("needs the sass extra")
    kernel, compiler = kernel_for(backend, case, device(sm)), import_module(f"gpubench.backends.{backend}.compiler")
    programs = dict.fromkeys(call.program for call in (*kernel.calls(kernel.default_tile({})), *kernel.untimed_calls()))
    assert any(program.source.startswith(family) for program in programs)
    for program in (
        program for program in programs if program.source.startswith((family, "reduce", "mask", "turn", "columns"))
    ):
        cubin = compile_unspilled(compiler.compile_program, program, sm)
        (tmp_path / "kernel.cubin").write_bytes(cubin.code)
        yield (
            program.source,
            cubin.resources,
            subprocess.check_output([disassembler, "-c", tmp_path / "kernel.cubin"], text=True),
        )


@pytest.mark.parametrize(("family", "case", "sm", "backend"), KERNELS)
def test_float32_kernels_have_no_float64_no_spills_and_16_byte_loads(family, case, backend, sm, tmp_path):
    for source, resources, sass in compiled(backend, case, sm, tmp_path, family):
        assert not re.search(r"\b(DADD|DMUL|DFMA|DSETP)\b|\.F64", sass), source
        assert resources.local_bytes == 0 and not re.search(r"\b(LDL|STL)\b", sass), source
        assert source not in ("simt", "pool", "lrn", "rowwise", "segments", "elementwise") or re.search(
            r"LDG\.E\S*\.128", sass
        ), source


@pytest.mark.parametrize("dtype", ["tf32", "float16", some(False, "bfloat16")])
@pytest.mark.parametrize("pass_", [some(name == "forward", name) for name in Conv.passes])
def test_tensor_core_kernels_use_mma_ldmatrix_and_cp_async(pass_, dtype, tmp_path):
    programs = {
        source: rest
        for source, *rest in compiled("cupy", Case(ALEXNET["conv3", pass_].op, pass_, dtype), 90, tmp_path, "tensor")
    }
    resources, sass = programs["tensor"]
    # Both of tf32's forward operands lie across the depth, and ldmatrix cannot transpose 32-bit elements.
    wanted = ["HMMA", "LDGSTS"] if (dtype, pass_) == ("tf32", "forward") else ["HMMA", "LDGSTS", "LDSM"]
    assert [name for name in wanted if name in sass] == wanted
    assert resources.local_bytes == 0


@pytest.mark.parametrize("pass_", ["forward", "gradient"])
@pytest.mark.parametrize(("dtype", "sm"), [("bfloat16", 90), ("float32", 75)])
def test_attention_does_not_spill_and_in_16_bits_is_on_tensor_cores(pass_, dtype, sm, tmp_path):
    case = Case(WORK["llama3-8b-training", "attention", pass_].op, pass_, dtype)
    for source, resources, sass in compiled("cupy", case, sm, tmp_path, "attention"):
        assert resources.local_bytes == 0, source
        assert [name in sass for name in ("HMMA", "LDGSTS", "LDSM")] == [dtype == "bfloat16"] * 3, source


def test_what_a_backend_or_gpu_lacks_is_named():
    half = Case(Matmul(m=8, n=8, k=8), "forward", "float16")
    assert "sm_80" in kernel_for("cupy", half, device(75)).unsupported()
    assert "float16" in kernel_for("numba", half, device(90)).unsupported()


def test_a_tensor_past_32_bit_offsets_is_refused():
    case = Case(Conv(input=image(64, 224, 224), batch=669, filters=8, kernel=3), "forward")
    assert "32-bit" in kernel_for("cupy", case, device(90)).unsupported()


def test_unbounded_axes_are_on_the_grids_x():
    for case in [Case(Matmul(m=2, n=2, k=2, count=10**6), "forward"), Case(Matmul(m=1, n=1, k=10**9), "forward")]:
        kernel = kernel_for("cupy", case, device(90))
        assert all(max(call.grid[1:], default=1) <= 65535 for call in kernel.calls(kernel.default_tile({"waves": 4})))


@pytest.mark.parametrize("batch", [1, 7])
def test_a_small_batch_in_16_bits_is_copied_with_cp_async(batch, tmp_path):
    case = Case(Conv(input=image(64, 14, 14), batch=batch, filters=64, kernel=3, padding=1), "forward", "float16")
    sass = {source: text for source, _, text in compiled("cupy", case, 90, tmp_path, "tensor")}["tensor"]
    assert re.search(r"LDGSTS\S*\.128", sass)
    core = kernel_for("cupy", case, device(90))
    assert [core.product.access(side, 8).vector for side in (core.product.left, core.product.right)] == [8, 8]
