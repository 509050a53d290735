"""A block runs alpha or beta over one sequence.

A thread owns a few pairs in registers, and reads only its neighbour's label, from shared memory, where label j is in
slot j + 1. Emissions are fetched `ahead` frames at a time. Alpha's history is after a frame's emission, and beta's
before it.
"""

from typing import Any

from gpubench.backends.cuda.loss import LossConstants
from gpubench.backends.numba.language import FLOATS, INTEGERS, copier, cuda, f32, i32, inline, libdevice, u32
from gpubench.backends.numba.loss import NEVER, make_history_at, power_of_two
from gpubench.backends.product import ceil_div


@inline
def _plus(a: Any, b: Any) -> Any:
    top = libdevice.fmaxf(a[1], b[1])
    return cuda.fma(a[0], power_of_two(a[1] - top), b[0] * power_of_two(b[1] - top)), top


@inline
def _emitted(state: Any, log_probability: Any, barred: Any) -> Any:
    power = libdevice.rintf(log_probability * f32(1.44269504))
    # ln 2 in two parts, the first of few bits, so that the remainder is exact.
    rest = cuda.fma(power, f32(2.12194440e-4), cuda.fma(power, f32(-0.693359375), log_probability))
    bits = libdevice.float_as_int(state[0] * libdevice.fast_expf(rest))
    mantissa = libdevice.int_as_float(i32((bits & 0x7FFFFF) | 0x3F800000))
    return mantissa, state[1] + (power + barred) + f32(i32((bits >> 23) - 127))


def build(c: LossConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    steps, batch, classes, width, _, _, _, ahead = c
    frames, owned, history_at = steps * batch, ceil_div(width + 1, threads), make_history_at(c)
    pitch, copy_label, copy_pair = 2 * (owned * threads + 1), copier(2), copier(4)
    shared, held, fetched = 2 * pitch, 4 * owned, ahead * (owned + 1)

    def ctc_recursion(x: Any, lengths: Any, labels: Any, label_lengths: Any, normaliser: Any, history: Any) -> None:
        slots = cuda.shared.array(shared, f32, alignment=8)
        pairs, kept = cuda.local.array(held, f32, alignment=16), cuda.local.array(4, f32, alignment=16)
        rows, emissions = cuda.local.array(owned, u32), cuda.local.array(fetched, f32)
        barred, no_skip = cuda.local.array(owned, f32), cuda.local.array(owned, f32)
        thread, sequence, is_alpha = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x >> 1), u32(cuda.blockIdx.x & 1)
        length, count, label = u32(lengths[sequence]), u32(label_lengths[sequence]), u32(sequence * width)
        one, zero, never = f32(1), f32(0), f32(NEVER)
        for i in range(owned):
            j = u32(i * threads + thread)
            own, starts = u32(j + is_alpha - 1), j == (u32(0) if is_alpha else count)
            pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3] = (
                one,
                zero if starts else never,
                one,
                never,
            )
            rows[i], barred[i] = labels[u32(label + own)] * frames if own < count else 0, zero if own < count else never
            skips = u32(0) < j < count and labels[u32(label + j - 1)] != labels[u32(label + j)]
            no_skip[i] = zero if skips else never
        if thread < u32(2):
            edge = u32(thread * pitch + (0 if is_alpha else pitch - 2))
            slots[edge], slots[u32(edge + 1)] = one, never

        for first in range(u32(0), length, u32(ahead)):
            for a in range(ahead):
                number = min(u32(first + a), u32(length - 1))
                frame = u32((number if is_alpha else u32(length - 1 - number)) * batch + sequence)
                emissions[a] = x[u32((classes - 1) * frames + frame)] - normaliser[frame]
                for i in range(owned):
                    emissions[(i + 1) * ahead + a] = x[u32(rows[i] + frame)] - normaliser[frame]
            for number in range(u32(first), min(u32(first + ahead), length)):
                side = u32((number & 1) * pitch)
                for i in range(owned):
                    copy_label(slots, side + 2 * (i * threads + thread + is_alpha), pairs, 4 * i + 2)
                cuda.syncthreads()
                for i in range(owned):
                    j = u32(i * threads + thread)
                    copy_label(kept, 0, slots, side + 2 * (j + 1 - is_alpha))
                    blank, symbol = (pairs[4 * i], pairs[4 * i + 1]), (pairs[4 * i + 2], pairs[4 * i + 3])
                    symbol = _plus(_plus(symbol, blank), (kept[0], kept[1] + no_skip[i]))
                    blank = _plus(blank, (kept[0], kept[1]))
                    pairs[4 * i], pairs[4 * i + 1] = _emitted(blank, emissions[0], zero)
                    pairs[4 * i + 2], pairs[4 * i + 3] = _emitted(symbol, emissions[(i + 1) * ahead], barred[i])
                    (kept[0], kept[1]), (kept[2], kept[3]) = blank, symbol
                    if is_alpha:
                        copy_pair(kept, 0, pairs, 4 * i)
                    if j <= count:
                        t = u32(number) if is_alpha else u32(length - 1 - number)
                        copy_pair(history, history_at(is_alpha, sequence, t) + 4 * j, kept, 0)
                # Shifted down rather than indexed by the frame, which would take them out of registers.
                for a in range(fetched - 1):
                    emissions[a] = emissions[a + 1]

    return ctc_recursion, (FLOATS, *[INTEGERS] * 3, FLOATS, FLOATS)
