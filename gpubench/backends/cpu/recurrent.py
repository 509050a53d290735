"""LSTM, GRU and RNN layers on the CPU: the tiles, and the order of a pass's products and steps."""

from abc import abstractmethod

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu import few_sequences, panels, recurrence
from gpubench.backends.cpu.few_sequences import STRIP_COLUMNS, TRANSPOSE, TRANSPOSED_ROWS, transpose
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
_LEAST_FILL = 0.9  # of the vectors across a batch; under it, they run along the units instead
_WHOLE, _BY_STEP = ("lengths", "w_hh", "b_hh"), ("y", "previous", "gates", "cells", "dy", "dgates", "dhidden")


def _product_stages(part: Part, kernel: ProductKernel, tile: Tile, buffers: Buffers) -> list[Stage]:
    own = {name: buffers[part.names[name]] for name in part.case.tensors}
    return kernel.stages(tile, own | {"workspace": buffers["workspace"]})


class RecurrentWeights(ProductKernel):
    """The coefficient pass: two products on the same tile."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        self._parts = [(part, ProductKernel(part.case, device)) for part in whole_products(case)]
        super().__init__(case, device, max((part.case for part, _ in self._parts), key=lambda one: one.flops))

    def workspace_bytes(self, tile: Tile) -> int:
        return max(kernel.workspace_bytes(tile) for _, kernel in self._parts)

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        return launcher(
            [stage for part, kernel in self._parts for stage in _product_stages(part, kernel, tile, buffers)]
        )


class _Steps(CpuKernel):
    """A forward or gradient pass: one whole product, whose z is pz, and the steps."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Recurrent)
        self.op, self.is_forward = case.op, case.pass_ == "forward"
        (self._part,) = whole_products(case)
        self._product = ProductKernel(self._part.case, device)

    @abstractmethod
    def _areas(self, tile: Tile) -> dict[str, int]:
        """Bytes of each of the steps' areas of the workspace."""

    @abstractmethod
    def _stages(self, tile: Tile, buffers: Buffers, spaces: Buffers) -> list[Stage]: ...

    def _product_tile(self, tile: Tile) -> Tile:
        chosen = self._product.default_tile({"z": tile["pz"]})
        return chosen | {"z": round_up(tile["pz"], chosen["x"] * LANES)}

    def impossible(self, tile: Tile) -> str | None:
        return self._product.impossible(self._product_tile(tile))

    def workspace_bytes(self, tile: Tile) -> int:
        return max(areas(self._areas(tile))["end"], self._product.workspace_bytes(self._product_tile(tile)))

    def _layer(self, parts: int) -> dict[str, int]:
        """The settings that describe the layer, at its first step."""
        op = self.op
        shape = {"kind": op.gates, "steps": op.input.steps, "batch": op.batch, "units": op.units}
        order = {"forward": self.is_forward, "sides": len(op.reversals), "reversed": op.reversals[0]}
        return shape | order | {"first": 0, "count": op.input.steps if parts == 1 else 1}

    def _in_turn(self, code: int, settings: np.ndarray, tasks: int) -> list[Stage]:
        """A stage for each step, or one for them all where no task waits for another."""
        each = np.repeat(settings, self.op.input.steps // settings["count"][0])
        each["first"] = np.arange(len(each))
        return [self.stage(code, each[index : index + 1], tasks) for index in range(len(each))]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        spaces = {name: buffers["workspace"][start:] for name, start in areas(self._areas(tile)).items()}
        steps = self._stages(tile, buffers, spaces)
        product = _product_stages(self._part, self._product, self._product_tile(tile), buffers)
        return launcher([*product, *steps] if self.is_forward else [*steps, *product])


class Recurrence(_Steps):
    """x vectors of sequences by y rows in registers; a task has z units of `strips` strips, `depth` steps at a time.

    With every unit, a task takes all of the steps without waiting for another.
    """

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

    def default_tile(self, given: Tile) -> Tile:
        space = self.space() | {"depth": [256], "pz": [256]} | {name: [value] for name, value in given.items()}
        return self.cheapest(space)

    def impossible(self, tile: Tile) -> str | None:
        if tile["x"] * tile["y"] + min(tile["x"], tile["y"]) + 1 > REGISTERS:
            return f"x times y is more than the {REGISTERS} vector registers hold"
        return super().impossible(tile)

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

    def compile(self, tile: Tile) -> None:
        register_tile(tile["x"], tile["y"])()

    def _stages(self, tile: Tile, buffers: Buffers, spaces: Buffers) -> list[Stage]:
        op, plan = self.op, self._plan(tile)
        settings = record(
            recurrence.SETTINGS,
            **plan,
            **self._layer(plan["parts"]),
            **{name: buffers.get(name) for name in (*_WHOLE, *_BY_STEP)},
            **spaces,
            gap=op.units * op.input.steps * op.batch,
            register_tile=register_tile(tile["x"], tile["y"])(),
        )
        parts = len(op.reversals) * plan["parts"]
        packing = self.stage(recurrence.pack_weights(), settings, parts)
        return [packing, *self._in_turn(recurrence.run_steps(), settings, parts * plan["blocks"])]


class FewSequences(_Steps):
    """A task has z units. With every unit, it takes all of the steps without waiting for another."""

    def space(self) -> dict[str, list[int]]:
        sizes = {
            round_up(ceil_div(self.op.units, parts), STRIP_COLUMNS)
            for parts in (1, self.threads, 2 * self.threads, 2, 4)
        }
        return {"z": sorted(sizes), "pz": [256, 192, 384]}

    def default_tile(self, given: Tile) -> Tile:
        op = self.op
        is_worth_a_stage = op.gates * op.units**2 * max(op.batch, 4) >= _WORTH_A_STAGE // 4
        parts = self.threads if is_worth_a_stage and len(op.reversals) < self.threads else 1
        return {"z": round_up(ceil_div(op.units, parts), STRIP_COLUMNS), "pz": 256} | given

    def impossible(self, tile: Tile) -> str | None:
        return f"z must be a multiple of {STRIP_COLUMNS}" if tile["z"] % STRIP_COLUMNS else super().impossible(tile)

    def _plan(self, tile: Tile) -> dict[str, int]:
        op, pitch = self.op, round_up(self.op.units, LANES)
        columns, depth = (op.gates * tile["z"], op.units) if self.is_forward else (tile["z"], op.gates * pitch)
        parts = {"part_units": tile["z"], "parts": ceil_div(op.units, tile["z"])}
        scratch_bytes = round_up(4 * op.batch * columns, 4096)
        return parts | {"pitch": pitch, "columns": columns, "depth": depth, "scratch_bytes": scratch_bytes}

    def _areas(self, tile: Tile) -> dict[str, int]:
        op, plan, sides = self.op, self._plan(tile), len(self.op.reversals)
        return {
            "packed": 4 * sides * plan["parts"] * plan["columns"] * plan["depth"],
            "panels": 8 * sides * op.batch * op.gates * plan["pitch"],
            "carries": 4 * sides * op.batch * plan["pitch"],
            "scratch": self.threads * plan["scratch_bytes"],
        } | {name: 4 * tensor.size for name, tensor in self.case.tensors.items() if name in _BY_STEP}

    def _transposing(self, source: np.ndarray, target: np.ndarray, rows: int, columns: int) -> Stage:
        offsets = np.arange(rows, dtype=np.int64) * columns
        settings = record(TRANSPOSE, source=source, target=target, rows=rows, columns=columns, offsets=offsets)
        return self.stage(transpose(), settings, ceil_div(rows, TRANSPOSED_ROWS), offsets)

    def _stages(self, tile: Tile, buffers: Buffers, spaces: Buffers) -> list[Stage]:
        op, plan, frames = self.op, self._plan(tile), self.op.input.steps * self.op.batch
        tensors = dict.fromkeys(_BY_STEP) | {name: buffers.get(name) for name in _WHOLE} | dict(spaces)
        given = plan | self._layer(plan["parts"]) | tensors
        settings = record(few_sequences.SETTINGS, **given, gap=op.units, multiply=panels.multiply())
        features = {name: buffers[name].size // frames for name in _BY_STEP if name in spaces}
        # The forward pass's gates come from the whole product, and go back with the steps' terms applied.
        read = [name for name in features if name in self.case.inputs or name == "gates"]
        written, parts = features.keys() & self.case.outputs.keys(), len(op.reversals) * plan["parts"]
        return [
            *(self._transposing(buffers[name], spaces[name], features[name], frames) for name in read),
            self.stage(few_sequences.pack_weights(), settings, parts * plan["columns"] // STRIP_COLUMNS),
            *self._in_turn(few_sequences.run_steps(), settings, parts),
            *(self._transposing(spaces[name], buffers[name], frames, features[name]) for name in sorted(written)),
        ]


def recurrent_kernel(case: Case, device: DeviceInfo) -> Kernel:
    if case.pass_ == "coefficient":
        return RecurrentWeights(case, device)
    fills_its_lanes = case.op.batch >= _LEAST_FILL * round_up(case.op.batch, LANES)
    return (Recurrence if fills_its_lanes else FewSequences)(case, device)


KERNELS = dict.fromkeys(("lstm", "gru", "rnn"), recurrent_kernel)
