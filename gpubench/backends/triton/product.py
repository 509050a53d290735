"""Conv, dense and matmul in Triton: tiles and launch geometry."""

from collections.abc import Iterator

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cuda.masking import Masking
from gpubench.backends.cuda.product import Geometry, TiledProduct, Tiles
from gpubench.backends.cuda.program import Call, Program
from gpubench.backends.cuda.reduce import reduce_call
from gpubench.backends.forms import form
from gpubench.backends.kernel import Declined
from gpubench.backends.layouts import BATCH_LAST, PYTORCH
from gpubench.backends.product import Operand, View, ceil_div, round_up
from gpubench.backends.tiles import Each
from gpubench.backends.triton import BACKEND
from gpubench.backends.triton.compiler import SCRATCH_BYTES, Specialised, TritonKernel
from gpubench.backends.triton.constants import Frozen, frozen
from gpubench.backends.triton.limits import product_limits
from gpubench.backends.triton.quantised import TritonQuantised
from gpubench.devices import DeviceInfo
from gpubench.ops import DTYPES, Case, Dense

_THROUGH_POINTERS = 1.25  # a guess at a tile's time with its threads working out addresses, over that with descriptors
_GROUP_ROWS = 8  # of blocks, in the persistent schedule
_MASK_BLOCK = {"block_rows": 64, "block_columns": 128}
_WGMMA_ROWS = 64  # a block with fewer, or with under four warps, gets mma.sync
_SHORT_FP8_SUMS = (89, 90)  # the GPUs whose tensor cores keep 13 bits of an fp8 sum


class TritonProduct(TritonKernel, TiledProduct):
    """A block of `warps` warps has x columns by y rows, with `stages` steps of z terms in flight; split-K to `waves`.

    With `tma`, plain matrices move by tensor descriptors, and the blocks are shared out among persistent programs.
    """

    dtypes = BACKEND.dtypes
    first_split_adds_bias = True

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        product, self.buffer_layout = self.product, PYTORCH if case.precision.scaled else BATCH_LAST
        self._element = case.precision.operands.itemsize
        self._accesses = [product.access(side, self.widest) for side in (product.left, product.right)]
        self._is_promoted = case.precision.scaled and device.sm in _SHORT_FP8_SUMS
        self._out_along_rows = product.out.view.index.inner != 1
        is_plain = all(
            axis.size == axis.inner for axis in (product.problems, product.rows, product.columns, product.depth)
        )
        line = (product.rows if self._out_along_rows else product.columns).size
        self._takes_descriptors = (
            device.sm >= 90
            and is_plain
            and (case.op.name == "matmul" or product.problems.size == 1)
            and not any(
                product.is_bounded(side) or side.view.top or side.view.left
                for side in (product.left, product.right, product.out)
            )
            and all(access.vector == self.widest for access in self._accesses)
            and all(
                self._is_packed(side, access.along_depth)
                for side, access in zip((product.left, product.right), self._accesses, strict=True)
            )
            and not product.sparse_out
            and line % 8 == 0
        )

    def _is_packed(self, side: Operand, along_depth: bool) -> bool:
        """Whether an operand's lines follow each other with no gap."""
        index = self.product.rows if side is self.product.left else self.product.columns
        step, line = (side.view.index, self.product.depth) if along_depth else (side.view.depth, index)
        return step.inner == line.size

    def space(self) -> dict[str, list[int]]:
        return {
            "x": [16, 32, 64, 128, 256],
            "y": [16, 32, 64, 128, 256],
            "z": [size // self._element for size in (64, 128, 256) if size < 256 or not self._is_promoted],
            "warps": [4, 8],
            "stages": [2, 3, 4, 5],
            "waves": [0, 1, 2, 4],
        } | ({"tma": [1, 0]} if self._takes_descriptors else {})

    def default_space(self) -> dict[str, list[int]]:
        space = self.space() | {"z": [128 // self._element], "stages": [2, 3, 4], "waves": [0, 1]}
        return space | ({"y": [64, 128, 256]} if self.device.sm >= 90 and self.product.rows.size > 16 else {})

    def _uses_descriptors(self, tile: Tiles) -> Each:
        return tile["tma"] if self._takes_descriptors else 0

    def geometry(self, tile: Tiles) -> Geometry:
        """Its shared memory and registers are upper estimates. The launch takes the compiler's."""
        rows, columns, depth, threads = tile["y"], tile["x"], tile["z"], 32 * tile["warps"]
        # Only 16-bit operands can be transposed as they are multiplied.
        crossed = sum(
            extent for extent, one in zip((rows, columns), self._accesses, strict=True) if not one.along_depth
        )
        crossed *= self._element != 2
        copied = crossed * (2 if self.device.sm >= 100 else 1)
        staged = (tile["stages"] * (rows + columns) + copied) * depth * self._element
        # A persistent program's output crosses shared memory beside the stages: floats a part at a time.
        has_floats = (tile["waves"] > 0) | (DTYPES[self.out_dtype].itemsize == 4)
        stored = np.maximum(2 * rows * columns, has_floats * np.minimum(4 * rows * columns, 2**16))
        stored = stored * self._uses_descriptors(tile)
        copies = sum(
            ceil_div(extent * depth, one.vector * threads)
            for extent, one in zip((rows, columns), self._accesses, strict=True)
        )
        in_registers = (crossed if self.device.sm >= 90 else rows + columns) * depth * self._element // (2 * threads)
        sums = rows * columns // threads * (1 + self._is_promoted)
        registers = sums + in_registers + 40 + 4 * copies * (1 - self._uses_descriptors(tile))
        return Geometry(rows, columns, rows, columns, depth, threads, tile["stages"], staged + stored + 1024, registers)

    def limits(self, tile: Tiles) -> Iterator[tuple[Each, str]]:
        return product_limits(tile, self.geometry, self.device, 32 // self._element, self._is_promoted)

    @property
    def output_cost(self) -> float:
        return (1200 if self.device.sm >= 90 else 600) / self._element

    def step_cost(self, shape: Geometry) -> Each:
        rows, columns = shape.block_rows, shape.block_columns
        staging = sum(
            (56 + 8 * self.widest / access.vector) * extent
            for access, extent in zip(self._accesses, (rows, columns), strict=True)
        )
        slower = np.where((self.device.sm >= 90) & (rows < _WGMMA_ROWS * shape.threads // 128), 1.6, 1)
        return slower + staging / (rows * columns) + 2 / shape.stages**2 + 4 / (shape.step * self._element)

    def _cost(self, tile: Tiles) -> Each:
        return super()._cost(tile) * np.where(self._uses_descriptors(tile), 1, _THROUGH_POINTERS)

    def _prepared(self, splits: int) -> tuple[list[Call], dict[str, str | int], int]:
        """The calls before the core, where it then finds its operands, and the workspace's end."""
        product, op, case = self.product, self.case.op, self.case
        places = {side.tensor: self.turning.argument(side.tensor) for side in (product.left, product.right)}
        if not case.scales:
            masking = Masking.of(self, splits)
            return masking.calls, places | {product.right.tensor: masking.right}, masking.end
        start, masked, sums = self.parts_end(splits), "y" in case.inputs, "db" in case.outputs
        if not (masked or sums):
            return [], places, start
        assert isinstance(op, Dense)
        parts, partial = (
            ceil_div(op.rows, _MASK_BLOCK["block_rows"]),
            start + round_up(masked * op.rows * op.units, 256),
        )
        constants = Frozen(rows=op.rows, units=op.units, masked=masked, sums=sums, **_MASK_BLOCK)
        pointers = case.dtype, "bfloat16", "float32", case.dtype, "float32"
        grid = (parts * ceil_div(op.units, _MASK_BLOCK["block_columns"]),)
        arguments = "dy", "y" if masked else None, "dy_scale", start, partial, None, None
        calls = [Call(Program("masked_rows", Specialised(constants, pointers), 256), grid, arguments)]
        calls += [reduce_call(case, partial, "db", parts)] if sums else []
        return calls, places | ({"dy": start} if masked else {}), partial + 4 * parts * op.units

    def _programs_for(self, tile: Tile) -> int:
        """The number of persistent programs, or 0 for a tile that uses no descriptors."""
        shape, resident, splits, _ = self.blocking(tile)
        return int(self._uses_descriptors(tile) * min(self.blocks(shape) * splits, self.device.units * resident))

    def workspace_bytes(self, tile: Tile) -> int:
        return round_up(self._prepared(self.blocking(tile).splits)[2], 256) + SCRATCH_BYTES * self._programs_for(tile)

    def _side(self, side: Operand, view: View, along_depth: bool) -> Frozen:
        product, is_out = self.product, side is self.product.out
        flat = {"flat_index": product.is_run(side, False), "flat_depth": not is_out and product.is_run(side, True)}
        return Frozen(view=frozen(view), bounded=product.is_bounded(side), along_depth=along_depth, **flat)

    def calls(self, tile: Tile) -> list[Call]:
        product, case, (shape, _, splits, depth) = self.product, self.case, self.blocking(tile)
        common, (calls, places, end) = self.constants(shape, splits, fused=False), self._prepared(splits)
        programs, blocks = self._programs_for(tile), int(self.blocks(shape))
        constants = Frozen(
            **{name: frozen(getattr(product, name)) for name in ("problems", "rows", "columns", "depth")},
            **{
                name: getattr(common, name)
                for name in ("block_rows", "block_columns", "step", "bias", "relu", "phased")
            },
            left=self._side(product.left, common.left, common.left_access.along_depth),
            right=self._side(product.right, common.right, common.right_access.along_depth),
            out=self._side(product.out, common.out, self._out_along_rows),
            out_size=self.out_size,
            stored_columns=round_up(product.columns.size, common.out_access.vector),
            splits=splits,
            stores_blocks=DTYPES[common.out_dtype].itemsize == 2,
            split_depth=depth,
            scaled=case.precision.scaled,
            promoted=self._is_promoted,
            blocks=blocks * splits,
            programs=programs,
            group=_GROUP_ROWS,
        )
        pointers = case.dtype, case.dtype, case.precision.output.name, "float32", "float32", common.out_dtype
        program = Program(
            "matrices" if programs else "product", Specialised(constants, pointers, shape.stages), shape.threads
        )
        operands = product.left.tensor, product.right.tensor
        arguments = *map(places.get, operands), product.bias, *map(case.scales.get, operands), self.target(splits)
        grid = (programs,) if programs else (blocks, splits)
        return [*calls, *self.around(Call(program, grid, (*arguments, round_up(end, 256), None)), splits)]


class _Lacking(Kernel):
    dtypes = TritonProduct.dtypes

    def unsupported(self) -> str | None:
        kind = "depthwise or small-group" if form(self.case) == "grouped" else "sparse"
        return super().unsupported() or f"this backend has no {kind} kernel"

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        raise Declined(self.unsupported())


def _product(case: Case, device: DeviceInfo) -> Kernel:
    if case.op.weight_format:
        return TritonQuantised(case, device)
    return (TritonProduct if form(case) in ("product", "thin") else _Lacking)(case, device)


KERNELS = dict.fromkeys(("conv", "dense", "matmul"), _product)
