"""What the losses' kernels share. Logits are [class][frame], where a frame is one step of one sequence.

In CTC, each state's probability is a mantissa with an exponent of its own, renormalised at every frame;
docs/workloads.md says why. Pair j is blank j and the label after it (for alpha) or before it (for beta), which makes
the two recursions mirror images. Their history is [is alpha][sequence][step][pair], and a pair is four floats: the
blank's mantissa and exponent, then the label's.
"""

from typing import Any

from gpubench.backends.cuda.loss import LossConstants
from gpubench.backends.numba.language import f32, i32, inline, libdevice, quotient, remainder, u32

NEVER = -1e30  # the exponent of a probability of zero


@inline
def power_of_two(power: Any) -> Any:
    """2 to the power of a whole number up to 127. Under -126 it is zero."""
    return libdevice.int_as_float(i32((i32(libdevice.fmaxf(power, f32(-127))) + 127) << 23))


def make_is_live(c: LossConstants) -> Any:
    padded, batch = c.padded, c.batch

    @inline
    def is_live(frame: int, lengths: Any) -> bool:
        return bool(quotient(frame, batch) < u32(lengths[remainder(frame, batch)])) if padded else True

    return is_live


def make_history_at(c: LossConstants) -> Any:
    batch, steps, pitch = c.batch, c.steps, 4 * (c.width + 1)

    @inline
    def history_at(is_alpha: int, sequence: int, t: int) -> Any:
        return u32(((is_alpha * batch + sequence) * steps + t) * pitch)

    return history_at
