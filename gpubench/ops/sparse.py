"""A matrix in compressed sparse rows: three tensors named after it, and their seeded pattern."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpubench.ops.op import Arrays, Tensor


def share_hit(choices: int, draws: float) -> float:
    """The share of some choices that random draws are expected to pick at least once."""
    return -math.expm1(-draws / choices)


@dataclass(frozen=True)
class Csr:
    name: str
    rows: int
    columns: int
    density: float

    @property
    def count(self) -> int:
        return max(1, round(self.density * self.rows * self.columns))

    @property
    def names(self) -> tuple[str, str, str]:
        return f"{self.name}_starts", f"{self.name}_indices", f"{self.name}_values"

    def tensors(self) -> dict[str, Tensor]:
        starts, entries = Tensor((self.rows + 1,), "integers", axes=(f"{self.name}_row",)), (f"{self.name}_entry",)
        indices, values = Tensor((self.count,), "integers", axes=entries), Tensor((self.count,), "matrix", axes=entries)
        return dict(zip(self.names, (starts, indices, values), strict=True))

    def pattern(self, untidy: bool = False) -> Arrays:
        """Uniformly random. An untidy one has unsorted indices, repeated ones, and an empty second row."""
        generator = np.random.default_rng([self.rows, self.columns, ord(self.name[0])])
        cells = np.sort(generator.choice(self.rows * self.columns, self.count, replace=False, shuffle=False))
        row, indices = np.divmod(cells, self.columns)
        if untidy:
            row[row == 1] += self.rows > 2
            indices = indices[np.lexsort((generator.random(self.count), row))]
            indices[1::64] = indices[:-1:64]
        starts = np.searchsorted(row, np.arange(self.rows + 1))
        return {self.names[0]: starts.astype(np.int32), self.names[1]: indices.astype(np.int32)}

    def matrix(self, arrays: Arrays) -> Any:
        """As SciPy's, in which repeated indices add up."""
        from scipy.sparse import csr_array

        starts, indices, values = (arrays[name] for name in self.names)
        return csr_array((values, indices, starts), (self.rows, self.columns), copy=True)
