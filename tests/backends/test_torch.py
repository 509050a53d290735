import numpy as np
import pytest

from gpubench.backends import kernel_for, load_backend
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv, Dense, Embedding, MaxPool, Sequences, Vector
from gpubench.plugin.kernels import function_maker
from gpubench.suite import Selection, expand, load_suite
from tests.conftest import ROOT, some
from tests.shapes import AWKWARD, WORKLOADS, assert_right, cases, image, random_op, random_tile, random_workload

torch = pytest.importorskip("torch")


def check(device, op, dtype):
    """Whether there was anything to check. Compiled forms take seconds each, and have tests of their own."""
    kernels = [kernel_for("torch", case, device.info) for case in cases(op, dtype) if op.name in load_backend("torch")]
    kernels = [kernel for kernel in kernels if not kernel.unsupported()]
    for kernel in kernels:
        for tile in (kernel.default_tile({}), random_tile(kernel, repr(kernel.case))):
            assert_right(device, kernel, tile | {"compiled": 0} if "compiled" in tile else tile)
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
    assert checked >= {"dense", "matmul", "max_pool", "lrn", "embedding", "softmax_loss"}


def test_a_cpu_without_16_bit_convolutions_converts_to_float32(cpu, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    dtypes, conv2d = set(), torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda x, *rest: dtypes.add(x.dtype) or conv2d(x, *rest))
    assert check(cpu, AWKWARD["conv-strided"], "bfloat16") and dtypes == {torch.float32}


def test_float32_never_runs_as_tf32(cpu):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert_right(cpu, kernel_for("torch", Case(AWKWARD["matmul-nn"], "forward"), cpu.info), {})
    assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cudnn.benchmark


def test_each_launch_runs_at_its_own_precision_and_no_flag_refuses_to_be_read(cpu):
    seen = []

    def product(x, w):
        backends = torch.backends
        older = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        seen.append((torch.get_float32_matmul_precision(), *older, backends.cudnn.conv.fp32_precision))
        return x @ w

    make, op = function_maker(product, name="mine"), AWKWARD["matmul-nn"]
    kernels = [make(Case(op, "forward", dtype), cpu.info) for dtype in ("tf32", "float32")]
    buffers = {name: np.zeros(tensor.shape, np.float32) for name, tensor in kernels[0].case.tensors.items()}
    for launch in 2 * [kernel.bind({}, buffers) for kernel in kernels]:
        launch(None)
    assert seen == 2 * [("high", True, True, "tf32"), ("highest", False, False, "ieee")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_vendor_has_every_case_of_every_bundled_model(cpu, monkeypatch, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = DeviceInfo(kind="cuda", name="H100", architecture="sm_90", memory_bytes=80 << 30)
    files = [file for file in (ROOT / "suites").glob("*.toml") if "\nmodel = true" in file.read_text()]
    assert len(files) >= 6
    for file in files:
        for entry in expand(load_suite(file), Selection(dtypes=[dtype])):
            kernel = kernel_for("torch", entry.case, card)
            assert not (kernel.unsupported() or kernel.impossible(kernel.default_tile({}))), entry.case


@pytest.mark.parametrize("name", ["dense", "matmul", "conv", "max_pool", "embedding"])
def test_binding_allocates_nothing_as_large_as_an_output_or_a_table(cpu, name):
    op = {
        "dense": Dense(input=Vector(features=512), batch=512, units=512),
        "matmul": AWKWARD["matmul-nn"],
        "conv": Conv(input=image(8, 64, 64), batch=8, filters=8, kernel=3),
        "max_pool": MaxPool(input=image(8, 64, 64), batch=8, kernel=4, stride=4),
        "embedding": Embedding(input=Sequences(steps=64, vocabulary=4096), batch=2, units=256),
    }[name]
    for case in cases(op, "float32"):
        kernel = kernel_for("torch", case, cpu.info)
        buffers = {name: np.zeros(tensor.shape, case.storage(tensor)) for name, tensor in case.tensors.items()}
        with torch.profiler.profile(profile_memory=True) as profile:
            launch = kernel.bind(kernel.default_tile({"channels_last": 0}), buffers)
        held = sum(event.self_cpu_memory_usage for event in profile.events())
        assert launch and held < max(buffers[name].nbytes for name in case.outputs) / 4, case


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
