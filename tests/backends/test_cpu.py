import ctypes
import os
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from msgspec import structs

from gpubench.backends import kernel_for, load_backend
from gpubench.backends.cpu.slices import sliced
from gpubench.devices.cpu import simd
from gpubench.ops import AvgPool, Case, Conv, ConvTranspose, Ctc, Matmul, MaxPool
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

# Each takes a path of its own through the CPU's packing or its stores.
NARROW_PATHS = [
    Conv(input=image(3, 9, 15), batch=4, filters=3, kernel=3, stride=2, padding=1, groups=3, relu=True),
    Conv(input=image(3, 14, 50), batch=1, filters=16, kernel=7, stride=2, padding=3),
    *(Conv(input=image(17, 6, 21), batch=batch, filters=33, kernel=1, stride=2) for batch in (1, 7)),
    Conv(input=image(9, 6, 17), batch=1, filters=9, kernel=5, stride=2, padding=((2, 1), (4, 0)), groups=9),
    Conv(input=image(3, 6, 7), batch=19, filters=3, kernel=3, stride=2, padding=1, groups=3),
    MaxPool(input=image(3, 7, 19), batch=3, kernel=3, stride=(2, 1), padding=1),
    MaxPool(input=image(19, 7, 9), batch=17, kernel=3, stride=2, padding=1),
    Conv(input=image(70, 5, 9), batch=1, filters=67, kernel=(1, 2), stride=3),
    Conv(input=image(26, 41, 39), batch=3, filters=20, kernel=1, stride=(3, 2), groups=2),
    *(AvgPool(input=image(5, 3, 4), batch=batch, kernel=(3, 4)) for batch in (5, 35)),
]

# Each with the kernel of its forward, coefficient and gradient pass.
CHOICES = {
    "lanes": (
        Conv(
            input=image(29, 9, 13), batch=2, filters=29, kernel=(5, 4), stride=(2, 3), padding=1, groups=29, relu=True
        ),
        "Depthwise " * 3,
    ),
    "tiny-planes": (Conv(input=image(16, 3, 3), batch=1, filters=16, kernel=2, groups=16), "Depthwise " * 3),
    "few-filters": (Conv(input=image(67, 16, 17), batch=1, filters=3, kernel=3, padding=1), "Direct Direct Product"),
    "stem": (
        Conv(input=image(3, 40, 33), batch=5, filters=19, kernel=5, stride=2, padding=2, relu=True),
        "Direct " * 3,
    ),
    "in-place": (Conv(input=image(41, 8, 12), batch=16, filters=12, kernel=1), "Product Direct Product"),
    "masked": (Conv(input=image(41, 8, 12), batch=16, filters=7, kernel=1, relu=True), "Product Direct Product"),
    "depthwise-batch": (
        Conv(input=image(16, 5, 19), batch=32, filters=16, kernel=3, stride=2, padding=1, groups=16, relu=True),
        "Sliding Depthwise Depthwise",
    ),
    "deep": (
        Conv(input=image(70, 7, 9), batch=3, filters=77, kernel=3, padding=1, relu=True),
        "Indirect Product Product",
    ),
    "one-pixel": (Conv(input=image(67, 1, 1), batch=3, filters=45, kernel=1, relu=True), "Thin Product Thin"),
    "upsampling": (
        ConvTranspose(input=image(16, 5, 6), batch=1, filters=16, kernel=4, stride=2, padding=1, groups=16),
        "Depthwise " * 3,
    ),
}


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("threads", [1, 7])
def test_each_convolution_kernel_is_right_however_its_work_is_cut(cpu, name, threads, monkeypatch):
    monkeypatch.setattr("gpubench.backends.cpu.tasks._GRAIN", 1)
    op, chosen = CHOICES[name]
    for case, kind in zip(cases(op), chosen.split(), strict=True):
        kernel = kernel_for("cpu", case, structs.replace(cpu.info, units=threads))
        assert type(getattr(kernel, "mirror", kernel)).__name__ == f"{kind}Kernel"
        for given in ({}, {"z": 1}) if kind not in ("Product", "Thin") else ({},):
            assert_right(cpu, kernel, kernel.default_tile(given))


# Whole patches and rows in the padding, a batch that is cut, several chunks, strips of two widths, a long row.
FORWARD_CORNERS = [
    Conv(input=image(9, 2, 3), batch=2, filters=5, kernel=2, padding=((5, 0), (1, 20)), bias=False),
    Conv(input=image(35, 5, 6), batch=37, filters=103, kernel=3, padding=2, dilation=2, relu=True),
    Conv(input=image(268, 5, 7), batch=3, filters=38, kernel=1, groups=2),
    Conv(input=image(5, 4, 150), batch=4, filters=10, kernel=(2, 5), stride=2, padding=2, groups=5),
]


@pytest.mark.parametrize("kind", ["indirect.IndirectKernel", "sliding.SlidingKernel"])
@pytest.mark.parametrize("op", [*FORWARD_CORNERS, *(some(seed < 6, random_op(8 * seed)) for seed in range(80))])
def test_the_forward_kernels_are_right_on_shapes_that_they_are_not_chosen_for(cpu, kind, op, monkeypatch):
    """A miniature can be any such shape."""
    monkeypatch.setattr("gpubench.backends.cpu.tasks._GRAIN", 1)
    make = pkgutil.resolve_name(f"gpubench.backends.cpu.{kind}")
    for threads, given in ((1, {}), (7, {"z": 1}), (3, {"z": 40})):
        kernel = make(Case(op, "forward"), structs.replace(cpu.info, units=threads))
        assert_right(cpu, kernel, kernel.default_tile(given))


def test_a_sliding_miniature_runs_the_code_of_its_case(cpu):
    op = Conv(input=image(3, 227, 227), batch=32, filters=96, kernel=11, stride=4)
    kernel = kernel_for("cpu", Case(op, "forward"), cpu.info)
    small, tile = kernel.miniature(), kernel.default_tile({})
    assert small.case.bytes < kernel.case.bytes / 10 and assert_right(cpu, small, tile).hard_data
    assert not kernel.builds(tile)


def test_a_slice_has_the_tiles_of_its_case(cpu):
    """The weights' gradient of this layer is direct, and that of a few of its rows would be a product."""
    case = Case(Conv(input=image(262144, 400, 3), batch=1, filters=8, kernel=(21, 3)), "coefficient")
    kernel, of_a_slice = (kernel_for("cpu", one, cpu.info) for one in (case, sliced(case)))
    assert kernel.space().keys() != of_a_slice.space().keys()
    assert kernel_for("cpu", kernel.trial_case(), cpu.info).space() == kernel.space()


@pytest.mark.parametrize(
    "op",
    [
        *AWKWARD.values(),
        *NARROW_PATHS,
        *WORKLOADS.values(),
        *(some(seed < 60, make(seed)) for make in (random_op, random_workload) for seed in range(160)),
    ],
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
        kernel = kernel_for("cpu", case, structs.replace(cpu.info, units=threads))
        assert_right(cpu, kernel, kernel.default_tile({"tasks": 8}))


OTHER_X86_WIDTH = "8" if simd()[1] == 16 else "16"


@pytest.mark.thorough
@pytest.mark.parametrize("lanes", ["4", OTHER_X86_WIDTH])
def test_the_vector_widths_of_other_machines_are_right(cli, lanes):
    arguments = ["--device", "cpu", "--batch", 35, "--batch", 32, "--all-tiles", "--trials", 4]
    assert "skipped" not in cli("verify", "smoke", *arguments, GPUBENCH_SIMD_LANES=lanes).stdout


AT_ANOTHER_WIDTH = """
from gpubench.backends import kernel_for
from gpubench.devices import open_device
from gpubench.ops import OPS, Sequences
from tests.backends.test_cpu import CHOICES
from tests.shapes import AWKWARD, assert_right, cases
cpu = open_device("cpu")
names = "conv-stem", "conv-batch-7", "depthwise-halved", "decode-nt", "decode-nn", "avg-whole-3", "max-batch-1"
lstm = OPS["lstm"](input=Sequences(steps=3, features=5), batch=4, units=9)
for op in (*map(AWKWARD.get, names), *(CHOICES[name][0] for name in ("lanes", "deep")), lstm):
    for kernel in (kernel_for("cpu", case, cpu.info) for case in cases(op)):
        assert not kernel.impossible(tile := kernel.default_tile({}))
        assert_right(cpu, kernel, tile)
"""


@pytest.mark.parametrize("lanes", [some(False, "4"), OTHER_X86_WIDTH])
def test_so_are_their_kernels_for_small_batches(workdir, lanes):
    subprocess.run(
        [sys.executable, "-c", AT_ANOTHER_WIDTH], env=os.environ | {"GPUBENCH_SIMD_LANES": lanes}, check=True
    )


@pytest.mark.parametrize(("tasks", "threads"), [(1, 1), (5, 1), (2, 2), (37, 2), (37, 7), (8, 8)])
def test_every_task_runs_once_in_each_launch(tasks, threads):
    from gpubench.backends.cpu.tasks import Stage, launcher

    done = []
    task = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda settings, number, thread: done.append((number, thread)))
    launch = launcher([Stage(ctypes.cast(task, ctypes.c_void_p).value, np.zeros(1), tasks, threads)])
    launch(None)
    launch(None)
    assert sorted(number for number, _ in done) == sorted([*range(tasks)] * 2)
    assert {thread for _, thread in done} <= {*range(threads)}


@pytest.mark.thorough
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
