"""Copies new keys and values, [token][head][feature], to their slots in the cache, [page][head][slot][feature].

A program owns a run of `width` elements of each.
"""

import triton
import triton.language as tl

from gpubench.backends import Tile
from gpubench.backends.cuda.cache_write import CacheWriteKernel
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.triton.compiler import Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen


@triton.jit
def _copy(source: tl.tensor, slots: tl.tensor, cache: tl.tensor, size: tl.constexpr, C: tl.constexpr) -> None:
    starts = tl.program_id(0) * C.width + tl.arange(0, C.width // C.vector) * C.vector
    rows, lanes = starts // size, tl.arange(0, C.vector)[None, :]
    slot = tl.load(slots + rows // C.heads, rows < C.rows, 0)
    lines = (slot // C.page * C.heads + rows % C.heads) * C.page + slot % C.page
    places, exists = tl.multiple_of(lines * size + starts % size, C.vector), (rows < C.rows)[:, None]
    tl.store(cache + places[:, None] + lanes, tl.load(source + starts[:, None] + lanes, exists), exists)


@triton.jit
def store_tokens(
    k: tl.tensor, v: tl.tensor, slots: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, C: tl.constexpr
) -> None:
    _copy(k, slots, k_cache, C.size, C)
    if C.value_size > 0:
        _copy(v, slots, v_cache, C.value_size, C)


class TritonCacheWrite(TritonKernel, CacheWriteKernel):
    dtypes = ("tf32", "float16", "bfloat16")

    def impossible(self, tile: Tile) -> str | None:
        are_powers = tile["x"].bit_count() == tile["z"].bit_count() == 1 and tile["z"] >= 32
        return None if are_powers else "x and z must be powers of two, and z at least 32"

    def calls(self, tile: Tile) -> list[Call]:
        constants = Frozen(**self.constants._asdict(), width=tile["x"] * tile["z"] * self.constants.vector)
        pointers = (*[self.case.dtype] * 2, "int32", *[self.case.dtype] * 2)
        program = Program("store_tokens", Specialised(constants, pointers), tile["z"])
        return [Call(program, (self.blocks(tile),), (*self.arguments, None, None))]


KERNELS = {"cache_write": TritonCacheWrite}
