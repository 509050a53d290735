"""A new op that updates a tensor in place, with its reference in NumPy, and a CPU kernel for it.

gpubench run examples/kv_cache.toml --plugin examples/kv_cache.py --device cpu
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpubench import plugin


@plugin.op
class AppendToCache(plugin.NumpyOp):
    name = "append_to_cache"
    updates = ("cache",)
    slots: int = 1024

    def shapes(self) -> dict[str, Any]:
        slot = plugin.Indices((self.batch,), below=self.slots)
        return {"x": self.shape, "slot": slot, "cache": (self.slots, *self.shape[1:])}

    def forward(self, x: np.ndarray, slot: np.ndarray, cache: np.ndarray) -> None:
        cache[slot] = x

    def read_share(self, pass_: str, name: str) -> float | None:
        """Only a batch's rows of the cache are touched, so only those count as traffic."""
        return self.batch / self.slots if name == "cache" else None


@plugin.kernel("append_to_cache", backend="cpu")
def row_by_row(case: plugin.Case, tile: dict[str, int], buffers: Any) -> Callable[[None], None]:
    def launch(stream: None) -> None:
        for row, slot in zip(buffers["x"], buffers["slot"], strict=True):
            buffers["cache"][slot] = row

    return launch
