import numpy as np
import pytest

from gpubench.backends import kernel_for, load_backend
from gpubench.ops import Case, Conv, Ctc, Matmul
from gpubench.suite import Selection, expand, load_suite
from tests.conftest import some
from tests.shapes import (
    AWKWARD,
    WORKLOADS,
    assert_right,
    cases,
    image,
    random_op,
    random_tile,
    random_workload,
    sequences,
)


@pytest.mark.parametrize(
    "op",
    [*AWKWARD.values(), *WORKLOADS.values(), *map(random_op, range(160)), *map(random_workload, range(160))],
    ids=lambda op: op.name,
)
def test_any_shape_is_right_at_its_default_tile_and_a_random_one(cpu, op, monkeypatch):
    monkeypatch.setattr("gpubench.backends.cpu.tasks._GRAIN", 1)  # or these would all run on one thread
    if op.name not in load_backend("cpu"):
        pytest.skip(f"the CPU has no {op.name}")
    for case in cases(op):
        kernel = kernel_for("cpu", case, cpu.info)
        for tile in (kernel.default_tile({}), random_tile(kernel, repr(case))):
            assert_right(cpu, kernel, tile)


@pytest.mark.parametrize("threads", [1, 7])
def test_splits_of_the_depth_and_a_packed_left_operand_are_right(cpu, threads):
    conv = Conv(input=image(6, 20, 21), batch=32, filters=18, kernel=3, padding=1, groups=2, relu=True)
    for case in [*cases(conv), Case(Matmul(m=9, n=17, k=9001, count=2), "forward")]:
        kernel = kernel_for("cpu", case, cpu.info.model_copy(update={"units": threads}))
        assert_right(cpu, kernel, kernel.default_tile({"tasks": 8}))


@pytest.mark.parametrize("lanes", [some(False, "4"), "16"])
def test_the_vector_widths_of_neon_and_avx512_are_right(cli, lanes):
    arguments = ["--device", "cpu", "--batch", 35, "--batch", 32, "--all-tiles", "--trials", 4]
    assert "59 ok" in cli("verify", "smoke", *arguments, GPUBENCH_SIMD_LANES=lanes).stdout


def test_ctc_keeps_its_precision_over_120314_frames(cpu):
    kernel = kernel_for("cpu", Case(Ctc(input=sequences(120314, 134), batch=1, labels=61), "forward"), cpu.info)
    assert_right(cpu, kernel, kernel.default_tile({}))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_sparse_gradient_leaves_absent_features_untouched(device, request):
    from gpubench.measure.bench import Bench, Reference

    device, case = request.getfixturevalue(device), Case(WORKLOADS["sparse-dense"], "coefficient")
    kernel = kernel_for("cpu" if device.info.kind == "cpu" else "cupy", case, device.info)
    dw = device.download(Bench(device, kernel, Reference(case)).bind(kernel.default_tile({})).arrays["dw"])
    written = np.flatnonzero(~np.isnan(dw).all(1))
    assert written.tolist() == np.unique(case.op.integers()["x_indices"]).tolist() != list(range(len(dw)))


@pytest.mark.parametrize("layer", ["conv2", "pool5", "fc7"])
def test_a_large_case_has_its_hard_data_on_a_miniature_with_the_same_window(cpu, layer):
    for entry in expand(load_suite("alexnet"), Selection(layers=[layer], batches=[512])):
        kernel = kernel_for("cpu", entry.case, cpu.info)
        small, kept = kernel.miniature(), entry.case.shape.keys() - {"input", "batch", "filters", "units"}
        assert small.case.bytes < 5e6 and all(small.case.shape[name] == entry.case.shape[name] for name in kept)
        assert assert_right(cpu, small, kernel.default_tile({})).hard_data
