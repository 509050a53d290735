"""Conv, dense and matmul on the CPU: the tiles, and how a product is cut into tasks for the core."""

from dataclasses import dataclass

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu import core
from gpubench.backends.cpu.packing import PLACE, SLACK, STRIP, pack
from gpubench.backends.cpu.register_tile import register_tile, register_tile_builds
from gpubench.backends.cpu.simd import LANES, REGISTERS
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, Stage, areas, launcher, record
from gpubench.backends.kernel import Build
from gpubench.backends.lowering import lower
from gpubench.backends.product import Operand, ceil_div, round_up
from gpubench.backends.tiles import Each, TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case

# What each doubling or halving of a block, away from the default's, adds to a tile's cost.
_UNUSUAL_BLOCK = 0.02


@dataclass(frozen=True)
class _Plan:
    settings: dict[str, int]  # those of the core's settings that the tile decides
    scratch: dict[str, int]  # bytes of each of a thread's areas
    workspace: dict[str, int]  # bytes of each area of the workspace


class ProductKernel(CpuKernel):
    """x vectors by y rows in registers; z columns, `rows` rows and `depth` steps in a cache block.

    Work is cut until each thread has `tasks` tasks.
    """

    def __init__(self, case: Case, device: DeviceInfo, shaped_like: Case | None = None) -> None:
        super().__init__(case, device)
        self.product = lower((shaped_like or case).op, case.pass_)

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [1, 2, 3, 4],
            "y": [1, 2, 3, 4, 6, 8, 12, 14],
            "z": [64, 96, 128, 192, 256, 384, 512, 768],
            "rows": [24, 48, 96, 192],
            "depth": [64, 96, 128, 192, 256, 384, 512],
            "tasks": [1, 2, 4, 8],
        }

    def default_tile(self, given: Tile) -> Tile:
        product, space = self.product, self.space()
        vectors = min(2 if REGISTERS == 16 or LANES == 16 else 4, ceil_div(product.columns.size, LANES))
        tallest = 12 if REGISTERS == 32 and vectors <= 2 else 6
        height = min(y for y in space["y"] if y >= min(product.rows.size, tallest))
        width = given.get("x", vectors) * LANES
        # With few columns, one block of them all lets the left operand be packed once.
        wanted = product.columns.size if product.columns.size <= 384 else 256
        z = min((z for z in space["z"] if z >= wanted and z % width == 0), default=round_up(wanted, width))
        # Blocks of depth that end where a tap does let padding be skipped whole.
        inner = product.depth.inner
        depth = next((d for d in (256, 192, 128) if inner % d == 0 or d % inner == 0), 256)
        if z * depth > 256 * 256 and depth % 128 == 0:
            depth = 128
        return {"x": vectors, "y": height, "z": z, "rows": 96, "depth": depth, "tasks": 4} | given

    def impossible(self, tile: Tile) -> str | None:
        if tile["z"] % (tile["x"] * LANES):
            return f"z must be a multiple of x vectors, {tile['x'] * LANES} floats"
        return None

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

    def functions(self) -> list[CFunction]:
        return [pack, core.multiply, core.pack_left, core.sum_splits]

    def builds(self, tile: Tile) -> list[Build]:
        return [*super().builds(tile), *register_tile_builds(tile["x"], tile["y"])]

    def workspace_bytes(self, tile: Tile) -> int:
        return areas(self._plan(tile).workspace)["end"]

    def compile(self, tile: Tile) -> None:
        register_tile(tile["x"], tile["y"])()

    def _plan(self, tile: Tile) -> _Plan:
        product, tensors = self.product, self.case.tensors
        width, height, columns = tile["x"] * LANES, tile["y"], tile["z"]
        block_rows, block_depth = round_up(tile["rows"], height), tile["depth"]
        column_blocks = ceil_div(product.columns.size, columns)
        depth_blocks = ceil_div(product.depth.size, block_depth)
        out_size, strips = tensors[product.out.tensor].size, ceil_div(product.rows.size, height)

        # Splitting the depth repeats no packing but needs a partial output a split, so it suits small outputs.
        pieces = ceil_div(tile["tasks"] * self.threads, product.problems.size * column_blocks)
        may_split = not (product.bias or product.relu or product.phased or product.sparse_out)
        splits = max(1, min(pieces, product.depth.size // 2048, 2**24 // out_size)) if may_split else 1
        split_blocks = ceil_div(depth_blocks, splits)
        splits = ceil_div(depth_blocks, split_blocks)
        part_strips = ceil_div(strips, ceil_div(pieces, splits))

        left_pitch, right_pitch = round_up(block_depth * height, 16) + SLACK, block_depth * width + SLACK
        packed = product.problems.size * depth_blocks * strips * left_pitch
        prepack = column_blocks > 2 and packed <= 3 * tensors[product.left.tensor].size + 2**18
        scratch = {
            "right_panel": 4 * columns // width * right_pitch,
            "left_panel": 4 * block_rows // height * left_pitch,
            "edge": 4 * width * height,
            "biases": 4 * block_rows,
            "column_places": 8 * PLACE * columns,
            "out_places": 8 * PLACE * columns,
            "row_places": 8 * PLACE * block_rows,
            "out_rows": 8 * PLACE * block_rows,
            "row_offsets": 8 * block_rows,
            "edge_offsets": 8 * height,
            "right_strips": 8 * (STRIP * columns // width + LANES),
            "left_strips": 8 * (STRIP * block_rows // height + LANES),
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
            "block_columns": columns,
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

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        return launcher(self.stages(tile, buffers))

    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]:
        product, plan = self.product, self._plan(tile)
        starts = areas(plan.workspace)
        spaces = {name: buffers["workspace"][starts[name] :] for name, size in plan.workspace.items() if size}
        out, sums, splits = buffers[product.out.tensor], buffers.get(product.sums or ""), plan.settings["splits"]

        def operand(which: Operand, data: np.ndarray | None = None, mask: str | None = None) -> tuple[object, ...]:
            tensor = buffers[which.tensor]
            return (tensor if data is None else data, buffers.get(mask or ""), tensor.size, which.view)

        def summing(parts: np.ndarray | None, total: np.ndarray, count: int) -> tuple[int, np.ndarray, int]:
            settings = record(core.SUM_SETTINGS, parts=parts, out=total, size=total.size, splits=count)
            return core.sum_splits(), settings, ceil_div(total.size, core.SUM_CHUNK)

        settings = record(
            core.SETTINGS,
            **plan.settings,
            register_tile=register_tile(tile["x"], tile["y"])(),
            pack=pack(),
            phased=product.phased,
            bias=buffers.get(product.bias or ""),
            sums=spaces.get("sum_parts", sums),
            packed_left=spaces.get("packed_left"),
            scratch=spaces["scratch"],
            floor=0.0 if product.relu else -np.inf,
            problems=product.problems,
            rows=product.rows,
            columns=product.columns,
            depth=product.depth,
            left=operand(product.left),
            right=operand(product.right, mask=product.mask),
            out=operand(product.out, spaces.get("parts")),
            at=tuple(areas(plan.scratch)[name] for name in core.SCRATCH.names or ()),
        )
        stages = [summing(None, out, 0)] if product.sparse_out else []
        if "packed_left" in spaces:
            stages.append((core.pack_left(), settings, product.problems.size * plan.settings["depth_blocks"]))
        tasks = product.problems.size * splits * plan.settings["column_blocks"] * plan.settings["row_parts"]
        stages.append((core.multiply(), settings, tasks))
        stages += [
            summing(spaces[name], total, splits)
            for name, total in (("parts", out), ("sum_parts", sums))
            if name in spaces and total is not None
        ]
        return [self.stage(*stage) for stage in stages]
