"""The pass that applies a ReLU's mask to dy and sums it for the bias, before a core whose copies can do neither."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpubench.backends.cuda.product import TiledProduct
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.product import ceil_div, round_up

_THREADS = 256
_LOADS = 8  # a thread


class MaskConstants(NamedTuple):
    """Mirrors Constants in mask.cu."""

    dtype: str
    vector: int
    masked: bool
    sums: bool
    copies: bool


@dataclass(frozen=True)
class Masking:
    calls: list[Call]
    right: str | int  # what the core reads
    end: int  # of the workspace

    @classmethod
    def of(cls, kernel: TiledProduct, splits: int) -> "Masking":
        case, product, start = kernel.case, kernel.product, kernel.parts_end(splits)
        right = start if product.mask else kernel.turning.argument(product.right.tensor)
        if not (product.mask or product.sums):
            return cls([], right, start)
        size, mask = case.tensors["dy"].size, "y" if "y" in case.inputs else None
        rows = case.tensors[product.sums].size if product.sums else 1
        length = size // rows
        vector = min(kernel.widest, length & -length)
        threads = min(_THREADS, round_up(ceil_div(length, vector), 32))
        chunks = ceil_div(length, vector * threads * _LOADS)
        partial = start + (round_up(size * case.precision.operands.itemsize, 256) if product.mask else 0)
        constants = MaskConstants(case.dtype, vector, mask is not None, product.sums is not None, bool(product.mask))
        arguments = "dy", mask, start, partial if chunks > 1 else product.sums, np.uint32(rows), np.uint32(length)
        calls = [Call(Program("mask", constants, threads), (rows * chunks,), arguments)]
        if product.sums and chunks > 1:
            calls.append(reduce_call(case, partial, product.sums, chunks))
        return cls(calls, right, partial + 4 * rows * chunks)
