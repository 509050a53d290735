"""The launch that adds up the splits of a sum, and applies a product's epilogue."""

from typing import NamedTuple

import numpy as np

from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.product import ceil_div
from gpubench.ops import Case

_THREADS = 256


class ReduceConstants(NamedTuple):
    dtype: str
    vector: int
    bias: bool
    relu: bool


def reduce_call(
    case: Case, parts: int | None, out: str, splits: int, bias: str | None = None, relu: bool = False,
    rows: int = 1, pitch: int = 0,
) -> Call:  # fmt: skip
    """The call that sums `splits` partial outputs into `out`, and applies the bias and ReLU.

    Each of `rows` rows has one bias. In `parts` they are `pitch` apart, if that is more than their length.
    """
    tensor = case.tensors[out]
    row = tensor.size // rows
    # Many splits of a small output are better spread over more threads.
    vector = 4 if row % 4 == 0 and tensor.size >= 1024 * splits else 1
    constants = ReduceConstants(case.dtype_of(tensor, written=True).name, vector, bias is not None, relu)
    counts = map(np.uint32, (tensor.size, splits, row, max(pitch, row)))
    grid = (ceil_div(tensor.size, vector * _THREADS),)
    return Call(Program("reduce", constants, _THREADS), grid, (parts, bias, out, *counts))
