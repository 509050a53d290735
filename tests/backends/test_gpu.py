from importlib.util import find_spec

import pytest
from msgspec import structs

from gpubench.backends import default_backends, kernel_for, load_backend
from gpubench.devices import DeviceInfo
from gpubench.ops import PLAIN_DTYPES, Case, Conv, Ctc
from gpubench.suite import expand, load_suite
from tests.backends.contract import required_kernel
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

pytestmark = pytest.mark.gpu


def check(gpu, backend, op, dtype, default=True, random=True):
    for case in cases(op, dtype):
        kernel = required_kernel(backend, case, gpu.info)
        for tile in [kernel.default_tile({})] * default + [random_tile(kernel, repr(case))] * random:
            assert_right(gpu, kernel, tile)


@pytest.mark.parametrize("dtype", [some(dtype != "bfloat16", dtype) for dtype in PLAIN_DTYPES])
@pytest.mark.parametrize("name", AWKWARD)
def test_cupy_is_right_on_awkward_shapes(gpu, name, dtype):
    check(gpu, "cupy", AWKWARD[name], dtype, random=dtype == "float32")


@pytest.mark.parametrize("seed", [some(seed < 4, seed) for seed in range(32)])
def test_cupy_is_right_on_random_shapes_and_tiles(gpu, seed):
    for dtype in ("float32", ("tf32", "float16", "bfloat16")[seed % 3]):
        check(gpu, "cupy", random_op(seed), dtype, default=False)


# numba compiles slowly, so unless the tests are thorough it gets one example of each of its programs.
FOR_NUMBA = "conv-batch-7", "depthwise-halved", "decode-nn", "matmul-tt", "max-overlap", "avg-uneven", "lrn-even"


@pytest.mark.parametrize("name", [some(name in FOR_NUMBA, name) for name in AWKWARD])
def test_numba_is_right_on_awkward_shapes(gpu, name):
    check(gpu, "numba", AWKWARD[name], "float32", random=False)


@pytest.mark.parametrize("seed", [some(False, seed) for seed in range(100, 116)])
def test_numba_is_right_on_random_shapes_and_tiles(gpu, seed):
    check(gpu, "numba", random_op(seed), "float32", default=False)


@pytest.mark.parametrize("op", [*WORKLOADS.values(), *map(random_workload, range(16))], ids=lambda op: op.name)
def test_cupy_is_right_on_sequences_and_sparse_inputs(gpu, op):
    check(gpu, "cupy", op, "float32", default=op in WORKLOADS.values(), random=op not in WORKLOADS.values())


TILED = [name for name in WORKLOADS if "attention" in name or "norm" in name]
LAST_OF_ITS_OP = {op.name: name for name, op in WORKLOADS.items() if op.name not in ("gru", "rnn")}


@pytest.mark.parametrize(
    "op",
    [
        *(some(name in LAST_OF_ITS_OP.values() or "sparse" in name, op) for name, op in WORKLOADS.items()),
        *(some(False, random_workload(seed)) for seed in range(16, 24)),
    ],
    ids=lambda op: op.name,
)
def test_numba_is_right_on_sequences_and_sparse_inputs(gpu, op):
    check(gpu, "numba", op, "float32", default=op in WORKLOADS.values(), random=op not in WORKLOADS.values())


@pytest.mark.parametrize("name", [some(at % 2, name) for at, name in enumerate(TILED)])
def test_cupy_is_right_at_random_tiles_of_the_fused_kernels(gpu, name):
    check(gpu, "cupy", WORKLOADS[name], ("float16", "float32")[len(name) % 2], default=False)


@pytest.mark.parametrize("backend", ["cupy", "numba"])
def test_ctc_is_right_on_labels_longer_than_a_block(gpu, backend):
    check(gpu, backend, Ctc(input=sequences(800, 9), batch=1, labels=530), "float32", random=False)


@pytest.mark.every_gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [("depthwise-halved", "float32"), ("decode-nn", "float32"), ("conv-batch-7", "float16")]
)
def test_cupy_is_right_on_each_generation(gpu, name, dtype):
    check(gpu, "cupy", AWKWARD[name], dtype, random=False)


CCV_TILES = sorted({(entry.case.pass_, *entry.tile.values()) for entry in expand(load_suite("alexnet")) if entry.tile})


@pytest.mark.parametrize("backend", ["cupy", some(False, "numba")])
@pytest.mark.parametrize(("pass_", "x", "y", "z"), CCV_TILES)
def test_the_alexnet_suites_tiles_run_as_given(gpu, backend, pass_, x, y, z):
    kernel = kernel_for(backend, Case(AWKWARD["conv-strided"], pass_), gpu.info)
    tile = kernel.default_tile({"x": x, "y": y, "z": z})
    assert (tile["x"], tile["y"], tile["z"], kernel.impossible(tile)) == (x, y, z, None)
    assert_right(gpu, kernel, tile)


@pytest.mark.parametrize(("backend", "dtype"), [("cupy", "float32"), ("numba", "float32"), ("cupy", "float16")])
def test_split_k_is_right_in_every_pass(gpu, backend, dtype):
    op = Conv(input=image(96, 7, 6), batch=32, filters=128, kernel=3, stride=2, padding=1, relu=True)
    for case in cases(op, dtype):
        kernel = required_kernel(backend, case, structs.replace(gpu.info, units=100))
        tile = kernel.default_tile({"waves": 4})
        assert kernel.split(kernel.geometry(tile), 4)[0] > 1
        assert_right(gpu, kernel, tile)


def _reduced():
    """Each sequence or sparse example in each further dtype that a GPU backend claims for it."""
    if not find_spec("cupy"):
        return []
    device = DeviceInfo(kind="cuda", name="any", architecture="sm_80")
    return [
        pytest.param(backend, case, id=f"{backend}-{name}-{case.pass_}-{dtype}", marks=marks)
        for backend in default_backends("cuda")
        for name, op in WORKLOADS.items()
        if op.name in load_backend(backend)
        for turn, dtype in enumerate(sorted({*PLAIN_DTYPES} - {"float32"}))
        for marks in [() if _has_its_turn(op, turn) else pytest.mark.thorough]
        for case in cases(op, dtype)
        if dtype in (kernel := kernel_for(backend, case, device)).dtypes and not kernel.lacks()
    ]


def _has_its_turn(op, turn):
    """Every op runs in every dtype. Where it has many examples, they share the dtypes out."""
    alike = [other for other in WORKLOADS.values() if (other.name, other.extras) == (op.name, op.extras)]
    return op.name == "dense" or (alike.index(op) - turn) % min(len(alike), 3) == 0


@pytest.mark.parametrize(("backend", "case"), _reduced())
def test_every_other_dtype_that_a_backend_claims_is_right(gpu, backend, case):
    kernel = required_kernel(backend, case, gpu.info)
    assert_right(gpu, kernel, kernel.default_tile({}))
