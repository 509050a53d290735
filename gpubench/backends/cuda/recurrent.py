"""LSTM, GRU and RNN layers on the GPU: the tiled core for what all steps share, and a fused kernel for each step.

A step's product is so small that only splitting its depth fills the device, and the core splits across blocks, where
the gates could not be fused. The step kernel splits within a block instead.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import STATIC_SHARED_BYTES, Call, CudaKernel, Program
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.product import ceil_div
from gpubench.backends.recurrent import Part, whole_products
from gpubench.backends.tiles import TileTable
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Recurrent

_LAUNCH_CYCLES = 4000
_TENSORS = ("lengths", "w_hh", "b_hh", "dy", "y", "previous", "gates", "cells", "dgates")


class StepConstants(NamedTuple):
    """Mirrors Constants in step.cu."""

    gates: int
    steps: int
    batch: int
    units: int
    sides: int
    reversed: bool
    forward: bool
    x: int
    y: int
    z: int
    lanes: int
    slices: int
    run: int  # steps of depth that a thread takes at once


def _calls(part: Part, kernel: SimtProduct, tile: Tile) -> list[Call]:
    return [
        replace(call, arguments=[part.names[one] if isinstance(one, str) else one for one in call.arguments])
        for call in kernel.calls(tile)
    ]


class RecurrentWeights(SimtProduct):
    """The coefficient pass: two products on the same tile."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        self._parts = [(part, SimtProduct(part.case, device)) for part in whole_products(case)]
        super().__init__(self._parts[0][0].case, device)
        self.case = case

    def impossible(self, tile: Tile) -> str | None:
        return next(filter(None, (kernel.impossible(tile) for _, kernel in self._parts)), None)

    def cost(self, tile: Tile) -> float:
        return sum(kernel.cost(tile) for _, kernel in self._parts)

    def costs(self, tiles: TileTable) -> np.ndarray:
        return np.sum([kernel.costs(tiles) for _, kernel in self._parts], axis=0)

    def workspace_bytes(self, tile: Tile) -> int:
        return max(kernel.workspace_bytes(tile) for _, kernel in self._parts)

    def calls(self, tile: Tile) -> list[Call]:
        return [call for part, kernel in self._parts for call in _calls(part, kernel, tile)]


class Recurrence(CudaKernel):
    """A thread sums x sequences by y units; a block has z units, `lanes` threads across and `slices` of the depth.

    With every unit, a block takes all of the steps in one launch. px, py and pz are the whole product's x, y and z.
    """

    main_source = "step"

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Recurrent)
        self.op, self.is_forward = case.op, case.pass_ == "forward"
        (self._part,) = whole_products(case)
        product = self._product = SimtProduct(self._part.case, device)
        self._completed = cache(lambda *given: product.default_tile(dict(zip("xyz", given, strict=False))))
        # Thousands of tiles share a dozen of the product's.
        self._product_limit = cache(lambda *given: product.impossible(self._completed(*given)))
        self._product_cost = cache(lambda *given: product.cost(self._completed(*given)))

    def _product_tile(self, tile: Tile) -> Tile:
        return self._completed(tile["px"], tile["py"], tile["pz"])

    def space(self) -> dict[str, list[int]]:
        usual, units = self._completed(), self.op.units
        return {
            "x": [x for x in (1, 2, 4) if self.op.batch % x == 0],
            "y": [y for y in (1, 2, 4) if units % y == 0],
            "z": [*(z for z in (2, 4, 8, 16, 32) if z < units), units],
            "lanes": [1, 2, 4, 8, 16],
            "slices": [1, 2, 4, 8, 16, 32, 64],
            **{
                f"p{name}": sorted({usual[name], *more}) for name, more in (("x", [4, 8]), ("y", [8]), ("z", [64, 128]))
            },
        }

    def default_tile(self, given: Tile) -> Tile:
        usual = {f"p{name}": self._completed()[name] for name in "xyz"}
        return self.cheapest(self.space() | {name: [value] for name, value in (usual | given).items()})

    def _threads(self, tile: Tile) -> int:
        return tile["slices"] * tile["z"] // tile["y"] * tile["lanes"]

    def _sums(self, tile: Tile) -> int:
        """A block's, for one slice."""
        return (self.op.gates if self.is_forward else 1) * tile["z"] * tile["lanes"] * tile["x"]

    def _blocks(self, tile: Tile) -> int:
        across = ceil_div(self.op.batch, tile["lanes"] * tile["x"])
        return len(self.op.reversals) * across * ceil_div(self.op.units, tile["z"])

    def impossible(self, tile: Tile) -> str | None:
        if (
            {tile["x"], tile["y"]} - {1, 2, 4}
            or self.op.batch % tile["x"]
            or self.op.units % tile["y"]
            or tile["z"] % tile["y"]
        ):
            return "x and y must be 1, 2 or 4; x must divide the batch, and y the units and z"
        if self._threads(tile) > 512 or 4 * tile["slices"] * self._sums(tile) > STATIC_SHARED_BYTES:
            return "a block would need over 512 threads, or more shared memory than it has"
        return self._product_limit(tile["px"], tile["py"], tile["pz"])

    def cost(self, tile: Tile) -> float:
        """In cycles."""
        op, threads, columns = self.op, self._threads(tile), tile["lanes"] * tile["x"]
        gates, depth = (op.gates, op.units) if self.is_forward else (1, op.gates * op.units)
        turns, each = ceil_div(self._blocks(tile), self.device.units), ceil_div(depth, tile["slices"])
        issue = ceil_div(threads, 32) * each * (gates * tile["x"] * tile["y"] + 4 * gates + 6) / 4
        whole = tile["z"] >= op.units  # its weights then stay in L1
        traffic = depth * (max(columns, 8) + (0 if whole else gates * max(tile["z"], 8 * self.is_forward))) / 8
        finish = ceil_div(tile["z"] * columns, threads) * (5 * gates * tile["slices"] + 600)
        step = max(turns * max(issue, traffic), 60 * each) + finish + (0 if whole else _LAUNCH_CYCLES)
        return op.input.steps * step + self._product_cost(tile["px"], tile["py"], tile["pz"]) / 100

    def workspace_bytes(self, tile: Tile) -> int:
        carries = 4 * len(self.op.reversals) * self.op.units * self.op.batch
        return max(carries, self._product.workspace_bytes(self._product_tile(tile)))

    def calls(self, tile: Tile) -> list[Call]:
        op, steps = self.op, self.op.input.steps
        shape = op.gates, steps, op.batch, op.units, len(op.reversals), op.reversals[0], self.is_forward
        run = 4 if op.gates * op.units % 4 == 0 and not self.is_forward else 1
        constants = StepConstants(*shape, tile["x"], tile["y"], tile["z"], tile["lanes"], tile["slices"], run)
        program, grid, known = Program("step", constants, self._threads(tile)), (self._blocks(tile),), self.case.tensors
        tensors = [name if name in known else None for name in (*_TENSORS, op.hidden_gradient)]
        count = steps if tile["z"] >= op.units else 1
        recurrence = [
            Call(program, grid, (*tensors, 0, np.uint32(first), np.uint32(count))) for first in range(0, steps, count)
        ]
        product = _calls(self._part, self._product, self._product_tile(tile))
        return [*product, *recurrence] if self.is_forward else [*recurrence, *product]


KERNELS = dict.fromkeys(
    ("lstm", "gru", "rnn"), Listed("step", lambda case: RecurrentWeights if case.pass_ == "coefficient" else Recurrence)
)
