"""Sorts the pairs of a token and one of its experts into batches, and adds up each token's results.

A pair's number is its place in `choices`. A batch has at most `block_pairs` pairs, all of one expert. Every count stays
on the device: there is a place for as many batches as any choices can make, and those left over are empty.
"""

import triton
import triton.language as tl


@triton.jit
def sort_pairs(choices: tl.tensor, order: tl.tensor, batches: tl.tensor, C: tl.constexpr) -> None:
    """A program has one expert. It writes its run of `order`, and its batches as [expert, start, count].

    An expert's batches begin at its start over `block_pairs`, plus its number. That leaves room for the last batch of
    each expert before it, so no program has to wait for another's count.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, C.chunk)
    before, own = tl.zeros((C.chunk,), tl.int32), tl.zeros((C.chunk,), tl.int32)
    for first in range(0, C.pairs, C.chunk):
        chosen = tl.load(choices + first + lanes, first + lanes < C.pairs, C.experts)
        before += (chosen < expert).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
    start, count = tl.sum(before), tl.sum(own)
    placed = start
    for first in range(0, tl.where(count > 0, C.pairs, 0), C.chunk):
        is_own = tl.load(choices + first + lanes, first + lanes < C.pairs, C.experts) == expert
        tl.store(order + placed + tl.cumsum(is_own.to(tl.int32)) - 1, first + lanes, is_own)
        placed += tl.sum(is_own.to(tl.int32))
    places = (start + count) // C.block_pairs - start // C.block_pairs + 1
    for first in range(0, places, 128):
        numbers = first + tl.arange(0, 128)
        entries, exists = batches + 3 * (start // C.block_pairs + expert + numbers), numbers < places
        tl.store(entries, expert, exists)
        tl.store(entries + 1, start + numbers * C.block_pairs, exists)
        tl.store(entries + 2, tl.minimum(count - numbers * C.block_pairs, C.block_pairs), exists)


@triton.jit
def batch_at(choices: tl.tensor, batches: tl.tensor, place: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """A batch's expert, its start, and its count, which is not positive if it is empty.

    Few pairs are not sorted by a launch of their own. There is then a place for each pair, and a batch is at that of
    its first. Its start is counted among its own expert's pairs.
    """
    if R.is_sorted:
        return tl.load(batches + 3 * place), tl.load(batches + 3 * place + 1), tl.load(batches + 3 * place + 2)
    else:
        expert, pairs = tl.load(choices + place), tl.arange(0, R.chunk)
        is_own = tl.load(choices + pairs, pairs < R.pairs, -1) == expert
        start = tl.sum((is_own & (pairs < place)).to(tl.int32))
        count = tl.minimum(tl.sum(is_own.to(tl.int32)) - start, R.block_pairs)
        return expert, start, tl.where(start % R.block_pairs == 0, count, 0)


@triton.jit
def pairs_of(choices: tl.tensor, order: tl.tensor, batch: tl.tuple, WIDTH: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    """A batch's pairs, and then zeros."""
    expert, start, count = batch
    lanes = tl.arange(0, WIDTH)
    if R.is_sorted:
        return tl.load(order + start + lanes, lanes < count, 0)
    else:
        pairs = tl.arange(0, R.chunk)
        is_own = tl.load(choices + pairs, pairs < R.pairs, -1) == expert
        lane = tl.where(is_own, tl.cumsum(is_own.to(tl.int32)) - 1 - start, -1)
        return tl.sum(tl.where(lane[None, :] == lanes[:, None], pairs[None, :], 0), 1)


@triton.jit
def sum_pairs(parts: tl.tensor, shares: tl.tensor, y: tl.tensor, C: tl.constexpr) -> None:
    """A program has some features of one token, and adds its experts' results, each times its share."""
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * C.block + tl.arange(0, C.block)
    total, exists = tl.zeros((C.block,), tl.float32), features < C.features
    for slot in tl.range(C.active, loop_unroll_factor=C.unrolled):
        pair = token * C.active + slot
        total += tl.load(shares + pair) * tl.load(parts + pair * C.features + features, exists, 0.0).to(tl.float32)
    tl.store(y + token * C.features + features, total.to(y.dtype.element_ty), exists)
