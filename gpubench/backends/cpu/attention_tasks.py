"""Fused attention with an online softmax. Vectors run across x query rows, which meet y keys at a time.

A row is one step of one head. The heads that share keys take turns along the rows, so they share each read of them.
With the queries across the lanes, the softmax needs no sum across a vector, and k and v are never copied.
"""

import math
from typing import Any

import numpy as np

from gpubench.backends.cpu.elementary import exp, larger, tanh
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    fma,
    int32s,
    load,
    load_some,
    splat,
    store,
    store_some,
    total,
    where_greater,
)
from gpubench.backends.cpu.tasks import call, inline, jit, record_type, task

AREAS = "queries arriving results scores slopes peaks sums firsts ends query_rows arriving_rows dk dv"
# Rows of q and k have `size` features. Those of y have `value_size`, and so have v's, which lie `value_pitch` apart.
SETTINGS = record_type(
    "steps keys size padded value_size value_pitch key_heads group before after page entries block_rows block_keys "
    "blocks multiply scratch scratch_bytes q k v table key_lengths sinks y lse dy dq dk dv",
    "scale softcap",
    at=record_type(AREAS),
)
_HIDDEN = -1e30  # the score of a key that a row does not see
_SERIES_REACH = 0.3  # under which tanh's series is exact to a rounding, and its formula is not


@inline
def _row_at(s: Any, head: int, row: int) -> int:
    """Its place among all of the steps of all heads. `head` counts the keys' heads through the batch."""
    return int((head * s.group + row % s.group) * s.steps + row // s.group)


@jit
def _gather(
    s: Any, head: int, first: int, count: int, source: Any, size: int, scale: float, across: Any, down: Any
) -> None:
    """Copies rows as [feature][row], with zeros up to a whole vector, and for a backward pass as they are too."""
    pitch = s.block_rows
    for row in range(count):
        values = advanced(source, _row_at(s, head, first + row) * size)
        for feature in range(size):
            across[feature * pitch + row] = values[feature] * np.float32(scale)
        for feature in range(s.padded if s.dy else 0):
            down[row * s.padded + feature] = values[feature] * np.float32(scale) if feature < size else 0
    for row in range(count, (count + LANES - 1) // LANES * LANES):
        for feature in range(size):
            across[feature * pitch + row] = 0


@jit
def _scatter(s: Any, head: int, first: int, count: int, across: Any, scales: Any, target: Any, size: int) -> None:
    pitch = s.block_rows
    for row in range(count):
        values, scale = advanced(target, _row_at(s, head, first + row) * size), scales[row]
        for feature in range(size):
            values[feature] = across[feature * pitch + row] * scale


@inline
def _seen(s: Any, head: int, row: int) -> tuple[int, int]:
    """A row's first key, and the one after its last."""
    keys = int32s(s.key_lengths)[head // s.key_heads] if s.key_lengths else s.keys
    position = row // s.group + keys - s.steps
    return max(position - s.before, 0), min(position + s.after + 1, keys)


@inline
def _stretch(s: Any, head: int, key: int, end: int) -> tuple[int, int]:
    """A key's row in the cache, and how many of the keys before `end` lie together from there."""
    if not s.table:
        return head * s.keys + key, end - key
    page, slot = int32s(s.table)[head // s.key_heads * s.entries + key // s.page], key % s.page
    return (page * s.key_heads + head % s.key_heads) * s.page + slot, min(s.page - slot, end - key)


@jit
def _cap(s: Any, scores: Any, keys: int, width: int) -> None:
    cap, inverse = splat(s.softcap), splat(1 / s.softcap)
    for at in range(0, width, LANES):
        for index in range(at, keys * s.block_rows, s.block_rows):
            x = load(scores, index) * inverse
            square = x * x
            series = fma(fma(splat(-1382 / 155925), square, splat(62 / 2835)), square, splat(-17 / 315))
            series = fma(fma(fma(series, square, splat(2 / 15)), square, splat(-1 / 3)), square, splat(1))
            store(scores, index, cap * where_greater(square, splat(_SERIES_REACH**2), tanh(x), x * series))


@jit
def _score(s: Any, own: int, head: int, first: int, count: int, key: int, keys: int) -> None:
    """Writes a block's scores as [key][row], with _HIDDEN for the keys that a row does not see."""
    scores, pitch, width = floats(own + s.at.scores), s.block_rows, (count + LANES - 1) // LANES * LANES
    done, queries = 0, floats(own + s.at.queries)
    while done < keys:
        line, some = _stretch(s, head, key + done, key + keys)
        k, out = advanced(floats(s.k), line * s.size), advanced(scores, done * pitch)
        call(s.multiply, (some, width, s.size, k, s.size, 1, queries, pitch, out, pitch, 0))
        done += some
    if s.softcap:
        _cap(s, scores, keys, width)
    if _seen(s, head, first + count - 1)[0] <= key and key + keys <= _seen(s, head, first)[1]:
        return
    firsts, ends = floats(own + s.at.firsts), floats(own + s.at.ends)
    for row in range(width):
        begin, end = _seen(s, head, first + min(row, count - 1))
        firsts[row], ends[row] = min(max(begin - key, 0), keys), min(max(end - key, 0), keys)
    for at in range(0, width, LANES):
        for index in range(keys):
            kept = where_greater(load(ends, at), splat(index), load(scores, index * pitch + at), splat(_HIDDEN))
            store(scores, index * pitch + at, where_greater(load(firsts, at), splat(index), splat(_HIDDEN), kept))


@task(SETTINGS)
def forward(s: Any, number: int, thread: int) -> None:
    own, pitch, size = s.scratch + thread * s.scratch_bytes, s.block_rows, s.value_size
    # The last rows of a causal head see the most keys, so they start first.
    head, first = number // s.blocks, (s.blocks - 1 - number % s.blocks) * pitch
    count, results, scores = (
        min(pitch, s.steps * s.group - first),
        floats(own + s.at.results),
        floats(own + s.at.scores),
    )
    width, peaks, sums = (count + LANES - 1) // LANES * LANES, floats(own + s.at.peaks), floats(own + s.at.sums)
    _gather(s, head, first, count, floats(s.q), s.size, s.scale, floats(own + s.at.queries), results)
    for at in range(0, width, LANES):
        store(peaks, at, splat(_HIDDEN / 2))
        store(sums, at, splat(0))
    for row in range(count if s.sinks else 0):  # a sink is a first key, whose value is zero
        peaks[row], sums[row] = floats(s.sinks)[head % s.key_heads * s.group + (first + row) % s.group], 1
    begin, end = _seen(s, head, first)[0], _seen(s, head, first + count - 1)[1]
    for key in range(begin, end, s.block_keys):
        keys = min(s.block_keys, end - key)
        _score(s, own, head, first, count, key, keys)
        for at in range(0, width, LANES):
            highest, added = load(peaks, at), splat(0)
            for index in range(at, keys * pitch, pitch):
                highest = larger(load(scores, index), highest)
            for index in range(at, keys * pitch, pitch):
                shares = exp(load(scores, index) - highest)
                store(scores, index, shares)
                added += shares
            shrink = exp(load(peaks, at) - highest)
            store(peaks, at, highest)
            store(sums, at, fma(load(sums, at), shrink, added))
            for index in range(at, size * pitch if key > begin else 0, pitch):
                store(results, index, load(results, index) * shrink)
        done = 0
        while done < keys:
            line, some = _stretch(s, head, key + done, key + keys)
            v, weights = advanced(floats(s.v), line * s.value_pitch), advanced(scores, done * pitch)
            call(
                s.multiply, (size, width, some, v, 1, s.value_pitch, weights, pitch, results, pitch, key + done - begin)
            )
            done += some
    for row in range(count):
        floats(s.lse)[_row_at(s, head, first + row)] = peaks[row] + math.log(sums[row])
        sums[row] = 1 / sums[row]
    _scatter(s, head, first, count, results, sums, floats(s.y), size)


@jit
def _rows_gradient(s: Any, own: int, head: int, first: int) -> None:
    """Writes these rows' dq, and adds their shares of dk and dv."""
    pitch, size, padded, count = s.block_rows, s.size, s.padded, min(s.block_rows, s.steps * s.group - first)
    results, scores, slopes = floats(own + s.at.results), floats(own + s.at.scores), floats(own + s.at.slopes)
    value_size, flattening = s.value_size, splat(1 / s.softcap if s.softcap else 0)
    query_rows, arriving_rows = floats(own + s.at.query_rows), floats(own + s.at.arriving_rows)
    width, lse, means = (count + LANES - 1) // LANES * LANES, floats(own + s.at.peaks), floats(own + s.at.sums)
    _gather(s, head, first, count, floats(s.q), size, s.scale, floats(own + s.at.queries), query_rows)
    _gather(s, head, first, count, floats(s.dy), value_size, 1.0, floats(own + s.at.arriving), arriving_rows)
    for row in range(width):
        place = _row_at(s, head, first + min(row, count - 1))
        dy, y = advanced(floats(s.dy), place * value_size), advanced(floats(s.y), place * value_size)
        lse[row], means[row] = floats(s.lse)[place], _dot(dy, y, value_size)
    begin, end = _seen(s, head, first)[0], _seen(s, head, first + count - 1)[1]
    for key in range(begin, end, s.block_keys):
        keys, line = min(s.block_keys, end - key), head * s.keys + key
        _score(s, own, head, first, count, key, keys)
        v, arriving = advanced(floats(s.v), line * value_size), floats(own + s.at.arriving)
        call(s.multiply, (keys, width, value_size, v, value_size, 1, arriving, pitch, slopes, pitch, 0))
        for at in range(0, width, LANES):
            for index in range(at, keys * pitch, pitch):
                shares = exp(load(scores, index) - load(lse, at))
                capped = larger(load(scores, index) * flattening, splat(-1))  # a hidden key's square would overflow
                store(scores, index, shares)
                store(slopes, index, shares * (load(slopes, index) - load(means, at)) * (splat(1) - capped * capped))
        k = advanced(floats(s.k), line * size)
        dk, dv = advanced(floats(own + s.at.dk), key * padded), advanced(floats(own + s.at.dv), key * padded)
        call(s.multiply, (size, width, keys, k, 1, size, slopes, pitch, results, pitch, key - begin))
        call(s.multiply, (keys, padded, count, slopes, pitch, 1, query_rows, padded, dk, padded, 1))
        call(s.multiply, (keys, padded, count, scores, pitch, 1, arriving_rows, padded, dv, padded, 1))
    for row in range(count):
        means[row] = s.scale
    _scatter(s, head, first, count, results, means, floats(s.dq), size)


@inline
def _dot(first: Any, second: Any, count: int) -> float:
    sums = splat(0)
    for at in range(0, count, LANES):
        sums = fma(load_some(first, at, count - at), load_some(second, at, count - at), sums)
    return float(total(sums))


@task(SETTINGS)
def gradient(s: Any, head: int, thread: int) -> None:
    """A task has all rows of one head of keys, so nothing else adds to its dk and dv."""
    own, size, padded = s.scratch + thread * s.scratch_bytes, s.size, s.padded
    dk, dv = floats(own + s.at.dk), floats(own + s.at.dv)
    for at in range(0, s.keys * padded, LANES):
        store(dk, at, splat(0))
        store(dv, at, splat(0))
    for block in range(s.blocks):
        _rows_gradient(s, own, head, block * s.block_rows)
    for key in range(s.keys):
        for at in range(0, size, LANES):
            store_some(floats(s.dk), (head * s.keys + key) * size + at, load(dk, key * padded + at), size - at)
        for at in range(0, s.value_size, LANES):
            place = (head * s.keys + key) * s.value_size + at
            store_some(floats(s.dv), place, load(dv, key * padded + at), s.value_size - at)
