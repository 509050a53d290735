"""A chain's step as one launch: each layer reads what its neighbour writes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpubench.backends import Kernel, Tile
from gpubench.backends.kernel import Rounding
from gpubench.backends.layouts import BATCH_LAST
from gpubench.devices import Device
from gpubench.measure.buffers import Buffer, TensorBuffer
from gpubench.measure.check import check
from gpubench.measure.data import chained_data, seeded
from gpubench.measure.evaluation import host_bytes
from gpubench.measure.standard import standard_for
from gpubench.measure.step import as_one_launch
from gpubench.measure.timing import Timer

# A layer's place in the network, and one of its passes.
Link = tuple[int, Kernel, Tile]


def _slot(place: int, kernel: Kernel, name: str) -> tuple[int, str]:
    """A layer's output is the next one's input, and so is its gradient."""
    ports = kernel.case.op.ports
    between_layers = {
        ports.input: (place, "activation"),
        ports.output: (place + 1, "activation"),
        ports.input_gradient: (place, "gradient"),
        ports.output_gradient: (place + 1, "gradient"),
    }
    return between_layers.get(name, (place, f"own {name}"))


def can_link(kernel: Kernel) -> bool:
    """Whether it can read a neighbour's buffer, and be checked on what it found there."""
    is_plain = not (kernel.constant or kernel.recomputes_forward or kernel.case.updated or kernel.case.scales)
    is_plain &= not kernel.case.op.weight_format  # a neighbour's output would not survive quantising
    return is_plain and kernel.buffer_layout == BATCH_LAST and kernel.rounding is Rounding.ONCE


def network_bytes(links: Sequence[Link], device: Device) -> int:
    sizes = {
        _slot(place, kernel, name): tensor.size * kernel.case.storage(tensor).itemsize
        for place, kernel, _ in links
        for name, tensor in kernel.case.tensors.items()
    }
    checking = max(host_bytes(kernel.case) for _, kernel, _ in links) if device.info.kind == "cpu" else 0
    return sum(sizes.values()) + max(kernel.workspace_bytes(tile) for _, kernel, tile in links) + checking


class Network:
    """Its kernels share the batch-last layout, in which flattening an image moves nothing."""

    def __init__(self, device: Device, links: Sequence[Link], flush: bool) -> None:
        self._device, self._links = device, links
        self._buffers: dict[tuple[int, str], TensorBuffer] = {}
        most = max(1, *(kernel.workspace_bytes(tile) for _, kernel, tile in links))
        self._workspace = Buffer(device, (most,), np.dtype(np.uint8))
        self._written: list[Buffer] = [self._workspace]
        self._launches = [kernel.bind(tile, self._arrays(place, kernel)) for place, kernel, tile in links]

        def run(stream: Any) -> None:
            for launch in self._launches:
                launch(stream)

        run(device.stream)
        device.synchronize()
        self.timer = Timer(device, as_one_launch(self._launches, run), flush)

    def _arrays(self, place: int, kernel: Kernel) -> dict[str, Any]:
        case, arrays = kernel.case, {"workspace": self._workspace.array}
        for name, tensor in case.tensors.items():
            if _slot(place, kernel, name) not in self._buffers:
                buffer = self._buffers[_slot(place, kernel, name)] = TensorBuffer(
                    self._device, case, tensor, BATCH_LAST, name in case.inputs, name not in case.inputs
                )
                if name in case.inputs:
                    buffer.set(seeded(case, [name])[name])
                else:
                    self._written.append(buffer)
            arrays[name] = self._buffers[_slot(place, kernel, name)].array.reshape(BATCH_LAST.shape(tensor))
        return arrays

    def poison(self) -> None:
        for buffer in self._written:
            buffer.poison()

    def failures(self) -> Iterator[tuple[Kernel, str | None]]:
        """Checks what the latest replay left, each link on the inputs that it got."""
        for (place, kernel, _), launch in zip(self._links, self._launches, strict=True):
            if launch.collect:
                launch.collect()
            self._device.synchronize()
            yield kernel, self._failure(place, kernel)

    def _failure(self, place: int, kernel: Kernel) -> str | None:
        case, tensors = kernel.case, kernel.case.op.tensors()
        names = [*case.tensors, *(case.op.reads("gradient") if any(t.internal for t in case.inputs.values()) else [])]
        buffers = {
            name: self._buffers[_slot(place, kernel, name)]
            for name in names
            if _slot(place, kernel, name) in self._buffers
        }
        if breached := [name for name in case.outputs if buffers[name].breach()]:
            return f"the kernel wrote outside {breached[0]}"
        values = {name: buffer.values().reshape(tensors[name].shape) for name, buffer in buffers.items()}
        outputs = {name: values.pop(name) for name in case.outputs}
        return check(case, outputs, chained_data(case, values), standard_for(kernel).bounds_in_a_chain).failure
