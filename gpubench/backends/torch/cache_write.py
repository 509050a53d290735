"""New keys and values go into the cache by `index_copy_`. Their rows are found once, as for all of a step's layers."""

from typing import Any

import torch

from gpubench.backends import Tile
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.vendor import PassFunction, Tensors
from gpubench.ops import CacheWrite


def _write(lines: Any, caches: list[Any], new: list[Any]) -> None:
    for cache, rows in zip(caches, new, strict=True):
        cache.index_copy_(0, lines, rows)


class TorchCacheWrite(Fusable):
    def space(self) -> dict[str, list[int]]:
        return {name: values for name, values in super().space().items() if name != "channels_last"}

    def hidden_bytes(self) -> int:
        return 2 * self.case.bytes

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op, slots = self.case.op, tensors["slots"].long()[..., None]
        assert isinstance(op, CacheWrite)
        heads = torch.arange(op.key_heads, device=slots.device)
        lines = ((slots // op.page_slots * op.key_heads + heads) * op.page_slots + slots % op.page_slots).flatten()
        whole = tuple(tensors[name] for name in self.outputs)
        caches = [cache.flatten(0, 2) for cache in whole]
        new = [tensors[name.removesuffix("_cache")].flatten(0, 2) for name in self.outputs]
        write = self.form(tile, _write)

        def run() -> tuple[Any, ...]:
            write(lines, caches, new)
            return whole

        return run


KERNELS = {"cache_write": TorchCacheWrite}
