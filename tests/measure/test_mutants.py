"""The checks catch the faults that general rules derive from each op's reference, at a model's sizes."""

import numpy as np
import pytest

from benchmarks.mutants import TARGET, real_cases, score
from benchmarks.mutation import mutants_of
from gpubench.measure.data import real_inputs
from gpubench.ops import OPS, Case, RmsNorm, Vector, is_built_in
from tests.shapes import AWKWARD, WORKLOADS

NAMES = [name for name, kind in OPS.items() if is_built_in(kind) and not kind.is_probe]
EXAMPLES = [*AWKWARD.values(), *WORKLOADS.values()]
_SAMPLE = 3  # of each case's
# Some faults change a long sum by less than any rounding, unless the data happens to single out their very term.
_LEAST_FOR_ONE_OP = 0.9


@pytest.mark.parametrize("name", NAMES)
def test_every_axis_has_a_name(name):
    assert all(tensor.axes for op in EXAMPLES if op.name == name for tensor in op.tensors().values())
    assert real_cases(name, "bfloat16", EXAMPLES)


def test_a_sample_of_every_ops_mutants_is_caught_in_bfloat16():
    scores = {case: score(case, _SAMPLE) for name in NAMES for case in real_cases(name, "bfloat16", EXAMPLES)}
    survivors = [
        f"{case.op.name} {case.pass_}: {one.where}" for case, found in scores.items() for one in found.survivors
    ]
    assert all(found.caught for found in scores.values()), survivors
    assert len(survivors) <= (1 - TARGET) * _SAMPLE * len(scores), survivors


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", NAMES)
def test_all_of_an_ops_mutants(name, dtype):
    scores = [score(case) for case in real_cases(name, dtype, EXAMPLES)]
    caught, survivors = sum(one.caught for one in scores), [mutant.where for one in scores for mutant in one.survivors]
    assert caught >= _LEAST_FOR_ONE_OP * (caught + len(survivors)), survivors


def test_the_rules_give_the_faults_that_they_name():
    case = Case(RmsNorm(input=Vector(features=8), batch=3, eps=1e-30), "forward")
    inputs = {name: values.astype(float) for name, values in real_inputs(case).items()}
    x, w = inputs["x"], inputs["w"]
    results = [(mutant.rule, mutant.run(inputs)["y"]) for mutant in mutants_of(case, inputs)]
    wanted = {
        "another row's statistic": x * np.mean(x[0] ** 2) ** -0.5 * w,
        "reduce over a part": x * (np.sum(x[:, :4] ** 2, 1, keepdims=True) / 8) ** -0.5 * w,
        "swap an index": x * np.mean(x**2, 1, keepdims=True) ** -0.5 * w[[1, 0, *range(2, 8)]],
    }
    for rule, y in wanted.items():
        assert any(rule == own and np.allclose(y, found) for own, found in results), rule


def test_without_the_hard_data_a_norms_mutants_survive(monkeypatch):
    monkeypatch.setattr(RmsNorm, "hard_data", lambda *arguments: [])
    found = score(real_cases("rms_norm", "bfloat16")[0], 30)
    assert len(found.survivors) > (1 - _LEAST_FOR_ONE_OP) * 30
