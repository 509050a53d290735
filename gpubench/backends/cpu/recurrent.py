"""LSTM, GRU and RNN layers on the CPU: the tiles, and the order of a pass's products and steps."""

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu import recurrence
from gpubench.backends.cpu.product import ProductKernel
from gpubench.backends.cpu.register_tile import register_tile
from gpubench.backends.cpu.simd import LANES, REGISTERS
from gpubench.backends.cpu.tasks import CpuKernel, Stage, areas, launcher, record
from gpubench.backends.product import ceil_div, round_up
from gpubench.backends.recurrent import Part, whole_products
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Recurrent

# Waking the threads for a step pays only if it has this many multiply-adds.
_WORTH_A_STAGE = 1 << 21
_TENSORS = ("lengths", "w_hh", "b_hh", "y", "previous", "gates", "cells", "dy", "dgates", "dhidden")


def _stages(part: Part, kernel: ProductKernel, tile: Tile, buffers: Buffers) -> list[Stage]:
    own = {name: buffers[part.names[name]] for name in part.case.tensors}
    return kernel.stages(tile, own | {"workspace": buffers["workspace"]})


class RecurrentWeights(ProductKernel):
    """The coefficient pass: two products on the same tile."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        self._parts = [(part, ProductKernel(part.case, device)) for part in whole_products(case)]
        super().__init__(case, device, max((part.case for part, _ in self._parts), key=lambda one: one.flops))

    def trial_batch(self) -> int:
        return self.case.op.batch

    def workspace_bytes(self, tile: Tile) -> int:
        return max(kernel.workspace_bytes(tile) for _, kernel in self._parts)

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        return launcher([stage for part, kernel in self._parts for stage in _stages(part, kernel, tile, buffers)])


class Recurrence(CpuKernel):
    """x vectors of sequences by y rows in registers; a task has z units of `strips` strips, `depth` steps at a time.

    With every unit, a task takes all of the steps without waiting for another. pz is the z of the whole product.
    """

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Recurrent)
        self.op, self.is_forward = case.op, case.pass_ == "forward"
        (self._part,) = whole_products(case)
        self._product = ProductKernel(self._part.case, device)

    def space(self) -> dict[str, list[int]]:
        units = self.op.units
        return {
            "x": [1, 2, 3, 4],
            "y": [3, 4, 6, 8, 12],
            "z": [*(z for z in (12, 24, 48, 72, 132, 264) if z < units), units],
            "strips": [1, 2, 4, 8],
            "depth": [128, 256, 512],
            "pz": [192, 256, 384],
        }

    def _product_tile(self, tile: Tile) -> Tile:
        return self._product.default_tile({"z": tile["pz"]})

    def default_tile(self, given: Tile) -> Tile:
        space = self.space() | {"depth": [256], "pz": [256]} | {name: [value] for name, value in given.items()}
        return self.cheapest(space)

    def impossible(self, tile: Tile) -> str | None:
        if tile["x"] * tile["y"] + min(tile["x"], tile["y"]) + 1 > REGISTERS:
            return f"x times y is more than the {REGISTERS} vector registers hold"
        return self._product.impossible(self._product_tile(tile))

    def cost(self, tile: Tile) -> float:
        plan, x, y = self._plan(tile), tile["x"], tile["y"]
        turns = ceil_div(len(self.op.reversals) * plan["blocks"] * plan["parts"], self.threads)
        sums = plan["part_rows"] * plan["block_strips"] * plan["width"]
        # Each pass over the weights reads them from the outer caches, and each over the panel from the inner.
        traffic = 1 + 4 / (plan["block_strips"] * plan["width"]) + 2 / plan["part_rows"]
        work = turns * sums * plan["depth"] * max(x * y, x + y + 2, 10) / (x * y) * traffic
        repeats = tile["strips"] >= 2 * plan["strips"] or tile["depth"] >= 2 * max(plan["depth"], 128)
        return (work + (plan["parts"] > 1) * _WORTH_A_STAGE / 4) * (4 if repeats else 1)

    def _plan(self, tile: Tile) -> dict[str, int]:
        op, width, units = self.op, tile["x"] * LANES, min(tile["z"], self.op.units)
        rows, depth = (op.gates * units, op.units) if self.is_forward else (units, op.gates * op.units)
        strips, rows = ceil_div(op.batch, width), round_up(rows, tile["y"])
        block_strips = min(tile["strips"], strips)
        return {
            "width": width,
            "height": tile["y"],
            "block_depth": tile["depth"],
            "depth": depth,
            "part_units": units,
            "parts": ceil_div(op.units, units),
            "part_rows": rows,
            "strips": strips,
            "block_strips": block_strips,
            "blocks": ceil_div(strips, block_strips),
            "scratch_bytes": round_up(4 * rows * (block_strips * width + 1) + 12 * tile["y"], 4096),
        }

    def _areas(self, tile: Tile) -> dict[str, int]:
        plan, sides = self._plan(tile), len(self.op.reversals)
        return {
            "packed": 4 * sides * plan["parts"] * plan["part_rows"] * plan["depth"],
            "panels": 8 * sides * plan["strips"] * plan["width"] * plan["depth"],
            "carries": 4 * sides * plan["strips"] * plan["width"] * self.op.units,
            "scratch": self.threads * plan["scratch_bytes"],
        }

    def workspace_bytes(self, tile: Tile) -> int:
        return max(areas(self._areas(tile))["end"], self._product.workspace_bytes(self._product_tile(tile)))

    def compile(self, tile: Tile) -> None:
        register_tile(tile["x"], tile["y"])()

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, plan, starts = self.op, self._plan(tile), areas(self._areas(tile))
        count, sides = op.input.steps if plan["parts"] == 1 else 1, len(op.reversals)
        settings = record(
            recurrence.SETTINGS,
            **plan,
            **{name: buffers.get(name) for name in _TENSORS},
            **{name: buffers["workspace"][start:] for name, start in starts.items()},
            first=0,
            count=count,
            forward=self.is_forward,
            kind=op.gates,
            steps=op.input.steps,
            batch=op.batch,
            units=op.units,
            sides=sides,
            reversed=op.reversals[0],
            register_tile=register_tile(tile["x"], tile["y"])(),
        )
        each = np.repeat(settings, op.input.steps // count)
        each["first"] = np.arange(len(each))
        code, tasks = recurrence.run_steps(), sides * plan["blocks"] * plan["parts"]
        steps = [self.stage(recurrence.pack_weights(), settings, sides * plan["parts"])]
        steps += [self.stage(code, each[index : index + 1], tasks) for index in range(len(each))]
        product = _stages(self._part, self._product, self._product_tile(tile), buffers)
        return launcher([*product, *steps] if self.is_forward else [*steps, *product])


def recurrent_kernel(case: Case, device: DeviceInfo) -> Kernel:
    return (RecurrentWeights if case.pass_ == "coefficient" else Recurrence)(case, device)


KERNELS = dict.fromkeys(("lstm", "gru", "rnn"), recurrent_kernel)
