"""Cuts a convolution's output into patches, and tabulates what the indirect kernel does in each.

A patch is some rows by some columns by some images. Patches of one size that meet the padding alike are of one kind,
and share their tables, whose offsets count from the patch's origin. A window is one vector of a channel's memory.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from gpubench.backends.cpu.simd import LANES
from gpubench.backends.cpu.tasks import record, record_type
from gpubench.backends.product import ceil_div
from gpubench.ops.window import Slide

# `reads` has each input window's offset, and `places` its lanes' offsets in scratch memory. `writes` has each output
# window's offset, and `homes` the number of its first position, and then the count of all. `table` has, for each tile:
# its count of taps; for each of those, its number and each position's place; and each position's number.
KIND = record_type("reads read_count places writes write_count homes table tiles tile_taps")
PATCH = 3  # integers: its kind, and its origin in the input and in the output
# Rows of scratch memory: for the padding, for the lanes that no tap reads, and the first of the input's.
_ZEROS, _UNREAD, _FIRST_READ = 0, 1, 2

Slides = tuple[Slide, Slide, Slide]  # down, across and through the images


def reads_along(slide: Slide, outputs: np.ndarray) -> np.ndarray:
    """At most how many inputs a run of outputs reads."""
    return np.minimum(np.minimum((outputs - 1) * slide.stride + slide.reach, outputs * slide.kernel), slide.size)


def scratch_rows(slides: Slides, extents: tuple[int, ...]) -> int:
    return _FIRST_READ + int(np.prod([*map(reads_along, slides, np.array(extents))]))


def _runs(slide: Slide, extent: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each run's first output and its kind, and each kind's inputs as [output, tap], with -1 for padding."""
    firsts = np.arange(0, slide.outputs, extent)
    counts, origins = np.minimum(extent, slide.outputs - firsts), firsts * slide.stride - slide.before
    is_inside = (origins >= 0) & (origins + (counts - 1) * slide.stride + slide.reach <= slide.size)
    _, models, kinds = np.unique(np.where(is_inside, -counts, firsts), return_index=True, return_inverse=True)
    inputs = []
    for count, origin in zip(counts[models], origins[models], strict=True):
        reach = np.add.outer(np.arange(count) * slide.stride, np.arange(slide.kernel) * slide.dilation)
        inputs.append(np.where((reach + origin >= 0) & (reach + origin < slide.size), reach, -1))
    return firsts, kinds, inputs


def _offsets(indices: list[np.ndarray], sizes: list[int]) -> np.ndarray:
    """Of every combination of a row, a column and an image, in a channel of these sizes."""
    rows, columns, images = indices
    return np.add.outer(np.add.outer(rows * sizes[1], columns) * sizes[2], images).ravel()


def _lanes(offsets: np.ndarray, gap: int) -> np.ndarray:
    """Each rising offset's lane in windows that start afresh wherever the offsets jump by more than `gap`."""
    starts_afresh = np.diff(offsets, prepend=-gap - 1) > gap
    return (offsets - np.maximum.accumulate(np.where(starts_afresh, offsets, 0))) % LANES


def _tiles(places: np.ndarray, height: int) -> tuple[np.ndarray, int]:
    """The table for [position, tap] places, and its count of taps.

    Positions with the same taps in the padding fill tiles together, which skip those taps. The rest share tiles.
    """
    count, taps = places.shape
    live = np.packbits(places != _ZEROS, axis=1)
    _, classes, sizes = np.unique(live.view(f"V{live.shape[1]}").ravel(), return_inverse=True, return_counts=True)
    order = np.argsort(classes, kind="stable")
    is_left_over = np.repeat(np.cumsum(sizes), sizes) - np.arange(count) <= np.repeat(sizes % height, sizes)
    # The last tile is filled with a position that is all padding, and is never written out.
    homes = np.concatenate([order[~is_left_over], order[is_left_over], np.full(-count % height, count)])
    tiles = np.vstack([places, np.full(taps, _ZEROS)])[homes].reshape(-1, height, taps).swapaxes(1, 2)
    is_used = (tiles != _ZEROS).any(2)
    entries = np.dstack([np.broadcast_to(np.arange(taps), is_used.shape), tiles]).reshape(len(tiles), -1)
    table = np.column_stack([is_used.sum(1), entries, homes.reshape(-1, height)])
    is_kept = np.ones(table.shape, bool)
    is_kept[:, 1:-height] = np.repeat(is_used, height + 1, axis=1)
    return table[is_kept].astype(np.int32), int(is_used.sum())


def _kind(slides: Slides, inputs: tuple[np.ndarray, ...], height: int, pitch: int) -> dict[str, object]:
    needed = [np.unique(own[own >= 0]) for own in inputs]
    sources = _offsets(needed, [slide.size for slide in slides])
    lanes = _lanes(sources, LANES)
    reads, windows = np.unique(sources - lanes, return_inverse=True)
    places = np.full((len(reads), LANES), _UNREAD * pitch)
    places[windows, lanes] = (_FIRST_READ + np.arange(len(sources))) * pitch

    # Padding has the rank -1, which picks the border of zeros.
    grid = np.pad(places[windows, lanes].reshape([*map(len, needed)]), (0, 1), constant_values=_ZEROS)
    rows, columns, images = (
        np.where(own >= 0, np.searchsorted(kept, own), -1) for own, kept in zip(inputs, needed, strict=True)
    )
    tapped = grid[rows[:, None, None, :, None], columns[:, None, None, :], images[:, :, None]]
    targets = _offsets([np.arange(len(own)) for own in inputs], [slide.outputs for slide in slides])
    table, tile_taps = _tiles(tapped.reshape(len(targets), -1), height)
    homes = np.flatnonzero(_lanes(targets, 1) == 0)
    return {
        "reads": reads,
        "read_count": len(reads),
        "places": places,
        "writes": targets[homes],
        "write_count": len(homes),
        "homes": np.append(homes, len(targets)),
        "table": table,
        "tiles": ceil_div(len(targets), height),
        "tile_taps": tile_taps,
    }


@dataclass(frozen=True)
class Patches:
    patches: np.ndarray  # [patch, PATCH], in which a kind is its record's address
    kinds: np.ndarray
    tables: list[dict[str, object]]  # that the kinds point to

    @classmethod
    def of(cls, slides: Slides, extents: tuple[int, ...], height: int, pitch: int) -> "Patches":
        """For tiles of `height` positions, and `pitch` floats to a position in scratch memory."""
        firsts, numbers, inputs = zip(*map(_runs, slides, extents), strict=True)
        tables = [_kind(slides, one, height, pitch) for one in itertools.product(*inputs)]
        kinds = np.concatenate([record(KIND, **one) for one in tables])
        origins = [first * slide.stride - slide.before for first, slide in zip(firsts, slides, strict=True)]
        columns = (
            kinds.ctypes.data + KIND.itemsize * _offsets([*numbers], [*map(len, inputs)]),
            _offsets(origins, [slide.size for slide in slides]),
            _offsets([*firsts], [slide.outputs for slide in slides]),
        )
        return cls(np.column_stack(columns), kinds, tables)
