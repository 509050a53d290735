"""Normalises alpha times beta in each frame, into [position][frame]. The first frame's total is the likelihood.

A block owns `lanes` frames, and a few neighbouring threads share a frame's pairs.
"""

import math
from typing import Any

from gpubench.backends.cuda.loss import LossConstants
from gpubench.backends.numba.language import FLOATS, INTEGERS, cuda, f32, inline, libdevice, quotient, remainder, u32
from gpubench.backends.numba.loss import NEVER, make_history_at, power_of_two

_WARP = 0xFFFFFFFF


@inline
def _exponent(history: Any, alpha: int, beta: int) -> Any:
    return history[u32(alpha + 1)] + history[u32(beta + 1)]


@inline
def _weight(history: Any, alpha: int, beta: int, top: Any) -> Any:
    return history[u32(alpha)] * history[u32(beta)] * power_of_two(_exponent(history, alpha, beta) - top)


def build(c: LossConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    steps, batch, _, width, _, _, lanes, _ = c
    frames, share, history_at = steps * batch, threads // lanes, make_history_at(c)
    rounds = share.bit_length() - 1

    def ctc_occupancy(lengths: Any, label_lengths: Any, history: Any, occupancy: Any, y: Any) -> None:
        lane = remainder(cuda.threadIdx.x, share)
        frame = u32(cuda.blockIdx.x * lanes + quotient(cuda.threadIdx.x, share))
        sequence, t = remainder(frame, batch), quotient(frame, batch)
        pairs = u32(label_lengths[sequence] + 1 if t < u32(lengths[sequence]) else 0)
        alpha, beta = history_at(1, sequence, t), history_at(0, sequence, t)
        top, blanks, total = f32(NEVER), f32(0), f32(0)
        for j in range(lane, pairs, u32(share)):
            top = libdevice.fmaxf(top, _exponent(history, alpha + 4 * j, beta + 4 * j))
            if u32(j + 1) < pairs:
                top = libdevice.fmaxf(top, _exponent(history, alpha + 4 * j + 2, beta + 4 * j + 6))
        for turn in range(rounds):
            top = libdevice.fmaxf(top, cuda.shfl_xor_sync(_WARP, top, 1 << turn))
        for j in range(lane, pairs, u32(share)):
            blanks += _weight(history, alpha + 4 * j, beta + 4 * j, top)
            if u32(j + 1) < pairs:
                total += _weight(history, alpha + 4 * j + 2, beta + 4 * j + 6, top)
        for turn in range(rounds):
            blanks += cuda.shfl_xor_sync(_WARP, blanks, 1 << turn)
            total += cuda.shfl_xor_sync(_WARP, total, 1 << turn)
        if frame >= u32(frames):
            return
        total += blanks
        possible, inverse = top > f32(NEVER / 2), libdevice.frcp_rn(total)
        for j in range(lane, u32(width), u32(share)):
            value = f32(0)
            if possible & (u32(j + 1) < pairs):
                value = _weight(history, alpha + 4 * j + 2, beta + 4 * j + 6, top) * inverse
            occupancy[u32(j * frames + frame)] = value
        if lane == u32(0):
            occupancy[u32(width * frames + frame)] = blanks * inverse if possible else f32(0)
            if t == u32(0):
                y[sequence] = -cuda.fma(top, f32(0.693147181), libdevice.logf(total)) if possible else f32(math.inf)

    return ctc_occupancy, (INTEGERS, INTEGERS, FLOATS, FLOATS, FLOATS)
