"""Fused attention, forward and backward.

The heads that share keys take turns along one axis of rows: row r is step r // group of the group's head r % group. A
program owns `own` rows, or in attention_keys so many keys, and meets `met` of the others at a time. It tests the mask
only in the blocks at its edges, and skips those that it hides.

A constant W is a stretch of features: from `first` to `end` in rows that are `pitch` apart, `padded` to a power of two.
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
def _pointers(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, W: tl.constexpr) -> tl.tuple:
    features = W.first + tl.arange(0, W.padded)
    return data + (lines[:, None] * W.pitch + features[None, :]), exists[:, None] & (features < W.end)[None, :]


@triton.jit
def _load(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, W: tl.constexpr) -> tl.tensor:
    pointers, valid = _pointers(data, lines, exists, W)
    return tl.load(pointers, valid, 0.0)


@triton.jit
def _store(data: tl.tensor, lines: tl.tensor, exists: tl.tensor, values: tl.tensor, W: tl.constexpr) -> None:
    pointers, valid = _pointers(data, lines, exists, W)
    tl.store(pointers, values.to(data.dtype.element_ty), valid)


@triton.jit
def _key_lines(table: tl.tensor, head: tl.tensor, first: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The rows of the cache that hold a block of keys."""
    keys = first + tl.arange(0, C.met)
    if C.page == 0:
        return head * C.keys + keys
    else:
        entries = table + head // C.key_heads * C.entries
        if C.page % C.met == 0:
            pages, slots = tl.load(entries + first // C.page), first % C.page + tl.arange(0, C.met)
        else:
            pages, slots = tl.load(entries + keys // C.page, exists, 0), keys % C.page
        return (pages * C.key_heads + head % C.key_heads) * C.page + slots


@triton.jit
def _capped(products: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Scores over C.unit. The GPU's own tanh has 11 bits, which a cap of 50 would make an error of 2% in a share."""
    if C.softcap > 0:
        return 1 - 2 / (1 + tl.exp2(products * (2 * _LOG2_E * C.scale / C.softcap)))
    else:
        return products


@triton.jit
def _as_operand(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    if like.dtype == tl.float32:  # tf32 is cut, so half a unit first makes that rounding
        return (values.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    else:
        return values.to(like.dtype)


@triton.jit
def _sees(rows: tl.tensor, keys: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    ahead = keys - ((rows * 0 if C.steps == 1 else rows // C.group) + (count - C.steps))
    return (ahead >= -C.before) & (ahead <= C.after) & (keys < count)


@triton.jit
def _edges(first: tl.tensor, inner: tl.tensor, inner_end: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """In blocks: a range, and within it the part that needs no mask."""
    first, end = first // C.met, tl.cdiv(end, C.met)
    inner = tl.minimum(tl.maximum(tl.cdiv(inner, C.met), first), end)
    return first, inner, tl.minimum(tl.maximum(inner_end // C.met, inner), end), end


@triton.jit
def _own_head(C: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) // ((C.rows + C.own - 1) // C.own)


@triton.jit
def _own_rows(count: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The program's rows, the first of a sequence's `count` keys that any of them sees, and the edges of those keys."""
    blocks: tl.constexpr = (C.rows + C.own - 1) // C.own
    row = (blocks - 1 - tl.program_id(0) % blocks) * C.own  # the last rows see the most keys, so they start first
    low = row // C.group + (count - C.steps)
    high = (tl.minimum(row + C.own, C.rows) - 1) // C.group + (count - C.steps)
    earliest = tl.maximum(low - C.before, 0)
    first, end = earliest, tl.minimum(high + C.after + 1, count)
    if C.splits > 1:
        first = first // C.met * C.met
        share = tl.cdiv(tl.cdiv(end - first, C.met), C.splits) * C.met
        first = first + tl.program_id(1) * share
        end = tl.maximum(tl.minimum(end, first + share), first)
    inner, inner_end = tl.maximum(high - C.before, 0), tl.minimum(low + C.after + 1, count)
    return row + tl.arange(0, C.own), earliest, _edges(first, inner, inner_end, end, C)


@triton.jit
def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, table: tl.tensor, key_lengths: tl.tensor, sinks: tl.tensor,
    lse: tl.tensor, y: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y and lse for a block of rows. Where the keys are split, both have a float32 part for each split."""
    head = _own_head(C)
    count = tl.load(key_lengths + head // C.key_heads) if C.ragged else C.keys
    rows, earliest, edges = _own_rows(count, C)
    lines = _row_numbers(head, rows, C)
    queries = _load(q, lines, rows < C.rows, C.of_keys)
    if C.has_tail:
        query_tails = _load(q, lines, rows < C.rows, C.tail)
    peak, mass = tl.full((C.own,), _LOWEST, tl.float32), tl.zeros((C.own,), tl.float32)
    if C.sinks:  # a sink is the first split's first key, and its value is zero
        own_sinks = tl.load(sinks + head % C.key_heads * C.group + rows % C.group).to(tl.float32)
        peak = tl.where(tl.program_id(1) == 0, own_sinks * _LOG2_E, peak)
        mass = tl.where(tl.program_id(1) == 0, 1.0, mass)
    total = tl.zeros((C.own, C.result.padded), tl.float32)
    for part in tl.static_range(0 if C.windowed else 1, 3):
        for block in range(edges[part], edges[part + 1]):
            keys = block * C.met + tl.arange(0, C.met)
            exists = tl.full((C.met,), True, tl.int1) if part == 1 else (keys >= earliest) & (keys < count)
            cached = _key_lines(table, head, block * C.met, exists, C)
            met = _load(k, cached, exists, C.of_keys)
            scores = tl.dot(queries, tl.trans(met))
            if C.has_tail:
                scores = tl.dot(query_tails, tl.trans(_load(k, cached, exists, C.tail)), scores)
            scores = _capped(scores, C)
            if part != 1:
                scores = tl.where(_sees(rows[:, None], keys[None, :], count, C), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * (C.unit * _LOG2_E))
            shares, decay = tl.exp2(scores * (C.unit * _LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
            values = met if C.keys_are_values else _load(v, cached, exists, C.of_values)
            total = tl.dot(_as_operand(shares, values), values, total * decay[:, None])
            peak, mass = higher, mass * decay + tl.sum(shares, 1)
    lines += tl.program_id(1) * (C.heads * C.rows)
    mass = tl.where(mass == 0, 1.0, mass)  # in a split whose keys the row does not see
    tl.store(lse + lines, (peak + tl.log2(mass)) / _LOG2_E, rows < C.rows)
    _store(y, lines, rows < C.rows, total / mass[:, None], C.result)


@triton.jit
def attention_merge(lse_parts: tl.tensor, parts: tl.tensor, lse: tl.tensor, y: tl.tensor, C: tl.constexpr) -> None:
    """A program joins `merged` features of one row's splits."""
    splits, row = tl.arange(0, C.padded_splits), tl.program_id(0)
    lines, features = splits * (C.heads * C.rows) + row, tl.program_id(1) * C.merged + tl.arange(0, C.merged)
    sizes = tl.load(lse_parts + lines, splits < C.splits, _LOWEST)
    shares = tl.exp(sizes - tl.max(sizes))
    exists = (splits < C.splits)[:, None] & (features < C.result.end)[None, :]
    results = tl.load(parts + lines[:, None] * C.result.pitch + features[None, :], exists, 0.0)
    merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares)
    tl.store(y + row * C.result.pitch + features, merged.to(y.dtype.element_ty), features < C.result.end)
    tl.store(lse + row, tl.max(sizes) + tl.log(tl.sum(shares)), tl.program_id(1) == 0)


@triton.jit
def _slopes(shares: tl.tensor, of_shares: tl.tensor, scores: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The gradients of the scaled products, from those of the shares less their mean."""
    if C.softcap > 0:
        return shares * of_shares * (1 - scores * scores)
    else:
        return shares * of_shares


@triton.jit
def attention_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, y: tl.tensor, lse: tl.tensor, dy: tl.tensor, means: tl.tensor,
    dq: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and for attention_keys each row's mean of its shares' gradients."""
    head = _own_head(C)
    rows, _, edges = _own_rows(C.keys, C)
    lines, exists = _row_numbers(head, rows, C), rows < C.rows
    queries, arriving = _load(q, lines, exists, C.of_keys), _load(dy, lines, exists, C.of_values)
    mean = tl.sum(arriving.to(tl.float32) * _load(y, lines, exists, C.of_values).to(tl.float32), 1)
    tl.store(means + lines, mean, exists)
    shift = tl.load(lse + lines, exists, 0.0) * _LOG2_E
    total = tl.zeros((C.own, C.of_keys.padded), tl.float32)
    for part in tl.static_range(0 if C.windowed else 1, 3):
        for block in range(edges[part], edges[part + 1]):
            keys = block * C.met + tl.arange(0, C.met)
            met = _load(k, head * C.keys + keys, keys < C.keys, C.of_keys)
            values = _load(v, head * C.keys + keys, keys < C.keys, C.of_values)
            scores = _capped(tl.dot(queries, tl.trans(met)), C)
            shares = tl.exp2(scores * (C.unit * _LOG2_E) - shift[:, None])
            if part != 1:
                shares = tl.where(_sees(rows[:, None], keys[None, :], C.keys, C), shares, 0.0)
            slopes = _slopes(shares, tl.dot(arriving, tl.trans(values)) - mean[:, None], scores, C)
            total = tl.dot(_as_operand(slopes, met), met, total)
    _store(dq, lines, exists, total * C.scale, C.of_keys)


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
    own = _load(k, head * C.keys + keys, keys < C.keys, C.of_keys)
    values = _load(v, head * C.keys + keys, keys < C.keys, C.of_values)
    of_keys, of_values = (
        tl.zeros((C.own, C.of_keys.padded), tl.float32),
        tl.zeros((C.own, C.of_values.padded), tl.float32),
    )
    for part in tl.static_range(3):
        for block in range(edges[part], edges[part + 1]):
            rows = block * C.met + tl.arange(0, C.met)
            lines, exists = _row_numbers(head, rows, C), rows < C.rows
            queries, arriving = _load(q, lines, exists, C.of_keys), _load(dy, lines, exists, C.of_values)
            shift = tl.load(lse + lines, exists, 0.0) * _LOG2_E
            scores = _capped(tl.dot(own, tl.trans(queries)), C)
            shares = tl.exp2(scores * (C.unit * _LOG2_E) - shift[None, :])
            if part != 1:
                shares = tl.where(_sees(rows[None, :], keys[:, None], C.keys, C) & exists[None, :], shares, 0.0)
            of_values = tl.dot(_as_operand(shares, arriving), arriving, of_values)
            of_shares = tl.dot(values, tl.trans(arriving)) - tl.load(means + lines, exists, 0.0)[None, :]
            slopes = _slopes(shares, of_shares, scores, C)
            of_keys = tl.dot(_as_operand(slopes, queries), queries, of_keys)
    _store(dk, head * C.keys + keys, keys < C.keys, of_keys * C.scale, C.of_keys)
    _store(dv, head * C.keys + keys, keys < C.keys, of_values, C.of_values)
