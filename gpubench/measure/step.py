"""Any suite's step as one launch: its cases in order, each as often as the step has it, on buffers of their own.

A step needs the right launches in the right order, not a flow of data. What arrives from the layer before stays in one
buffer, as warm as it would be in a model. All else that a repeated case reads takes turns among enough copies to be
out of the cache, so that a hundred layers need the memory of a few.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpubench.backends import Kernel, Launch, Tile
from gpubench.devices import Device
from gpubench.devices.cpu import last_level_cache_bytes
from gpubench.measure.buffers import Buffer, TensorBuffer
from gpubench.measure.examiner import Examiner
from gpubench.measure.reference import SEEDED, Dataset, Reference
from gpubench.measure.timing import Timer
from gpubench.ops.bounds import Bounds

# The copies together are this many times the cache, since a real cache does not always evict its oldest line.
_BEYOND_CACHE = 4


@dataclass(frozen=True, eq=False)
class Part:
    """A case on one kernel, with what its output is held to."""

    kernel: Kernel
    tile: Tile
    bounds: Bounds
    reference: Callable[[], Reference]  # made when it is needed, so that only one case's arrays are in memory
    dataset: Dataset = SEEDED

    @property
    def stored(self) -> list[str]:
        """The inputs of which each of a model's layers has its own: weights, a cache of keys, saved activations."""
        ports = self.kernel.case.op.ports
        arriving = ports.input if self.kernel.case.pass_ == "forward" else ports.output_gradient
        return [name for name in self.kernel.inputs if name != arriving or name in self.kernel.outputs]

    @property
    def updated(self) -> list[str]:
        return [name for name in self.kernel.inputs if name in self.kernel.outputs]

    def size_bytes(self, name: str) -> int:
        tensor = (self.kernel.inputs | self.kernel.outputs)[name]
        return tensor.size * self.kernel.case.itemsize(tensor, name in self.kernel.outputs)

    def copies(self, uses: int, device: Device) -> int:
        """How many sets of its stored inputs take turns. One that is updated in place is checked on a set apart."""
        stored_bytes = sum(map(self.size_bytes, self.stored))
        cache_bytes = device.info.l2_bytes or last_level_cache_bytes()
        enough = math.ceil(_BEYOND_CACHE * cache_bytes / stored_bytes) if stored_bytes else 1
        return min(uses, enough + 1 if self.updated else enough)

    def owner(self, name: str) -> Hashable:
        """Equal for a tensor that several passes of one layer only read, which the step then holds once."""
        case = self.kernel.case
        return (self, name) if name in self.kernel.outputs else (case.op, case.dtype, name, self.kernel.buffer_layout)


def step_bytes(order: Sequence[Part], device: Device) -> int:
    """The device memory that the step takes."""
    held = Counter[Hashable]()
    for part, uses in Counter(order).items():
        kernel, copies = part.kernel, part.copies(uses, device)
        for name in kernel.inputs | kernel.outputs:
            count = copies if name in part.stored else 1
            if name in part.updated:  # what it held at first
                count += 1
            if name in kernel.outputs and kernel.hidden_bytes():  # a library's own output
                count += 1
            held[part.owner(name)] = max(held[part.owner(name)], count * part.size_bytes(name))
    return held.total() + max(one.kernel.workspace_bytes(one.tile) + one.kernel.hidden_bytes() for one in set(order))


def as_one_launch(launches: Sequence[Launch], run: Callable[[Any], object]) -> Launch:
    """`run`, which queues these launches, recorded in the way that the most demanding of them needs."""
    record = next((launch.record for launch in launches if launch.record), None)
    return Launch(run, capturable=all(launch.capturable for launch in launches), record=record)


class Step:
    """`order` has a part once for each of its launches. The last of a part's launches is the one that is checked."""

    def __init__(self, device: Device, order: Sequence[Part], flush: bool) -> None:
        self._device, self._uses = device, Counter(order)
        most = max(1, *(part.kernel.workspace_bytes(part.tile) for part in self._uses))
        self._workspace = Buffer(device, (most,), np.dtype(np.uint8))
        self._loaded: dict[Hashable, TensorBuffer] = {}
        self._spares: dict[Buffer, list[Buffer]] = defaultdict(list)
        self._buffers = {part: self._load(part) for part in self._uses}
        self._launches = {part: self._bind(part) for part in self._uses}
        queue = list(self._queue(order))

        def run(stream: Any) -> None:
            for launch, is_checked in queue:
                launch(stream)
                if launch.discard and not is_checked:
                    launch.discard()

        self.timer = Timer(device, as_one_launch([launch for launch, _ in queue], run), flush, self._restore)

    def _load(self, part: Part) -> dict[str, TensorBuffer]:
        kernel, values, buffers = part.kernel, part.reference().inputs(part.dataset), {}
        for name, tensor in (kernel.inputs | kernel.outputs).items():
            is_read, is_written = name in kernel.inputs, name in kernel.outputs
            buffer = TensorBuffer(self._device, kernel.case, tensor, kernel.buffer_layout, is_read, is_written)
            if is_read:
                buffer.set(values[name])
            buffers[name] = self._loaded.setdefault((part.owner(name), buffer.loaded_digest), buffer)
        return buffers

    def _copy_of(self, buffer: TensorBuffer, number: int) -> Buffer:
        """The buffer itself is number 0."""
        spares = self._spares[buffer]
        while len(spares) < number:
            spares.append(Buffer(self._device, buffer.array.shape, buffer.array.dtype, is_input=True))
            self._device.copy(spares[-1].array, buffer.array)
        return spares[number - 1] if number else buffer

    def _bind(self, part: Part) -> list[Launch]:
        """A launch for each copy of its stored inputs. Each has run once, so that nothing loads while it is timed."""
        launches, buffers, stored = [], self._buffers[part], part.stored
        for number in range(part.copies(self._uses[part], self._device)):
            arrays = {name: self._copy_of(one, number if name in stored else 0).array for name, one in buffers.items()}
            launches.append(part.kernel.bind(part.tile, arrays | {"workspace": self._workspace.array}))
        for launch in launches:
            launch(self._device.stream)
            if launch.discard:
                launch.discard()
        self._device.synchronize()
        return launches

    def _queue(self, order: Sequence[Part]) -> Iterator[tuple[Launch, bool]]:
        """Each launch in turn, and whether it is its part's last."""
        left = Counter(order)
        for part in order:
            left[part] -= 1
            first, *others = launches = self._launches[part]
            turns = others if part.updated else launches
            yield (turns[left[part] % len(turns)], False) if left[part] else (first, True)

    def _restore(self) -> None:
        """Puts back what the step updates in place."""
        for part, buffers in self._buffers.items():
            for buffer in (buffers[name] for name in part.updated):
                buffer.poison()
                for spare in self._spares[buffer]:
                    self._device.copy(spare.array, buffer.array)

    def poison(self) -> None:
        self._workspace.poison()
        for part, buffers in self._buffers.items():
            for name in part.kernel.outputs:
                buffers[name].poison()
        self._device.synchronize()

    def failures(self) -> Iterator[tuple[Kernel, str | None]]:
        """Checks what the latest replay left, part by part."""
        for part, (launch, *_) in self._launches.items():
            if launch.collect:
                launch.collect()
            self._device.synchronize()
            yield part.kernel, self._failure(part)

    def _failure(self, part: Part) -> str | None:
        kernel, buffers = part.kernel, self._buffers[part]
        for name, buffer in (buffers | {"the workspace": self._workspace}).items():
            if any(one.breach() for one in (buffer, *self._spares[buffer])):
                return f"a kernel wrote outside {name}"
        if changed := [
            name for name in kernel.inputs if name not in kernel.outputs and not buffers[name].is_unchanged()
        ]:
            return f"a kernel changed its input {changed[0]}"
        inputs, outputs = ({name: buffers[name] for name in side} for side in (kernel.inputs, kernel.outputs))
        examiner = Examiner(self._device, part.reference(), inputs, outputs)
        return examiner.examine(part.dataset, part.bounds, for_later_runs=True).failure
