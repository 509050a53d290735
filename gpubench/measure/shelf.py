"""Keeps arrays that are dear to make, within a limit on memory."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

Kept = TypeVar("Kept")


def _size_bytes(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.nbytes
    return sum(map(_size_bytes, item.values() if isinstance(item, Mapping) else item or ()))


class Shelf:
    """A full shelf takes nothing more. The tuner visits cases in a cycle, so evicting the oldest would never hit."""

    def __init__(self, room_bytes: int = 0) -> None:
        self._room_bytes = room_bytes
        self._items: dict[tuple[Hashable, Hashable], Any] = {}
        self._used_bytes = 0

    def get(self, owner: Hashable, what: Hashable, make: Callable[[], Kept]) -> Kept:
        """The kept item, or else what `make` gives: arrays in tuples and mappings. Callers must not change them."""
        if (key := (owner, what)) in self._items:
            kept: Kept = self._items[key]
            return kept
        item = make()
        if self._used_bytes + _size_bytes(item) <= self._room_bytes:
            self._items[key] = item
            self._used_bytes += _size_bytes(item)
        return item

    def keep_only(self, owner: Hashable) -> None:
        self._items = {key: item for key, item in self._items.items() if key[0] == owner}
        self._used_bytes = _size_bytes(self._items)

    def clear(self) -> None:
        self._items, self._used_bytes = {}, 0
