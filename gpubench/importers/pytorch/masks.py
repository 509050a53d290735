"""Reads which keys a tensor hides, whether it is a mask or the scores that have had one applied."""

from typing import Any

import numpy as np

from gpubench.importers.masks import Mask, keys_seen, mask_of


def seen_in(rows: Any) -> np.ndarray:
    return np.asarray(keys_seen(rows, is_added=rows.is_floating_point()).cpu())


def mask_in(tensor: Any, plane: tuple[int, ...]) -> Mask:
    """From a tensor that has values."""
    compact = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    if compact.is_floating_point() and keys_seen(compact, is_added=True).all():
        return Mask()
    has_rows = compact.ndim > 1 and compact.shape[-2] > 1
    return mask_of(lambda rows: seen_in(compact[..., rows, :] if has_rows else compact), plane)
