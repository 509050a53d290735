"""The steps of a recurrent layer: the register tile multiplies, and the gates are applied while its sums are in cache.

A task owns one direction, a block of sequences and a part of the units. What a step hands to the next is kept as the
register tile's right panel, [side][direction][strip of sequences][depth][width], and the two sides take turns. The
hidden weights are packed once, as [direction][part][strip of rows][depth][height].
"""

from typing import Any

import numpy as np

from gpubench.backends.cpu.cells import advance, kept, retreat
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    int32s,
    integers,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
)
from gpubench.backends.cpu.tasks import call, inline, jit, record_type, task

SETTINGS = record_type(
    "first count forward kind steps batch units gap sides reversed register_tile width height block_depth depth "
    "part_units parts part_rows strips block_strips blocks lengths w_hh b_hh y previous gates cells dy dgates dhidden "
    "packed panels carries scratch scratch_bytes"
)
_AHEAD = 4  # units to prefetch: each is in another page


@task(SETTINGS)
def pack_weights(s: Any, number: int, thread: int) -> None:
    """One part of one direction. Forward, its rows are each gate's units; backward, its depth is."""
    side, first = number // s.parts, number % s.parts * s.part_units
    pitch, packed = s.sides * s.kind * s.units, advanced(floats(s.packed), number * s.part_rows * s.depth)
    weights = advanced(floats(s.w_hh), side * s.kind * s.units)
    sources = integers(s.scratch + thread * s.scratch_bytes)
    for row in range(s.part_rows):
        gate, unit = row // s.part_units, first + row % s.part_units
        exists = unit < s.units and gate < (s.kind if s.forward else 1)
        sources[row] = (gate * s.units + unit if s.forward else unit * pitch) if exists else 0  # the rest go unused
    step, height, depth = pitch if s.forward else 1, s.height, s.depth
    for start in range(0, depth, 16):
        for row in range(0, s.part_rows, height):
            for k in range(start, min(start + 16, depth)):
                for within in range(height):
                    packed[row * depth + k * height + within] = weights[sources[row + within] + k * step]


@jit
def _multiply(s: Any, left: Any, panel: Any, strips: int, depth: int, scratch: int) -> None:
    """Leaves [row][sequence] sums at the start of the scratch memory. Its end has the rows' offsets and biases."""
    columns, no_floor = s.block_strips * s.width, np.float32(-np.inf)
    offsets = integers(scratch + 4 * s.part_rows * columns)
    biases = floats(scratch + 4 * s.part_rows * columns + 8 * s.height)
    for start in range(0, max(depth, 1), s.block_depth):
        steps = min(s.block_depth, depth - start)
        for row in range(0, s.part_rows, s.height):
            a, bias = advanced(left, row * s.depth + start * s.height), advanced(biases, s.part_rows if start else row)
            for strip in range(strips):
                b = advanced(panel, (strip * s.depth + start) * s.width)
                sums = advanced(floats(scratch), row * columns + strip * s.width)
                call(s.register_tile, (steps, a, b, sums, offsets, bias, np.int64(start > 0), no_floor))


@jit
def _prepare(s: Any, side: int, first: int, scratch: int) -> None:
    columns = s.block_strips * s.width
    offsets = integers(scratch + 4 * s.part_rows * columns)
    biases = floats(scratch + 4 * s.part_rows * columns + 8 * s.height)
    for row in range(s.height):
        offsets[row] = row * columns
    for row in range(s.part_rows + s.height):
        biases[row] = 0
    for gate in range(s.kind if s.forward else 0):
        for unit in range(first, min(first + s.part_units, s.units)):
            biases[gate * s.part_units + unit - first] = floats(s.b_hh)[(side * s.kind + gate) * s.units + unit]


@inline
def _prefetch_unit(s: Any, at: int, gate: int) -> None:
    for number in range(s.kind):
        prefetch(floats(s.gates), gate + number * s.gap)
        if not s.forward:
            prefetch(floats(s.dgates), gate + number * s.gap)
    prefetch(floats(s.y if s.forward else s.dy), at)
    if s.cells:
        prefetch(floats(s.cells), at)
    if s.previous:
        prefetch(floats(s.previous), at)


@task(SETTINGS)
def run_steps(s: Any, number: int, thread: int) -> None:
    """Takes `count` steps, which can be more than one only if the task owns every unit."""
    number, part = number // s.parts, number % s.parts
    side, first_strip = number // s.blocks, number % s.blocks * s.block_strips
    strips, first = min(s.block_strips, s.strips - first_strip), part * s.part_units
    scratch, columns, plane = s.scratch + thread * s.scratch_bytes, s.block_strips * s.width, s.steps * s.batch
    left = advanced(floats(s.packed), (side * s.parts + part) * s.part_rows * s.depth)
    is_reversed, panel_size, begin = s.reversed + side > 0, s.depth * s.width, first_strip * s.width
    _prepare(s, side, first, scratch)
    for step in range(s.first, s.first + s.count):
        t = s.steps - 1 - step if is_reversed == (s.forward != 0) else step
        earlier = (s.batch if is_reversed else -s.batch) if step + 1 < s.steps else 0
        source = advanced(floats(s.panels), ((step % 2 * s.sides + side) * s.strips + first_strip) * panel_size)
        target = advanced(source, (1 - step % 2 * 2) * s.sides * s.strips * panel_size)
        _multiply(s, left, source, strips, s.depth if step else 0, scratch)
        for unit in range(first, min(first + s.part_units, s.units)):
            at = (side * s.units + unit) * plane + t * s.batch + begin
            gate = at + side * (s.kind - 1) * s.units * plane
            sums = advanced(floats(scratch), (unit - first) * columns)
            carries = advanced(floats(s.carries), (side * s.units + unit) * s.strips * s.width + begin)
            for strip in range(strips):
                for within in range(0, s.width, LANES):
                    column, slot = strip * s.width + within, strip * panel_size + unit * s.width + within
                    lanes = s.batch - begin - column
                    if lanes <= 0:
                        store(target, slot, splat(0))  # never read back, but a stray denormal would be slow
                        continue
                    if column % 16 == 0:
                        _prefetch_unit(s, at + _AHEAD * plane + column, gate + _AHEAD * plane + column)
                    live = load_some(int32s(s.lengths), begin + column, lanes) - splat(t)
                    here, carry = (at + column, gate + column, lanes), advanced(carries, column)
                    if s.forward:
                        output, hidden = load(source, slot) if step else splat(0), advanced(sums, column)
                        store_some(floats(s.previous), at + column, kept(live, output), lanes)
                        output = advance(s, here, live, hidden, s.part_units * columns, output, carry, step == 0)
                        store_some(floats(s.y), at + column, output, lanes)
                        store(target, slot, output)
                    else:
                        dh = load_some(floats(s.dy), at + column, lanes) + load(sums, column)
                        retreat(s, here, live, dh, earlier, carry, step == 0, advanced(target, slot), s.units * s.width)
