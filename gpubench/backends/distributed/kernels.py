"""Where a collective can run. Only its ranks load PyTorch, so a machine without it skips the case."""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from gpubench.backends.kernel import Buffers, Kernel, Launch, Origin, Tile
from gpubench.devices import Device
from gpubench.devices.driver import query_driver
from gpubench.errors import install_hint
from gpubench.ops import PLAIN_DTYPES
from gpubench.ops.collectives import AllGather, AllReduce, AllToAll, Collective, ReduceScatter

if TYPE_CHECKING:
    from gpubench.backends.distributed._exchange import Exchange

_PROCESS_BYTES = 400_000_000  # of a Python that has loaded PyTorch for a CPU


class CollectiveKernel(Kernel):
    origin = Origin.OWN
    dtypes: ClassVar[tuple[str, ...]] = PLAIN_DTYPES

    @property
    def op(self) -> Collective:
        assert isinstance(self.case.op, Collective)
        return self.case.op

    @property
    def rank_bytes(self) -> int:
        """A rank's tensors, and as much as a message again for the library's copies and the check."""
        return self.case.memory_bytes + self.op.message_bytes(self.case.dtype)

    def hidden_bytes(self) -> int:
        """On a CPU every rank's memory is this device's."""
        on_a_cpu = self.op.devices * (self.rank_bytes + _PROCESS_BYTES)
        return (on_a_cpu if self.device.kind == "cpu" else self.rank_bytes) - self.case.memory_bytes

    def places(self) -> list[str]:
        """The devices that ranks can have: this one, and then those that follow it."""
        if self.device.kind == "cpu":
            return ["cpu"] * self.device.units
        count = len(query_driver().capabilities)
        return [f"cuda:{(self.device.index + rank) % count}" for rank in range(count)]

    def unsupported(self) -> str | None:
        if self.op.ranks == "gpus":
            return "it runs only between GPUs"
        if (ranks := self.op.devices) > (count := len(self.places())):
            unit, present = ("core", "in use") if self.device.kind == "cpu" else ("GPU", "visible")
            return f"{ranks} ranks need a {unit} each, but only {count} {'is' if count == 1 else 'are'} {present}"
        if not find_spec("torch"):
            return f"collectives need PyTorch, from the torch extra: {install_hint('torch')}"
        if self.device.kind == "cuda" and version("torch").endswith("+cpu"):
            return f"PyTorch {version('torch')} has no NCCL; install a build for CUDA"
        return super().unsupported() if sys.platform == "linux" else "collectives run only on Linux"

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        raise TypeError("a collective takes no buffers")

    def join(self, device: Device, rank: int, meeting: str) -> None:
        """In a rank: waits for the others at the file `meeting`. Raises Declined if PyTorch cannot use the device."""
        from gpubench.backends.distributed._exchange import join

        join(device, rank, self.op.devices, meeting)

    def exchange(self, device: Device, rank: int) -> "Exchange":
        """In a rank that has joined: its tensors, launch and check."""
        from gpubench.backends.distributed._exchange import Exchange

        return Exchange(self.op, self.case.precision.output, device, rank)

    def release(self) -> None:
        from gpubench.backends.distributed._exchange import release

        release()


KERNELS: dict[str, Any] = {kind.name: CollectiveKernel for kind in (AllReduce, AllGather, ReduceScatter, AllToAll)}
