"""The direct convolution's tasks. Each has some groups, a split of the cell rows, and a part of a group's planes."""

from typing import Any

import numpy as np

from gpubench.backends.cpu.bands import BAND
from gpubench.backends.cpu.simd import LANES, advanced, floats, integers, load, splat, store, total
from gpubench.backends.cpu.tasks import call, inline, jit, record_type, task

# A band holds `chunk` sources at a time. Chunk c's terms for phase p start at `starts[c * phases + p]` in the tables
# `shifts` and `weight_at`. The register tile takes `block` targets, and in the coefficient pass `term_block` terms.
SETTINGS = record_type(
    "read write tile groups task_groups band_rows cell_rows splits split_rows parts part_size sources targets taps "
    "chunk block term_block phases pitch plane starts shifts weight_at group_step source_step target_step "
    "source_in_place dy_in_place w bias dw db dw_size db_size scratch scratch_bytes written sums",
    "floor",
    source=BAND,
    target=BAND,
)


@inline
def _own_share(s: Any, number: int) -> tuple[int, int, int, int]:
    """A task's first group, the end of its groups, its split, and the first plane of its part."""
    number, part = number // s.parts, number % s.parts
    group = number // s.splits * s.task_groups
    return group, min(group + s.task_groups, s.groups), number % s.splits, part * s.part_size


@jit
def _convolve_band(s: Any, group: int, first: int, row: int, rows: int, source: Any, written: Any) -> None:
    """Writes one band of a part of the targets. The sums of all of them are kept only if there are several chunks."""
    end, step, starts = min(first + s.part_size, s.targets), s.phases * s.plane, integers(s.starts)
    for start in range(0, s.sources, s.chunk):
        is_last = start + s.chunk >= s.sources
        floor = s.floor if is_last else np.float32(-np.inf)
        call(s.read, (s.source, group * s.sources + start, min(s.chunk, s.sources - start), row, rows, source))
        for wanted in range(first, end, s.block):
            target = min(wanted, s.targets - s.block)  # the last block overlaps the one before
            out = advanced(written, (wanted - first) * step if s.chunk < s.sources else 0)
            w = advanced(floats(s.w), group * s.group_step + target * s.target_step)
            bias = advanced(floats(s.bias), group * s.targets + target if s.bias else 0) if is_last else floats(0)
            for phase in range(s.phases):
                term, after = (
                    starts[start // s.chunk * s.phases + phase],
                    starts[start // s.chunk * s.phases + phase + 1],
                )
                terms = after - term, source, advanced(integers(s.shifts), term)
                weights = w, advanced(integers(s.weight_at), term), s.target_step
                planes = advanced(out, phase * s.plane), step, rows * s.pitch
                call(s.tile, (*terms, *weights, *planes, bias, start, floor))
            for own in range(wanted - target, s.block if is_last else 0):
                call(s.write, (s.target, group * s.targets + target + own, row, rows, advanced(out, own * step)))


@task(SETTINGS)
def convolve(s: Any, number: int, thread: int) -> None:
    scratch = s.scratch + thread * s.scratch_bytes
    first_group, end_group, split, first = _own_share(s, number)
    end_row = min((split + 1) * s.split_rows, s.cell_rows)
    for group in range(first_group, end_group):
        for row in range(split * s.split_rows, end_row, s.band_rows):
            _convolve_band(
                s, group, first, row, min(s.band_rows, end_row - row), floats(scratch), floats(scratch + s.written)
            )


@jit
def _add_plane(plane: Any, count: int, sums: Any) -> None:
    even = odd = splat(0)
    for at in range(0, count, 2 * LANES):
        even, odd = even + load(plane, at), odd + load(plane, at + LANES)
    store(sums, 0, load(sums, 0) + (even + odd))


@inline
def _planes(s: Any, band: Any, in_place: int, channel: int, count: int, row: int, rows: int, copies: Any) -> Any:
    """Some channels' band, in the tensor itself or copied, and the step between its channels."""
    if in_place:
        return advanced(floats(band.data), (channel * band.height + row) * band.pitch), band.height * band.pitch
    call(s.read, (band, channel, count, row, rows, copies))
    return copies, s.plane


@task(SETTINGS)
def weight_gradient(s: Any, number: int, thread: int) -> None:
    """Its part is one chunk of the sources. Each target has a vector of sums for its bias, and one for each term."""
    scratch = s.scratch + thread * s.scratch_bytes
    source, copies, sums = floats(scratch), floats(scratch + s.written), floats(scratch + s.sums)
    first_group, end_group, split, first = _own_share(s, number)
    sources, end_row = min(s.part_size, s.sources - first), min((split + 1) * s.split_rows, s.cell_rows)
    terms, has_bias = sources * s.taps, s.db != 0 and first == 0
    step = (terms + s.term_block) * LANES
    dw, db = (
        advanced(floats(s.dw), split * s.dw_size + first * s.source_step),
        advanced(floats(s.db), split * s.db_size),
    )
    for group in range(first_group, end_group):
        for at in range(0, (s.targets + s.block - 1) * step, LANES):
            store(sums, at, splat(0))
        for row in range(split * s.split_rows, end_row, s.band_rows):
            rows = min(s.band_rows, end_row - row)
            x, _ = _planes(s, s.source, s.source_in_place, group * s.sources + first, sources, row, rows, source)
            for target in range(0, s.targets, s.block):
                count, own = min(s.block, s.targets - target), advanced(sums, target * step)
                dy, apart = _planes(s, s.target, s.dy_in_place, group * s.targets + target, count, row, rows, copies)
                for term in range(0, terms, s.term_block):
                    shifts, out = advanced(integers(s.shifts), term), advanced(own, (term + 1) * LANES)
                    call(s.tile, (rows * s.pitch, x, shifts, dy, apart, out, step))
                for plane in range(count if has_bias else 0):
                    _add_plane(advanced(dy, plane * apart), rows * s.pitch, advanced(own, plane * step))
        for target in range(s.targets):
            own, filter_ = advanced(sums, target * step), group * s.targets + target
            for term in range(terms):
                dw[integers(s.weight_at)[term] + filter_] = total(load(own, (term + 1) * LANES))
            if has_bias:
                db[filter_] = total(load(own, 0))
