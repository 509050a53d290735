"""A depthwise or small-group convolution, in any pass (see backends/grouped.py).

A block owns rows by columns of cells and some images, for each of its groups. It stages the patch that those read in
shared memory, once. `lanes` threads share a group, and each takes `cells` cells of one column at a time.
"""

import math
from typing import Any

from gpubench.backends.cuda.grouped import GroupedConstants
from gpubench.backends.numba.across import make_across
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, inline, quotient, remainder, u32, unrolled


def _make_load(vector: int, masked: bool) -> Any:
    copy = copier(vector)

    @inline
    def load(values: Any, start: int, data: Any, mask: Any, at: int, valid: bool) -> None:
        kept = cuda.local.array(vector, f32, alignment=16)
        for v in range(vector):
            values[start + v] = kept[v] = f32(0)
        if valid:
            copy(values, start, data, at)
            if masked:
                copy(kept, 0, mask, at)
        if masked:
            for v in range(vector):
                values[start + v] = values[start + v] if kept[v] > f32(0) else f32(0)

    return load


def _make_stage(c: GroupedConstants, threads: int) -> Any:
    (height, width), vector, batch, sources, planes = c.patch, c.vector, c.batch, c.sources, c.groups * c.sources
    runs = c.images // vector
    total, load, copy = (
        threads // c.lanes * sources * height * width * runs,
        _make_load(vector, c.masked and not c.coefficient),
        copier(vector),
    )
    (step_h, top, high), (step_w, left, wide) = ((one.read_step, one.first, one.reads) for one in (c.down, c.across))

    @inline
    def stage(patches: Any, source: Any, mask: Any, group: int, corner: Any) -> None:
        values, i = cuda.local.array(vector, f32, alignment=16), u32(cuda.threadIdx.x)
        while i < u32(total):
            image = u32(corner[2] + remainder(i, runs) * vector)
            w = u32(corner[1] * step_w + left + remainder(quotient(i, runs), width))
            h = u32(corner[0] * step_h + top + remainder(quotient(i, runs * width), height))
            plane = u32(group * sources + quotient(i, runs * width * height))
            valid = (h < u32(high)) & (w < u32(wide)) & (image < u32(batch)) & (plane < u32(planes))
            load(values, 0, source, mask, u32(((plane * high + h) * wide + w) * batch + image), valid)
            copy(patches, i * vector, values, 0)
            i = u32(i + threads)

    return stage


def _make_terms(c: GroupedConstants) -> Any:
    """terms(patches, start, sums, factors, base) makes every multiply-add of a thread's cells with one source."""
    down, across, vector, coefficient, copy = c.down, c.across, c.vector, c.coefficient, copier(c.vector)

    def term(cell: int, row: int, column: int) -> Any:
        high, wide = cell * down.read_step + down.shift(row) - down.first, across.shift(column) - across.first
        shift, tap = (high * c.patch[1] + wide) * c.images, row * across.taps + column
        own = ((cell * down.write_step + down.phase(row)) * across.write_step + across.phase(column)) * vector
        return shift, tap, own

    @inline
    def add(place: Any, patches: Any, start: int, sums: Any, factors: Any, base: int) -> None:
        shift, tap, own = place
        values = cuda.local.array(vector, f32, alignment=16)
        copy(values, 0, patches, start + shift)
        for v in range(vector):
            if coefficient:
                sums[tap] = cuda.fma(values[v], factors[own + v], sums[tap])
            else:
                sums[own + v] = cuda.fma(values[v], factors[u32(base + tap)], sums[own + v])

    return unrolled(add, [term(i, t, u) for u in range(across.taps) for t in range(down.taps) for i in range(c.cells)])


def _make_item(c: GroupedConstants) -> Any:
    """item(number, corner) gives where a thread's cells start in the patch, and the first one's place in the layer."""
    vectors, columns, cells, vector, images = c.images // c.vector, c.columns, c.cells, c.vector, c.images
    down, across = c.down.read_step * c.patch[1], c.across.read_step

    @inline
    def item(number: int, corner: Any) -> Any:
        row, column = quotient(number, vectors * columns) * cells, remainder(quotient(number, vectors), columns)
        image = remainder(number, vectors) * vector
        start = u32((row * down + column * across) * images + image)
        return start, u32(corner[0] + row), u32(corner[1] + column), u32(corner[2] + image)

    return item


def _items(c: GroupedConstants) -> int:
    return c.rows // c.cells * c.columns * c.images // c.vector


def _make_convolve(c: GroupedConstants) -> Any:
    high, wide, height, width = c.down.write_step, c.across.write_step, c.down.writes, c.across.writes
    vector, batch, lanes, sources, targets, has_bias, relu = (
        c.vector,
        c.batch,
        c.lanes,
        c.sources,
        c.targets,
        c.bias,
        c.relu,
    )
    # Where a thread has the whole batch, a cell's phases across are neighbours in memory, and one store.
    joined = wide if vector == batch and wide * vector in (2, 4) and width % wide == 0 else 1
    items, rows, taps, plane_size = (
        _items(c),
        c.cells * high,
        c.down.taps * c.across.taps,
        math.prod(c.patch) * c.images,
    )
    owned, item, terms, copy = rows * wide * vector, _make_item(c), _make_terms(c), copier(joined * vector)

    @inline
    def write(at: Any, sums: Any, out: Any, plane: int, cell: Any, shift: Any) -> None:
        i, phase = at
        start, h, w = (i * wide + phase) * vector, u32(cell[0] * high + i), u32(cell[1] * wide + phase)
        for v in range(joined * vector):
            value = sums[start + v] + shift if has_bias else sums[start + v]
            sums[start + v] = f32(0) if relu & (value < f32(0)) else value
        if (h < u32(height)) & (w < u32(width)) & (cell[2] < u32(batch)):
            copy(out, ((plane * height + h) * width + w) * batch + cell[2], sums, start)

    write_all = unrolled(write, [(i, phase) for i in range(rows) for phase in range(0, wide, joined)])

    @inline
    def convolve(patches: Any, weights: Any, bias: Any, out: Any, own: int, group: int, corner: Any) -> None:
        sums, number = cuda.local.array(owned, f32, alignment=16), remainder(cuda.threadIdx.x, lanes)
        while number < u32(targets * items):
            target, (start, row, column, image) = quotient(number, items), item(remainder(number, items), corner)
            for i in range(owned):
                sums[i] = f32(0)
            for source in range(sources):
                plane = u32(own * sources + source)
                terms(patches, u32(plane * plane_size + start), sums, weights, u32((plane * targets + target) * taps))
            plane = u32(group * targets + target)
            write_all(sums, out, plane, (row, column, image), bias[plane] if has_bias else f32(0))
            number = u32(number + lanes)

    return convolve


def _make_correlate(c: GroupedConstants) -> Any:
    vector, batch, lanes, sources, targets, groups, cells = (
        c.vector,
        c.batch,
        c.lanes,
        c.sources,
        c.targets,
        c.groups,
        c.cells,
    )
    height, width, has_bias = c.down.writes, c.across.writes, c.bias
    items, taps, plane_size, owned = (
        _items(c),
        c.down.taps * c.across.taps,
        math.prod(c.patch) * c.images,
        cells * vector,
    )
    item, terms, load, across = _make_item(c), _make_terms(c), _make_load(vector, c.masked), make_across(lanes)

    @inline
    def write(tap: int, sums: Any, shared: Any, weights: Any, at: int, is_writer: bool) -> None:
        total = across(sums[tap], shared)
        if is_writer:
            weights[u32(at + tap)] = total

    write_all = unrolled(write, list(range(taps)))

    @inline
    def correlate(patches: Any, shared: Any, tensors: Any, part: int, own: int, group: int, corner: Any) -> None:
        (dy, mask, weights, db), lane = tensors, remainder(cuda.threadIdx.x, lanes)
        sums, factors = cuda.local.array(taps, f32), cuda.local.array(owned, f32, alignment=16)
        is_writer = (lane == u32(0)) & (group < u32(groups))
        for pair in range(sources * targets):
            source, filter_ = quotient(pair, targets), u32(group * targets + remainder(pair, targets))
            total, number = f32(0), lane
            for tap in range(taps):
                sums[tap] = f32(0)
            while (number < u32(items)) & (group < u32(groups)):
                start, row, w, image = item(number, corner)
                for i in range(cells):
                    valid = (u32(row + i) < u32(height)) & (w < u32(width)) & (image < u32(batch))
                    load(
                        factors,
                        i * vector,
                        dy,
                        mask,
                        u32(((filter_ * height + row + i) * width + w) * batch + image),
                        valid,
                    )
                    for v in range(vector):
                        total += factors[i * vector + v]
                terms(patches, u32((own * sources + source) * plane_size + start), sums, factors, 0)
                number = u32(number + lanes)
            write_all(sums, shared, weights, u32((own * sources * targets + pair) * taps), is_writer)
            if has_bias & (source == u32(0)):
                total = across(total, shared)
                if is_writer:
                    db[u32(part * groups * targets + filter_)] = total

    return correlate


def build(c: GroupedConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    (_, across, along), parts, block_groups = c.parts, math.prod(c.parts), threads // c.lanes
    rows, columns, images, lanes, groups, targets = c.rows, c.columns, c.images, c.lanes, c.groups, c.targets
    pairs, taps, stage = c.sources * targets, c.down.taps * c.across.taps, _make_stage(c, threads)
    patch_floats, weight_floats = block_groups * c.sources * math.prod(c.patch) * images, block_groups * c.weights
    tap_step, source_step, target_step, group_step = c.tap_step, c.source_step, c.target_step, c.group_step
    coefficient, finish = c.coefficient, _make_correlate(c) if c.coefficient else _make_convolve(c)

    @inline
    def place() -> Any:
        """The block's part of a group, its first group, and its first cell."""
        part = remainder(cuda.blockIdx.x, parts)
        row, column = quotient(part, along * across) * rows, remainder(quotient(part, along), across) * columns
        corner = u32(row), u32(column), u32(remainder(part, along) * images)
        return part, u32(quotient(cuda.blockIdx.x, parts) * block_groups), corner

    @inline
    def move_weights(weights: Any, tensor: Any, first: int, base: int) -> None:
        """To shared memory, or in the coefficient pass from it, neighbouring groups together."""
        i = u32(cuda.threadIdx.x)
        while i < u32(weight_floats):
            group, pair = remainder(i, block_groups), remainder(quotient(i, block_groups), pairs)
            tap = quotient(i, block_groups * pairs)
            at = tap * tap_step + quotient(pair, targets) * source_step + remainder(pair, targets) * target_step
            own, at = u32((group * pairs + pair) * taps + tap), u32(base + at + (first + group) * group_step)
            if u32(first + group) < u32(groups):
                if coefficient:
                    tensor[at] = weights[own]
                else:
                    weights[own] = tensor[at]
            i = u32(i + threads)

    def weight_gradient(source: Any, mask: Any, dy: Any, bias: Any, out: Any, dw: Any, db: Any) -> None:
        patches, weights = cuda.shared.array(patch_floats, f32, alignment=16), cuda.shared.array(weight_floats, f32)
        (part, first, corner), own = place(), quotient(cuda.threadIdx.x, lanes)
        stage(patches, source, mask, first, corner)
        cuda.syncthreads()
        finish(patches, cuda.shared.array(32, f32), (dy, mask, weights, db), part, own, u32(first + own), corner)
        cuda.syncthreads()
        move_weights(weights, dw, first, u32(part * taps * tap_step))

    def grouped(source: Any, mask: Any, w: Any, bias: Any, out: Any, dw: Any, db: Any) -> None:
        patches, weights = cuda.shared.array(patch_floats, f32, alignment=16), cuda.shared.array(weight_floats, f32)
        (_, first, corner), own = place(), quotient(cuda.threadIdx.x, lanes)
        move_weights(weights, w, first, 0)
        stage(patches, source, mask, first, corner)
        cuda.syncthreads()
        if u32(first + own) < u32(groups):
            finish(patches, weights, bias, out, own, u32(first + own), corner)

    return weight_gradient if c.coefficient else grouped, (FLOATS,) * 7
