"""Storing new keys and values into the cache on the GPU: tiles and launch geometry."""

import math
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.elementwise import widest_vector
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.devices import DeviceInfo
from gpubench.ops import CacheWrite, Case


class WriteConstants(NamedTuple):
    """Mirrors Constants in cache_write.cu. A row is one head of one token."""

    dtype: str
    rows: int
    heads: int
    page: int
    size: int
    value_size: int  # 0 where the values are shared
    vector: int
    items: int


class CacheWriteKernel(CudaKernel):
    """A block has z threads, and each has x vectors of the keys and as many of the values."""

    buffer_layout, is_generic = PYTORCH, True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        op = case.op
        assert isinstance(op, CacheWrite)
        sizes = op.head_size, 0 if op.shared_values else op.value_features
        rows, vector = op.steps * op.batch * op.key_heads, widest_vector(case, math.gcd(*sizes))
        self.constants = WriteConstants(case.dtype, rows, op.key_heads, op.page_slots, *sizes, vector, 1)
        self.arguments = [name if name in case.tensors else None for name in ("k", "v", "slots", "k_cache", "v_cache")]

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 2, 4], "z": [128, 256]}

    def blocks(self, tile: Tile) -> int:
        c = self.constants
        return int(ceil_div(c.rows * max(c.size, c.value_size), c.vector * tile["x"] * tile["z"]))

    def calls(self, tile: Tile) -> list[Call]:
        program = Program("cache_write", self.constants._replace(items=tile["x"]), tile["z"])
        return [Call(program, (self.blocks(tile),), self.arguments)]


KERNELS = {"cache_write": Listed("cache_write", lambda case: CacheWriteKernel)}
