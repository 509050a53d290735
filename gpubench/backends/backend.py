"""What a backend says of itself."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from gpubench.backends.kernel import Buffers
from gpubench.devices import DeviceInfo
from gpubench.ops import PRECISIONS, Case

# A plugin's `bind(buffers)`, which gives its `launch(stream)`.
Binding = Callable[[Buffers], Callable[[Any], object]]


@dataclass(frozen=True)
class Backend:
    """A package in `backends/` is a backend if its `__init__` has one of these as BACKEND, and imports nothing heavy.

    Its kernels are the KERNELS of its modules, each a map from an op's name to `Kernel(case, device)`.
    """

    devices: tuple[str, ...]  # the kinds that it runs on
    is_default: bool = False  # it runs without being asked for
    is_baseline: bool = False  # the library that the others' times are set against
    # For one that is not a default: the GPUs, from this sm on, whose runs it joins wherever it is installed.
    joins_from_sm: int | None = None
    # On the earlier GPUs from this sm on, it is a reserve: it runs only the cases that no default backend has.
    fills_in_from_sm: int | None = None
    fills_in_quantised: bool = False  # on a CPU it is a reserve too, but only for quantised weights
    # It has only the ops that span devices. It joins any run that has one, and says itself what it lacks for them.
    spans_devices: bool = False
    extra: str | None = None  # that installs it; by default the CUDA extra that suits the driver
    packages: tuple[str, ...] = ()  # whose versions its times depend on, besides the device's toolchain
    dtypes: tuple[str, ...] = tuple(PRECISIONS)  # beyond which it has no kernel
    has_ceilings: bool = False  # its module `ceilings` has probes for its kinds of device
    tensor_core_note: str | None = None  # what a reader of its tensor-core times should know on those GPUs
    misses_peak_on: range = range(0)  # the sm of the GPUs whose fastest tensor-core instructions it does not use
    # Calls a plugin's `bind` with the device's buffers, and later its launch with the stream, in this backend's types.
    adapt: Callable[[Binding, Buffers], Callable[[Any], object]] = lambda bind, buffers: bind(buffers)
    # Why, though it is installed, nothing of it can run on a device, and the fix.
    obstacle: Callable[[DeviceInfo], str | None] = lambda device: None

    @property
    def is_installed(self) -> bool:
        return all(map(find_spec, self.packages))

    def could_fill_in(self, device: DeviceInfo, case: Case | None = None) -> bool:
        """Whether it is a reserve on the device: for this case, or without one for any."""
        if device.kind == "cpu":
            return self.fills_in_quantised and (case is None or case.op.weight_format is not None)
        return self.fills_in_from_sm is not None and device.kind == "cuda" and device.sm >= self.fills_in_from_sm

    def joins(self, device: DeviceInfo) -> bool:
        """Whether it runs on a device unasked, though it is no default, and so only where it has a kernel."""
        is_recent = self.joins_from_sm is not None and device.kind == "cuda" and device.sm >= self.joins_from_sm
        return is_recent and self.is_installed and not self.obstacle(device)
