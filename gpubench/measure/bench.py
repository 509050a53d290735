"""A kernel with its buffers: loads data into them, binds and launches a tile, and judges what the launch left."""

import time
from dataclasses import dataclass, replace

import numpy as np

from gpubench.backends import Buffers, Kernel, Tile
from gpubench.devices import Device
from gpubench.measure.buffers import GUARD_BYTES, Buffer, TensorBuffer
from gpubench.measure.check import Ruling
from gpubench.measure.examiner import Examiner
from gpubench.measure.reference import SEEDED, Dataset, Reference
from gpubench.measure.timing import Timer
from gpubench.ops import Arrays
from gpubench.ops.bounds import Bounds

__all__ = ["Bench", "BoundTile", "Reference", "device_bytes"]


def device_bytes(kernel: Kernel, tile: Tile) -> int:
    case, guards = kernel.case, 2 * GUARD_BYTES * (len(kernel.case.tensors) + 1)
    originals = sum(tensor.size * case.itemsize(tensor) for tensor in case.updated.values())
    return case.memory_bytes + originals + kernel.workspace_bytes(tile) + kernel.hidden_bytes() + guards


@dataclass(frozen=True)
class BoundTile:
    """A tile that has been bound to the buffers and has run once."""

    tile: Tile
    timer: Timer
    workspace: Buffer
    arrays: Buffers  # a launch may hold only their addresses
    first_launch_s: float


class Bench:
    def __init__(self, device: Device, kernel: Kernel, reference: Reference, flush: bool = False) -> None:
        self.device, self.kernel, self.case, self.reference = device, kernel, kernel.case, reference
        self.loaded: Dataset | None = None  # None too once a kernel has written where it must not
        self._flush = flush
        self._buffers = {
            name: TensorBuffer(
                device, self.case, tensor, kernel.buffer_layout, name in kernel.inputs, name in kernel.outputs
            )
            for name, tensor in (kernel.inputs | kernel.outputs).items()
        }
        inputs, outputs = ({name: self._buffers[name] for name in side} for side in (kernel.inputs, kernel.outputs))
        self._updated = [self._buffers[name] for name in inputs.keys() & outputs.keys()]
        self._examiner = Examiner(device, reference, inputs, outputs)

    def bind(self, tile: Tile, dataset: Dataset = SEEDED, blind: bool = False) -> BoundTile:
        """Loads the data, and warms the tile up on it.

        If `blind`, the kernel binds and warms up on zeros in place of every real input that it has not declared
        constant, and the data arrives afterwards. What it has worked out by then is of no use to it.
        """
        if blind:
            self._load_only(
                dataset, [n for n, t in self.kernel.inputs.items() if t.is_integer or n in self.kernel.constant]
            )
        else:
            self._load(dataset)
        workspace = Buffer(self.device, (max(self.kernel.workspace_bytes(tile), 1),), np.dtype(np.uint8))
        self._poison(workspace)
        arrays = {name: buffer.array for name, buffer in self._buffers.items()}
        launch = self.kernel.bind(tile, arrays | {"workspace": workspace.array})
        began = time.perf_counter()
        launch(self.device.stream)
        self.device.synchronize()
        first_launch_s = time.perf_counter() - began
        bound = BoundTile(
            tile, Timer(self.device, launch, self._flush, self._restore), workspace, arrays, first_launch_s
        )
        if blind:
            self.switch(bound, dataset)
        return bound

    def switch(self, bound: BoundTile, dataset: Dataset) -> None:
        """Changes the inputs in place under a bound launch, and poisons its outputs."""
        self._load(dataset)
        if bound.timer.launch.refresh:
            bound.timer.launch.refresh()
        self._poison(bound.workspace)

    def launch(self, bound: BoundTile, label: str = "check") -> None:
        """Runs once, as it does when timed, on poisoned outputs. A profiler finds the launch under `label`."""
        self._poison(bound.workspace)
        with self.device.named_range(label):
            bound.timer.replay()
            self.device.synchronize()

    def launch_directly(self, bound: BoundTile) -> None:
        """Runs once on poisoned outputs, without its CUDA graph."""
        self._poison(bound.workspace)
        bound.timer.launch(self.device.stream)

    def inspect(
        self, bound: BoundTile, bounds: Bounds, inputs_too: bool = True, for_later_runs: bool = False
    ) -> Ruling:
        """Judges the outputs of the latest launch."""
        assert self.loaded is not None
        if bound.timer.launch.collect:
            bound.timer.launch.collect()
        self.device.synchronize()
        verdict = self._examiner.examine(self.loaded, bounds, for_later_runs)
        if trespass := self._trespass(bound, inputs_too or verdict.failure is not None):
            self.loaded = None
            return replace(verdict, failure=trespass)
        return verdict

    def outputs(self) -> Arrays:
        return {name: self._buffers[name].values() for name in self.kernel.outputs}

    def _load(self, dataset: Dataset) -> None:
        if dataset != self.loaded:
            self._load_only(dataset, list(self.kernel.inputs))
            self.loaded = dataset

    def _load_only(self, dataset: Dataset, names: list[str]) -> None:
        """Loads the named inputs, and fills the others with zeros."""
        self._examiner.forget()
        self.loaded, inputs = None, self.reference.inputs(dataset) if names else {}
        for name in self.kernel.inputs:
            self._buffers[name].set(inputs[name] if name in names else None)

    def _restore(self) -> None:
        for buffer in self._updated:
            buffer.poison()

    def _poison(self, workspace: Buffer) -> None:
        for buffer in (workspace, *(self._buffers[name] for name in self.kernel.outputs)):
            buffer.poison()
        self.device.synchronize()

    def _trespass(self, bound: BoundTile, inputs_too: bool) -> str | None:
        for name, buffer in (self._buffers | {"its workspace": bound.workspace}).items():
            if side := buffer.breach():
                return f"the kernel wrote outside {name}, just {side} it"
            is_read_only = name in self.kernel.inputs and name not in self.kernel.outputs
            if inputs_too and is_read_only and not buffer.is_unchanged():
                return f"the kernel changed its input {name}"
        return None
