"""With quantised weights, the checks pass every way of being right, and catch the ways of being nearly so."""

import ml_dtypes
import numpy as np
import pytest

from gpubench.backends import Kernel, Launch
from gpubench.backends.kernel import Origin
from gpubench.measure.audit import verify
from gpubench.measure.bench import Bench, Reference
from gpubench.ops import Case, Dense, Vector
from gpubench.ops.quantised import FORMATS

FEATURES = 1024


def rounded(values, dtype=ml_dtypes.float8_e4m3fn):
    return np.clip(values, -448, 448).astype(dtype).astype(np.float32)


def with_scales(choose, dtype=ml_dtypes.float8_e4m3fn):
    def quantised(groups):
        scales = choose(np.abs(groups))
        return rounded(groups / scales, dtype) * scales

    return quantised


def largest(sizes):
    return np.maximum(sizes.max(2, keepdims=True), np.float32(1e-4))


def failure(cpu, weights, quantised=lambda groups: groups, change=lambda w: w, rounds_sums=False, batch=4):
    """Of a kernel that rounds its dequantised weights to bfloat16, with these steps put in."""
    op = Dense(input=Vector(features=FEATURES), batch=batch, units=256, bias=False, weights=weights)
    matrix = op.quantised

    class Own(Kernel):
        dtypes, weight_formats, origin = ("bfloat16",), tuple(FORMATS), Origin.OWN

        def bind(self, tile, buffers):
            def run(stream):
                with np.errstate(all="ignore"):
                    x = quantised(buffers["x"].astype(np.float32).reshape(batch, -1, matrix.group)).reshape(batch, -1)
                w = change(matrix.dequantised(buffers, np.float32))
                buffers["y"][...] = x @ w.astype(ml_dtypes.bfloat16).astype(np.float32).T

            return Launch(run)

    Own.rounds_sums, case = rounds_sums, Case(op, "forward", "bfloat16")
    return verify(Bench(cpu, Own(case, cpu.info), Reference(case)), {}).verdict.failure


@pytest.mark.parametrize(
    "quantised",
    [
        with_scales(lambda sizes: largest(sizes) / 448),
        with_scales(lambda sizes: np.exp2(np.ceil(np.log2(largest(sizes) / 447)))),
        lambda groups: groups,
    ],
    ids=["by the largest", "by a power of two", "not at all"],
)
def test_any_sound_quantising_of_the_activations_passes(cpu, quantised):
    assert failure(cpu, "fp8_block", quantised) is None


WRONG = {
    "one scale for all": with_scales(lambda sizes: largest(sizes).max() / 448),
    "a fixed scale": with_scales(lambda sizes: np.float32(2**-8)),
    "the largest of a part": with_scales(lambda sizes: largest(sizes[..., :-16]) / 448),
    "no floor under a scale": with_scales(lambda sizes: sizes.max(2, keepdims=True) / 448),
    "e5m2": with_scales(lambda sizes: largest(sizes) / 448, ml_dtypes.float8_e5m2),
    "a neighbour's scale": lambda x: x / largest(np.abs(x)) * np.roll(largest(np.abs(x)), 1, 1),
}


@pytest.mark.parametrize("rounds_sums", [False, True])
@pytest.mark.parametrize("fault", WRONG)
def test_unsound_quantising_is_caught(cpu, fault, rounds_sums):
    assert failure(cpu, "fp8_block", WRONG[fault], rounds_sums=rounds_sums)


@pytest.mark.parametrize("weights", ["fp8", "fp8_block"])
def test_a_row_of_zeros_is_among_the_data_of_one_token_too(cpu, weights):
    assert "nan" in failure(cpu, weights, WRONG["no floor under a scale"], batch=1)


@pytest.mark.parametrize("rounds_sums", [False, True])
@pytest.mark.parametrize("weights", FORMATS)
def test_one_lost_weight_is_caught(cpu, weights, rounds_sums):
    kept = np.ones((256, FEATURES), np.float32)
    kept[77, 901] = 0
    assert "y[" in failure(cpu, weights, change=lambda w: w * kept, rounds_sums=rounds_sums)


@pytest.mark.parametrize("weights", ["int4", "int8", "nvfp4"])
def test_rounding_the_dequantised_weights_is_no_fault(cpu, weights):
    assert failure(cpu, weights) is None
