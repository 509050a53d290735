"""Attention that SDPA does not take as it is: on a paged, ragged or latent cache, with a soft cap, or with sinks.

Masks and the rows of pages are worked out outside the timing, as an engine does once for all of a step's layers.
Gathering the pages is inside it.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.compiled import Fusable
from gpubench.backends.torch.function import FunctionKernel
from gpubench.backends.torch.vendor import Tensors
from gpubench.ops import Attention
from gpubench.threads import spans
from gpubench.units import size_text

_MEMORY_SHARE = 1 / 8  # of the device's, that a form may take for masks and scores
_SCORE_BYTES = 12  # a score, its share and a copy of one of them, in float32
_LEAST_QUERIES, _MOST_QUERIES = 16, 512  # in a call, which takes only the keys that they see
_MASK_ALIGNMENT = 16  # of a mask's rows, without which SDPA's efficient kernel copies it in every call
_FLASH_PAGE, _FLASH_HEAD = 256, 256  # the flash kernel reads pages of a multiple of the one, and heads up to the other
_COMPILED = {"compiled": 1}


class Form(IntEnum):
    SDPA = 0
    FORMULA = 1  # products and a softmax, as transformers writes them
    VARLEN = 2  # varlen_attn
    FLEX = 3  # flex_attention, compiled


class _Cache(NamedTuple):
    """Some sequences' keys and values, each [batch, head, key, feature]."""

    read: Callable[[], tuple[Any, Any]]
    start: int  # the position of the first key that it gives


def _flex(q: Any, k: Any, v: Any, block_mask: Any, softcap: float | None, sinks: Any) -> Any:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def capped(score: Any, *place: Any) -> Any:
        return softcap * torch.tanh(score * (1 / softcap)) if softcap else score

    if sinks is None:
        return flex_attention(q, k, v, capped, block_mask, enable_gqa=True)
    y, found = flex_attention(q, k, v, capped, block_mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return _beside_sinks(y, found.lse, sinks)


def _beside_sinks(y: Any, lse: Any, sinks: Any) -> Any:
    """The keys keep this share of a softmax that the sinks have joined."""
    return y * torch.sigmoid(lse - sinks[:, None])[..., None].to(y.dtype)


def _joined(parts: list[Any], axis: int) -> Any:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


class TorchCachedAttention(Fusable, FunctionKernel):
    """With `each`, every sequence has calls of its own, on only its own keys."""

    extras = ("value_size", "key_lengths", "page", "softcap", "sinks", "shared_values")

    @property
    def op(self) -> Attention:
        assert isinstance(self.case.op, Attention)
        return self.case.op

    @property
    def prepares(self) -> bool:
        return bool(self.op.page or self.op.key_lengths) or super().prepares

    @property
    def _has_flash(self) -> bool:
        return self.device.kind == "cuda" and self.device.sm >= 80 and self.case.dtype in ("float16", "bfloat16")

    @property
    def _forms(self) -> list[Form]:
        op, is_gpu = self.op, self.device.kind == "cuda"
        suits_flash = op.value_features == op.head_size <= _FLASH_HEAD and op.head_size % 8 == 0
        # On a CPU, flex_attention has neither a backward pass nor the lse that sinks need.
        has_flex = is_gpu or (self.case.pass_ == "forward" and not op.sinks)
        offered = {
            Form.SDPA: not (op.softcap or op.sinks),
            Form.FORMULA: True,
            Form.VARLEN: self._has_flash and suits_flash and not op.softcap,
            Form.FLEX: (op.softcap or op.sinks) and has_flex and 1 in super().space().get("compiled", ()),
        }
        return [form for form in Form if offered[form]]

    @property
    def _reads_pages(self) -> bool:
        return Form.VARLEN in self._forms and self.op.page is not None and self.op.page % _FLASH_PAGE == 0

    def notes(self) -> list[str]:
        op, notes = self.op, []
        if op.page and not self._reads_pages:
            notes += ["PyTorch has no kernel that reads these pages in place, so its time includes gathering them"]
        if Form.SDPA not in self._forms:
            names = {Form.FORMULA: "the formula unfused", Form.VARLEN: "varlen_attn", Form.FLEX: "flex_attention"}
            forms = " or ".join(f"{names[form]} (form={form:d})" for form in self._forms)
            notes += [f"SDPA has no {'soft cap' if op.softcap else 'sinks'}, so PyTorch runs {forms}"]
        return notes

    def space(self) -> dict[str, list[int]]:
        may_part = self.op.batch > 1 and (self.op.key_lengths or (self.op.page and self.device.kind == "cpu"))
        return {"form": list(map(int, self._forms))} | ({"each": [0, 1]} if may_part else {})

    def default_tile(self, given: Tile) -> Tile:
        return self.cheapest(self.space() | {name: [value] for name, value in given.items()})

    def impossible(self, tile: Tile) -> str | None:
        space = self.space()
        if strange := [name for name, value in tile.items() if value not in space.get(name, ())]:
            return f"this case has no {strange[0]} = {tile[strange[0]]} on this device"
        if tile["form"] in (Form.VARLEN, Form.FLEX):
            return "this form takes the whole batch at once" if tile.get("each") else None
        if (needed := self._mask_bytes(tile)) > _MEMORY_SHARE * self.device.memory_bytes and tile["form"] == Form.SDPA:
            return f"this form would take {size_text(needed)} more memory"
        return None

    def may_be_refused(self, tile: Tile) -> bool:
        return self.device.kind == "cuda" or tile["form"] == Form.FLEX

    def hidden_bytes(self) -> int:
        op = self.op
        queries = op.steps if self.case.pass_ == "gradient" else min(op.steps, self._most_queries)
        return super().hidden_bytes() + self._mask_bytes(self.default_tile({})) + queries * self._query_bytes

    @property
    def _query_bytes(self) -> int:
        """What one step's scores take, where they are stored."""
        return _SCORE_BYTES * self.op.batch * self.op.heads * self.op.key_count

    @property
    def _most_queries(self) -> int:
        fitting = int(_MEMORY_SHARE * self.device.memory_bytes / self._query_bytes)
        return min(max(fitting, _LEAST_QUERIES), _MOST_QUERIES)

    def _is_triangle(self, tile: Tile) -> bool:
        """Whether SDPA's own `is_causal` is the whole mask."""
        op = self.op
        return tile["form"] == Form.SDPA and op.causal and not op.window and op.steps == op.key_count

    def _mask_bytes(self, tile: Tile) -> int:
        op = self.op
        copies = op.group if tile["form"] == Form.SDPA and op.steps > 1 else 1
        keys = op.key_count if op.key_lengths else min(op.key_count, sum(op.reach) + self._most_queries)
        return 0 if self._is_triangle(tile) else 4 * (op.batch if op.key_lengths else 1) * copies * op.steps * keys

    def _cache(self, operands: Tensors, samples: slice, counts: np.ndarray) -> _Cache:
        """With only the pages that some query sees."""
        op, start, lines = self.op, 0, None
        if op.page:
            first = int(op.seen_by(np.array(0), counts)[0].min()) // op.page
            pages = operands["table"][samples, None, first : -(-int(counts.max()) // op.page)].long()
            lines = pages * op.key_heads + torch.arange(op.key_heads, device=pages.device)[:, None]
            start = first * op.page

        def in_order(cache: Any) -> Any:
            if lines is None:
                return cache[samples]
            return cache.flatten(0, 1).index_select(0, lines.view(-1)).view(*lines.shape[:2], -1, cache.shape[-1])

        def read() -> tuple[Any, Any]:
            k = in_order(operands["k"])
            return k, k[..., : op.value_features] if op.shared_values else in_order(operands["v"])

        return _Cache(read, start)

    def call(self, tile: Tile, operands: Tensors) -> Callable[[], Any]:
        op = self.op
        counts = operands["key_lengths"].cpu().numpy() if op.key_lengths else op.key_counts
        if tile["form"] == Form.VARLEN:
            return self._by_varlen(operands, counts)
        if tile["form"] == Form.FLEX:
            return self._by_flex(operands, counts)
        groups = spans(op.batch, 1 if tile.get("each") else op.batch)
        calls = [self._by_masks(tile, operands, samples, counts[samples]) for samples in groups]
        return lambda: _joined([call() for call in calls], 0)

    def _by_masks(self, tile: Tile, operands: Tensors, samples: slice, counts: np.ndarray) -> Callable[[], Any]:
        op, cache, q = self.op, self._cache(operands, samples, counts), operands["q"][samples]
        if self._is_triangle(tile):
            return lambda: self._causal_sdpa(q, *(one[:, :, : op.steps] for one in cache.read()))
        is_sdpa, parts = tile["form"] == Form.SDPA, []
        lengths = counts[: 1 if counts.min() == counts.max() else None, None]
        for rows in spans(op.steps, self._most_queries):
            first, end = (edge - cache.start for edge in op.seen_by(np.arange(rows.start, rows.stop), lengths))
            keys = slice(int(first.min()), int(end.max()))
            parts.append((rows, keys, _bias(first, end, op.group if is_sdpa and op.steps > 1 else 1, q)))

        def attention() -> Any:
            (k, v), results = cache.read(), []
            for rows, keys, bias in parts:
                some = q[:, :, rows]
                folded = some.reshape(len(q), op.key_heads, -1, op.head_size), k[:, :, keys], v[:, :, keys]
                y = self._sdpa(*folded, attn_mask=bias) if is_sdpa else self._formula(*folded, bias, operands)
                results.append(y.reshape(*some.shape[:3], -1))
            return _joined(results, 2)

        return attention

    def _sdpa(self, q: Any, k: Any, v: Any, **mask: Any) -> Any:
        """Its fused kernels want values as wide as the keys, so shared ones are cut from the result."""
        y = functional.scaled_dot_product_attention(q, k, k if self.op.shared_values else v, **mask)
        return y[..., : self.op.value_features]

    def _causal_sdpa(self, q: Any, k: Any, v: Any) -> Any:
        """On a GPU, only the flash kernel takes shared keys."""
        if self.device.kind == "cuda" and not self._has_flash:
            k, v = (one.repeat_interleave(self.op.group, 1) for one in (k, v))
        return self._sdpa(q, k, v, is_causal=True, enable_gqa=True)

    def _formula(self, q: Any, k: Any, v: Any, bias: Any, operands: Tensors) -> Any:
        op = self.op
        scores = ((q * op.head_size**-0.5) @ k.mT).unflatten(2, (op.group, -1))
        if op.softcap:
            scores = op.softcap * torch.tanh(scores / op.softcap)
        if bias is not None:
            scores = scores + bias[:, :, None]
        if op.sinks:
            sinks = operands["sinks"].view(op.key_heads, op.group, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        return scores.softmax(-1)[..., : k.shape[2]].flatten(2, 3) @ v

    def _by_varlen(self, operands: Tensors, counts: np.ndarray) -> Callable[[], Any]:
        """Each head of keys is a sequence of its own, since its keys lie together."""
        from torch.nn.attention.varlen import AuxRequest, varlen_attn

        op, q, sequences = self.op, operands["q"], self.op.batch * self.op.key_heads
        cache, numbers = self._cache(operands, slice(None), counts), torch.arange(sequences + 1, device=q.device).int()
        paging, read, start = {}, cache.read, cache.start
        if self._reads_pages:
            pages = operands["table"][:, None] * op.key_heads + numbers[: op.key_heads, None]
            paging, start = {"block_table": pages.flatten(0, 1)}, 0
            read = lambda: (operands["k"], operands.get("v", operands["k"]))  # noqa: E731
        used = torch.tensor(np.repeat(counts - start, op.key_heads), dtype=torch.int32, device=q.device)
        window = op.reach if op.window else (-1, 0 if op.causal else -1)
        room = op.room if paging else read()[0].shape[2]
        bounds = numbers * op.steps, numbers * room, op.steps, room
        options = {"window_size": window, "enable_gqa": True, "seqused_k": used, "return_aux": AuxRequest(lse=True)}

        def attention() -> Any:
            k, v = (one.flatten(0, 1 if paging else 2).unsqueeze(-2) for one in read())
            by_step = q.view(sequences, op.group, op.steps, -1).transpose(1, 2).flatten(0, 1)
            y, lse = varlen_attn(by_step, k, v, *bounds, **options, **paging)
            y = y.unflatten(0, (sequences, op.steps)).transpose(1, 2).reshape(q.shape)
            if not op.sinks:
                return y
            lse = lse.view(op.group, sequences, op.steps).transpose(0, 1).reshape(q.shape[:3])
            return _beside_sinks(y, lse, operands["sinks"])

        return attention

    def _by_flex(self, operands: Tensors, counts: np.ndarray) -> Callable[[], Any]:
        from torch.nn.attention.flex_attention import create_block_mask

        op, q, cache = self.op, operands["q"], self._cache(operands, slice(None), counts)
        (before, after), steps = op.reach, op.steps
        lengths = torch.tensor(counts - cache.start, dtype=torch.int32, device=q.device)

        def sees(sample: Any, head: Any, step: Any, key: Any) -> Any:
            ahead = key - (step + lengths[sample] - steps)
            return (ahead >= -before) & (ahead <= after) & (key < lengths[sample])

        samples = op.batch if op.key_lengths else None
        mask = create_block_mask(sees, samples, None, steps, cache.read()[0].shape[2], q.device)
        attend = self.form(_COMPILED, _flex)
        return lambda: attend(q, *cache.read(), mask, op.softcap, operands.get("sinks"))


def _bias(first: np.ndarray, end: np.ndarray, copies: int, like: Any) -> Any:
    """From each query's edges, [sequence, query]: what to add to the scores, or None if all of them see the same."""
    if first.min() == first.max() and end.min() == end.max():
        return None
    start, width = int(first.min()), int(end.max() - first.min())
    keys = start + torch.arange(-(-width // _MASK_ALIGNMENT) * _MASK_ALIGNMENT, device=like.device)
    lowest, beyond = (
        torch.tensor(np.tile(edge, copies), device=like.device)[:, None, :, None] for edge in (first, end)
    )
    hidden = (keys < lowest) | (keys >= beyond)
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[..., :width]
