"""The exact check of a kernel that rounds partial sums to 16 bits.

Its integers are 1 and -1, and one operand is so sparse that any part of a sum is a whole number which the format holds.
Several such sets together have each term once.
"""

import math
from functools import partial

import numpy as np

from gpubench.ops import Arrays, Case
from gpubench.ops.codes import Code
from gpubench.ops.hard import HardData

_DEVIATIONS = 8  # of a sum of random signs, that stay within the format's whole numbers
_ROWS_A_TERM = 16  # in how many of the operand's rows each term has to be, if not all of the sets are run


def largest_whole(case: Case) -> int:
    """Up to which the output's format holds every whole number."""
    return round(1 / case.precision.output.roundoff)


def set_count(case: Case) -> int:
    return math.ceil(case.op.terms(case.pass_) / (largest_whole(case) // _DEVIATIONS) ** 2)


def least_sets(case: Case) -> int:
    """How many of them have every term of the sum in some rows. Each row's terms are dealt out afresh."""
    rows = case.inputs[_thinned(case)].size / case.op.terms(case.pass_)
    return math.ceil(set_count(case) * min(1, _ROWS_A_TERM / rows))


def _thinned(case: Case) -> str:
    """An operand that is in every term. With several outputs, such as dw and db, that is the arriving gradient."""
    real = [name for name in case.op.reads(case.pass_) if not case.inputs[name].is_integer]
    if len(case.outputs) > 1 and case.op.ports.output_gradient in real:
        return case.op.ports.output_gradient
    packed = [name for name in real if case.inputs[name].code and not case.inputs[name].is_scale]
    operands = packed or [name for name in real if name != case.op.ports.output]
    return max(operands, key=lambda name: case.inputs[name].size)


def thinned_set(case: Case, turn: int) -> HardData:
    codes = {name: tensor.code for name, tensor in case.inputs.items() if tensor.code}
    change = partial(_change, _thinned(case), set_count(case), turn, codes)
    return HardData("sparse integers", change, is_exact=True, turn=turn)


def _change(thinned: str, count: int, turn: int, codes: dict[str, Code], inputs: Arrays) -> Arrays:
    inputs = inputs | {name: code.decode(inputs[name]) for name, code in codes.items()}
    signs = {name: np.sign(values) for name, values in inputs.items() if values.dtype.kind == "f"}
    if count > 1:
        signs[thinned] *= (
            np.random.default_rng(count).integers(count, size=signs[thinned].shape, dtype=np.int32) == turn
        )
    return signs | {name: code.encode(signs[name]) for name, code in codes.items()}


def is_small_enough(case: Case, expected: Arrays) -> bool:
    """Whether exact results bear out that nothing had to round. A plugin's op may have longer sums than it says."""
    return all(np.abs(values).max() < largest_whole(case) and not (values % 1).any() for values in expected.values())
