"""The CPU's tiled core.

A task owns a block of columns and a part of the rows, over one split of the depth. For each block of depth it packs
the right operand into a panel that stays in the L2 cache, and runs each strip of the left operand, which stays in L1,
across it. Ranges of depth that are padding for a whole strip are skipped.
"""

from typing import Any

import numpy as np

from gpubench.backends.cpu.packing import (
    AXIS,
    END_LIVE,
    FIRST_LIVE,
    OPERAND,
    PLACE,
    STRIP,
    inside,
    is_in_one_pixel,
    locate,
)
from gpubench.backends.cpu.register_tile import ROW_PITCH
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    integers,
    load,
    load_some,
    prefetch,
    splat,
    store,
    store_some,
    where_greater,
)
from gpubench.backends.cpu.tasks import call, jit, record, record_type, task
from gpubench.backends.product import ceil_div

# Byte offsets into a thread's scratch memory.
SCRATCH = record_type(
    "right_panel left_panel edge biases column_places out_places row_places out_rows row_offsets edge_offsets "
    "right_strips left_strips direct"
)
SETTINGS = record_type(
    "register_tile pack_left pack_right left_in_rows left_inner right_inner right_run "
    "width height block_rows block_depth right_pitch left_pitch column_blocks "
    "row_parts part_rows splits split_depth depth_blocks phased zeroes bias sums packed_left scratch scratch_bytes",
    "floor",
    problems=AXIS,
    rows=AXIS,
    columns=AXIS,
    depth=AXIS,
    left=OPERAND,
    right=OPERAND,
    out=OPERAND,
    at=SCRATCH,
)
_SUM_SETTINGS = record_type("parts out size splits")
_SUM_CHUNK = 16384


@jit
def _size(axis: Any) -> int:
    return axis.high * axis.wide * axis.inner


@jit
def _problem(s: Any, number: int) -> tuple[Any, int, int]:
    """A problem's digits, the second extent of its depth, and its whole depth."""
    pixel, group = number // s.problems.inner, number % s.problems.inner
    row, column = pixel // s.problems.wide, pixel % s.problems.wide
    high, wide, view = s.depth.high, s.depth.wide, s.left.grid
    if s.phased:
        high = (view.height - row + view.depth.h - 1) // view.depth.h
        wide = (view.width - column + view.depth.w - 1) // view.depth.w
    return (row, column, group), wide, high * wide * s.depth.inner


@jit
def _first_column(s: Any, block: int) -> int:
    """The blocks differ by at most one strip."""
    return (_size(s.columns) + s.width - 1) // s.width * block // s.column_blocks * s.width


@jit
def _packed_left(s: Any, number: int, start: int, row: int) -> Any:
    strips = (_size(s.rows) + s.height - 1) // s.height
    block = number * s.depth_blocks + start // s.block_depth
    return advanced(floats(s.packed_left), (block * strips + row // s.height) * s.left_pitch)


@jit
def _pack_left(s: Any, scratch: int, problem: Any, row: int, count: int, depth: Any, panel: Any) -> None:
    places, strips = integers(scratch + s.at.row_places), integers(scratch + s.at.left_strips)
    if not s.left_in_rows:
        locate(s.left.grid, problem, s.rows, s.left.grid.index, row, count, places, 1)
        run = depth[0], s.left_inner, depth[2], depth[3]
        call(s.pack_left, (s.left, places, count, s.height, *run, panel, s.left_pitch, strips))
        return
    # The operand is transposed: its indices are the depth, and it is packed as one strip with a step for each row.
    start, steps, pitch = depth[2], depth[3], np.int64(ROW_PITCH)
    locate(s.left.grid, problem, s.depth, s.left.grid.index, start, steps, places, 1)
    call(s.pack_left, (s.left, places, steps, pitch, s.rows.wide, s.rows.inner, row, count, panel, pitch, strips))


@jit
def _add_column_sums(s: Any, panel: Any, count: int, steps: int, sums: Any, is_first: bool, spare: Any) -> None:
    for column in range(0, count, LANES):
        strip = advanced(panel, column // s.width * s.right_pitch + column % s.width)
        total = splat(0)
        for k in range(steps):
            total += load(strip, k * s.width)
        store(spare, 0, total)
        for lane in range(min(LANES, count - column)):
            sums[column + lane] = spare[lane] if is_first else sums[column + lane] + spare[lane]


@jit
def _next_run(view: Any, places: Any, first: int, end: int) -> tuple[int, int]:
    """How many columns from `first` on lie inside the grid and evenly spaced in memory, and their spacing."""
    start = places[PLACE * first]
    step = places[PLACE * (first + 1)] - start if first + 1 < end else 1
    for column in range(first, end):
        if not inside(view, places, column, 0, 0) or places[PLACE * column] != start + (column - first) * step:
            return column - first, step
    return end - first, step


@jit
def _scatter(
    s: Any, scratch: int, out: Any, offsets: Any, rows: int, first: int, end: int, add: bool, floor: Any
) -> None:
    """Writes a tile that is partial, or not contiguous in the output, from the edge buffer."""
    edge, places = floats(scratch + s.at.edge), integers(scratch + s.at.out_places)
    direct, least = integers(scratch + s.at.direct)[first // s.width], splat(floor)
    if direct >= 0:
        for row in range(rows):
            for at in range(0, s.width, LANES):
                target = advanced(out, offsets[row] + direct + at)
                vector = load(edge, row * s.width + at) + (load(target, 0) if add else splat(0))
                store(target, 0, where_greater(least, vector, least, vector))
        return
    column, width = first, s.width
    while column < end:
        length, step = _next_run(s.out.grid, places, column, end)
        for row in range(rows if length else 0):
            source = advanced(edge, row * width + column - first)
            target = advanced(out, offsets[row] + places[PLACE * column])
            for at in range(0, length if step == 1 else 0, LANES):
                vector = load_some(source, at, length - at) + (load_some(target, at, length - at) if add else splat(0))
                store_some(target, at, where_greater(least, vector, least, vector), length - at)
            for index in range(0 if step == 1 else length):
                # The prefetch also keeps LLVM from making this a scatter instruction, which is far slower on AMD.
                prefetch(target, (index + 2 * width) * step)
                value = source[index] + (target[index * step] if add else np.float32(0))
                target[index * step] = floor if value < floor else value
        column += max(length, 1)


@jit
def _multiply_block(s: Any, scratch: int, out: Any, left: Any, rows: int, count: int, add: bool, last: bool) -> None:
    """Runs the register tile over a packed block of rows and the packed panel of columns."""
    right, edge = floats(scratch + s.at.right_panel), floats(scratch + s.at.edge)
    left_strips, right_strips = integers(scratch + s.at.left_strips), integers(scratch + s.at.right_strips)
    direct, edge_offsets = integers(scratch + s.at.direct), integers(scratch + s.at.edge_offsets)
    no_floor = np.float32(-np.inf)
    floor, width, height = s.floor if last else no_floor, s.width, s.height
    finishing = last and (s.bias != 0 or floor > no_floor)
    across = (count + width - 1) // width
    for strip in range((rows + height - 1) // height):
        row = strip * height
        offsets, bias = integers(scratch + s.at.row_offsets + 8 * row), floats(scratch + s.at.biases + 4 * row)
        for number in range(across):
            first = max(left_strips[STRIP * strip + FIRST_LIVE], right_strips[STRIP * number + FIRST_LIVE])
            end = min(left_strips[STRIP * strip + END_LIVE], right_strips[STRIP * number + END_LIVE])
            if end <= first and add and not finishing:
                continue
            steps = max(end - first, 0)
            a = advanced(left, strip * s.left_pitch + first * (1 if s.left_in_rows else height))
            b = advanced(right, number * s.right_pitch + first * width)
            if direct[number] >= 0 and row + height <= rows:
                call(s.register_tile, (steps, a, b, advanced(out, direct[number]), offsets, bias, np.int64(add), floor))
            elif direct[number] != -2:
                call(s.register_tile, (steps, a, b, edge, edge_offsets, bias, np.int64(0), no_floor))
                column = number * width
                _scatter(
                    s, scratch, out, offsets, min(height, rows - row), column, min(column + width, count), add, floor
                )


@jit
def _place_columns(s: Any, scratch: int, problem: Any, column: int, count: int) -> None:
    """Notes for each strip its offset in the output, -1 if it must be scattered, or -2 if it lies outside."""
    places, direct = integers(scratch + s.at.column_places), integers(scratch + s.at.direct)
    locate(s.right.grid, problem, s.columns, s.right.grid.index, column, count, places, s.right_run)
    places = integers(scratch + s.at.out_places)
    locate(s.out.grid, problem, s.columns, s.out.grid.index, column, count, places, s.width)
    for first in range(0, count, s.width):
        if first + s.width <= count and is_in_one_pixel(places, first, s.width):
            direct[first // s.width] = places[PLACE * first] if inside(s.out.grid, places, first, 0, 0) else -2
            continue
        present, whole = 0, True
        for index in range(first, min(first + s.width, count)):
            present += inside(s.out.grid, places, index, 0, 0)
            whole &= places[PLACE * index] == places[PLACE * first] + index - first
        direct[first // s.width] = places[PLACE * first] if whole and present == s.width else -1 if present else -2
    for row in range(s.height):
        integers(scratch + s.at.edge_offsets)[row] = row * s.width


@jit
def _place_rows(s: Any, scratch: int, group: int, row: int, count: int, last: bool) -> None:
    """Notes each row's offset in the output and, in the last block of depth, its bias."""
    view, places = s.out.grid, integers(scratch + s.at.out_rows)
    offsets, biases = integers(scratch + s.at.row_offsets), floats(scratch + s.at.biases)
    locate(view, (0, 0, 0), s.rows, view.depth, row, count, places, 1)
    origin = view.top * view.stride_h + view.left * view.stride_w  # the columns' places have it already
    for index in range(count):
        offsets[index] = places[PLACE * index] - origin
        biases[index] = floats(s.bias)[group * _size(s.rows) + row + index] if last and s.bias else np.float32(0)


@jit
def _zero_span(s: Any, scratch: int, problem: Any, column: int, count: int, rows: int) -> None:
    """Zeroes the output from a block's first column to the next block's, in each row that `_place_rows` noted."""
    view, places = s.out.grid, integers(scratch + s.at.out_rows)
    locate(view, problem, s.columns, view.index, column + count, np.int64(1), places, 1)
    begin = integers(scratch + s.at.out_places)[0]
    end = min(places[0], problem[2] * view.problem.inner + view.height * view.stride_h)
    for row in range(rows):
        target = advanced(floats(s.out.data), integers(scratch + s.at.row_offsets)[row] + begin)
        for at in range(end - begin):
            target[at] = 0


@task(SETTINGS)
def pack_left(s: Any, number: int, thread: int) -> None:
    """Packs one block of the whole left operand, for when many blocks of columns will read it."""
    row_blocks = (_size(s.rows) + s.block_rows - 1) // s.block_rows
    number, row = number // row_blocks, number % row_blocks * s.block_rows
    number, start = number // s.depth_blocks, number % s.depth_blocks * s.block_depth
    problem, wide, size = _problem(s, number)
    depth = (wide, s.depth.inner, start, min(s.block_depth, size - start))
    count, panel = min(s.block_rows, _size(s.rows) - row), _packed_left(s, number, start, row)
    _pack_left(s, s.scratch + thread * s.scratch_bytes, problem, row, count, depth, panel)


@task(SETTINGS)
def multiply(s: Any, number: int, thread: int) -> None:
    scratch = s.scratch + thread * s.scratch_bytes
    # Tasks that run close together share columns, and the phases of a gradient share what they read.
    number, part = number // s.row_parts, number % s.row_parts
    phases = s.problems.high * s.problems.wide
    number, phase = number // phases, number % phases
    number, block = number // s.column_blocks, number % s.column_blocks
    group, split = number // s.splits, number % s.splits
    number = phase * s.problems.inner + group
    problem, wide, size = _problem(s, number)
    column = _first_column(s, block)
    count = min(_first_column(s, block + 1), _size(s.columns)) - column
    out = advanced(floats(s.out.data), split * s.out.size)
    right, left_strips = floats(scratch + s.at.right_panel), integers(scratch + s.at.left_strips)
    _place_columns(s, scratch, problem, column, count)

    begin, end = split * s.split_depth, min((split + 1) * s.split_depth, size)
    last_row = min((part + 1) * s.part_rows, _size(s.rows))
    # A phase with no taps still takes one turn, which writes its zeros.
    for start in range(begin, max(end, begin + 1), s.block_depth):
        steps = min(s.block_depth, end - start)
        depth, last = (wide, s.depth.inner, start, steps), start + steps >= end
        places, strips = integers(scratch + s.at.column_places), integers(scratch + s.at.right_strips)
        call(
            s.pack_right,
            (s.right, places, count, s.width, wide, s.right_inner, start, steps, right, s.right_pitch, strips),
        )
        if s.sums and part == 0:
            sums = advanced(floats(s.sums), (split * s.problems.inner + group) * _size(s.columns) + column)
            _add_column_sums(s, right, count, steps, sums, start == begin, floats(scratch + s.at.edge))
        for row in range(part * s.part_rows, last_row, s.block_rows):
            rows = min(s.block_rows, last_row - row)
            if s.packed_left:
                left = _packed_left(s, number, start, row)
            else:
                left = floats(scratch + s.at.left_panel)
                _pack_left(s, scratch, problem, row, rows, depth, left)
            for strip in range((rows + s.height - 1) // s.height if s.packed_left or s.left_in_rows else 0):
                left_strips[STRIP * strip + FIRST_LIVE], left_strips[STRIP * strip + END_LIVE] = 0, steps
            _place_rows(s, scratch, group, row, rows, last)
            if s.zeroes and start == begin:
                _zero_span(s, scratch, problem, column, count, rows)
            _multiply_block(s, scratch, out, left, rows, count, start != begin, last)


@task(_SUM_SETTINGS)
def sum_splits(s: Any, number: int, thread: int) -> None:
    """Adds up one chunk of the splits' partial results. With no splits, it zeroes the chunk."""
    first = number * _SUM_CHUNK
    out, count = advanced(floats(s.out), first), min(_SUM_CHUNK, s.size - first)
    for index in range(count):
        out[index] = 0
    for split in range(s.splits):
        part = advanced(floats(s.parts), split * s.size + first)
        for index in range(count):
            out[index] += part[index]


def summing(parts: np.ndarray | None, out: np.ndarray, splits: int) -> tuple[int, np.ndarray, int]:
    """The code, settings and tasks of a stage that adds up partial results."""
    settings = record(_SUM_SETTINGS, parts=parts, out=out, size=out.size, splits=splits)
    return sum_splits(), settings, ceil_div(out.size, _SUM_CHUNK)
