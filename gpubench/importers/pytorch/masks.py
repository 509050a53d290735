"""Reads which keys a mask hides, or the scores that have had one applied."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpubench.importers.masks import Mask, covering

# Models hide a key by adding -1e3 or less to its score. No score that is seen comes near.
_HIDDEN_BELOW = -900
_SLAB_ELEMENTS = 2**22
# A mask that exists is read whole. One on the meta device may be larger than any memory, and then has slabs of
# its rows read from the first to the last, as many as make up a plane of 16,384 by 16,384.
MOST_META_SLABS = 2**28 // _SLAB_ELEMENTS

RowReader = Callable[[slice], Any]  # gives these queries' rows, in any shape that broadcasts to theirs


def mask_of(read: RowReader, plane: tuple[int, ...], most_slabs: float = math.inf) -> Mask:
    queries, keys = plane
    height = min(max(_SLAB_ELEMENTS // keys, 1), queries)
    starts = np.linspace(0, queries - height, int(min(math.ceil(queries / height), most_slabs))).round().astype(int)

    def slabs() -> Iterator[tuple[int, np.ndarray]]:
        for start in starts.tolist():
            rows = read(slice(start, start + height))
            seen = np.atleast_2d((~(rows < _HIDDEN_BELOW) if rows.is_floating_point() else rows != 0).cpu().numpy())
            planes = seen.reshape(-1, *seen.shape[-2:])
            yield start, np.broadcast_to(planes, (len(planes), height, keys))

    return covering(slabs(), queries, keys)


def mask_in(tensor: Any, plane: tuple[int, ...]) -> Mask:
    """From a tensor that has values."""
    compact = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if compact.is_floating_point() and not (compact < _HIDDEN_BELOW).any():
        return Mask()
    has_rows = compact.ndim > 1 and compact.shape[-2] > 1
    return mask_of(lambda rows: compact[..., rows, :] if has_rows else compact, plane)
