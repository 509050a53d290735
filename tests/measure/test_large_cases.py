"""What keeps a large case's checks quick and small on the host changes no answer."""

import tracemalloc

import numpy as np
import pytest

from gpubench.backends import Kernel, Launch, kernel_for
from gpubench.backends.kernel import Origin
from gpubench.backends.layouts import BATCH_LAST, Layout
from gpubench.measure import data, layout
from gpubench.measure.audit import Audit, verify
from gpubench.measure.bench import Bench
from gpubench.measure.check import check
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.reference import INTEGER, SEEDED, Reference
from gpubench.measure.repeats import period_of, repeated
from gpubench.measure.standard import bounds_for
from gpubench.ops import (
    Activation,
    Attention,
    BatchNorm,
    Case,
    Conv,
    Dense,
    Embedding,
    LayerNorm,
    Matmul,
    MaxPool,
    Rotary,
    Sequences,
    Tensor,
    Vector,
)
from gpubench.suite import Selection, expand, load_suite
from gpubench.worker.cases import CaseSubject
from tests.corpus.layers import WIDE
from tests.datasets import real_data
from tests.measure.test_check import Planted, right
from tests.shapes import assert_right, cases, image, sequences

LONG = {
    "conv": Conv(input=image(2, 5, 5), batch=40, filters=3, kernel=3, relu=True),
    "pool": MaxPool(input=image(2, 5, 5), batch=40, kernel=2),
    "units": Dense(input=Vector(features=9), batch=3, units=50, relu=True),
    "features": Dense(input=Vector(features=50), batch=3, units=4),
    "steps": Dense(input=sequences(45, 5, [45, 7]), batch=2, units=4),
    "matmul": Matmul(m=5, n=41, k=38, count=2, transpose_b=True),
    "embedding": Embedding(input=Sequences(steps=3, vocabulary=20), batch=2, units=40),
    "activation": Activation(input=sequences(40, 6), batch=1, function="silu", gated=True),
    "rotary": Rotary(input=sequences(40, 8), batch=2, heads=2),
    "layer_norm": LayerNorm(input=sequences(40, 8), batch=1),
    "batch_norm": BatchNorm(input=image(40, 2, 2), batch=3, relu=True),
    "attention": Attention(input=sequences(5, 80 * 4), batch=1, heads=80, kv_heads=40, causal=True),
}


def test_a_rival_s_results_do_not_stand_in_for_what_a_tile_leaves_unwritten(cpu, workdir):
    class Lazy(Kernel):
        def miniature(self):
            return Lazy(self.case.with_batch(1), self.device) if self.case.op.batch > 1 else None

        def bind(self, tile, buffers):
            rows = slice(tile["rows"])
            return Launch(lambda stream: np.maximum(buffers["x"][rows], 0, out=buffers["y"][rows]))

    case = Case(Activation(input=Vector(features=8), batch=4, function="relu"), "forward")
    subject = CaseSubject(Bench(cpu, Lazy(case, cpu.info), Reference(case)), {"rows": 3}, "lazy", is_timed=True)
    subject.add_rival({"rows": 4})
    subject.timer.replay()
    assert "nan instead of" in subject.findings([1.0], is_overwritten=False).failure


@pytest.fixture
def short_periods(workdir, monkeypatch):
    monkeypatch.setattr("gpubench.measure.repeats._LEAST_ELEMENTS", 1)
    monkeypatch.setattr("gpubench.measure.layout._PIECE_BYTES", 1000)


@pytest.mark.parametrize("whole_layer", [False, True])
@pytest.mark.parametrize("name", LONG)
def test_repeated_rows_expect_what_the_whole_reference_gives(short_periods, name, whole_layer):
    references = [Reference(case, whole_layer) for case in cases(LONG[name])]
    assert any(one.part(INTEGER) != one.case for one in references) or (whole_layer and name == "features")
    for reference in references:
        case, tensors = reference.case, reference.case.op.tensors()
        for dataset in [*reference.hard_sets, *[INTEGER] * case.op.is_exact]:
            inputs = {name: repeated(v, tensors[name].shape) for name, v in reference.inputs(dataset).items()}
            whole, found = data.data_for(case, inputs), reference.whole_data(dataset)
            for name in case.outputs:
                np.testing.assert_allclose(found.expected[name], whole.expected[name], rtol=1e-11, atol=1e-30)


@pytest.mark.parametrize("name", LONG)
def test_the_cpus_kernels_pass_on_repeated_rows(cpu, short_periods, name):
    kernel = kernel_for("cpu", cases(LONG[name])[name == "features" and 2], cpu.info)
    assert assert_right(cpu, kernel, kernel.default_tile({})).hard_data


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv", "units", "embedding"])
def test_a_gpus_kernels_pass_on_repeated_rows_that_arrive_in_pieces(gpu, short_periods, monkeypatch, name):
    monkeypatch.setattr("gpubench.measure.noise._LARGE", 1)
    monkeypatch.setattr(Reference, "whole_data", pytest.fail)
    kernel = kernel_for("cupy", Case(LONG[name], "forward", "float16"), gpu.info)
    assert assert_right(gpu, kernel, kernel.default_tile({})).hard_data


def test_no_two_rows_are_alike_in_both_exact_sets():
    reference = Reference(WIDE)
    exact_sets = [INTEGER, *(one for one in reference.hard_sets if one.is_exact)]
    assert [reference.part(one).op.units for one in (SEEDED, *exact_sets)] == [2200, 1019, 1021]
    for units in (40, 400, 128256, 3_000_000):
        reference = Reference(Case(Dense(input=Vector(features=1 << 16), batch=1, units=units), "forward"))
        first, second = (reference.part(one).op.units for one in exact_sets)
        assert second < units < np.lcm(first, second)


def test_rows_never_repeat_along_a_sum():
    case = Case(Conv(input=image(8, 99, 99), batch=128, filters=8, kernel=3), "coefficient")
    assert Reference(case).part(INTEGER).op.batch == 128


@pytest.mark.parametrize("shape", [(7, 4, 5), (3, 11, 5), (3, 4, 12)])
def test_one_changed_bit_anywhere_is_no_repeat(shape):
    period = np.random.default_rng(0).random((3, 4, 5), np.float32)
    whole = repeated(period, shape)
    assert np.array_equal(period_of(whole, period.shape), period)
    for place in np.ndindex(shape):
        changed = whole.copy()
        changed.view(np.uint32)[place] ^= 1
        assert period_of(changed, period.shape) is None


@pytest.mark.parametrize(
    ("tensor", "order"),
    [
        (Tensor((300, 3, 9, 31)), (1, 2, 3, 0)),
        (Tensor((2, 70000)), (1, 0)),
        (Tensor((513, 2, 300), "sequence"), (2, 0, 1)),
        (Tensor((270, 40, 3, 3), "weight"), (2, 3, 1, 0)),
        (Tensor((270, 40), "matrix"), (0, 1)),
        (Tensor((30, 3, 9, 310), axes=("batch", "channel", "row", "column")), (0, 2, 3, 1)),
        (Tensor((3, 5, 700, 8), axes=("batch", "channel", "row", "column")), (0, 2, 1, 3)),
    ],
)
def test_a_layout_made_in_pieces_is_the_transpose(monkeypatch, tensor, order):
    monkeypatch.setattr(layout, "_PIECE_BYTES", 400_000)
    values = np.arange(tensor.size, dtype=np.float32).reshape(tensor.shape)
    kept = Layout(tuple(tensor.axes[axis] for axis in order)) if tensor.axes else BATCH_LAST
    laid_out = layout.laid_out(tensor, values, kept, np.dtype(float))
    assert np.array_equal(laid_out, values.transpose(order))
    assert np.array_equal(layout.in_pytorchs_layout(tensor, laid_out, kept, values.dtype), values)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["units", "matmul", "embedding"])
def test_weights_kept_in_16_bits_give_the_same_reference(monkeypatch, name, dtype):
    case = Case(LONG[name], "forward", dtype)
    plain = real_data(case)
    monkeypatch.setattr("gpubench.measure.noise._LARGE", 1)
    compact = real_data(case)
    assert (plain.inputs["w"].itemsize, compact.inputs["w"].itemsize) == (4, 2)
    assert np.array_equal(compact.expected["y"], plain.expected["y"])
    assert np.array_equal(compact.magnitudes["y"], plain.magnitudes["y"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3"])
@pytest.mark.parametrize("terms", [2048, 14336])
def test_a_vast_products_float32_reference_passes_nothing_that_float64_would_fail(monkeypatch, dtype, terms):
    case = Case(Matmul(m=128, n=512, k=terms), "forward", dtype)
    precise, bounds = real_data(case), bounds_for(case)
    monkeypatch.setattr(data, "_VAST_FLOPS", 1)
    quick = real_data(case)
    exact = precise.inputs["x"].astype(float) @ precise.inputs["w"].astype(float)
    assert not np.array_equal(quick.expected["y"], precise.expected["y"]) or dtype == "float8_e4m3"
    farthest = np.abs(quick.expected["y"] - exact) + bounds.worst * quick.magnitudes["y"]
    assert (farthest <= bounds.worst * precise.magnitudes["y"]).all()
    assert check(case, {"y": case.precision.output.round(exact)}, quick, bounds).failure is None


def test_the_estimate_covers_what_an_audit_takes(cpu, workdir):
    case = Case(Dense(input=Vector(features=2048), batch=2, units=8192), "forward", "bfloat16")

    def in_parts(case, inputs, buffers):
        for units in np.split(np.arange(case.op.units), 64):
            part = {"x": inputs["x"], "w": inputs["w"][units], "b": inputs["b"][units]}
            buffers["y"][:, units] = case.op.reference("forward", {n: v.astype("f4") for n, v in part.items()})["y"]

    bench = Bench(cpu, Planted(case, cpu.info, in_parts), Reference(case))
    bench.kernel.origin = Origin.OWN
    tracemalloc.start()
    assert verify(bench, {}).verdict.failure is None
    peak_bytes = tracemalloc.get_traced_memory()[1] - case.memory_bytes  # the kernel copies its inputs
    tracemalloc.stop()
    assert peak_bytes < host_bytes(case)


@pytest.mark.parametrize("suite", ["llama3-8b-prefill", "llama3-8b-decode", "llama3-8b-training"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_model_is_not_too_large_for_a_host_of_four_cores_and_16_gb(monkeypatch, suite, dtype):
    monkeypatch.setattr("gpubench.measure.evaluation.thread_count", lambda: 4)
    assert max(host_bytes(entry.case) for entry in expand(load_suite(suite), Selection(dtypes=[dtype]))) < 12e9


@pytest.mark.parametrize(("distance", "said"), [(0, None), (1019, "on seeded data whose"), (1021, "on integer data")])
def test_a_case_that_is_timed_on_repeated_rows_still_tells_every_row_apart(cpu, workdir, distance, said):
    def confuses_two_units(case, inputs, buffers):
        buffers["y"][:] = inputs["x"].astype(float) @ inputs["w"].T
        buffers["y"][:, -1] = buffers["y"][:, -1 - distance]

    kernel = Planted(WIDE, cpu.info, confuses_two_units)
    kernel.miniature = lambda: Planted(Case(LONG["units"], "forward"), cpu.info, right)
    audit = Audit(Bench(cpu, kernel, Reference(WIDE)), {}, is_timed=True)
    audit.check_seeded()
    failure = audit.finish().verdict.failure
    assert failure.startswith(said) if said else failure is None


@pytest.mark.parametrize(("distance", "said"), [(0, None), (17, "rows repeat,"), (19, "rows repeat sooner,")])
def test_so_does_an_op_with_no_exact_check(cpu, short_periods, distance, said):
    def confuses_two_images(case, inputs, buffers):
        inputs["x"][-1] = inputs["x"][-1 - distance]
        right(case, inputs, buffers)

    case = Case(LONG["pool"], "forward")
    kernel = Planted(case, cpu.info, confuses_two_images)
    kernel.miniature = lambda: Planted(case.with_batch(2), cpu.info, right)
    audit = Audit(Bench(cpu, kernel, Reference(case)), {}, is_timed=True)
    audit.check_seeded()
    failure = audit.finish().verdict.failure
    assert said in failure if said else failure is None
