"""Bugs that uniform noise hides in 16 bits, as plugins' PyTorch functions, and what the exact check is waived for."""

import numpy as np
import pytest

from gpubench.backends.kernel import Origin, Rounding
from gpubench.measure import thinning
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.measure.data import exact_inputs
from gpubench.ops import Case, Dense, Matmul, Vector
from gpubench.plugin import NumpyOp
from gpubench.plugin.kernels import function_maker
from gpubench.suite import expand, load_suite
from tests.corpus import Specimen
from tests.corpus.right import INEXACT


def case_of(spec):
    return expand(load_suite(spec))[0].case


def checked(cpu, spec, function, **declared):
    pytest.importorskip("torch")
    case = case_of(spec)
    kernel = function_maker(function, name="mine", **declared)(case, cpu.info)
    return verify(Bench(cpu, kernel, Reference(case, whole_layer=True)), {})


def _rms(x, w, statistic):
    wide = x.float()
    return (wide * (statistic(wide.square()) + 1e-5).rsqrt() * w).to(x.dtype)


def _attention(q, k, v, shares=lambda scores: scores.softmax(-1)):
    return (shares(q.float() @ k.float().mT * q.shape[-1] ** -0.5) @ v.float()).to(q.dtype)


def _with_two_swapped(v):
    return v[:, :, [*range(2000), 2001, 2000, *range(2002, v.shape[2])]]


def _above_a_floor(scores):
    shares = (scores - scores.amax(-1, keepdim=True).clamp(min=-5e4)).exp()
    return shares / shares.sum(-1, keepdim=True).clamp(min=1e-30)


def _divided_by_all_but_the_last(scores):
    shares = (scores - scores.amax(-1, keepdim=True)).exp()
    return shares / shares[..., :-1].sum(-1, keepdim=True).clamp(min=1e-3)


PRODUCT = "matmul m=16 n=16 k=28672 dtype=bfloat16"
NORM = "rms_norm batch=2 steps=8 features=4096 dtype=bfloat16 pass="
DECODE = "attention batch=2 steps=1 features=128 heads=2 keys=4096 pass=forward dtype=bfloat16"
FAULTY = {
    "a term too few": (PRODUCT, lambda x, w: x[:, :-1] @ w[:-1], "sparse integers"),
    "a term too many": (PRODUCT, lambda x, w: (x @ w).addmm(x[:, 9000:9001], w[9000:9001]), "sparse integers"),
    "one row's statistic": (NORM + "forward", lambda x, w: _rms(x, w, lambda squares: squares[0, 0].mean()), "on "),
    "part of a row": (
        NORM + "forward",
        lambda x, w: _rms(x, w, lambda squares: squares[..., :-1].mean(-1, keepdim=True)),
        "outliers",
    ),
    "no term through the statistic": (
        NORM + "gradient",
        lambda x, w: _rms(x, w, lambda squares: squares.mean(-1, keepdim=True).detach()),
        "on ",
    ),
    "a key skipped": (DECODE, lambda q, k, v: _attention(q, k[:, :, 1:], v[:, :, 1:]), "on "),
    "two values mixed up": (DECODE, lambda q, k, v: _attention(q, k, _with_two_swapped(v)), "on "),
    "a key not in the divisor": (DECODE, lambda q, k, v: _attention(q, k, v, _divided_by_all_but_the_last), "on "),
    "a finite sentinel": (DECODE, lambda q, k, v: _attention(q, k, v, _above_a_floor), "far negative"),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_that_noise_hides_is_caught(cpu, workdir, name):
    spec, function, said = FAULTY[name]
    failure = checked(cpu, spec, function).verdict.failure
    assert failure and said in failure and "declare" not in failure, failure


class OwnNorm(NumpyOp):
    name = "own_norm"

    def shapes(self):
        return {"x": self.shape, "y": self.shape}

    def forward(self, x):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("part", "said"), [(np.s_[:], None), (np.s_[:1], "rows that differ"), (np.s_[:, :-64], "outliers")]
)
def test_a_plugins_own_op_gets_such_data_too(cpu, workdir, part, said):
    def launch(b):
        x = b["x"].astype(np.float32)
        b["y"][:] = x / np.sqrt(np.mean(x[part] ** 2, -1, keepdims=True) + 1e-5)

    case = Case(OwnNorm(input=Vector(features=16384), batch=4), "forward", "bfloat16")
    failure = Specimen(case, lambda op, b: lambda: launch(b)).checked(cpu, rounds_sums=True).verdict.failure
    assert said in failure if said else failure is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_library_that_may_be_inexact_is_not_excused_a_lost_term(cpu, workdir, dtype):
    def launch(b):
        b["y"][:] = b["x"][:, 1:].astype(np.float32) @ b["w"][1:].astype(np.float32)

    short = Specimen(case_of(f"matmul m=64 n=64 k=8192 dtype={dtype}"), lambda op, b: lambda: launch(b))
    assert short.checked(cpu, origin=Origin.VENDOR, rounds_sums=True, may_be_inexact=True).exact == "failed"


def test_a_library_may_miss_the_exact_check_only_where_it_has_an_inexact_algorithm_and_the_result_says_so(cpu, workdir):
    found = INEXACT["fft"].checked(cpu, origin=Origin.VENDOR, may_be_inexact=True)
    assert (found.verdict.failure, found.exact, found.rounding) == (None, "skipped", Rounding.INEXACT)
    assert INEXACT["fft"].checked(cpu, origin=Origin.VENDOR).exact == "failed"


def test_a_term_lost_from_a_long_float32_sum_is_not_taken_for_an_inexact_algorithm(cpu, workdir):
    def launch(b):
        b["y"][:] = b["x"].astype(float) @ b["w"]
        b["y"][0, 0] -= b["x"][0, 0] * b["w"][0, 0]

    short = Specimen(case_of("matmul m=4 n=4 k=400000"), lambda op, b: lambda: launch(b))
    assert "declare" not in short.checked(cpu).verdict.failure
    assert short.checked(cpu, inexact=True).exact == "failed"


def test_a_kernel_on_buffers_that_rounds_its_halves_is_told_what_to_declare_and_keeps_its_exact_check(cpu, workdir):
    def halves(lost):
        def launch(b):
            x, w = b["x"].astype(np.float32), b["w"].astype(np.float32)
            first, second = ((x[:, k] @ w[k]).astype(b["y"].dtype) for k in (slice(lost, 4096), slice(4096, None)))
            b["y"][:] = first + second

        return Specimen(case_of("matmul m=16 n=16 k=8192 dtype=bfloat16"), lambda op, b: lambda: launch(b))

    assert "declare rounds_sums=True" in halves(0).checked(cpu).verdict.failure
    found = halves(0).checked(cpu, rounds_sums=True)
    assert (found.verdict.failure, found.exact) == (None, "passed")
    assert "declare" not in halves(1).checked(cpu).verdict.failure
    assert halves(1).checked(cpu, rounds_sums=True).exact == "failed"


@pytest.mark.parametrize(
    ("case", "thinned"),
    [
        (Case(Matmul(m=3, n=5, k=5000), "forward", "bfloat16"), "w"),
        (Case(Dense(input=Vector(features=9), batch=5000, units=4), "coefficient", "bfloat16"), "dy"),
    ],
)
def test_the_sparse_sets_together_have_each_term_once(case, thinned):
    sets = [exact_inputs(case, hard=thinning.thinned_set(case, turn)) for turn in range(thinning.set_count(case))]
    assert len(sets) == 5 and (sum(np.abs(inputs[thinned]) for inputs in sets) == 1).all()
    assert all(np.abs(inputs["x"]).min() == 1 for inputs in sets)
