"""Fused attention, forward and backward.

The heads that share keys take turns along one axis of rows: row r is step r // group of the group's head r % group. A
program owns `own` rows, or in attention_keys so many keys, and meets `met` of the others at a time. It tests the mask
only in the blocks at its edges, and skips those that it hides.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet subtracts no infinity from another


@triton.jit
def _row_numbers(head: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The places of a head's rows in [batch, head, step]."""
    if C.steps == 1 or C.group == 1:
        return head * C.rows + rows
    else:
        return (head * C.group + rows % C.group) * C.steps + rows // C.group


@triton.jit
def _pointers(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    features = tl.arange(0, C.padded)
    return data + (lines[:, None] * C.size + features[None, :]), exists[:, None] & (features < C.size)[None, :]


@triton.jit
def _load(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tensor:
    pointers, valid = _pointers(data, lines, exists, C)
    return tl.load(pointers, valid, 0.0)


@triton.jit
def _store(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, values: tl.tensor, C: tl.constexpr) -> None:
    pointers, valid = _pointers(data, lines, exists, C)
    tl.store(pointers, values.to(data.dtype.element_ty), valid)


@triton.jit
def _as_operand(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    if like.dtype == tl.float32:  # tf32 is cut, so half a unit first makes that rounding
        return (values.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    else:
        return values.to(like.dtype)


@triton.jit
def _sees(rows: tl.tensor, keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    ahead = keys - ((rows * 0 if C.steps == 1 else rows // C.group) + (C.keys - C.steps))
    return (ahead >= -C.before) & (ahead <= C.after) & (keys < C.keys)


@triton.jit
def _edges(first: tl.tensor, inner: tl.tensor, inner_end: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """In blocks: a range, and within it the part that needs no mask."""
    first, end = first // C.met, tl.cdiv(end, C.met)
    inner = tl.minimum(tl.maximum(tl.cdiv(inner, C.met), first), end)
    return first, inner, tl.minimum(tl.maximum(inner_end // C.met, inner), end), end


@triton.jit
def _own_rows(C: tl.constexpr) -> tl.tuple:
    """The program's head of keys, its rows, and the edges of the keys that they see."""
    blocks: tl.constexpr = (C.rows + C.own - 1) // C.own
    # The last rows see the most keys, so they start first.
    head, row = tl.program_id(0) // blocks, (blocks - 1 - tl.program_id(0) % blocks) * C.own
    low = row // C.group + (C.keys - C.steps)
    high = (tl.minimum(row + C.own, C.rows) - 1) // C.group + (C.keys - C.steps)
    first, end = tl.maximum(low - C.before, 0), tl.minimum(high + C.after + 1, C.keys)
    if C.splits > 1:
        first = first // C.met * C.met
        share = tl.cdiv(tl.cdiv(end - first, C.met), C.splits) * C.met
        first = first + tl.program_id(1) * share
        end = tl.maximum(tl.minimum(end, first + share), first)
    inner, inner_end = tl.maximum(high - C.before, 0), tl.minimum(low + C.after + 1, C.keys)
    return head, row + tl.arange(0, C.own), _edges(first, inner, inner_end, end, C)


@triton.jit
def attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, y: tl.tensor, C: tl.constexpr) -> None:
    """Writes y and lse for a block of rows. Where the keys are split, both have a float32 part for each split."""
    head, rows, edges = _own_rows(C)
    lines = _row_numbers(head, rows, C)
    queries = _load(q, lines, rows < C.rows, C)
    peak, mass = tl.full((C.own,), _LOWEST, tl.float32), tl.zeros((C.own,), tl.float32)
    total = tl.zeros((C.own, C.padded), tl.float32)
    for part in tl.static_range(0 if C.windowed else 1, 3):
        for block in range(edges[part], edges[part + 1]):
            keys = block * C.met + tl.arange(0, C.met)
            scores = tl.dot(queries, tl.trans(_load(k, head * C.keys + keys, keys < C.keys, C)))
            if part != 1:
                scores = tl.where(_sees(rows[:, None], keys[None, :], C), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * (C.scale * _LOG2_E))
            shares, decay = tl.exp2(scores * (C.scale * _LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
            values = _load(v, head * C.keys + keys, keys < C.keys, C)
            total = tl.dot(_as_operand(shares, values), values, total * decay[:, None])
            peak, mass = higher, mass * decay + tl.sum(shares, 1)
    lines += tl.program_id(1) * (C.heads * C.rows)
    mass = tl.where(mass == 0, 1.0, mass)  # in a split whose keys the row does not see
    tl.store(lse + lines, (peak + tl.log2(mass)) / _LOG2_E, rows < C.rows)
    _store(y, lines, rows < C.rows, total / mass[:, None], C)


@triton.jit
def attention_merge(lse_parts: tl.tensor, parts: tl.tensor, lse: tl.tensor, y: tl.tensor, C: tl.constexpr) -> None:
    """A program joins one row's splits."""
    splits, row = tl.arange(0, C.padded_splits), tl.program_id(0)
    lines = splits * (C.heads * C.rows) + row
    sizes = tl.load(lse_parts + lines, splits < C.splits, _LOWEST)
    shares = tl.exp(sizes - tl.max(sizes))
    merged = tl.sum(_load(parts, lines, splits < C.splits, C) * shares[:, None], 0) / tl.sum(shares)
    features = tl.arange(0, C.padded)
    tl.store(y + row * C.size + features, merged.to(y.dtype.element_ty), features < C.size)
    tl.store(lse + row, tl.max(sizes) + tl.log(tl.sum(shares)))


@triton.jit
def attention_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor, lse: tl.tensor, dy: tl.tensor, means: tl.tensor,
    dq: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and for attention_keys each row's mean of its shares' gradients."""
    head, rows, edges = _own_rows(C)
    lines, exists = _row_numbers(head, rows, C), rows < C.rows
    queries, arriving = _load(q, lines, exists, C), _load(dy, lines, exists, C)
    mean = tl.sum(arriving.to(tl.float32) * _load(y, lines, exists, C).to(tl.float32), 1)
    tl.store(means + lines, mean, exists)
    shift = tl.load(lse + lines, exists, 0.0) * _LOG2_E
    total = tl.zeros((C.own, C.padded), tl.float32)
    for part in tl.static_range(0 if C.windowed else 1, 3):
        for block in range(edges[part], edges[part + 1]):
            keys = block * C.met + tl.arange(0, C.met)
            met, values = (
                _load(k, head * C.keys + keys, keys < C.keys, C),
                _load(v, head * C.keys + keys, keys < C.keys, C),
            )
            shares = tl.exp2(tl.dot(queries, tl.trans(met)) * (C.scale * _LOG2_E) - shift[:, None])
            if part != 1:
                shares = tl.where(_sees(rows[:, None], keys[None, :], C), shares, 0.0)
            slopes = shares * (tl.dot(arriving, tl.trans(values)) - mean[:, None])
            total = tl.dot(_as_operand(slopes, met), met, total)
    _store(dq, lines, exists, total * C.scale, C)


@triton.jit
def attention_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, lse: tl.tensor, dy: tl.tensor, means: tl.tensor, dk: tl.tensor,
    dv: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (C.keys + C.own - 1) // C.own
    head, key = tl.program_id(0) // blocks, tl.program_id(0) % blocks * C.own
    keys = key + tl.arange(0, C.own)
    # The steps of the queries at the first key's position, and at the last one's.
    low, high = key - (C.keys - C.steps), key + C.own - 1 - (C.keys - C.steps)
    first, end = tl.maximum(low - C.after, 0), tl.minimum(tl.maximum(high + C.before + 1, 0), C.steps)
    inner, inner_end = tl.maximum(high - C.after, 0), tl.minimum(tl.maximum(low + C.before + 1, 0), C.steps)
    edges = _edges(first * C.group, inner * C.group, inner_end * C.group, end * C.group, C)
    own, values = _load(k, head * C.keys + keys, keys < C.keys, C), _load(v, head * C.keys + keys, keys < C.keys, C)
    of_keys, of_values = tl.zeros((C.own, C.padded), tl.float32), tl.zeros((C.own, C.padded), tl.float32)
    for part in tl.static_range(3):
        for block in range(edges[part], edges[part + 1]):
            rows = block * C.met + tl.arange(0, C.met)
            lines, exists = _row_numbers(head, rows, C), rows < C.rows
            queries, arriving = _load(q, lines, exists, C), _load(dy, lines, exists, C)
            shift = tl.load(lse + lines, exists, 0.0) * _LOG2_E
            shares = tl.exp2(tl.dot(own, tl.trans(queries)) * (C.scale * _LOG2_E) - shift[None, :])
            if part != 1:
                shares = tl.where(_sees(rows[None, :], keys[:, None], C) & exists[None, :], shares, 0.0)
            of_values = tl.dot(_as_operand(shares, arriving), arriving, of_values)
            slopes = shares * (tl.dot(values, tl.trans(arriving)) - tl.load(means + lines, exists, 0.0)[None, :])
            of_keys = tl.dot(_as_operand(slopes, queries), queries, of_keys)
    _store(dk, head * C.keys + keys, keys < C.keys, of_keys * C.scale, C)
    _store(dv, head * C.keys + keys, keys < C.keys, of_values, C)
