"""Pooling on the GPU: tiles and launch geometry."""

import math
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.product import ceil_div
from gpubench.ops import MaxPool, Pool
from gpubench.ops.window import Slide


class PatchAxis(NamedTuple):
    """Mirrors PatchAxis in pool.cu."""

    size: int
    outputs: int
    kernel: int
    stride: int
    before: int
    patch: int  # pixels that a thread writes
    patches: int
    reads: int  # pixels that it reads for them


class PoolConstants(NamedTuple):
    down: PatchAxis
    across: PatchAxis
    channels: int
    batch: int
    vector: int
    maximum: bool
    forward: bool
    wide_argmax: bool
    dtype: str


def _patch_axis(slide: Slide, patch: int, forward: bool) -> PatchAxis:
    if forward:
        patch = min(patch, slide.outputs)
        patches, reads = ceil_div(slide.outputs, patch), (patch - 1) * slide.stride + slide.kernel
    else:
        # Patches tile the padded image. Where each starts on a window, all have the same pattern of readers.
        patches = ceil_div(slide.size + slide.before, patch)
        aligned = (patch - 1) // slide.stride + (slide.kernel - 1) // slide.stride + 1
        reads = aligned if patch % slide.stride == 0 else (patch + slide.kernel - 2) // slide.stride + 1
    return PatchAxis(slide.size, slide.outputs, slide.kernel, slide.stride, slide.before, patch, patches, reads)


class PoolKernel(CudaKernel):
    """A thread writes x images of a y by y patch of pixels; z threads make a block."""

    follows_suite = is_generic = True

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 2, 4, 8], "y": [1, 2, 3, 4, 6], "z": [64, 128, 256]}

    def _constants(self, tile: Tile) -> PoolConstants:
        op, forward = self.case.op, self.case.pass_ == "forward"
        assert isinstance(op, Pool)
        down, across = (_patch_axis(slide, tile["y"], forward) for slide in op.slides)
        maximum = isinstance(op, MaxPool)
        wide = maximum and self.case.storage(op.tensors()["argmax"]).itemsize > 1
        return PoolConstants(
            down, across, op.input.channels, op.batch, tile["x"], maximum, forward, wide, self.case.dtype
        )

    def _threads(self, c: PoolConstants) -> int:
        return c.channels * c.down.patches * c.across.patches * c.batch // c.vector

    def impossible(self, tile: Tile) -> str | None:
        element = self.case.storage(self.case.op.tensors()["x"]).itemsize
        if tile["x"] not in (1, 2, 4, 8) or tile["x"] * element > 16 or self.case.op.batch % tile["x"]:
            return "x must be a power of two that divides the batch, and at most 16 bytes"
        if tile["x"] * tile["y"] ** 2 > 160:
            return "x times y squared is over 160, more than a thread's registers hold"
        return "z must be at most 1024" if tile["z"] > 1024 else None

    def cost(self, tile: Tile) -> float:
        c = self._constants(tile)
        patch, reads = c.down.patch * c.across.patch, c.down.reads * c.across.reads
        moved = self._threads(c) * (reads + patch) * (c.vector + 1)
        # Where a patch's pattern is not known at compile time, every read is tested against every pixel.
        regular = reads <= 100 and (c.forward or not any(axis.patch % axis.stride for axis in (c.down, c.across)))
        starved = math.sqrt(max(1, 512 * self.device.units / self._threads(c)))
        registers = patch * c.vector * (2 if c.maximum and c.forward else 1)
        return moved * (1 if regular else 1 + patch / 8) * starved * (1 + (registers / 128) ** 2 / 2)

    def default_tile(self, given: Tile) -> Tile:
        tiles = [{"x": x, "y": y, "z": 128} | given for x in self.space()["x"] for y in (1, 2, 3, 4)]
        return min((tile for tile in tiles if not self.impossible(tile)), key=self.cost, default=tiles[0])

    def calls(self, tile: Tile) -> list[Call]:
        c = self._constants(tile)
        tensors = (*(("x", "y") if c.forward else ("dy", "dx")), "argmax" if c.maximum else None)
        return [Call(Program("pool", c, tile["z"]), (ceil_div(self._threads(c), tile["z"]),), tensors)]


KERNELS = dict.fromkeys(("max_pool", "avg_pool"), Listed("pool", lambda case: PoolKernel))
