"""Sparse products and embeddings on the CPU. Vectors run along the rows of w, so no access is scattered within one."""

from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    fma,
    int32s,
    integers,
    load,
    prefetch,
    splat,
    store,
)
from gpubench.backends.cpu.tasks import CpuKernel, areas, inline, jit, launcher, record, record_type, task
from gpubench.backends.cpu.transposes import load_transposed
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.sparse import lacking, sparse_rows
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

_SETTINGS = record_type(
    "rows columns features batch transposed relu block_rows block_columns starts indices values lengths w b y dy dw db "
    "scratch scratch_bytes dy_rows cursors present by_feature_starts by_feature_rows by_feature_values"
)
_SIDE = 64  # of the squares in which dy is transposed
_OFFSETS = 128  # bytes at the start of a thread's scratch memory


@inline
def _span(s: Any, row: int) -> tuple[int, int]:
    if s.starts:
        return np.int64(int32s(s.starts)[row]), np.int64(int32s(s.starts)[row + 1])  # type: ignore[return-value]
    return row, row + (row // s.batch < int32s(s.lengths)[row % s.batch])


@jit
def _transpose(source: Any, pitch: int, rows: int, columns: int, target: Any, target_pitch: int, offsets: Any) -> None:
    whole_rows, whole_columns = rows // LANES * LANES, columns // 4 * 4
    for lane in range(LANES):
        offsets[lane] = lane * pitch
    for column in range(0, whole_columns, 4):
        for row in range(0, whole_rows, LANES):
            vectors = load_transposed(source, offsets, row * pitch + column)
            for within in range(4):
                store(target, (column + within) * target_pitch + row, vectors[within])
    for column in range(columns):
        for row in range(whole_rows if column < whole_columns else 0, rows):
            target[column * target_pitch + row] = source[row * pitch + column]


@inline
def _add_scaled(target: Any, source: Any, factor: Any, count: int, keeps: bool) -> None:
    whole = count // LANES * LANES
    for at in range(0, whole, LANES):
        store(target, at, fma(splat(factor), load(source, at), load(target, at) if keeps else splat(0)))
    for at in range(whole, count):
        target[at] = factor * source[at] + (target[at] if keeps else np.float32(0))


@jit
def _add_rows(span: Any, indices: Any, values: Any, w: Any, pitch: int, count: int, sums: Any) -> None:
    """Adds the rows of w that a span of nonzeros picks to the sums, four at a time."""
    begin, end = span
    whole, fours = count // LANES * LANES, begin + (end - begin) // 4 * 4
    for j in range(begin, fours, 4):
        a, b = advanced(w, indices[j] * pitch), advanced(w, indices[j + 1] * pitch)
        c, d = advanced(w, indices[j + 2] * pitch), advanced(w, indices[j + 3] * pitch)
        p, q, r, t = values[j], values[j + 1], values[j + 2], values[j + 3]
        for ahead in range(j + 4, min(j + 8, end)):
            prefetch(w, indices[ahead] * pitch)
        for at in range(0, whole, LANES):
            pair = fma(splat(p), load(a, at), splat(q) * load(b, at))
            store(sums, at, load(sums, at) + fma(splat(r), load(c, at), fma(splat(t), load(d, at), pair)))
        for at in range(whole, count):
            sums[at] += p * a[at] + q * b[at] + (r * c[at] + t * d[at])
    for j in range(fours, end):
        _add_scaled(sums, advanced(w, indices[j] * pitch), values[j], count, True)


@task(_SETTINGS)
def _gather(s: Any, number: int, thread: int) -> None:
    """A block of rows and columns of the output. Tasks that follow each other read the same columns of w."""
    down = (s.rows + s.block_rows - 1) // s.block_rows
    first, column = number % down * s.block_rows, number // down * s.block_columns
    rows, count = min(s.block_rows, s.rows - first), min(s.block_columns, s.columns - column)
    scratch, pitch = s.scratch + thread * s.scratch_bytes, s.block_columns + 16
    block, y, bias = floats(scratch + _OFFSETS), floats(s.y), advanced(floats(s.b), column)
    for row in range(rows):
        sums = advanced(block, row * pitch) if s.transposed else advanced(y, (first + row) * s.columns + column)
        if s.b:
            _add_scaled(sums, bias, np.float32(1), count, False)
        else:
            for at in range(count):
                sums[at] = 0
        span, w = _span(s, first + row), advanced(floats(s.w), column)
        if s.values:
            _add_rows(span, int32s(s.indices), floats(s.values), w, s.columns, count, sums)
        elif span[1] > span[0]:
            _add_scaled(sums, advanced(w, int32s(s.indices)[span[0]] * s.columns), np.float32(1), count, False)
        for at in range(count if s.relu else 0):
            sums[at] = np.float32(0) if sums[at] < 0 else sums[at]
    if s.transposed:
        _transpose(block, pitch, rows, count, advanced(y, column * s.rows + first), s.rows, integers(scratch))


@jit
def _sort_by_feature(s: Any) -> None:
    """Transposes the sparse matrix, keeping only the features present. `present` has their count, and then them."""
    indices, cursors, present = int32s(s.indices), int32s(s.cursors), int32s(s.present)
    starts, count = int32s(s.by_feature_starts), 0
    for j in range(_span(s, s.rows - 1)[1]):
        cursors[indices[j]] = 0
    for row in range(s.rows):
        begin, end = _span(s, row)
        for j in range(begin, end):
            present[count + 1] = indices[j]
            count += cursors[indices[j]] == 0
            cursors[indices[j]] += 1
    present[0], starts[0] = count, 0
    for at in range(count):
        starts[at + 1], cursors[present[at + 1]] = starts[at] + cursors[present[at + 1]], starts[at]
    for row in range(s.rows):
        begin, end = _span(s, row)
        for j in range(begin, end):
            at, cursors[indices[j]] = cursors[indices[j]], cursors[indices[j]] + 1
            int32s(s.by_feature_rows)[at] = row
            floats(s.by_feature_values)[at] = floats(s.values)[j] if s.values else np.float32(1)


@task(_SETTINGS)
def _prepare(s: Any, number: int, thread: int) -> None:
    """The first task sorts. Each other one lays some columns of dy out by row, masks them and sums them for db."""
    if number == 0:
        _sort_by_feature(s)
        return
    column, scratch = (number - 1) * _SIDE, s.scratch + thread * s.scratch_bytes
    count, masks, pitch = min(_SIDE, s.columns - column), floats(scratch + _OFFSETS), s.columns + 16
    for first in range(0, s.rows, _SIDE):
        rows, corner = min(_SIDE, s.rows - first), column * s.rows + first
        block = advanced(floats(s.dy_rows), first * pitch + column)
        _transpose(advanced(floats(s.dy), corner), s.rows, count, rows, block, pitch, integers(scratch))
        if s.relu:
            _transpose(advanced(floats(s.y), corner), s.rows, count, rows, masks, _SIDE, integers(scratch))
        for row in range(rows):
            dy, mask = advanced(block, row * pitch), advanced(masks, row * _SIDE)
            for at in range(count if s.relu else 0):
                dy[at] = dy[at] if mask[at] > 0 else np.float32(0)
            if s.db:
                _add_scaled(advanced(floats(s.db), column), dy, np.float32(1), count, first + row > 0)


@task(_SETTINGS)
def _scatter(s: Any, number: int, thread: int) -> None:
    """A block of the features present and of columns. Each such row of dw is written once."""
    across, present, starts = (
        (s.columns + s.block_columns - 1) // s.block_columns,
        int32s(s.present),
        int32s(s.by_feature_starts),
    )
    first, column = number // across * s.block_rows, number % across * s.block_columns
    count, dy, pitch = min(s.block_columns, s.columns - column), advanced(floats(s.dy_rows), column), s.columns + 16
    rows, values = int32s(s.by_feature_rows), floats(s.by_feature_values)
    for at in range(first, min(first + s.block_rows, present[0])):
        out, begin = advanced(floats(s.dw), present[at + 1] * s.columns + column), np.int64(starts[at])
        _add_scaled(out, advanced(dy, rows[begin] * pitch), values[begin], count, False)
        _add_rows((begin + 1, np.int64(starts[at + 1])), rows, values, dy, pitch, count, out)


class SparseRowsKernel(CpuKernel):
    """A task has y rows by z columns of the output."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.sparse, self.is_forward = sparse_rows(case), case.pass_ == "forward"

    def unsupported(self) -> str | None:
        return super().unsupported() or lacking(self.case)

    def space(self) -> dict[str, list[int]]:
        return {
            "y": [16, 32, 64, 128],
            "z": [z for z in (16, 32, 64, 128, 256, 512, 1024) if z < 2 * max(self.sparse.columns, 16)],
        }

    def _tasks(self, tile: Tile) -> int:
        rows = self.sparse.rows if self.is_forward else min(self.sparse.features, self.sparse.nonzeros)
        return ceil_div(self.sparse.columns, tile["z"]) * ceil_div(rows, tile["y"])

    def default_tile(self, given: Tile) -> Tile:
        tiles = [{"y": 32, "z": z} | given for z in self.space()["z"] if z <= 256 or not self.is_forward]
        return next((tile for tile in reversed(tiles) if self._tasks(tile) >= 2 * self.threads), tiles[-1])

    def _scratch_bytes(self, tile: Tile) -> int:
        return round_up(_OFFSETS + 4 * (tile["y"] * (tile["z"] + 16) if self.is_forward else _SIDE**2), 4096)

    def _areas(self, tile: Tile) -> dict[str, int]:
        s, lists = self.sparse, ("present", "by_feature_starts", "by_feature_rows", "by_feature_values")
        words = {"dy_rows": s.rows * (s.columns + 16), "cursors": s.features} | dict.fromkeys(lists, s.nonzeros + 1)
        sizes = {name: 0 if self.is_forward else 4 * count for name, count in words.items()}
        return areas({"scratch": self.threads * self._scratch_bytes(tile)} | sizes)

    def workspace_bytes(self, tile: Tile) -> int:
        return self._areas(tile)["end"]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        fields = vars(self.sparse)
        settings = record(
            _SETTINGS,
            **fields | {name: buffers.get(fields[name]) for name in ("starts", "indices", "values")},
            **{name: buffers.get(name) for name in ("lengths", "w", "b", "y", "dy", "dw", "db")},
            **{name: buffers["workspace"][start:] for name, start in self._areas(tile).items()},
            block_rows=tile["y"],
            block_columns=tile["z"],
            scratch_bytes=self._scratch_bytes(tile),
        )
        if self.is_forward:
            return launcher([self.stage(_gather(), settings, self._tasks(tile))])
        preparing = self.stage(_prepare(), settings, 1 + ceil_div(self.sparse.columns, _SIDE))
        return launcher([preparing, self.stage(_scatter(), settings, self._tasks(tile))])
