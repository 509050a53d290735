import pytest

from gpubench.backends import kernel_for, load_backend
from gpubench.ops import Case
from tests.conftest import some
from tests.shapes import AWKWARD, WORKLOADS, assert_right, cases, random_op, random_tile, random_workload

torch = pytest.importorskip("torch")


def check(device, op, dtype):
    """Whether there was anything to check."""
    kernels = [kernel_for("torch", case, device.info) for case in cases(op, dtype) if op.name in load_backend("torch")]
    kernels = [kernel for kernel in kernels if not kernel.unsupported()]
    for kernel in kernels:
        for tile in (kernel.default_tile({}), random_tile(kernel, repr(kernel.case))):
            assert_right(device, kernel, tile)
    return bool(kernels)


@pytest.mark.parametrize(
    "op",
    [
        *AWKWARD.values(),
        *WORKLOADS.values(),
        *(some(False, make(seed)) for make in (random_op, random_workload) for seed in range(32)),
    ],
    ids=lambda op: op.name,
)
def test_the_vendor_passes_the_same_checks(cpu, op):
    if not check(cpu, op, "float32"):
        pytest.skip("PyTorch has no such layer")


@pytest.mark.parametrize("dtype", [some(False, "float16"), "bfloat16"])
def test_the_vendor_is_right_in_every_16_bit_case_that_it_claims(cpu, dtype):
    checked = {op.name for op in (AWKWARD | WORKLOADS).values() if check(cpu, op, dtype)}
    assert checked >= {"dense", "matmul", "max_pool", "lrn"}


def test_float32_never_runs_as_tf32(cpu):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert_right(cpu, kernel_for("torch", Case(AWKWARD["matmul-nn"], "forward"), cpu.info), {})
    assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.benchmark


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "tf32", "float16"])
def test_cudnn_and_cublas_pass_the_same_checks(gpu, dtype):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    if not sum(check(gpu, op, dtype) for op in AWKWARD.values()):
        pytest.skip(f"PyTorch has no {dtype} on this GPU")


@pytest.mark.parametrize("dtype", ["float8_e4m3", "float8_e5m2"])
@pytest.mark.parametrize("name", ["dense-deep", "matmul-nn", "matmul-tt"])
def test_fp8_is_right_through_scaled_mm(cpu, name, dtype):
    for case in cases(AWKWARD[name], dtype):
        kernel = kernel_for("torch", case, cpu.info)
        assert kernel.unsupported() is None
        assert_right(cpu, kernel, {})
