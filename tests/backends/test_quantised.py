"""Dense layers with quantised weights on each backend."""

import itertools
import re
import runpy

import msgspec
import pytest

from gpubench.backends import kernel_for
from gpubench.backends.registry import PLUGIN_KERNELS
from gpubench.backends.tiles import TileTable
from gpubench.ops import Case, Dense, Vector
from gpubench.ops.quantised import FORMATS
from gpubench.results.format import CaseResult, case_facts
from gpubench.results.roofline import least_times
from tests.backends.test_compile import device
from tests.conftest import ROOT, some
from tests.shapes import assert_right, random_tile, sequences


def case(weights, rows, features, units, dtype="bfloat16", **fields):
    op = Dense(input=Vector(features=features), batch=rows, units=units, weights=weights, **fields)
    return Case(op, "forward", dtype)


AWKWARD = {
    "int4-one-token": case("int4", 1, 1024, 80, bias=False),
    "int4-odd-groups": case("int4", 70, 120, 21, "float16", group=24, relu=True),
    "int8-by-unit": case("int8", 3, 288, 48, group=288),
    "int8-split-past-the-end": case("int8", 2, 1152, 33, "float16", group=64, relu=True),
    "mxfp4-sequence": Case(Dense(input=sequences(13, 160), batch=5, units=72, weights="mxfp4"), "forward", "bfloat16"),
    "nvfp4-half": case("nvfp4", 5, 208, 40, "float16"),
    "fp8-few": case("fp8", 3, 160, 48, relu=True),
    "fp8_block-ragged": case("fp8_block", 66, 300, 130, "float16"),
}
MORE = [
    case(weights, rows, features, units, dtype)
    for weights in FORMATS
    for rows, features, units, dtype in ((1, 2048, 256, "float16"), (130, 384, 300, "bfloat16"))
]


def triton_kernel(one, info):
    pytest.importorskip("triton")
    kernel = kernel_for("triton", one, info)
    if info.sm < 80:
        assert kernel.unsupported()
        pytest.skip("Triton's products need a later GPU")
    if "fp8" in one.op.weights and info.sm < 89:
        assert "need sm_89" in kernel.unsupported()
        pytest.skip("fp8 needs a later GPU")
    assert kernel.unsupported() is None
    return kernel


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.every_gpu] * ("fp8" in name or "mx" in name)) for name in AWKWARD]
)
def test_triton_is_exact_at_its_default_tiles(gpu, name):
    kernel = triton_kernel(AWKWARD[name], gpu.info)
    assert assert_right(gpu, kernel, kernel.default_tile({})).exact == "passed"


@pytest.mark.gpu
@pytest.mark.every_gpu
@pytest.mark.thorough
@pytest.mark.parametrize("one", [*AWKWARD.values(), *MORE, case("fp8", 2, 20000, 16)])
def test_triton_is_right_at_random_tiles(gpu, one):
    kernel = triton_kernel(one, gpu.info)
    assert_right(gpu, kernel, random_tile(kernel, repr(one)))


@pytest.mark.parametrize(
    ("weights", "rows", "sm"),
    [
        some((weights, rows, sm) in (("int4", 4096, 90), ("int4", 1, 80)), weights, rows, sm)
        for weights in FORMATS
        for rows in (1, 4096)
        for sm in (80, 90, 120)
    ],
)
def test_a_models_weights_go_from_registers_to_the_tensor_cores(weights, rows, sm):
    kernel = triton_kernel(case(weights, rows, 4096, 14336), device(sm))
    from gpubench.backends.triton.compiler import compile_kernel

    tile = kernel.default_tile({})
    (program,) = (call.program for call in kernel.calls(tile) if call.program.source == "packed_product")
    compiled = compile_kernel(program, sm)
    assert ("wgmma" in compiled.asm["ptx"]) == (sm == 90 and (rows > 1 or "fp8" in weights))
    assert not kernel.cubin(program).resources.local_bytes
    assert compiled.metadata.shared <= kernel.blocking(tile).shape.shared_bytes
    unpacked = rf"({tile['y']}x{tile['z']}|{tile['z']}x{tile['y']})xbf16"
    assert not re.search(
        rf"ttg\.(convert_layout|local_alloc) %\S+ : \(?tensor<{unpacked}, #blocked", compiled.asm["ttgir"]
    )
    assert kernel.workspace_bytes(tile) < max(kernel.case.weight_bytes / 8, 2 * rows * 4096)


@pytest.mark.parametrize("sm", [80, 90, 100, 120])
def test_every_default_tile_fits_its_gpu(sm):
    pytest.importorskip("triton")
    for weights, rows, units in itertools.product(FORMATS, (1, 8, 17, 100, 8192), (8, 128256)):
        kernel = kernel_for("triton", case(weights, rows, 4096, units), device(sm))
        assert kernel.impossible(kernel.default_tile({})) is None, kernel.case


@pytest.mark.parametrize(("backend", "library"), [("cpu", "numba"), ("cupy", "cupy"), ("numba", "numba_cuda")])
@pytest.mark.parametrize("rows", [1, 256])
def test_no_plain_kernel_takes_quantised_weights(cpu, backend, library, rows):
    pytest.importorskip(library)
    kernel = kernel_for(backend, case("int8", rows, 256, 64, "float32"), cpu.info if backend == "cpu" else device(90))
    assert "no kernel for int8 weights" in kernel.unsupported()


@pytest.mark.parametrize(("dtype", "reason"), [("float32", "--dtype bfloat16"), ("float8_e4m3", "the activations")])
def test_a_gpu_says_which_dtype_the_activations_need(dtype, reason):
    pytest.importorskip("triton")
    assert reason in kernel_for("triton", case("int4", 1, 256, 64, dtype), device(90)).unsupported()


@pytest.mark.parametrize(
    "one",
    [
        *AWKWARD.values(),
        case("int4", 2, 192, 1040, group=96),
        *(case(weights, 2, 128, 16, "float32") for weights in FORMATS),
        *(some(False, one) for one in MORE),
    ],
)
def test_each_of_pytorchs_forms_is_exact(cpu, one):
    pytest.importorskip("torch")
    kernel = kernel_for("torch", one, cpu.info)
    assert kernel.unsupported() is None
    for tile in TileTable.of(kernel.space()):
        assert assert_right(cpu, kernel, tile).exact == "passed"


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("int4-one-token", "_weight_int4pack_mm"),
        ("int8-by-unit", "_weight_int8pack_mm"),
        ("fp8-few", "_scaled_mm"),
        ("mxfp4-sequence", "no fused product"),
    ],
)
def test_pytorchs_time_says_what_it_is_of(cpu, name, note):
    pytest.importorskip("torch")
    kernel = kernel_for("torch", AWKWARD[name], cpu.info)
    assert note in kernel.notes()[0]
    assert ("packed" in kernel.space()) == note.startswith("_")


@pytest.mark.gpu
@pytest.mark.parametrize("weights", FORMATS)
def test_each_of_pytorchs_forms_is_right_on_a_gpu(gpu, weights):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    kernel = kernel_for("torch", case(weights, 3, 512, 256, group=512 if weights == "int8" else None), gpu.info)
    if reason := kernel.unsupported():
        pytest.skip(reason)
    for packed in kernel.space().get("packed", [0])[: 1 if weights == "fp8_block" and gpu.info.sm != 90 else 2]:
        assert_right(gpu, kernel, {"packed": packed})


def test_a_function_gets_only_the_formats_that_it_lists(cpu, monkeypatch):
    pytest.importorskip("torch")
    for pass_ in Dense.passes:
        monkeypatch.setitem(PLUGIN_KERNELS, ("torch", "dense", pass_), {})
    for name in ("int4_dense", "torch_dense"):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    for name, own in (("by_groups", "int4"), ("by_einsum", None)):
        for weights in ("int4", "int8", None):
            kernel = kernel_for("torch", case(weights, 2, 256, 24), cpu.info, name)
            if weights == own:
                assert kernel.unsupported() is None
            else:
                assert f"does not list {weights or 'plain'} among" in kernel.unsupported()
    kernel = kernel_for("torch", case("int4", 2, 256, 24, relu=True), cpu.info, "by_groups")
    assert assert_right(cpu, kernel, {}).exact == "passed"


@pytest.mark.parametrize(("weights", "ceiling"), [("int4", "bfloat16"), ("fp8_block", "float8_e4m3")])
def test_the_roofline_has_the_peak_of_what_is_multiplied(weights, ceiling):
    facts = case_facts(case(weights, 1, 256, 64))
    result = msgspec.convert(facts | {"layer": "a", "backend": "triton", "status": "ok"}, CaseResult)
    assert least_times(result, {"copy": 1.0, "bfloat16": 2.0, "float8_e4m3": 4.0}).keys() == {ceiling, "copy"}
