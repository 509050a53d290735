"""Moves one operand's [block extent] by [step] tile from global memory, through registers, to [depth][index] in shared.

A thread's share is a few slots of one vector each. Where depth is contiguous, neighbouring threads cover one 32-byte
sector of it before moving to the next index.
"""

from typing import Any, NamedTuple

from gpubench.backends.cuda.product import ProductConstants
from gpubench.backends.cuda.simt import pitch, staged_vector
from gpubench.backends.numba.addressing import make_inside, make_place, make_start
from gpubench.backends.numba.language import copier, cuda, f32, inline, quotient, remainder, u32
from gpubench.backends.product import ceil_div

_RUN = 8


class Stager(NamedTuple):
    places: int  # the lengths of the local arrays that the functions take
    values: int
    pitch: int
    prepare: Any
    fetch: Any
    stash: Any
    write_sums: Any


def make_stager(c: ProductConstants, threads: int, is_left: bool) -> Stager:
    view, access, axis, extent = (
        (c.left, c.left_access, c.rows, c.block_rows)
        if is_left
        else (c.right, c.right_access, c.columns, c.block_columns)
    )
    along_depth, vector, step = access.along_depth, int(staged_vector(access, extent)), c.step
    masked, summed = c.masked and not is_left, c.sums and not is_left
    vectors, line, size = extent * step // vector, pitch(extent, along_depth), axis.size
    slots, lanes = ceil_div(vectors, threads), _RUN // vector
    unit = lanes * extent if along_depth else extent // vector
    all_exist, overhangs, last = vectors % threads == 0, size % extent != 0, size - (1 if along_depth else vector)
    # A step then lies within one tap, which is worked out once for the whole block.
    one_tap, depth_stride = c.depth.inner % step == 0, view.depth.inner
    summed_line = vector if along_depth else 1
    start, inside = make_start(view, c.problems, axis), make_inside(view, access)
    advance, copy = make_place(view, view.depth, c.depth, c.phased), copier(vector)

    @inline
    def position(slot: int) -> Any:
        """A slot's index and depth within the tile, and whether it exists."""
        number = u32(remainder(slot * threads, unit) + cuda.threadIdx.x)
        outer, within = u32(quotient(slot * threads, unit) + quotient(number, unit)), remainder(number, unit)
        exists = all_exist | (u32(slot * threads + cuda.threadIdx.x) < u32(vectors))
        if along_depth:
            return quotient(within, lanes), u32(outer * _RUN + remainder(within, lanes) * vector), exists
        return u32(within * vector), outer, exists

    @inline
    def prepare(places: Any, totals: Any, problem: int, first: int) -> None:
        for slot in range(slots):
            index, depth, _ = position(slot)
            # Indices past the end repeat the last ones. Their results are never stored, so the loop needs no test.
            h, w, offset = start(problem, min(u32(first + index), u32(last)) if overhangs else u32(first + index))
            places[3 * slot], places[3 * slot + 1] = h, w
            places[3 * slot + 2] = u32(offset + depth * depth_stride) if one_tap else offset
            for lane in range(vector):
                totals[slot * vector + lane] = f32(0)

    @inline
    def fetch(places: Any, values: Any, masks: Any, data: Any, mask: Any, k: int, end: int, narrow: bool) -> None:
        for slot in range(slots):
            _, depth, exists = position(slot)
            own = u32(k) if one_tap else u32(k + depth)
            at = advance((places[3 * slot], places[3 * slot + 1], places[3 * slot + 2]), own, narrow)
            for lane in range(vector):
                values[slot * vector + lane] = masks[slot * vector + lane] = f32(0)
            if exists & (one_tap | (own < end)) & inside(at):
                copy(values, slot * vector, data, at[2])
                if masked:
                    copy(masks, slot * vector, mask, at[2])

    @inline
    def stash(values: Any, masks: Any, totals: Any, tiles: Any, base: int) -> None:
        for slot in range(slots):
            index, depth, exists = position(slot)
            target = u32(base + depth * line + index)
            for lane in range(vector):
                at = slot * vector + lane
                if masked:
                    values[at] = values[at] if masks[at] > f32(0) else f32(0)
                if summed:
                    totals[slot * vector if along_depth else at] += values[at]
                if along_depth & exists:
                    tiles[u32(target + lane * line)] = values[at]
            if exists & (not along_depth):
                copy(tiles, target, values, slot * vector)

    @inline
    def write_sums(totals: Any, tiles: Any, sums: Any, base: int, first: int) -> None:
        """Adds up the threads' totals for each index, through a tile that is no longer in use."""
        cuda.syncthreads()
        for slot in range(slots):
            index, depth, exists = position(slot)
            if exists & along_depth:
                tiles[u32(depth * line + index)] = totals[slot * vector]
            elif exists:
                copy(tiles, depth * line + index, totals, slot * vector)
        cuda.syncthreads()
        index = u32(cuda.threadIdx.x)
        while (index < u32(extent)) & (u32(first + index) < u32(size)):
            total = f32(0)
            for k in range(0, step, summed_line):
                total += tiles[u32(k * line + index)]
            sums[u32(base + first + index)] = total
            index = u32(index + threads)

    return Stager(3 * slots, slots * vector, line, prepare, fetch, stash, write_sums)
