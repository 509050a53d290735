"""Local response normalisation on the GPU: tiles and launch geometry."""

import math
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.product import ceil_div
from gpubench.ops import Lrn


class LrnConstants(NamedTuple):
    """Mirrors Constants in lrn.cu."""

    groups: int
    channels: int  # in a group
    positions: int
    before: int
    after: int
    vector: int
    run: int
    forward: bool
    k: float
    alpha: float  # divided by the window's size
    beta: float
    dtype: str


class LrnKernel(CudaKernel):
    """A thread slides over y channels at x positions; z threads make a block."""

    follows_suite = is_generic = True

    def space(self) -> dict[str, list[int]]:
        return {"x": [1, 2, 4, 8], "y": [8, 16, 32, 64, 128, 256], "z": [64, 128, 256]}

    def _constants(self, tile: Tile) -> LrnConstants:
        op = self.case.op
        assert isinstance(op, Lrn)
        channels, positions = op.input.channels // op.groups, op.input.height * op.input.width * op.batch
        window = min(op.size // 2, channels - 1), min((op.size - 1) // 2, channels - 1)
        patch = tile["x"], min(tile["y"], channels)
        factors = op.k, op.alpha / op.size, op.beta
        forward = self.case.pass_ == "forward"
        return LrnConstants(op.groups, channels, positions, *window, *patch, forward, *factors, self.case.dtype)

    def _threads(self, c: LrnConstants) -> int:
        return c.groups * ceil_div(c.channels, c.run) * c.positions // c.vector

    def impossible(self, tile: Tile) -> str | None:
        element = self.case.storage(self.case.inputs["x"]).itemsize
        if tile["x"] not in (1, 2, 4, 8) or tile["x"] * element > 16 or self._constants(tile).positions % tile["x"]:
            return "x must be a power of two that divides height times width times batch, and at most 16 bytes"
        return "z must be at most 1024" if tile["z"] > 1024 else None

    def cost(self, tile: Tile) -> float:
        c = self._constants(tile)
        halo = (c.before + c.after) * (1 if c.forward else 2)
        starved = math.sqrt(max(1, 1024 * self.device.units / self._threads(c)))
        spills = 4 if 2 * halo * c.vector > 160 else 1
        return self._threads(c) * (2 * c.run + halo) * (c.vector + 1) * starved * spills

    def default_tile(self, given: Tile) -> Tile:
        tiles = [{"x": x, "y": y, "z": 128} | given for x in self.space()["x"] for y in self.space()["y"]]
        return min((tile for tile in tiles if not self.impossible(tile)), key=self.cost, default=tiles[0])

    def calls(self, tile: Tile) -> list[Call]:
        c = self._constants(tile)
        tensors = ("x", None, "y") if c.forward else ("x", "dy", "dx")
        return [Call(Program("lrn", c, tile["z"]), (ceil_div(self._threads(c), tile["z"]),), tensors)]


KERNELS = {"lrn": Listed("lrn", lambda case: LrnKernel)}
