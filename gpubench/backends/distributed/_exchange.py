"""In a rank: joins the process group, and launches and checks one collective."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpubench.backends.kernel import Declined
from gpubench.devices import Device
from gpubench.ops import DType
from gpubench.ops.collectives import AllReduce, Collective

# The ranks are all on this machine, so these replace whatever a cluster's profile has set.
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    # For GPUs that reach each other neither directly nor through shared memory, NCCL would take any network card.
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",  # its status service, which listens on a fixed port
}
_OTHER_ADDRESSES = "NCCL_COMM_ID", "NCCL_SOCKET_FAMILY"
_NO_TIMEOUT = timedelta(days=365)  # whoever started the ranks keeps their time
# PyTorch 2.13 renamed two of them.
_CALLS = {
    "all_gather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_to_all": ("all_to_all_single",),
}


def _place(device: Device) -> Any:
    return torch.device(device.info.label)


def join(device: Device, rank: int, ranks: int, meeting: str) -> None:
    on_gpu = device.info.kind == "cuda"
    if not (dist.is_available() and (not on_gpu or (dist.is_nccl_available() and torch.cuda.is_available()))):
        library = "NCCL for this GPU and driver" if on_gpu else "gloo"
        raise Declined(f"PyTorch {torch.__version__} has no {library}; install a build that has")
    os.environ.update(_LOOPBACK_ONLY)
    for name in _OTHER_ADDRESSES:
        os.environ.pop(name, None)
    torch.set_num_threads(1)  # or one rank's idle threads would spin on another's core
    if on_gpu:
        torch.cuda.set_device(_place(device))
        # A collective that is not asynchronous is queued on the current stream, where the device's clock is.
        torch.cuda.set_stream(torch.cuda.ExternalStream(device.stream.ptr, _place(device)))
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(meeting, ranks),
        rank=rank,
        world_size=ranks,
        timeout=_NO_TIMEOUT,
        device_id=_place(device) if on_gpu else None,  # which connects NCCL now, and not in the first collective
    )


def release() -> None:
    """Gives the driver back the memory of tensors that are gone."""
    torch.cuda.empty_cache()


class Exchange:
    """Each launch gets inputs of its own, so that what an earlier one delivered cannot pass for its output."""

    def __init__(self, op: Collective, dtype: DType, device: Device, rank: int) -> None:
        like = {"dtype": getattr(torch, dtype.storage.name), "device": _place(device)}
        patterns, self._period, self._turn = op.patterns(dtype), op.period, 0

        def twice(pattern: Any) -> Any:
            return torch.from_numpy(pattern).repeat(2).to(**like)

        self._own, self._token = twice(patterns[rank]), torch.zeros(1, **like)
        self._parts = [(part, twice(patterns[list(part.ranks)].sum(0))) for part in op.parts(rank)]
        self._x = torch.empty(op.tensors()["x"].size, **like)
        self._is_in_place = isinstance(op, AllReduce)  # the only form that PyTorch has of it
        self._y = self._x if self._is_in_place else torch.empty(op.tensors()["y"].size, **like)
        if self._is_in_place:
            self._call, self._arguments = dist.all_reduce, [self._x]
        else:
            self._call = next(getattr(dist, name) for name in _CALLS[op.name] if hasattr(dist, name))
            self._arguments = [self._y, self._x]

    def _stretches(self, tensor: Any, pattern: Any, start: int) -> Iterator[tuple[int, Any, Any]]:
        """A tensor's whole periods and then its rest: where each begins, its view, and what belongs there."""
        phase, whole = (start + self._turn) % self._period, len(tensor) - len(tensor) % self._period
        window, rows = pattern[phase : phase + self._period], tensor[:whole].view(-1, self._period)
        yield 0, rows, window.expand_as(rows)
        yield whole, tensor[whole:], window[: len(tensor) - whole]

    def prepare(self) -> None:
        self._turn += 1
        self._y.fill_(torch.nan)
        for _, view, values in self._stretches(self._x, self._own, 0):
            view.copy_(values)

    def align(self) -> None:
        """Nothing later starts until every rank has come this far. On a GPU it is the stream that waits."""
        dist.all_reduce(self._token)

    def launch(self) -> None:
        self._call(*self._arguments)

    def fault(self) -> str | None:
        """What is wrong with the last launch, if anything."""
        for number, (part, pattern) in enumerate(self._parts):
            begin = number * part.length
            if found := self._mismatch(self._y[begin : begin + part.length], pattern, part.start):
                return f"element {begin + found[0]:,} of its output is {found[1]:.9g} and not {found[2]:.9g}"
        if not self._is_in_place and (found := self._mismatch(self._x, self._own, 0)):
            return f"element {found[0]:,} of its input was overwritten"
        return None

    def _mismatch(self, tensor: Any, pattern: Any, start: int) -> tuple[int, float, float] | None:
        """The first wrong element: its place, its value and the right one."""
        for begin, got, right in self._stretches(tensor, pattern, start):
            if not torch.equal(got, right):
                first = int((got != right).flatten().to(torch.uint8).argmax())
                return begin + first, float(tensor[begin + first]), float(right.flatten()[first])
        return None
