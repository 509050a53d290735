"""Bands of an image with a channel in each lane of a vector, for layers that treat each channel alone.

A task transposes a band of LANES channels into scratch memory, as [row][column][image][channel] with its padding. There
every position is one vector and every tap one shift, so short rows, small batches and strides all cost nothing. Tables
that are made once give each position's place, and the results are transposed back.
"""

from typing import Any

import numpy as np
from numba import from_dtype, types

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu.simd import FLOATS, INTEGERS, LANES, advanced, floats, integers, load, splat, store
from gpubench.backends.cpu.tasks import StagedKernel, areas, c_function, inline, jit, record_type
from gpubench.backends.cpu.transposes import transpose_lines
from gpubench.backends.grouped import Walk
from gpubench.backends.product import ceil_div

# A tensor, and a band of it. Band b has `rows` rows from `top + b * step` on, each of `length` positions. `places` has
# each position's offset in scratch memory, `gaps` those of the padding beside the rows, and `shares` a factor for each
# position of a whole channel.
SIDE = record_type("data mask shares channels height length top step rows places gaps gap_count")
# Phase p has the written positions from `firsts[p]` to `firsts[p + 1]`, and the taps from `starts[p]` likewise. A
# position reads at its `origins` entry plus each tap's `shifts` entry, and is stored at its `homes` entry.
WALKING = record_type(
    "bands phases firsts origins homes starts shifts taps scratch scratch_bytes lines written extra",
    source=SIDE,
    target=SIDE,
)


@inline
def own_scratch(walking: Any, thread: int) -> tuple[Any, Any, Any, Any]:
    """The band that is read, the band that is written, the task's further room, and a table of LANES integers."""
    start = floats(walking.scratch + thread * walking.scratch_bytes)
    lines = integers(walking.scratch + thread * walking.scratch_bytes + walking.lines)
    return start, advanced(start, walking.written // 4), advanced(start, walking.extra // 4), lines


@inline
def own_band(walking: Any, number: int) -> tuple[int, int]:
    """A task's first channel, and its band."""
    return number // walking.bands * LANES, number % walking.bands


@inline
def _inside(side: Any, channel: int, band: int, lines: Any) -> tuple[int, int, int]:
    """A band's first position inside the image, counted from the channel's start and from the band's, and how many
    are inside. Each lane's channel is tabulated in `lines`, where lanes past the last channel repeat it."""
    for lane in range(LANES):
        lines[lane] = min(channel + lane, side.channels - 1) * side.height * side.length
    top = side.top + band * side.step
    first = min(max(top, 0), top + side.rows)
    return (
        first * side.length,
        (first - top) * side.length,
        max(min(top + side.rows, side.height) - first, 0) * side.length,
    )


@jit
def _scale(side: Any, start: int, count: int, places: Any, band: Any) -> None:
    shares = advanced(floats(side.shares), start)
    for position in range(count if side.shares else 0):
        store(band, places[position], load(band, places[position]) * splat(shares[position]))


@c_function(from_dtype(SIDE), types.int64, types.int64, types.float32, FLOATS, INTEGERS)
def read_lanes(side: Any, channel: int, band: int, padding: float, target: Any, lines: Any) -> None:
    """Transposes a band into scratch memory, with zeros where the mask is not positive."""
    start, skipped, count = _inside(side, channel, band, lines)
    data, mask, fill = advanced(floats(side.data), start), advanced(floats(side.mask), start), splat(padding)
    gaps, every = integers(side.gaps), integers(side.places)
    places = advanced(every, skipped)
    for gap in range(side.gap_count):
        store(target, gaps[gap], fill)
    for position in range(skipped):
        store(target, every[position], fill)
    for position in range(skipped + count, side.rows * side.length):
        store(target, every[position], fill)
    for position in range(count if count < LANES else 0):
        for lane in range(LANES):
            keep = side.mask == 0 or mask[lines[lane] + position] > 0
            target[places[position] + lane] = data[lines[lane] + position] if keep else np.float32(0)
    for position in range(0, count if count >= LANES else 0, LANES):
        at = min(position, count - LANES)
        if side.mask:
            transpose_lines(advanced(data, at), advanced(mask, at), lines, target, advanced(places, at))
        else:
            transpose_lines(advanced(data, at), None, lines, target, advanced(places, at))
    _scale(side, start, count, places, target)


@jit
def write_lanes_to(data: Any, side: Any, channel: int, band: int, source: Any, lines: Any) -> None:
    """Transposes a band out of scratch memory, into a tensor of any type."""
    start, _, count = _inside(side, channel, band, lines)
    for lane in range(min(LANES, side.channels - channel) if count < LANES else 0):
        for position in range(count):
            data[lines[lane] + start + position] = source[position * LANES + lane]
    for position in range(0, count if count >= LANES else 0, LANES):
        at = min(position, count - LANES)
        transpose_lines(advanced(source, at * LANES), None, LANES, advanced(data, start + at), lines)


@c_function(from_dtype(SIDE), types.int64, types.int64, FLOATS, INTEGERS)
def write_lanes(side: Any, channel: int, band: int, source: Any, lines: Any) -> None:
    start, _, count = _inside(side, channel, band, lines)
    _scale(side, start, count, integers(side.places), source)
    write_lanes_to(floats(side.data), side, channel, band, source, lines)


class ChannelLanesKernel(StagedKernel):
    """A band has about z thousand elements."""

    down: Walk
    across: Walk
    channels: int

    def space(self) -> dict[str, list[int]]:
        return {"z": [32, 8, 16, 64, 128]}

    def extra_vectors(self, tile: Tile) -> int:
        """The room that a task needs beside its two bands."""
        return self.down.taps * self.across.taps

    @property
    def _padded_width(self) -> int:
        return (self.across.cells - 1) * self.across.read_step + self.across.span

    def _band_cells(self, tile: Tile) -> int:
        down = self.down
        each = down.read_step * self._padded_width + min(down.write_step, down.writes) * self.across.writes
        fitting = 1024 * tile["z"] // (each * self.case.op.batch * LANES)
        least = max(2 * (down.span - down.read_step) // down.read_step, 1)  # or most of a band would be its halo
        bands, blocks = ceil_div(down.cells, max(fitting, least)), ceil_div(self.channels, LANES)
        return int(ceil_div(down.cells, max(bands, ceil_div(self.threads, blocks))))

    def bands(self, tile: Tile) -> int:
        return int(ceil_div(self.down.cells, self._band_cells(tile)))

    def tasks(self, tile: Tile) -> int:
        return int(ceil_div(self.channels, LANES)) * self.bands(tile)

    def _band_rows(self, tile: Tile) -> tuple[int, int]:
        """Those that a band reads, and that it writes."""
        down, cells = self.down, self._band_cells(tile)
        return (cells - 1) * down.read_step + down.span, min(cells * down.write_step, down.writes)

    def written_vectors(self, tile: Tile) -> int:
        return self._band_rows(tile)[1] * self.across.writes * self.case.op.batch

    def _scratch(self, tile: Tile) -> dict[str, int]:
        read = self._band_rows(tile)[0] * self._padded_width * self.case.op.batch + 1  # and one for unread columns
        vectors = {"read": read, "written": self.written_vectors(tile), "extra": self.extra_vectors(tile), "lines": 2}
        return areas({name: 4 * LANES * count for name, count in vectors.items()})

    def workspace_bytes(self, tile: Tile) -> int:
        return min(self.threads, self.tasks(tile)) * self._scratch(tile)["end"]

    def _offsets(self, rows: np.ndarray, columns: np.ndarray, images: int = 1) -> np.ndarray:
        """In the band that is read, as [row, column, image]."""
        pixels = np.add.outer(rows * self._padded_width, columns)
        return LANES * np.add.outer(pixels * self.case.op.batch, np.arange(images))

    def _phases(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Numbers the pairs of a phase down and one across. Those that no written position has come last."""
        high, wide = (min(walk.write_step, walk.writes) for walk in (self.down, self.across))
        return np.where(
            np.logical_and.outer(rows < high, columns < wide), np.add.outer(rows * wide, columns), high * wide
        )

    def _read_tables(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The places and the gaps."""
        across, batch, every = self.across, self.case.op.batch, np.arange(self._padded_width)
        columns = np.arange(across.reads) - across.first
        places = self._offsets(np.arange(rows), columns, batch)
        places[:, ~np.isin(columns, every)] = LANES * rows * self._padded_width * batch
        return places, self._offsets(np.arange(rows), np.setdiff1d(every, columns), batch)

    def _position_tables(self, rows: int) -> dict[str, np.ndarray]:
        down, across, batch = self.down, self.across, self.case.op.batch
        (high, phase_h), (wide, phase_w) = (
            divmod(np.arange(count), walk.write_step) for count, walk in ((rows, down), (across.writes, across))
        )
        phases = np.repeat(self._phases(phase_h, phase_w), batch)
        order, counts = np.argsort(phases, kind="stable"), np.bincount(phases)
        origins = self._offsets(high * down.read_step, wide * across.read_step, batch).ravel()
        return {"firsts": np.cumsum([0, *counts]), "origins": origins[order], "homes": LANES * order}

    def _tap_tables(self, phases: int) -> dict[str, np.ndarray]:
        """`taps` has each listed tap's number in the window."""
        walks = self.down, self.across
        shifts = self._offsets(*(np.array([*map(walk.shift, range(walk.taps))]) - walk.first for walk in walks)).ravel()
        owners = self._phases(*(np.array([*map(walk.phase, range(walk.taps))]) for walk in walks)).ravel()
        taps = np.argsort(owners, kind="stable")
        return {"starts": np.searchsorted(owners[taps], np.arange(phases + 1)), "shifts": shifts[taps], "taps": taps}

    def walking(self, tile: Tile, buffers: Buffers, source: Any, target: Any) -> dict[str, Any]:
        """The fields of WALKING. `source` and `target` are each a tensor, its mask and its shares."""
        down, across, batch = self.down, self.across, self.case.op.batch
        (read_rows, written_rows), cells, scratch = self._band_rows(tile), self._band_cells(tile), self._scratch(tile)
        (places, gaps), positions = self._read_tables(read_rows), self._position_tables(written_rows)
        read = down.reads, across.reads * batch, down.first, cells * down.read_step, read_rows, places, gaps, gaps.size
        written = down.writes, across.writes * batch, 0, cells * down.write_step, written_rows
        phases = len(positions["firsts"]) - 1
        return {
            **positions,
            **self._tap_tables(phases),
            **{name: scratch[name] for name in ("lines", "written", "extra")},
            "bands": self.bands(tile),
            "phases": phases,
            "scratch": buffers["workspace"],
            "scratch_bytes": scratch["end"],
            "source": (*source, self.channels, *read),
            "target": (*target, self.channels, *written, LANES * np.arange(self.written_vectors(tile)), None, 0),
        }
