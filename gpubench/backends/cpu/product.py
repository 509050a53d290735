"""Conv, dense and matmul on the CPU: the tiles, and how a product is cut into tasks for the core."""

from dataclasses import dataclass, replace

import numpy as np

from gpubench.backends import Buffers, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.packing import PLACE, SLACK, STRIP, pack
from gpubench.backends.cpu.register_tile import MOST_ROW_DEPTH, ROW_PITCH, register_tile, register_tile_builds
from gpubench.backends.cpu.simd import LANES, REGISTERS
from gpubench.backends.cpu.tasks import CFunction, Stage, StagedKernel, areas, record
from gpubench.backends.cpu.windows import ENTRY, FEW_CHANNELS, pack_windows
from gpubench.backends.kernel import Build
from gpubench.backends.lowering import lower
from gpubench.backends.product import Axis, Operand, Product, ceil_div, round_up
from gpubench.backends.tiles import Each, TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv

# What each doubling or halving of a block, away from the default's, adds to a tile's cost.
_UNUSUAL_BLOCK = 0.02
_USUAL_COLUMNS = 384 if LANES == 16 else 256  # of a block: cores with AVX-512 have the larger L2 cache
_UNEVEN = 0.85  # the share of the threads' turns that has to have a task
_LEAST_SPLIT = 1024  # steps of depth that pay for a partial output


@dataclass(frozen=True)
class _Plan:
    settings: dict[str, int]  # those of the core's settings that the tile decides
    scratch: dict[str, int]  # bytes of each of a thread's areas
    workspace: dict[str, int]  # bytes of each area of the workspace


def _has_short_runs(axis: Axis) -> bool:
    return axis.size > axis.inner and axis.inner < 8 * LANES and axis.inner % (2 * LANES) != 0


def _without_empty_phases(product: Product) -> Product:
    """A stride longer than the window leaves phases with no taps. Zeroing all of the output beats scattering theirs."""
    (high, wide, groups), taps = product.problems, product.left.view
    if not product.phased or (high <= taps.height and wide <= taps.width):
        return product
    return replace(product, problems=Axis(min(high, taps.height), min(wide, taps.width), groups), sparse_out=True)


class ProductKernel(StagedKernel):
    """x vectors by y rows in registers; z columns, `rows` rows and `depth` steps in a cache block.

    Work is cut until each thread has `tasks` tasks.
    """

    def __init__(self, case: Case, device: DeviceInfo, shaped_like: Case | None = None) -> None:
        super().__init__(case, device)
        product = lower((shaped_like or case).op, case.pass_)
        self.product = _without_empty_phases(product) if _has_short_runs(product.columns) else product
        # A small or odd batch leaves no long runs along an image's positions, whether they are columns or depth.
        has_few_channels = product.depth.size > product.depth.inner < FEW_CHANNELS and case.pass_ != "coefficient"
        self._right_in_windows = _has_short_runs(product.columns) or has_few_channels
        self._left_in_rows = case.pass_ == "coefficient" and _has_short_runs(product.depth)

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 3, 4],
            "y": [1, 2, 3, 4, 6, 8, 12, 14],
            "z": [64, 96, 128, 192, 256, 384, 512, 768, 1536],
            "rows": [24, 48, 96, 192],
            "depth": [64, 96, 128, 192, 256, 384, 512],
            "tasks": [1, 2, 4, 8],
        }

    def default_tile(self, given: Tile) -> Tile:
        product, space = self.product, self.space()
        vectors = min(2 if REGISTERS == 16 or LANES == 16 else 4, ceil_div(product.columns.size, LANES))
        tallest = 12 if REGISTERS == 32 and vectors <= 2 else 6
        height = min(y for y in space["y"] if y >= min(product.rows.size, tallest))
        if height == 12 and round_up(product.rows.size, 12) > 1.05 * round_up(product.rows.size, 8):
            height = 8
        is_long_run = product.columns.inner == product.columns.size >= 64 * LANES
        is_pointwise = isinstance(self.case.op, Conv) and self.case.pass_ == "forward" and LANES == 16
        suits_eight = product.rows.size % 8 == 0 if is_pointwise else product.rows.size in (8, 16, 32, 64)
        if LANES > 4 and is_long_run and suits_eight and not given.keys() & {*"xyz"}:
            vectors, height = 3, REGISTERS // 4  # as many sums, and no rows of padding
        width = given.get("x", vectors) * LANES
        # With few columns, one block of them all lets the left operand be packed once. A shallow product is bound by
        # memory, which long runs suit.
        is_shallow = product.depth.size <= 96 and product.columns.size >= 4096 * self.threads
        wanted = product.columns.size if product.columns.size <= 384 else 768 if is_shallow else _USUAL_COLUMNS
        if product.depth.size <= 16 and product.columns.size > 384:  # hardly more than writing the output
            wanted = 1536
        z = min((z for z in space["z"] if z >= wanted and z % width == 0), default=round_up(wanted, width))
        # Blocks of depth that end where a tap does let padding be skipped whole.
        inner = product.depth.inner
        depth = next((d for d in (256, 192, 128) if inner % d == 0 or d % inner == 0), 256)
        if z * min(depth, product.depth.size) > _USUAL_COLUMNS * 256 and depth % 128 == 0:
            depth = 128
        # Each part of the rows packs the right operand again, so work is cut finely only where that is free, or where
        # the phases of a stride make it uneven.
        is_uneven = product.phased and product.problems.high * product.problems.wide > 1
        tasks = 4 if is_uneven or product.depth.size >= 4 * _LEAST_SPLIT * self.threads else 1
        return {"x": vectors, "y": height, "z": z, "rows": 96, "depth": depth, "tasks": tasks} | given

    def impossible(self, tile: Tile) -> str | None:
        if tile["z"] % (tile["x"] * LANES):
            return f"z must be a multiple of x vectors, {tile['x'] * LANES} floats"
        return (
            f"depth must be at most {MOST_ROW_DEPTH}" if self._left_in_rows and tile["depth"] > MOST_ROW_DEPTH else None
        )

    def cost(self, tile: Tile) -> float:
        return float(self._cost(tile))

    def costs(self, tiles: TileTable) -> np.ndarray:
        return np.where(tiles["z"] % (tiles["x"] * LANES), np.inf, self._cost(tiles))

    def _cost(self, tile: Tile | TileTable) -> Each:
        product, space, usual = self.product, self.space(), self.default_tile({})
        vectors, height = tile["x"], tile["y"]
        padded = round_up(product.rows.size, height) * round_up(product.columns.size, vectors * LANES)
        # A step takes as long as the slowest of its multiply-adds, its loads, and one multiply-add's latency.
        step = np.maximum(np.maximum(vectors * height, vectors + height), 10) / (vectors * height)
        wasteful = vectors * height + np.minimum(vectors, height) + 1 > REGISTERS
        for name, axis in (("z", product.columns), ("rows", product.rows), ("depth", product.depth)):
            # Of the values that cover an axis whole, one is enough.
            wasteful = wasteful | (tile[name] > min((one for one in space[name] if one >= axis.size), default=np.inf))
        unusual = sum(np.abs(np.log2(tile[name] / usual[name])) for name in ("z", "rows", "depth", "tasks"))
        return padded * step**3 * np.where(wasteful, 4, 1) * (1 + _UNUSUAL_BLOCK * unusual)

    def tile_fill(self, tile: Tile) -> float:
        return self.product.fill(tile["y"], tile["x"] * LANES)

    def functions(self) -> list[CFunction]:
        windows = [pack_windows] if self._left_in_rows or self._right_in_windows else []
        return [pack, core.multiply, *windows, core.pack_left, core.sum_splits]

    def builds(self, tile: Tile) -> list[Build]:
        return [*super().builds(tile), *register_tile_builds(tile["x"], tile["y"], self._left_in_rows)]

    def workspace_bytes(self, tile: Tile) -> int:
        return areas(self._plan(tile).workspace)["end"]

    def compile(self, tile: Tile) -> None:
        register_tile(tile["x"], tile["y"], self._left_in_rows)()

    def _plan(self, tile: Tile) -> _Plan:
        product, tensors = self.product, self.case.tensors
        width, height = tile["x"] * LANES, tile["y"]
        # Several blocks of columns are made equal, and a multiple of the threads. One may pass z by an eighth.
        blocks = ceil_div(product.columns.size, tile["z"] + tile["z"] // 8)
        blocks = round_up(blocks, self.threads) if blocks > self.threads and product.problems.size == 1 else blocks
        column_blocks = min(blocks, ceil_div(product.columns.size, width))
        columns = round_up(ceil_div(product.columns.size, column_blocks), width)
        block_rows, block_depth = round_up(tile["rows"], height), tile["depth"]
        depth_blocks = ceil_div(product.depth.size, block_depth)
        out_size, strips = tensors[product.out.tensor].size, ceil_div(product.rows.size, height)

        # Splitting the depth repeats no packing but needs a partial output a split, so it suits small outputs.
        whole_tasks = product.problems.size * column_blocks
        pieces = ceil_div(tile["tasks"] * self.threads, whole_tasks)
        while whole_tasks * pieces < _UNEVEN * round_up(whole_tasks * pieces, self.threads):
            pieces += 1
        may_split = not (product.bias or product.relu or product.phased or product.sparse_out)
        splits = max(1, min(pieces, product.depth.size // _LEAST_SPLIT, 2**24 // out_size)) if may_split else 1
        split_blocks = ceil_div(depth_blocks, splits)
        splits = ceil_div(depth_blocks, split_blocks)
        part_strips = ceil_div(strips, ceil_div(pieces, splits))

        left_pitch = ROW_PITCH * height if self._left_in_rows else round_up(block_depth * height, 16) + SLACK
        right_pitch = block_depth * width + SLACK
        packed = product.problems.size * depth_blocks * strips * left_pitch
        prepack = column_blocks > 2 and packed <= 3 * tensors[product.left.tensor].size + 2**18
        scratch = {
            "right_panel": 4 * columns // width * right_pitch,
            "left_panel": 4 * block_rows // height * left_pitch,
            "edge": 4 * width * height,
            "biases": 4 * block_rows,
            "column_places": 8 * PLACE * columns,
            "out_places": 8 * PLACE * columns,
            "row_places": 8 * PLACE * max(block_rows, block_depth),
            "out_rows": 8 * PLACE * block_rows,
            "row_offsets": 8 * block_rows,
            "edge_offsets": 8 * height,
            "right_strips": 8 * (STRIP * columns // width + ENTRY * columns // LANES + 2 * block_depth),
            "left_strips": 8 * (STRIP * block_rows // height + ENTRY * ceil_div(block_depth, LANES) + 2 * block_rows),
            "direct": 8 * columns // width,
        }
        scratch_bytes = round_up(areas(scratch)["end"], 4096)
        workspace = {
            "scratch": self.threads * scratch_bytes,
            "packed_left": 4 * packed * prepack,
            "parts": 4 * splits * out_size * (splits > 1),
            "sum_parts": 4 * splits * tensors[product.sums].size if product.sums and splits > 1 else 0,
        }
        settings = {
            "width": width,
            "height": height,
            "block_rows": block_rows,
            "block_depth": block_depth,
            "right_pitch": right_pitch,
            "left_pitch": left_pitch,
            "column_blocks": column_blocks,
            "row_parts": ceil_div(strips, part_strips),
            "part_rows": part_strips * height,
            "splits": splits,
            "split_depth": split_blocks * block_depth,
            "depth_blocks": depth_blocks,
            "scratch_bytes": scratch_bytes,
        }
        return _Plan(settings, scratch, workspace)

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        product, plan = self.product, self._plan(tile)
        starts = areas(plan.workspace)
        spaces = {name: buffers["workspace"][starts[name] :] for name, size in plan.workspace.items() if size}
        out, sums, splits = buffers[product.out.tensor], buffers.get(product.sums or ""), plan.settings["splits"]

        def operand(which: Operand, data: np.ndarray | None = None, mask: str | None = None) -> tuple[object, ...]:
            tensor = buffers[which.tensor]
            return (tensor if data is None else data, buffers.get(mask or ""), tensor.size, which.view)

        def run_of_depth(which: Operand) -> int:
            return product.depth.size if product.is_run(which, along_depth=True) else product.depth.inner

        view = product.right.view
        # The indices that the right operand's packer takes at once, if they are one pixel's. A transpose needs each.
        is_copied = view.index.inner == 1 and (view.depth.inner != 1 or self._right_in_windows)
        run = (LANES if self._right_in_windows else tile["x"] * LANES) if is_copied else 1
        # With one phase, each task can zero the gaps among its own columns, which then stay in its core's cache.
        has_one_phase = product.problems[:2] == (1, 1) and product.out.view.top == product.out.view.left == 0
        zeroes = product.sparse_out and has_one_phase and not product.is_bounded(product.out)
        settings = record(
            core.SETTINGS,
            **plan.settings,
            register_tile=register_tile(tile["x"], tile["y"], self._left_in_rows)(),
            pack_left=(pack_windows if self._left_in_rows else pack)(),
            pack_right=(pack_windows if self._right_in_windows else pack)(),
            right_run=run,
            left_in_rows=self._left_in_rows,
            left_inner=run_of_depth(product.left),
            right_inner=run_of_depth(product.right),
            phased=product.phased,
            zeroes=zeroes,
            bias=buffers.get(product.bias or ""),
            sums=spaces.get("sum_parts", sums),
            packed_left=spaces.get("packed_left"),
            scratch=spaces["scratch"],
            floor=0.0 if product.relu else -np.inf,
            problems=product.problems,
            rows=product.rows,
            columns=product.columns,
            depth=product.depth,
            left=operand(
                replace(product.left, view=product.left.view.transposed()) if self._left_in_rows else product.left
            ),
            right=operand(product.right, mask=product.mask),
            out=operand(product.out, spaces.get("parts")),
            at=tuple(areas(plan.scratch)[name] for name in core.SCRATCH.names or ()),
        )
        stages = [core.summing(None, out, 0)] if product.sparse_out and not zeroes else []
        if "packed_left" in spaces:
            blocks = plan.settings["depth_blocks"] * ceil_div(product.rows.size, plan.settings["block_rows"])
            stages.append((core.pack_left(), settings, product.problems.size * blocks))
        tasks = product.problems.size * splits * plan.settings["column_blocks"] * plan.settings["row_parts"]
        stages.append((core.multiply(), settings, tasks))
        stages += [
            core.summing(spaces[name], total, splits)
            for name, total in (("parts", out), ("sum_parts", sums))
            if name in spaces and total is not None
        ]
        return [self.stage(*stage) for stage in stages]
