import json
import re
import subprocess
from types import SimpleNamespace

import pytest
from msgspec import structs

from gpubench.backends import kernel_for
from gpubench.backends.kernel import Declined
from gpubench.backends.registry import backends
from gpubench.ops import Attention, Case, Conv, Dense, Matmul, Vector
from tests.backends.contract import required_kernel
from tests.backends.test_compile import device
from tests.conftest import ROOT, some
from tests.shapes import AWKWARD, WORKLOADS, assert_right, cases, image, random_op, random_tile, sequences

triton = pytest.importorskip("triton")

ALIGNED = {
    "matmul-aligned": Matmul(m=144, n=80, k=272, count=2, transpose_b=True),
    "dense-aligned": Dense(input=Vector(features=416), batch=48, units=80, relu=True),
}
SHAPES = {
    name: op
    for name, op in (AWKWARD | ALIGNED | WORKLOADS).items()
    if op.name in ("conv", "dense", "matmul", "attention", "cache_write")
}
USUAL = {
    ("conv-strided", "bfloat16"),
    ("conv-batch-7", "float16"),
    ("matmul-aligned", "tf32"),
    ("dense-aligned", "float16"),
    ("paged-decode", "bfloat16"),
    ("latent-decode", "float16"),
    ("ragged-window", "tf32"),
    ("capped-prefill", "bfloat16"),
    ("paged-write", "float16"),
}
USUAL |= set(zip([name for name in SHAPES if "attention" in name][1:3], ("tf32", "bfloat16"), strict=True))


def check(gpu, op, dtype, choose):
    for case in cases(op, dtype):
        kernel = required_kernel("triton", case, gpu.info)
        assert_right(gpu, kernel, choose(kernel))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        some((name, dtype) in USUAL, name, dtype)
        for name, op in SHAPES.items()
        for dtype in (
            "tf32",
            "float16",
            "bfloat16",
            *(("float8_e4m3", "float8_e5m2") * bool(op.scaled_operands("forward"))),
        )
    ],
)
def test_it_is_right_at_its_default_tiles(gpu, name, dtype):
    check(gpu, SHAPES[name], dtype, lambda kernel: kernel.default_tile({}))


@pytest.mark.gpu
@pytest.mark.thorough
@pytest.mark.parametrize(
    "op", [*(random_op(seed) for seed in range(32) if seed % 8 in (0, 2, 4, 5, 6)), *SHAPES.values()]
)
def test_it_is_right_at_random_tiles(gpu, op):
    check(gpu, op, "float16", lambda kernel: random_tile(kernel, repr(kernel.case)))


@pytest.mark.gpu
@pytest.mark.every_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3"])
def test_a_long_sum_is_right_whole_and_split(gpu, dtype):
    kernel = required_kernel("triton", Case(Matmul(m=64, n=48, k=4112, transpose_b=True), "forward", dtype), gpu.info)
    for waves in (0, 1):
        tile = kernel.default_tile({"waves": waves})
        assert (kernel.blocking(tile).splits > 1) == bool(waves)
        assert_right(gpu, kernel, tile)


@pytest.mark.gpu
@pytest.mark.every_gpu
@pytest.mark.parametrize(("name", "dtype"), [("dense-aligned", "float8_e4m3"), ("attention-causal", "float16")])
def test_it_is_right_on_each_generation(gpu, capfd, name, dtype):
    try:
        check(gpu, SHAPES[name], dtype, lambda kernel: kernel.default_tile({}))
    except RuntimeError:
        # Triton emits this packed add for sm_90.
        if "a limit of the simulator: unsupported instruction add.s16x2" in capfd.readouterr().err:
            pytest.skip("this simulator lacks add.s16x2")
        raise


@pytest.mark.gpu
def test_a_users_triton_kernel_is_tuned_checked_and_timed_in_a_graph(cli):
    layer, plugin = "matmul m=70 n=48 k=40 transpose_b=true dtype=fp16", ROOT / "examples" / "triton_matmul.py"
    options = ["--backend", "triton", "--kernel", "my_matmul", "--trials", 2, "--samples", 2, "--format", "json"]
    (row,) = json.loads(cli("run", layer, "--plugin", plugin, *options).stdout)
    assert (row["status"], row["method"], row["exact"], row["tile_source"]) == ("ok", "graph", "passed", "tuned")


@pytest.mark.parametrize(("sm", "joins"), [(89, False), (90, True), (100, True)])
def test_it_joins_a_run_unasked_from_hopper_on(sm, joins):
    assert backends()["triton"].joins(structs.replace(device(90), architecture=f"sm_{sm}")) == joins


@pytest.mark.parametrize(
    ("driver", "assembler", "runs"),
    [("570.86 (CUDA 12.8)", "13.4", False), ("CUDA 12.4", "12.8", True), ("580.65 (CUDA 13.0)", "13.4", True)],
)
def test_it_stays_out_where_the_driver_cannot_load_its_code(monkeypatch, driver, assembler, runs):
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda sm: SimpleNamespace(version=assembler))
    hopper = structs.replace(device(90), driver=driver)
    assert backends()["triton"].joins(hopper) == runs
    for name in ("matmul", "attention"):
        reason = kernel_for("triton", Case(LARGE[name], "forward", "bfloat16"), hopper).unsupported()
        assert reason is None if runs else "needs driver 580" in reason


@pytest.mark.gpu
def test_a_users_triton_kernel_is_declined_where_the_driver_cannot_load_it(gpu, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda sm: SimpleNamespace(version="13.4"))
    monkeypatch.setattr("gpubench.devices.cuda.describe", lambda _: structs.replace(gpu.info, driver="CUDA 12.8"))
    with pytest.raises(Declined, match="needs driver 580"):
        backends()["triton"].adapt(lambda buffers: print, {})


def _latent(heads, **fields):
    return Attention(
        input=sequences(1, heads * 576), heads=heads, kv_heads=1, value_size=512, shared_values=True, **fields
    )


# Every one has its keys split, which leaves some splits with no key that a row sees.
SPLIT_CACHES = {
    "a latent cache at its real width": (_latent(64, batch=1, keys=270, page=64), {"x": 64, "y": 32, "warps": 8}),
    "values that are all of the keys": (
        Attention(input=sequences(1, 80), batch=1, heads=2, keys=270, page=1, shared_values=True, softcap=1.5),
        {"y": 32},
    ),
    "a window on ragged pages": (
        Attention(
            input=sequences(3, 64),
            batch=2,
            heads=4,
            kv_heads=1,
            key_lengths=[3, 500],
            page=32,
            window=290,
            causal=True,
            sinks=True,
        ),
        {"y": 16},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [some("window" in name, name) for name in SPLIT_CACHES])
def test_split_keys_are_right_on_a_cache(gpu, name):
    op, given = SPLIT_CACHES[name]
    kernel = required_kernel("triton", Case(op, "forward", "bfloat16"), gpu.info)
    tile = kernel.default_tile(given | {"waves": 4})
    assert kernel.splits(tile) > 1
    assert_right(gpu, kernel, tile)


@pytest.mark.gpu
def test_it_fills_in_unasked_for_what_the_default_backends_lack(workdir):
    from gpubench.runner.api import verify

    layer = "attention batch=1 steps=1 features=32 heads=2 keys=20 page=4 dtype=float16"
    assert [(case.backend, case.status) for case in verify(layer).cases] == [("triton", "ok")]


def test_a_tile_that_overflows_tensor_memory_is_impossible_and_does_not_compile():
    case = Case(Attention(input=sequences(8192, 4096), batch=1, heads=16, causal=True), "gradient", "bfloat16")
    blackwell, tile = kernel_for("triton", case, device(100)), {"x": 128, "y": 32, "warps": 8, "stages": 2}
    assert "tensor memory" in blackwell.impossible(tile)
    assert not blackwell.impossible(tile | {"x": 64}) and not kernel_for("triton", case, device(90)).impossible(tile)
    with pytest.raises(ValueError, match="columns of tensor memory, and a block has 512"):
        blackwell.cubin(blackwell.calls(tile)[-1].program)


LARGE = {
    "matmul": Matmul(m=4096, n=4096, k=4096, transpose_b=True),
    "dense": Dense(input=Vector(features=4096), batch=2048, units=4096),
    "conv": Conv(input=image(256, 14, 14), batch=128, filters=256, kernel=3, padding=1, stride=2, relu=True),
    "attention": Attention(input=sequences(4096, 4096), batch=2, heads=32, kv_heads=8, causal=True),
    "attention-192": Attention(input=sequences(2048, 16 * 192), batch=8, heads=16, value_size=128, causal=True),
    "attention-64": Attention(input=sequences(1024, 768), batch=8, heads=12),
}
OFTEN = {
    ("matmul", "forward", "bfloat16", 90),
    ("matmul", "forward", "bfloat16", 100),
    ("dense", "forward", "float8_e4m3", 90),
    ("conv", "gradient", "float16", 90),
    ("attention", "forward", "bfloat16", 90),
}


@pytest.mark.parametrize(
    ("name", "pass_", "dtype", "sm"),
    [
        some((name, pass_, dtype, sm) in OFTEN, name, pass_, dtype, sm)
        for name, op in LARGE.items()
        for pass_ in op.passes
        for dtype in (
            "tf32",
            "float16" if name == "conv" else "bfloat16",
            *["float8_e4m3"] * bool(op.scaled_operands(pass_)),
        )
        for sm in (90, 100)
    ],
)
def test_default_tiles_use_the_gpus_fastest_instructions_and_do_not_spill(name, pass_, dtype, sm, tmp_path):
    from triton.backends.nvidia.compiler import get_ptxas

    from gpubench.backends.triton.compiler import Specialised, compile_kernel

    kernel = kernel_for("triton", Case(LARGE[name], pass_, dtype), device(sm))
    programs = [call.program for call in kernel.calls(kernel.default_tile({}))]
    cores = [one for one in programs if isinstance(one.constants, Specialised) and one.source != "masked_rows"]
    assert cores
    for program in cores:
        compiled = compile_kernel(program, sm)
        ptx = compiled.asm["ptx"]
        assert {90: "wgmma.mma_async", 100: "tcgen05.mma"}[sm] in ptx
        assert ("cp.async.bulk.tensor" if name in ("matmul", "dense") else "cp.async") in ptx
        assert compiled.metadata.shared <= kernel.device.shared_bytes_per_block
        (tmp_path / "kernel.ptx").write_text(ptx)
        assembler = get_ptxas(sm).path
        command = [assembler, "-v", f"--gpu-name=sm_{sm}a", tmp_path / "kernel.ptx", "-o", tmp_path / "kernel.o"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "serialized" not in log and re.search(r"\b0 bytes spill stores", log), log
