"""Finds the tightest pattern of the attention op that covers a mask."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

# Models hide a key by adding -1e3 or less to its score. No score that is seen comes near.
_HIDDEN_BELOW = -900
_SLAB_ELEMENTS = 2**22
MOST_ELEMENTS = 2**28  # of a tensor that is worked out whole: a plane of 16,384 by 16,384
# A mask that has to be worked out may be larger than any memory. Then only so many slabs of its rows are read.
MOST_SLABS = MOST_ELEMENTS // _SLAB_ELEMENTS


class Mask(NamedTuple):
    causal: bool = False
    window: int | None = None
    keys: int | None = None  # how many are left, if no query sees those at an end
    is_exact: bool = True  # the pattern shows no key that the mask hides
    has_unknowns: bool = False  # a part of it is not known until the model runs, and was taken to hide nothing


# Given the counts of queries and keys, which keys a value hides as attention's scores; None if that is not known.
MaskReader = Callable[[tuple[int, ...]], Mask | None]


class _Rows(NamedTuple):
    """For each query: the first and last key that it sees in any head or sequence, and the fewest that it sees."""

    query: np.ndarray
    first: np.ndarray
    last: np.ndarray
    fewest: np.ndarray


def keys_seen(values: Any, is_added: bool) -> Any:
    """From an array or a tensor of scores or what is added to them, or else of flags."""
    return ~(values < _HIDDEN_BELOW) if is_added else values != 0


def mask_of(seen_by: Callable[[slice], np.ndarray], plane: tuple[int, ...], most_slabs: float = math.inf) -> Mask:
    """Reads a mask in slabs of queries, spread from the first to the last.

    `seen_by` says which keys those queries see, in any shape that broadcasts to [..., query, key].
    """
    queries, keys = plane
    height = min(max(_SLAB_ELEMENTS // keys, 1), queries)
    starts = np.linspace(0, queries - height, int(min(math.ceil(queries / height), most_slabs))).round().astype(int)

    def slabs() -> Iterator[tuple[int, np.ndarray]]:
        for start in starts.tolist():
            seen = np.atleast_2d(seen_by(slice(start, start + height)))
            planes = seen.reshape(-1, *seen.shape[-2:])
            yield start, np.broadcast_to(planes, (len(planes), height, keys))

    return covering(slabs(), queries, keys)


def covering(slabs: Iterable[tuple[int, np.ndarray]], queries: int, keys: int) -> Mask:
    """Each slab is its first query's number, and which keys are seen as [head or sequence, query, key]."""
    rows = _Rows(*map(np.concatenate, zip(*(_rows(*slab) for slab in slabs), strict=True)))
    seeing = _Rows(*(column[rows.first <= rows.last] for column in rows))
    if not len(seeing.query):
        return Mask(is_exact=False)
    # Among patterns of equal work the first wins, which keeps the keys that a window has passed.
    ends = [(start, end) for start in (0, int(seeing.first.min())) for end in (keys, int(seeing.last.max()) + 1)]
    patterns = [_pattern(rows.query, seeing, queries, start, end) for start, end in ends]
    mask, shown = min(patterns, key=lambda pattern: pattern[1].sum())
    return mask._replace(keys=None if mask.keys == keys else mask.keys, is_exact=np.array_equal(shown, rows.fewest))


def _rows(start: int, seen: np.ndarray) -> _Rows:
    anywhere, keys = np.asarray(seen.any(0)), seen.shape[-1]
    first, last = np.where(anywhere.any(1), anywhere.argmax(1), keys), keys - 1 - anywhere[:, ::-1].argmax(1)
    return _Rows(start + np.arange(len(first)), first, last, np.count_nonzero(seen, axis=2).min(0))


def _pattern(every: np.ndarray, seeing: _Rows, queries: int, start: int, end: int) -> tuple[Mask, np.ndarray]:
    """The tightest over the keys from `start` to `end`, and how many keys it shows to `every` query."""
    keys = end - start
    if keys < queries:  # the queries are then not the last of the keys, which a window and a causal mask need
        return Mask(keys=keys), np.full(len(every), keys)
    positions = seeing.query + end - queries
    before, after = int((positions - seeing.first).max()), int((seeing.last - positions).max())
    reach = max(before, after)
    window = reach + 1 if reach + 1 < keys else None
    causal = after <= 0 and (queries > 1 or window is not None)
    positions = every + end - queries
    shown = np.minimum(positions + (0 if causal else reach) + 1, end) - np.maximum(positions - reach, start)
    return Mask(causal, window, keys), shown
