"""Copies new keys and values into the cache. A task has a run of tokens, with all of their heads."""

from typing import Any

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.simd import LANES, advanced, floats, int32s, load_some, store_some
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, inline, launcher, record, record_type, task
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.ops import CacheWrite

_TENSORS = "k v k_cache v_cache slots"
_SETTINGS = record_type(f"tokens block heads page size value_size {_TENSORS}")


@inline
def _copy(source: int, row: int, target: int, line: int, size: int) -> None:
    given, stored = advanced(floats(source), row * size), advanced(floats(target), line * size)
    for at in range(0, size, LANES):
        store_some(stored, at, load_some(given, at, size - at), size - at)


@task(_SETTINGS)
def _write(s: Any, number: int, thread: int) -> None:
    for token in range(number * s.block, min((number + 1) * s.block, s.tokens)):
        page, slot = divmod(int32s(s.slots)[token], s.page)
        for head in range(s.heads):
            row, line = token * s.heads + head, (page * s.heads + head) * s.page + slot
            _copy(s.k, row, s.k_cache, line, s.size)
            if s.v:
                _copy(s.v, row, s.v_cache, line, s.value_size)


class CacheWriteKernel(CpuKernel):
    """The tokens are cut into `tasks` tasks a thread."""

    buffer_layout = PYTORCH

    def space(self) -> dict[str, list[int]]:
        return {"tasks": [4, 1, 16]} if self.threads > 1 else {}

    def functions(self) -> list[CFunction]:
        return [_write]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op = self.case.op
        assert isinstance(op, CacheWrite)
        tokens = op.steps * op.batch
        block = ceil_div(tokens, tile.get("tasks", 1) * self.threads)
        settings = record(
            _SETTINGS,
            **{name: buffers.get(name) for name in _TENSORS.split()},
            tokens=tokens,
            block=block,
            heads=op.key_heads,
            page=op.page_slots,
            size=op.head_size,
            value_size=op.value_features,
        )
        return launcher([self.stage(_write(), settings, ceil_div(tokens, block))])


KERNELS = {"cache_write": CacheWriteKernel}
