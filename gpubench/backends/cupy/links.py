"""Copies between a GPU and the host, and between GPUs, for `gpubench health`."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpubench.backends import Launch
from gpubench.backends.cupy.inspector import Inspector
from gpubench.backends.kernel import Declined
from gpubench.backends.probe import ProbeKernel, Rig
from gpubench.devices import Device
from gpubench.ops.probes import HostCopy, PeerCopy

_SURVEY_COPIES = 3


def _driver(name: str, *arguments: Any) -> Any:
    """Calls the CUDA driver, and gives what it returns beside its status."""
    from cuda.bindings import driver

    status, *values = getattr(driver, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed: {status.name}")
    return values[0] if values else None


class HostProbe(ProbeKernel):
    """The data makes a round trip for its check: one way is the timed launch, and the other follows it."""

    needs_the_machine = True

    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        op, inspector = self.case.op, Inspector(device)
        assert isinstance(op, HostCopy)
        memory, host = device.allocate(op.size_bytes), _driver("cuMemAllocHost", op.size_bytes)

        def down(stream: Any) -> None:
            _driver("cuMemcpyDtoHAsync", host, memory.data.ptr, op.size_bytes, stream.ptr)

        def up(stream: Any) -> None:
            _driver("cuMemcpyHtoDAsync", memory.data.ptr, host, op.size_bytes, stream.ptr)

        def fault() -> str | None:
            if op.direction == "from_device":
                device.fill(memory, 0)
                up(device.stream)
            inspector.check(memory)
            found = inspector.pattern_fault("that crossed the link")
            if op.direction == "to_device":
                device.fill(memory, 0)
            else:
                ctypes.memset(host, 0, op.size_bytes)
            return found

        try:
            inspector.write(memory)
            down(device.stream)
            yield Rig(Launch(up if op.direction == "to_device" else down, capturable=False), fault)
        finally:
            device.synchronize()
            _driver("cuMemFreeHost", host)


class _Peer:
    """Memory on another GPU. Its context ends with `stack`, or that GPU's own measurements would find it shared."""

    def __init__(self, index: int, device: Device, memory: Any, stack: ExitStack) -> None:
        self._device, self._memory, self._own = device, memory, _driver("cuCtxGetCurrent")
        self._context = _driver("cuDevicePrimaryCtxRetain", index)
        stack.callback(_driver, "cuDevicePrimaryCtxRelease", index)
        self._address = self._there("cuMemAlloc", memory.size)
        stack.callback(self._there, "cuMemFree", self._address)
        self.is_direct = bool(_driver("cuDeviceCanAccessPeer", device.info.index, index))
        if self.is_direct:
            _driver("cuCtxEnablePeerAccess", self._context, 0)
            stack.callback(_driver, "cuCtxDisablePeerAccess", self._context)
        stack.callback(device.synchronize)

    def _there(self, name: str, *arguments: Any) -> Any:
        _driver("cuCtxSetCurrent", self._context)
        try:
            return _driver(name, *arguments)
        finally:
            _driver("cuCtxSetCurrent", self._own)

    def send(self, stream: Any) -> None:
        ends = self._address, self._context, self._memory.data.ptr, self._own
        _driver("cuMemcpyPeerAsync", *ends, self._memory.size, stream.ptr)

    def fetch(self) -> None:
        self._device.fill(self._memory, 0)
        ends = self._memory.data.ptr, self._own, self._address, self._context
        _driver("cuMemcpyPeerAsync", *ends, self._memory.size, self._device.stream.ptr)

    def clear(self) -> None:
        """Zeroes the peer's memory, so that a later copy that delivers nothing cannot pass."""
        self._there("cuMemsetD8", self._address, 0, self._memory.size)
        self._there("cuCtxSynchronize")

    def gb_s(self) -> float:
        times_ms = []
        for _ in range(_SURVEY_COPIES):
            self._device.start()
            self.send(self._device.stream)
            self._device.stop()
            times_ms.append(self._device.elapsed_ms())
        return float(self._memory.size / np.median(times_ms) / 1e6)


class PeerProbe(ProbeKernel):
    needs_the_machine = True

    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        assert isinstance(self.case.op, PeerCopy)
        others = [index for index in range(_driver("cuDeviceGetCount")) if index != device.info.index]
        if not others:
            raise Declined("there is no other GPU")
        memory, inspector, rates, figures = device.allocate(self.case.op.size_bytes), Inspector(device), {}, {}
        inspector.write(memory)

        def returned(peer: _Peer) -> str | None:
            peer.fetch()
            inspector.check(memory)
            fault = inspector.pattern_fault("that went to another GPU and back")
            peer.clear()
            return fault

        for index in others:
            with ExitStack() as stack:
                try:
                    peer = _Peer(index, device, memory, stack)
                except RuntimeError as error:
                    raise Declined(f"cuda:{index} cannot be used beside this GPU ({error})") from None
                rates[index] = figures[f"cuda:{index}" + ("" if peer.is_direct else " through the host")] = peer.gb_s()
                returned(peer)
        with ExitStack() as stack:
            slowest = _Peer(min(rates, key=rates.__getitem__), device, memory, stack)
            yield Rig(Launch(slowest.send, capturable=False), lambda: returned(slowest), figures)


KERNELS = {"host_copy": HostProbe, "peer_copy": PeerProbe}
