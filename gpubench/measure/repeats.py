"""Data whose rows repeat: a large case is launched whole, and its reference is that of a few rows.

A row is one index of an axis that no sum runs over, such as an image of the batch or a unit of a dense layer.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpubench.ops import Case, is_built_in
from gpubench.ops.op import Split
from gpubench.threads import spans, thread_map

# A period is a prime over these, so that no tile's width is a multiple of it, and chance still has room to find faults.
_LEAST_ROWS, _LEAST_ELEMENTS = 17, 1 << 20
_VAST_ROW, _LEAST_VAST_ROWS = 1 << 20, 3  # rows of so many elements, such as heads of attention, are dear
_TASK = 1 << 20  # elements that a thread fills or compares at once


def periods(case: Case, passes: Sequence[Case]) -> tuple[Case, Case]:
    """Two parts of the case, whose rows can repeat through all of `passes`; or the case itself, if that saves little.

    Their lengths are two primes whose product is over the axis's, so no two rows are alike under both.
    """
    written, tensors = {name for one in passes for name in one.outputs}, case.tensors
    splits = case.op.splits(case.pass_) if is_built_in(type(case.op)) else []

    def parts(split: Split) -> tuple[Case, Case]:
        row = sum(tensor.size // split.length for name, tensor in tensors.items() if name in split.axes)
        fewest = _LEAST_ROWS if row < _VAST_ROW else _LEAST_VAST_ROWS
        least = max(fewest, math.isqrt(split.length) + 1, _LEAST_ELEMENTS // row)
        if 2 * least > split.length:
            return case, case
        first, second = (replace(case, op=split.part(rows)) for rows in itertools.islice(_primes(least), 2))
        return first, second

    # Lengths and labels stay as the op gives them.
    fixed = {name for name, tensor in tensors.items() if tensor.role == "integers" and not tensor.may_repeat}
    choices = [parts(split) for split in splits if written <= split.axes.keys() and fixed.isdisjoint(split.axes)]
    return min([(case, case), *choices], key=lambda pair: pair[1].memory_bytes)


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def rows_of(period: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A period as a matrix. The whole array, of this shape, is a matrix of as many rows, in which each row cycles."""
    return period.reshape(math.prod(shape[: _axis(period.shape, shape)]), -1)


def _axis(period: tuple[int, ...], shape: tuple[int, ...]) -> int:
    (axis,) = (axis for axis, sizes in enumerate(zip(period, shape, strict=True)) if sizes[0] != sizes[1])
    return axis


def _blocks(matrix: np.ndarray, period: int) -> list[tuple[slice, slice]]:
    """Each starts at a whole number of periods."""
    rows, columns = matrix.shape
    width = min(columns, period * max(1, _TASK // period))
    return list(itertools.product(spans(rows, max(1, _TASK // width)), spans(columns, width)))


def fill_cyclically(source: np.ndarray, target: np.ndarray) -> None:
    """Fills each row of a matrix with its row of the source, again and again."""
    period = source.shape[1]

    def fill(block: tuple[slice, slice]) -> None:
        part, cycle = target[block], source[block[0]]
        times, rest = divmod(part.shape[1], period)
        part[:, : times * period].reshape(len(part), times, period)[...] = cycle[:, None]
        part[:, times * period :] = cycle[:, :rest]

    thread_map(fill, _blocks(target, period))


def repeated(period: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The whole array. One that is whole already is returned as it is."""
    if period.size == math.prod(shape):
        return period
    source, whole = rows_of(period, shape), np.empty(shape, period.dtype)
    fill_cyclically(source, whole.reshape(len(source), -1))
    return whole


def period_of(whole: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """The array's first rows, in this shape, if all of the others repeat them bit for bit."""
    rows = whole.view(f"u{whole.itemsize}").reshape(math.prod(shape[: _axis(shape, whole.shape)]), -1)
    period = math.prod(shape) // len(rows)
    later, earlier = rows[:, period:], rows[:, :-period]
    if all(thread_map(lambda block: np.array_equal(later[block], earlier[block]), _blocks(later, 1))):
        return rows[:, :period].reshape(shape).view(whole.dtype)
    return None
