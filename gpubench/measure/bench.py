"""A kernel with its buffers and data: runs a tile, and says whether what came out is right."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from gpubench.backends import Buffers, Kernel, Tile
from gpubench.devices import Device
from gpubench.measure.buffers import GUARD_BYTES, Buffer, TensorBuffer
from gpubench.measure.check import Verdict, bounds_for
from gpubench.measure.examiner import Examiner
from gpubench.measure.reference import INTEGER, SEEDED, Reference
from gpubench.measure.timing import Timer
from gpubench.ops import DTYPES, Arrays, Op

__all__ = ["Bench", "Checked", "Reference", "Warmed", "device_bytes"]


def device_bytes(kernel: Kernel, tile: Tile) -> int:
    guards = 2 * GUARD_BYTES * (len(kernel.case.tensors) + 1)
    return kernel.case.memory_bytes + kernel.workspace_bytes(tile) + kernel.hidden_bytes() + guards


@dataclass(frozen=True)
class Warmed:
    """A tile that has been bound to the buffers and has run once."""

    timer: Timer
    workspace: Buffer
    arrays: Buffers  # a launch may hold only their addresses
    first_launch_s: float


@dataclass(frozen=True)
class Checked:
    verdict: Verdict  # on the seeded data, with the first failure on any
    bound: Warmed
    exact: str = "none"  # passed, failed, skipped (an inexact algorithm) or none (the op has no exact check)
    inexact: bool = False  # held to the wider bounds
    # Why the usual bounds refused it. That stands if the exact check shows that its algorithm is no inexact one.
    objection: Verdict | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def failing(self, failure: str) -> "Checked":
        return replace(self, verdict=replace(self.verdict, failure=failure))


class Bench:
    def __init__(self, device: Device, kernel: Kernel, reference: Reference, flush: bool = False) -> None:
        self.device, self.kernel, self.case, self.reference = device, kernel, kernel.case, reference
        self._flush = flush
        self._loaded: str | None = None
        self._buffers = {
            name: TensorBuffer(device, self.case, tensor, kernel.batch_last, is_input=name in kernel.inputs)
            for name, tensor in (kernel.inputs | kernel.outputs).items()
        }
        inputs, outputs = ({name: self._buffers[name] for name in side} for side in (kernel.inputs, kernel.outputs))
        self._examiner = Examiner(device, reference, inputs, outputs)

    def bind(self, tile: Tile, label: str = "warm-up") -> Warmed:
        """Loads the seeded data, and warms the tile up on it."""
        self._load(SEEDED)
        workspace = Buffer(self.device, (max(self.kernel.workspace_bytes(tile), 1),), np.dtype(np.uint8))
        self._poison(workspace)
        arrays = {name: buffer.array for name, buffer in self._buffers.items()}
        launch = self.kernel.bind(tile, arrays | {"workspace": workspace.array})
        began = time.perf_counter()
        with self.device.named_range(label):
            launch(self.device.stream)
            self.device.synchronize()
        first_launch_s = time.perf_counter() - began
        return Warmed(Timer(self.device, launch, self._flush), workspace, arrays, first_launch_s)

    def verify(self, tile: Tile, label: str = "check") -> Checked:
        """Every check, with no timing between them."""
        return self.check_other_inputs(self.check_first(tile, label))

    def check_first(self, tile: Tile, label: str = "check") -> Checked:
        """Binds a tile and checks it on the seeded data. A profiler finds one launch under `label`."""
        bound = self.bind(tile, label)
        # In 16 bits PyTorch rounds partial sums, and gives dw in 16 bits too.
        inexact = self.kernel.is_vendor and DTYPES[self.case.dtype].roundoff > 0
        checked = Checked(self.inspect(bound, inexact, for_later_runs=True), bound, inexact=inexact)
        if checked.verdict.failure and self.kernel.is_vendor and self.case.op.is_exact and self._loaded and not inexact:
            checked = Checked(self.inspect(bound, True, for_later_runs=True), bound, "none", True, checked.verdict)
        if self.case.pass_ == "forward" and type(self.case.op).metrics is not Op.metrics:
            checked = replace(checked, metrics=self.case.op.metrics(self.reference.inputs(SEEDED), self.outputs()))
        return checked

    def check_again(self, checked: Checked, rerun: bool) -> Checked:
        """Checks what the timed launches left. `rerun` launches once more, since another tile wrote last."""
        if rerun:
            self._rerun(checked.bound)
        failure = self.inspect(checked.bound, checked.inexact, inputs_too=False).failure
        return checked.failing(f"after repeated launches, {failure}") if failure else checked

    def check_other_inputs(self, checked: Checked) -> Checked:
        """Changes the inputs in place to integers, and checks the same launch on them."""
        if not self.case.op.is_exact:
            return checked
        bound = checked.bound
        self._load(INTEGER)
        if bound.timer.launch.refresh:
            bound.timer.launch.refresh()
        if bound.timer.method != "graph":  # which `inspect` replays
            self._rerun(bound)
        if not (failure := self.inspect(bound, for_later_runs=True).failure):
            return replace(checked, exact="passed", verdict=checked.objection or checked.verdict)
        if self.kernel.is_vendor and self._loaded:
            return replace(checked, exact="skipped")
        return replace(checked.failing(f"on integer data, {failure}"), exact="failed")

    def inspect(
        self, bound: Warmed, inexact: bool = False, inputs_too: bool = True, for_later_runs: bool = False
    ) -> Verdict:
        """Checks the outputs of the latest launch, or of a fresh replay if a graph is what gets timed."""
        dataset, launch = self._loaded, bound.timer.launch
        assert dataset is not None

        def examined() -> Verdict:
            if launch.collect:
                launch.collect()
            self.device.synchronize()
            bounds = bounds_for(self.case, inexact, self.kernel.extra_roundings())
            return self._examiner.examine(dataset, bounds, for_later_runs)

        if bound.timer.method == "graph":
            self._rerun(bound)
        verdict = examined()
        if verdict.failure and bound.timer.method == "graph" and not self._trespass(bound, True):
            self._poison(bound.workspace)
            launch(self.device.stream)
            if not examined().failure:
                advice = "it is right when launched directly: does all of its work go to the stream that it is given?"
                verdict = replace(verdict, failure=f"{verdict.failure}. That was a replay of its graph, and {advice}")
        if trespass := self._trespass(bound, inputs_too or verdict.failure is not None):
            self._loaded = None  # restored by the next bind
            return replace(verdict, failure=trespass)
        return verdict

    def outputs(self) -> Arrays:
        return {name: self._buffers[name].values() for name in self.kernel.outputs}

    def _rerun(self, bound: Warmed) -> None:
        self._poison(bound.workspace)
        bound.timer.replay()

    def _load(self, dataset: str) -> None:
        if dataset != self._loaded:
            self._examiner.forget()
            inputs = self.reference.inputs(dataset)
            for name in self.kernel.inputs:
                self._buffers[name].set(inputs[name])
            self._loaded = dataset

    def _poison(self, workspace: Buffer) -> None:
        for buffer in (workspace, *(self._buffers[name] for name in self.kernel.outputs)):
            buffer.poison()
        self.device.synchronize()

    def _trespass(self, bound: Warmed, inputs_too: bool) -> str | None:
        for name, buffer in (self._buffers | {"its workspace": bound.workspace}).items():
            if side := buffer.breach():
                return f"the kernel wrote outside {name}, just {side} it"
            if inputs_too and name in self.kernel.inputs and not buffer.is_unchanged():
                return f"the kernel changed its input {name}"
        return None
