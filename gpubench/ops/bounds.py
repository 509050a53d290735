"""How far a right kernel's result may lie from the reference. docs/method.md derives these."""

import math
from dataclasses import dataclass

from gpubench.ops.dtypes import DType
from gpubench.ops.precision import Precision

ROUNDOFF = 2.0**-24
FP8_SUM_ROUNDOFF = 2.0**-13  # of a tensor core's sum of fp8 products, on Ada and Hopper
# A softmax's share that is smaller errs, in float16, as much as one of this size.
FLOAT16_LEAST_NORMAL = 2.0**-14


@dataclass(frozen=True)
class Bounds:
    """Limits on error over magnitude: for any one element, and for the root mean square of an output."""

    worst: float
    rms: float = math.inf
    # Whether an element's magnitude counts as at least its tensor's mean, for algorithms that mix elements' errors.
    is_normwise: bool = False
    # A library may store even a weight's gradient in this format, where gpubench's kernels keep float32.
    stored_as: DType | None = None


def sum_bounds(terms: int, roundings: float, precision: Precision, is_product: bool) -> Bounds:
    """For a sum of this many terms with random signs, which carries `roundings` float32 errors besides."""
    # Signs are random, so a float32 sum's error stays a few roundoffs of its magnitude however long it is.
    worst = ROUNDOFF * (min(terms + 2, 16) + roundings)
    if not is_product:
        return Bounds(worst)
    if precision.scaled:
        # Each block of terms is cut to 13 bits. So is the sum, which adds a bias unless it moves to float32 in time.
        # Past 30,000 terms it has to, since the bound stays under what all zeros would score.
        return Bounds(min(FP8_SUM_ROUNDOFF * (2 + math.sqrt(terms) / 8), 0.5 / math.sqrt(terms)))
    if precision.truncates:  # a bias, which grows with the sum
        return Bounds(2 * worst + ROUNDOFF * math.sqrt(terms) / 2)
    # In a very long sum tf32's worst element is no worse than float32's may be; only its typical element is.
    return Bounds(worst, 1.5 * ROUNDOFF)


def inexact_bounds(terms: int, roundings: float, precision: Precision) -> Bounds:
    """For an algorithm that rounds more by design, such as Winograd's or an FFT."""
    worst = 64 * ROUNDOFF * (min(terms + 2, 16) + roundings) + 12 * precision.operand_roundoff / math.sqrt(terms)
    worst += sum_bounds(terms, roundings, precision, True).worst if precision.scaled else 0
    # Capped well under what all zeros would score, which is about 1 / sqrt(terms).
    return Bounds(min(worst, 0.25 / math.sqrt(terms)), math.inf if precision.operand_roundoff else 40 * ROUNDOFF)


def coherent_growth(terms: int, precision: Precision) -> float:
    """How many times its own size a sum of products that do not cancel may count as, in the bounds' divisor.

    Each addition then errs at the size of the whole sum. Rounding errors walk at random; truncation's add up, by at
    most one roundoff a term.
    """
    if precision.truncates:
        return terms * ROUNDOFF / sum_bounds(terms, 0, precision, True).worst
    return math.sqrt(terms) / 2
