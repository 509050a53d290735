"""The tensor-core bounds, against a model of how real tensor cores add."""

import numpy as np
import pytest

from gpubench.measure.check import check
from gpubench.measure.data import chained_data, data_for, real_inputs
from gpubench.measure.standard import bounds_for
from gpubench.ops import DTYPES, Case, Matmul
from tests.conftest import public
from tests.datasets import exact_data

# Terms in a block for 16 bits and for tf32, and the fraction bits to which a block's terms are cut.
RULES = {"ampere": (8, 4, 24), "hopper": (16, 8, 25)}
LEAST_EXPONENT = {"float16": -14, "bfloat16": -126, "tf32": -126}


def exponent(values, least):
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, least))


def tensor_core(a, b, start, dtype, rule):
    """The sums over the last axis of a times b, from `start`."""
    block, bits = RULES[rule][dtype == "tf32"], RULES[rule][2]
    a, b, total = a.astype(float), b.astype(float), start.astype(float)
    for first in range(0, a.shape[-1], block):
        left, right = a[..., first : first + block], b[..., first : first + block]
        sizes = exponent(left, LEAST_EXPONENT[dtype]) + exponent(right, LEAST_EXPONENT[dtype])
        unit = 2.0 ** (np.maximum(np.maximum(sizes.max(-1), exponent(total, -126)), -500) - bits)
        total = (np.trunc(left * right / unit[..., None]).sum(-1) + np.trunc(total / unit)) * unit
        last_place = 2.0 ** (np.maximum(exponent(total, -126), -126) - 23)
        total = np.trunc(total / last_place) * last_place
    return total


def product(case, inputs, rule, drop=0):
    a, b = inputs["x"][:, None, drop:], inputs["w"].T[None, :, drop:]
    y = tensor_core(a, b, np.zeros((case.op.m, case.op.n)), case.dtype, rule)
    return {"y": y.astype(DTYPES[case.dtype].storage).astype(np.float32)}


def test_the_model_gives_what_real_tensor_cores_gave():
    path = public("hardware/tensor_core_sums.npz")
    recorded, formats, checked = np.load(path), {"fp16": "float16", "bf16": "bfloat16", "tf32": "tf32"}, 0
    for gpu, form in {tuple(name.split(".")[:2]) for name in recorded}:
        if form in formats and (rule := {"A100": "ampere", "H100": "hopper"}.get(gpu)):
            a, b, c, d = (recorded[f"{gpu}.{form}.{part}"] for part in "abcd")
            np.testing.assert_array_equal(tensor_core(a, b, c.reshape(-1), formats[form], rule), d.reshape(-1))
            checked += 1
    assert checked == 6


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", LEAST_EXPONENT)
@pytest.mark.parametrize("terms", [16, 363, 9216])
def test_a_right_sum_passes_on_every_kind_of_data_and_a_dropped_term_does_not(terms, dtype, rule):
    case = Case(Matmul(m=8, n=8, k=terms), "forward", dtype)
    hard = [one for one in case.op.hard_data("forward", case.precision) if not one.is_exact]
    for data in (exact_data(case), *(data_for(case, real_inputs(case, hard=one)) for one in (None, *hard))):
        assert check(case, product(case, data.inputs, rule), data, bounds_for(case)).failure is None
        assert check(case, product(case, data.inputs, rule, drop=1), data, bounds_for(case)).failure


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", LEAST_EXPONENT)
@pytest.mark.parametrize("dominant", [1, 4096])
def test_in_a_chain_a_sum_of_one_sign_passes_and_one_short_of_a_hundredth_of_its_terms_does_not(dominant, dtype, rule):
    case = Case(Matmul(m=8, n=8, k=9216), "forward", dtype)
    inputs = {name: np.abs(values) for name, values in real_inputs(case).items()}
    inputs["x"][:, 0], inputs["w"][0] = dominant, 2.0**-7
    data = chained_data(case, inputs)
    assert check(case, product(case, inputs, rule), data, bounds_for(case)).failure is None
    assert check(case, product(case, inputs, rule, drop=92), data, bounds_for(case)).failure


def fp8_sums(a, b, block, promoted_every):
    """As Ada and Hopper add fp8 products: terms and sums keep 13 bits, until the kernel moves a sum to float32."""
    total = np.zeros(np.broadcast_shapes(a.shape, b.shape)[:-1], np.float32)
    for start in range(0, a.shape[-1], promoted_every):
        partial = np.zeros(total.shape)
        for first in range(start, min(start + promoted_every, a.shape[-1]), block):
            left, right = a[..., first : first + block].astype(float), b[..., first : first + block].astype(float)
            largest = np.maximum((exponent(left, -500) + exponent(right, -500)).max(-1), exponent(partial, -500))
            unit = 2.0 ** (np.maximum(largest, -500) - 13)
            partial = (np.trunc(left * right / unit[..., None]).sum(-1) + np.trunc(partial / unit)) * unit
            last_place = 2.0 ** (np.maximum(exponent(partial, -500), -500) - 13)
            partial = np.trunc(partial / last_place) * last_place
        total += partial.astype(np.float32)
    return total


@pytest.mark.parametrize("dtype", ["float8_e4m3", "float8_e5m2"])
@pytest.mark.parametrize(("block", "promoted_every"), [(16, 128), (32, 128), (16, 10**9)])
@pytest.mark.parametrize("terms", [32, 363, 9216])
def test_a_right_fp8_sum_passes_and_a_dropped_term_or_a_forgotten_scale_does_not(terms, block, promoted_every, dtype):
    case = Case(Matmul(m=24, n=24, k=terms), "forward", dtype)

    def failure(data, drop=0, factor=1):
        a, b = data.inputs["x"][:, None, drop:], data.inputs["w"].T[None, :, drop:]
        y = DTYPES["bfloat16"].round(factor * fp8_sums(a, b, block, promoted_every))
        return check(case, {"y": y}, data, bounds_for(case)).failure

    hard = [one for one in case.op.hard_data("forward", case.precision) if not one.is_exact]
    for data in (exact_data(case), *(data_for(case, real_inputs(case, hard=one)) for one in (None, *hard))):
        assert failure(data) is None and failure(data, factor=1 / data.inputs["w_scale"][0])
    assert failure(exact_data(case), drop=1)
