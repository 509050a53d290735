"""Attention through `scaled_dot_product_attention` (SDPA), in each of the forms that a careful user would try.

Keys that no query sees are always sliced off. The tile chooses SDPA's kernel, how grouped heads get their keys, whether
narrow values are padded to the keys' width, and for a window how many queries go into one call, which then takes only
the keys that those see.
"""

from collections.abc import Callable
from contextlib import nullcontext
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpubench.backends import Kernel, Tile
from gpubench.backends.torch.cached_attention import TorchCachedAttention
from gpubench.backends.torch.function import FunctionKernel
from gpubench.backends.torch.vendor import Tensors
from gpubench.devices import DeviceInfo
from gpubench.ops import Attention, Case
from gpubench.threads import spans
from gpubench.units import size_text

_QUERIES = (1024, 256)  # in a call: fewer waste less work outside a window, and more fill the device
_MOST_FOLDED = 128  # queries whose mask is worth repeating for each head of a group
_MASK_ALIGNMENT = 16  # of a mask's rows, without which the efficient kernel copies it in every call
_MEMORY_SHARE = 1 / 8  # of the device's, that a form may take for repeated keys, masks and scores
_SCORE_BYTES = 12  # the math kernel holds a score, its share and a gradient, all in float32


class Sdpa(IntEnum):
    ANY = 0  # PyTorch's own choice
    CUDNN = 1
    FLASH = 2
    EFFICIENT = 3
    MATH = 4


class Grouping(IntEnum):
    SHARED = 0  # enable_gqa
    REPEATED = 1  # the keys are copied for each head
    FOLDED = 2  # a group's heads become more queries of one head


_FUSED = {
    Sdpa.CUDNN: SDPBackend.CUDNN_ATTENTION,
    Sdpa.FLASH: SDPBackend.FLASH_ATTENTION,
    Sdpa.EFFICIENT: SDPBackend.EFFICIENT_ATTENTION,
}


class _Band(NamedTuple):
    """The mask of one call: query i sees key j if lowest <= j - i <= highest."""

    queries: int
    keys: int
    lowest: int
    highest: int

    @property
    def is_full(self) -> bool:
        return self.lowest <= 1 - self.queries and self.highest >= self.keys - 1

    @property
    def is_causal(self) -> bool:
        """With the last query at the last key."""
        return self.lowest <= 1 - self.queries and self.highest == self.keys - self.queries


class _Call(NamedTuple):
    keys: slice
    band: _Band


def _calls(op: Attention, most_queries: int) -> list[_Call]:
    calls, (before, after) = [], op.reach
    for rows in spans(op.steps, most_queries or op.steps):
        firsts, ends = op.seen_by(np.array([rows.start, rows.stop - 1]))
        first, end = int(firsts[0]), int(ends[1])
        own = rows.start + op.key_count - op.steps - first  # the first query's place among these keys
        band = _Band(rows.stop - rows.start, end - first, own - before, own + after)
        calls.append(_Call(slice(first, end), band))
    return calls


@cache
def _bias(band: _Band, copies: int, dtype: Any, device: Any) -> Any:
    """A mask as the numbers to add to the scores, into which SDPA would turn booleans in every call."""
    width = -(-band.keys // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
    seen = torch.ones(band.queries, width, dtype=torch.bool, device=device).tril_(band.highest).triu_(band.lowest)
    bias = torch.full((copies, band.queries, width), -torch.inf, dtype=dtype, device=device)
    return bias.masked_fill_(seen, 0).flatten(0, 1)[:, : band.keys]


class TorchAttention(FunctionKernel):
    extras = ("value_size",)

    @property
    def op(self) -> Attention:
        assert isinstance(self.case.op, Attention)
        return self.case.op

    @property
    def _has_flash(self) -> bool:
        """Whether the GPU and the dtype suit cuDNN's kernel and the flash kernel."""
        return self.device.kind == "cuda" and self.device.sm >= 80 and self.case.dtype in ("float16", "bfloat16")

    def space(self) -> dict[str, list[int]]:
        op, (whole,) = self.op, _calls(self.op, 0)
        kernels = [Sdpa.ANY, Sdpa.CUDNN, Sdpa.FLASH] if self._has_flash else [Sdpa.ANY]
        if self.device.kind == "cuda":
            kernels.append(Sdpa.EFFICIENT)
        # The math kernel stores its scores, so it stands a chance only where they are fewer than the keys' elements.
        if op.steps * op.group <= op.head_size:
            kernels.append(Sdpa.MATH)
        space = {"sdpa": list(map(int, kernels))}
        if op.group > 1:
            can_fold = whole.band.is_full or op.steps <= _MOST_FOLDED
            space["grouping"] = [int(one) for one in Grouping if can_fold or one != Grouping.FOLDED]
        if op.value_features < op.head_size:
            space["padded"] = [1, 0] if self.device.kind == "cpu" else [0, 1]
        if not (whole.band.is_full or whole.band.is_causal) and op.steps > min(_QUERIES):
            space["queries"] = [*(count for count in _QUERIES if count < op.steps), 0]
        return space

    def default_tile(self, given: Tile) -> Tile:
        """One that keeps to a fused kernel: on a GPU, only the flash kernel is sure to take shared keys."""
        tile, groupings = super().default_tile(given), self.space().get("grouping", [])
        if Grouping.FOLDED in groupings:
            tile["grouping"] = int(Grouping.FOLDED)
        elif groupings and self.device.kind == "cuda" and (self._biases(tile) or not self._has_flash):
            repeated = tile | {"grouping": int(Grouping.REPEATED)}
            tile = tile if self.impossible(repeated) else repeated
        return tile | given

    def impossible(self, tile: Tile) -> str | None:
        space = self.space()
        if strange := [name for name, value in tile.items() if value not in space.get(name, ())]:
            return f"this case has no {strange[0]} = {tile[strange[0]]} on this device"
        if tile.get("sdpa") == Sdpa.FLASH and self._biases(tile):
            return "the flash kernel takes no mask but a causal one"
        if tile.get("sdpa") == Sdpa.FLASH and self.op.extras and not tile.get("padded"):
            return "the flash kernel needs values as wide as the keys"
        if tile.get("sdpa") == Sdpa.EFFICIENT and tile.get("grouping") == Grouping.SHARED:
            return "the efficient kernel needs keys for every head"
        if not self._fits(needed := self._extra_bytes(tile, tile.get("sdpa") == Sdpa.MATH)):
            return f"this form would take {size_text(needed)} more memory"
        return None

    def may_be_refused(self, tile: Tile) -> bool:
        return self.device.kind == "cuda" or self._kernels(tile) is not None

    def hidden_bytes(self) -> int:
        return super().hidden_bytes() + self._extra_bytes(self.default_tile({}), False)

    def release(self) -> None:
        _bias.cache_clear()
        super().release()

    def _fits(self, size_bytes: int) -> bool:
        return size_bytes <= _MEMORY_SHARE * self.device.memory_bytes

    def _copies(self, tile: Tile) -> int:
        """How many heads' queries make up the rows of one."""
        return self.op.group if tile.get("grouping") == Grouping.FOLDED else 1

    def _needs_bias(self, tile: Tile, band: _Band) -> bool:
        if band.is_full:
            return False
        if not band.is_causal or self._copies(tile) > 1:
            return True
        # Only a GPU's flash and efficient kernels know `causal_lower_right`. For the rest it makes a mask every time.
        knows_lower_right = self.device.kind == "cuda" and tile.get("sdpa") not in (Sdpa.CUDNN, Sdpa.MATH)
        return band.queries < band.keys and not knows_lower_right

    def _biases(self, tile: Tile) -> set[_Band]:
        return {call.band for call in _calls(self.op, tile.get("queries", 0)) if self._needs_bias(tile, call.band)}

    def _extra_bytes(self, tile: Tile, by_math: bool) -> int:
        """At most, with every number counted as float32."""
        op, bands = self.op, [call.band for call in _calls(self.op, tile.get("queries", 0))]
        held = bands if self.case.pass_ == "gradient" else [max(bands, key=lambda band: band.queries * band.keys)]
        masks = 4 * self._copies(tile) * sum(band.queries * band.keys for band in self._biases(tile))
        head_bytes = 2 * 4 * op.batch * op.head_size * (2 if self.case.pass_ == "gradient" else 1)  # of a key
        repeated = op.heads * head_bytes * _calls(op, 0)[0].band.keys * (tile.get("grouping") == Grouping.REPEATED)
        if not by_math:
            return masks + repeated
        copied = op.heads // self._copies(tile) * head_bytes * sum(band.keys for band in held)
        scores = _SCORE_BYTES * op.batch * op.heads * sum(band.queries * band.keys for band in held)
        return masks + repeated + copied + scores

    def _kernels(self, tile: Tile) -> list[Any] | None:
        """Those that SDPA may use, or None for all."""
        if choice := Sdpa(tile.get("sdpa", Sdpa.ANY)):
            return [_FUSED.get(choice, SDPBackend.MATH)]
        return None if self._fits(self._extra_bytes(tile, True)) else list(_FUSED.values())

    def _mask(self, tile: Tile, band: _Band, like: Any) -> dict[str, Any]:
        """SDPA's keywords."""
        if self._needs_bias(tile, band):
            return {"attn_mask": _bias(band, self._copies(tile), like.dtype, like.device)}
        if band.is_full or band.queries == band.keys:
            return {"is_causal": not band.is_full}
        from torch.nn.attention.bias import causal_lower_right  # which takes seconds

        return {"attn_mask": causal_lower_right(band.queries, band.keys)}

    def call(self, tile: Tile, operands: Tensors) -> Callable[[], Any]:
        op, grouping, kernels = self.op, tile.get("grouping"), self._kernels(tile)
        calls, (whole,) = _calls(op, tile.get("queries", 0)), _calls(op, 0)
        masks = [self._mask(tile, call.band, operands["q"]) for call in calls]
        is_shared = op.group > 1 and not grouping
        attend = partial(functional.scaled_dot_product_attention, enable_gqa=is_shared)

        def seen(values: Any) -> Any:
            values = values[:, :, whole.keys] if whole.keys.start else values
            return values.repeat_interleave(op.group, 1) if grouping == Grouping.REPEATED else values

        def attention(v: Any) -> Any:
            q, k, v = operands["q"], seen(operands["k"]), seen(v)
            with sdpa_kernel(kernels) if kernels else nullcontext():
                if grouping == Grouping.FOLDED:
                    folded = q.view(op.batch, op.key_heads, -1, op.head_size)
                    return attend(folded, k, v, **masks[0]).reshape(*q.shape[:3], -1)
                if len(calls) == 1:
                    return attend(q, k, v, **masks[0])
                parts = []
                for call, mask, some in zip(calls, masks, q.split(tile["queries"], 2), strict=True):
                    keys = slice(call.keys.start - whole.keys.start, call.keys.stop - whole.keys.start)
                    parts.append(attend(some, k[:, :, keys], v[:, :, keys], **mask))
                return torch.cat(parts, 2)

        if tile.get("padded"):
            padding = 0, op.head_size - op.value_features
            return lambda: attention(functional.pad(operands["v"], padding))[..., : op.value_features]
        return lambda: attention(operands["v"])


def _attention(case: Case, device: DeviceInfo) -> Kernel:
    return (TorchAttention if {*case.op.extras} <= {*TorchAttention.extras} else TorchCachedAttention)(case, device)


KERNELS = {"attention": _attention}
