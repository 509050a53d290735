"""The steps of a recurrent layer whose batch would leave a vector's lanes empty: here they run along the units.

The steps work on transposed copies of the layer's tensors, as [step][sequence][feature]. A task owns one direction and
a part of the units. What a step hands to the next is [side][direction][sequence][depth], and the two sides take turns.
The hidden weights are packed once, as [direction][part][strip of columns][depth][STRIP_COLUMNS].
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
    splat,
    store,
    store_some,
)
from gpubench.backends.cpu.tasks import call, record_type, task
from gpubench.backends.cpu.transposes import load_transposed

STRIP_COLUMNS = 4 * LANES
SETTINGS = record_type(
    "first count forward kind steps batch units gap sides reversed multiply depth pitch part_units parts columns "
    "lengths w_hh b_hh y previous gates cells dy dgates dhidden packed panels carries scratch scratch_bytes"
)
TRANSPOSE = record_type("source target rows columns offsets")
TRANSPOSED_ROWS = 2 * LANES  # a task


@task(TRANSPOSE)
def transpose(s: Any, number: int, thread: int) -> None:
    """Transposes TRANSPOSED_ROWS rows of a matrix. `offsets` has where each row starts."""
    source, target, end = floats(s.source), floats(s.target), min((number + 1) * TRANSPOSED_ROWS, s.rows)
    whole = s.columns // 4 * 4 if end == (number + 1) * TRANSPOSED_ROWS else 0
    for column in range(0, whole, 4):
        for row in range(number * TRANSPOSED_ROWS, end, LANES):
            vectors = load_transposed(source, advanced(integers(s.offsets), row), column)
            for within in range(4):
                store(target, (column + within) * s.rows + row, vectors[within])
    for column in range(whole, s.columns):
        for row in range(number * TRANSPOSED_ROWS, end):
            target[column * s.rows + row] = source[row * s.columns + column]


@task(SETTINGS)
def pack_weights(s: Any, number: int, thread: int) -> None:
    """Packs one strip of w_hh. Forward, its columns are one gate's units; backward, its depth is every gate's."""
    packed, strips = advanced(floats(s.packed), number * s.depth * STRIP_COLUMNS), s.columns // STRIP_COLUMNS
    side, part, column = number // strips // s.parts, number // strips % s.parts, number % strips * STRIP_COLUMNS
    weights, row_length = advanced(floats(s.w_hh), side * s.kind * s.units), s.sides * s.kind * s.units
    first = part * s.part_units + column % s.part_units
    if s.forward:
        for k in range(s.depth):
            for unit in range(first, first + STRIP_COLUMNS, LANES):
                at = k * row_length + column // s.part_units * s.units + min(unit, s.units)
                store(packed, k * STRIP_COLUMNS + unit - first, load_some(weights, at, max(s.units - unit, 0)))
        return
    for gate in range(s.kind):
        for k in range(s.pitch):
            for unit in range(first, first + STRIP_COLUMNS):
                value = weights[unit * row_length + gate * s.units + k] if max(unit, k) < s.units else np.float32(0)
                packed[(gate * s.pitch + k) * STRIP_COLUMNS + unit - first] = value


@task(SETTINGS)
def run_steps(s: Any, number: int, thread: int) -> None:
    """Takes `count` steps, which can be more than one only if the task owns every unit."""
    side, first = number // s.parts, number % s.parts * s.part_units
    sums, weights = (
        floats(s.scratch + thread * s.scratch_bytes),
        advanced(floats(s.packed), number * s.columns * s.depth),
    )
    is_reversed, line, features = s.reversed + side > 0, s.kind * s.pitch, s.sides * s.units
    for step in range(s.first, s.first + s.count):
        t = s.steps - 1 - step if is_reversed == (s.forward != 0) else step
        earlier = (s.batch if is_reversed else -s.batch) * features if step + 1 < s.steps else 0
        source = advanced(floats(s.panels), (step % 2 * s.sides + side) * s.batch * line)
        target = advanced(source, (1 - step % 2 * 2) * s.sides * s.batch * line)
        for turn in range(0, s.columns, STRIP_COLUMNS):
            # Every other step starts with the weights that the last one left in the cache.
            column, width = s.columns - STRIP_COLUMNS - turn if step % 2 else turn, np.int64(STRIP_COLUMNS)
            left, right = (source, line, np.int64(1)), (advanced(weights, column * s.depth), width)
            out = advanced(sums, column), s.columns, np.int64(0)
            call(s.multiply, (s.batch, width, s.depth if step else 0, *left, *right, *out))
        for sequence in range(s.batch):
            live, frame = splat(int32s(s.lengths)[sequence] - t), (t * s.batch + sequence) * features
            for unit in range(first, min(first + s.part_units, s.units), LANES):
                at, lanes, slot = frame + side * s.units + unit, s.units - unit, sequence * line + unit
                here = at, (frame + side * s.units) * s.kind + unit, lanes
                own = advanced(sums, sequence * s.columns + unit - first)
                carry = advanced(floats(s.carries), (side * s.batch + sequence) * s.pitch + unit)
                if s.forward:
                    for gate in range(s.kind):
                        bias = load_some(floats(s.b_hh), (side * s.kind + gate) * s.units + unit, lanes)
                        store(own, gate * s.part_units, load(own, gate * s.part_units) + bias)
                    output = load(source, slot) if step else splat(0)
                    store_some(floats(s.previous), at, kept(live, output), lanes)
                    output = advance(s, here, live, own, s.part_units, output, carry, step == 0)
                    store_some(floats(s.y), at, output, lanes)
                    store(target, slot, output)
                else:
                    dh = load_some(floats(s.dy), at, lanes) + load(own, 0)
                    retreat(s, here, live, dh, earlier, carry, step == 0, advanced(target, slot), s.pitch)
