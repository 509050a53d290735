"""RIGHT must pass as they are. INEXACT round more by design, and must pass once they say so."""

import numpy as np
import pytest

from tests.corpus import collector
from tests.corpus.layers import (
    CONV,
    CTC,
    EMBEDDING,
    LRN,
    LSTM,
    MATMUL,
    MAX_POOL,
    SOFTMAX,
    WIDE,
    lstm,
    max_pool,
    softmax,
    winograd,
)

RIGHT, binding, launching = collector()
INEXACT, inexact_binding, inexact = collector()


@launching(MATMUL)
def blas(op, b):
    np.matmul(b["x"], b["w"], out=b["y"])


@launching(WIDE)
def splits_the_sums_of_its_last_units(op, b):
    np.matmul(b["x"], b["w"].T, out=b["y"])
    b["y"][:, 2048:] = sum(b["x"][:, part::3] @ b["w"][2048:, part::3].T for part in range(3))


def _one_by_one(b, order):
    b["y"][:] = 0
    for k in order:
        b["y"] += b["x"][:, k, None] * b["w"][k]


@launching(MATMUL)
def sums_in_sequence(op, b):
    _one_by_one(b, range(op.k))


@launching(MATMUL)
def sums_in_reverse(op, b):
    _one_by_one(b, reversed(range(op.k)))


@binding(MATMUL)
def sums_in_another_order_every_time(op, b):
    generator = np.random.default_rng(0)
    return lambda: (lambda order: np.matmul(b["x"][:, order], b["w"][order], out=b["y"]))(generator.permutation(op.k))


@launching(MATMUL)
def skips_zeros(op, b):
    for x, y in zip(b["x"], b["y"], strict=True):
        y[:] = x[x != 0] @ b["w"][x != 0]


@launching(MATMUL)
def strassen(op, b):
    (p, q), (r, s) = (np.hsplit(half, 2) for half in np.vsplit(b["x"], 2))
    (e, f), (g, h) = (np.hsplit(half, 2) for half in np.vsplit(b["w"], 2))
    m1, m2, m3, m4 = (p + s) @ (e + h), (r + s) @ e, p @ (f - h), s @ (g - e)
    m5, m6, m7 = (p + q) @ h, (r - p) @ (e + f), (q - s) @ (g + h)
    b["y"][:] = np.block([[m1 + m4 - m5 + m7, m3 + m5], [m2 + m4, m1 - m2 + m3 + m6]])


@launching(CONV)
def winograd_2x2(op, b):
    data = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
    filters = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
    winograd(b, 2, (data, filters, [[1, 1, 1, 0], [0, 1, -1, -1]]))


@launching(SOFTMAX)
def softmax_in_sequence(op, b):
    softmax(b, total=lambda terms, axis, keepdims: np.cumsum(terms, axis)[:, -1:])


@launching(SOFTMAX)
def softmax_in_base_two(op, b):
    softmax(b, exp=lambda x: np.exp2(x * np.float32(np.log2(np.e))))


@launching(MAX_POOL)
def the_last_of_equal_maxima_wins(op, b):
    max_pool(op, b, beats=np.greater_equal)


@launching(MAX_POOL)
def starts_its_window_at_float32s_least(op, b):
    max_pool(op, b, start=np.finfo(np.float32).min)


@launching(EMBEDDING)
def clears_only_the_rows_present(op, b):
    b["dw"][b["x"]] = 0
    np.add.at(b["dw"], b["x"], b["dy"])


@launching(LSTM)
def plain_lstm(op, b):
    lstm(op, b)


@launching(LSTM)
def tanh_from_one_exponential(op, b):
    lstm(op, b, tanh=lambda v: 2 / (1 + np.exp(-2 * np.clip(v, -30, 30))) - 1)


@inexact(CONV)
def winograd_4x4(op, b):
    data = [
        [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
    ]  # fmt: skip
    filters = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
    back = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
    winograd(b, 4, (data, filters, back))


@inexact(CONV)
def fft(op, b):
    size = (16, 16)
    spectrum = np.einsum("ncij,kcij->nkij", np.fft.rfft2(b["x"], size), np.fft.rfft2(b["w"][..., ::-1, ::-1], size))
    b["y"][:] = np.fft.irfft2(spectrum, size)[..., 1:13, 1:13] + b["b"][:, None, None]


@inexact(LRN)
def running_sum_lrn(op, b):
    totals = np.cumsum(np.pad(b["x"] ** 2, ((0, 0), (3, 2), (0, 0), (0, 0))), axis=1)
    b["y"][:] = b["x"] * (op.k + op.alpha / op.size * (totals[:, 5:] - totals[:, :-5])) ** -op.beta


def _float32_arrivals(emissions, states):
    skips = np.where(np.r_[False, False, states[2:] != states[:-2]][: len(states)], 0, -np.inf).astype(np.float32)
    before, arrivals = np.full(len(states) + 2, -np.inf, np.float32), np.empty_like(emissions)
    before[2] = 0
    for arrival, emission in zip(arrivals, emissions, strict=True):
        arrival[:] = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), before[:-2] + skips)
        before[2:] = arrival + emission
    return arrivals


@inexact_binding(CTC)
def log_space_ctc(op, b):
    """The reference with its recursions in float32."""
    seen = {}

    def launch():
        if (key := b["x"].tobytes()) not in seen:  # only to keep this test short
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("gpubench.ops.ctc._arrivals", _float32_arrivals)
                seen[key] = op.reference("forward", b)
        for name, values in seen[key].items():
            b[name][:] = values

    return launch
