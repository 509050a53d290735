"""Many tiles as one array, so that a space of tens of thousands is costed without a Python loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Tile = dict[str, int]
# A value of one tile, or an array with that value for each of many. Arithmetic that takes one takes the other.
Each = Any


@dataclass(frozen=True)
class TileTable:
    names: tuple[str, ...]
    values: np.ndarray  # [tile, parameter]

    @classmethod
    def of(cls, space: Mapping[str, Sequence[int]], most: float = math.inf) -> "TileTable":
        """Every combination, the last parameter changing fastest, or a seeded sample of `most` from a larger space."""
        axes = [np.array(values, np.int64) for values in space.values()]
        if not axes:
            return cls((), np.zeros((1, 0), np.int64))
        if math.prod(map(len, axes)) <= most:
            columns = [column.ravel() for column in np.meshgrid(*axes, indexing="ij")]
        else:
            generator = np.random.default_rng(0)
            columns = [generator.choice(axis, int(most)) for axis in axes]
        return cls(tuple(space), np.array(columns).T)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[:, self.names.index(name)]

    def __iter__(self) -> Iterator[Tile]:
        return (dict(zip(self.names, row, strict=True)) for row in self.values.tolist())

    def take(self, rows: np.ndarray) -> "TileTable":
        """The tiles that a mask or an array of row numbers selects."""
        return TileTable(self.names, self.values[rows])

    def find(self, tile: Tile) -> int | None:
        """A tile's row, if it has one."""
        if tile.keys() != {*self.names}:  # it is another kernel's
            return None
        rows = np.flatnonzero((self.values == [tile[name] for name in self.names]).all(1))
        return int(rows[0]) if len(rows) else None

    def tile(self, row: int) -> Tile:
        return dict(zip(self.names, self.values[row].tolist(), strict=True))
