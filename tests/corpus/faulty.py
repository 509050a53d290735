"""Each has one ordinary bug, and with its case is what its failure must say."""

import itertools

import numpy as np

from gpubench.ops import DTYPES
from gpubench.ops.window import taps
from tests.corpus import collector
from tests.corpus.layers import (
    AVG_POOL,
    DENSE,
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
)

FAULTY, binding, launching = collector()
STALE = "in bind or in an earlier launch"


@binding(MATMUL, STALE)
def works_in_bind(op, b):
    y = b["x"] @ b["w"]
    return lambda: np.copyto(b["y"], y)


@binding(SOFTMAX, STALE)
def finds_its_maxima_in_bind(op, b):
    peaks = b["x"].max(-1, keepdims=True)
    return lambda: softmax(b, peak=lambda x: peaks)


@binding(MATMUL, STALE)
def works_on_the_first_launch_only(op, b):
    launches = itertools.count()
    return lambda: next(launches) or np.matmul(b["x"], b["w"], out=b["y"])


@binding(MAX_POOL, STALE)
def replays_its_first_result(op, b):
    kept = {}

    def launch():
        if not kept:
            max_pool(op, b)
            kept.update(y=b["y"].copy(), argmax=b["argmax"].copy())
        b["y"][:], b["argmax"][:] = kept["y"], kept["argmax"]

    return launch


@binding(MATMUL, STALE)
def does_half_of_the_rows_after_the_first_launch(op, b):
    launches = itertools.count()

    def launch():
        rows = slice(op.m // 2 if next(launches) else None)
        b["y"][rows] = b["x"][rows] @ b["w"]

    return launch


@binding(MATMUL, STALE)
def never_resets_its_work_queue(op, b):
    queue = iter(range(op.m))
    return lambda: [np.matmul(b["x"][row], b["w"], out=b["y"][row]) for row in queue]


@binding(DENSE, "constant=")
def copies_its_weights_once(op, b):
    packed = b["w"].T.copy()
    return lambda: np.maximum(b["x"] @ packed + b["b"], 0, out=b["y"])


def _wrong_every(period):
    def bind(op, b):
        launches = itertools.count(1)

        def launch():
            np.matmul(b["x"], b["w"], out=b["y"])
            b["y"][3, 5] += next(launches) % period == 0

        return launch

    bind.__name__ = f"wrong_on_every_{period}th_launch"
    binding(MATMUL, "after repeated launches")(bind)


_wrong_every(10)
_wrong_every(17)


@launching(MATMUL, "large x")
def clamps_its_left_operand(op, b):
    b["y"][:] = np.clip(b["x"], -65504, 65504) @ b["w"]


@launching(MATMUL, "large w")
def clamps_its_right_operand(op, b):
    b["y"][:] = b["x"] @ np.clip(b["w"], -8, 8)


@launching(MATMUL, "tiny")
def holds_its_operands_in_fixed_point(op, b):
    x, w = (np.round(b[name].astype(float) * 2.0**32) / 2.0**32 for name in "xw")
    b["y"][:] = x @ w


@launching(MATMUL, "tiny")
def prunes_small_weights(op, b):
    b["y"][:] = b["x"] @ np.where(np.abs(b["w"]) < 1e-9, 0, b["w"])


@launching(MATMUL, "exact zeros")
def stops_at_a_zero(op, b):
    b["y"][:] = (b["x"] * np.cumprod(b["x"] != 0, axis=1, dtype=np.float32)) @ b["w"]


@launching(MATMUL, "seeded data")
def multiplies_in_tf32(op, b):
    b["y"][:] = DTYPES["tf32"].round(b["x"]) @ DTYPES["tf32"].round(b["w"])


@launching(DENSE, "large x")
def saturates_its_output(op, b):
    b["y"][:] = np.clip(b["x"] @ b["w"].T + b["b"], 0, 255)


@launching(WIDE, "large x")
def clamps_in_its_last_unit_only(op, b):
    np.matmul(b["x"], b["w"].T, out=b["y"])
    b["y"][:, -1] = np.clip(b["x"], -65504, 65504) @ b["w"][-1]


@launching(WIDE, "large w")
def clamps_in_every_unit_alike(op, b):
    b["y"][:] = (b["x"].astype(float) @ np.clip(b["w"], -8, 8).T).astype(np.float32)


@launching(WIDE, "exact zeros")
def skips_a_late_unit_that_starts_with_a_zero(op, b):
    done = (b["w"][:, 0] != 0) | (np.arange(op.units) < 2048)
    b["y"][:, done] = (b["x"] @ b["w"].T)[:, done]


def _takes_another_units_weights(distance, said):
    def launch(op, b):
        np.matmul(b["x"], b["w"].T, out=b["y"])
        b["y"][:, -1] = b["y"][:, -1 - distance]

    launch.__name__ = f"takes_the_weights_of_{distance}_units_before"
    launching(WIDE, said)(launch)


_takes_another_units_weights(1019, "seeded data")
_takes_another_units_weights(1021, "integer data")


@launching(SOFTMAX, "large logits")
def takes_off_no_maximum(op, b):
    softmax(b, peak=lambda x: np.zeros((len(x), 1), np.float32))


@launching(SOFTMAX, "large logits")
def takes_off_the_batchs_maximum(op, b):
    softmax(b, peak=lambda x: np.full((len(x), 1), x.max()))


@launching(SOFTMAX, "far negative logits")
def starts_its_maximum_at_zero(op, b):
    softmax(b, peak=lambda x: x.max(-1, keepdims=True, initial=0))


@launching(SOFTMAX, "large logits")
def clips_its_logits(op, b):
    softmax(b, seen=lambda x: np.clip(x, -1000, 1000))


@launching(SOFTMAX)
def takes_exponentials_in_float16(op, b):
    softmax(b, exp=lambda x: np.exp(x).astype(np.float16).astype(np.float32))


@launching(SOFTMAX, "large logits")
def floors_its_probabilities(op, b):
    softmax(b)
    np.minimum(b["y"], -np.log(np.float32(1e-12)), out=b["y"])


@launching(MAX_POOL, "all negative")
def starts_its_window_at_zero(op, b):
    max_pool(op, b, start=0)


@launching(MAX_POOL, "all negative")
def starts_its_window_at_minus_one(op, b):
    max_pool(op, b, start=-1)


@launching(MAX_POOL, "all negative")
def starts_its_window_at_float16s_least(op, b):
    max_pool(op, b, start=-65504)


@launching(AVG_POOL, "exact zeros")
def takes_zeros_for_padding(op, b):
    sums, counts = np.zeros_like(b["y"]), np.zeros_like(b["y"])
    for _, _, outputs, pixels in taps(*op.slides):
        sums[outputs] += b["x"][pixels]
        counts[outputs] += b["x"][pixels] != 0
    b["y"][:] = sums / counts


@launching(LRN, "exact zeros")
def divides_by_its_input(op, b):
    b["y"][:] = op.reference("forward", {"x": b["x"]})["y"] * b["x"] / b["x"]


@launching(EMBEDDING, "repeated tokens")
def overwrites_repeated_tokens(op, b):
    b["dw"][b["x"]] = b["dy"]


@launching(EMBEDDING, "repeated tokens")
def takes_token_zero_for_padding(op, b):
    b["dw"][:] = 0
    np.add.at(b["dw"], b["x"], b["dy"] * (b["x"] > 0)[..., None])


@launching(LSTM, "gates held open")
def clips_its_cell(op, b):
    lstm(op, b, kept=lambda cell: np.clip(cell, -10, 10))


@launching(LSTM, "saturated gates")
def overflows_in_tanh(op, b):
    lstm(op, b, tanh=lambda v: (np.exp(v) - np.exp(-v)) / (np.exp(v) + np.exp(-v)))


@launching(LSTM, "saturated gates")
def overflows_in_its_sigmoid(op, b):
    lstm(op, b, sigmoid=lambda v: np.exp(v) / (1 + np.exp(v)))


@launching(LSTM, "saturated gates")
def approximates_tanh_by_a_fraction_that_diverges(op, b):
    def fraction(v):
        s = v * v
        return v * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))

    lstm(op, b, tanh=fraction)


@launching(LSTM, "saturated gates")
def cuts_tanh_off_early(op, b):
    lstm(op, b, tanh=lambda v: np.where(np.abs(v) > 4, np.sign(v), np.tanh(v)))
