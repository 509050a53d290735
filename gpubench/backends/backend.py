"""What a backend says of itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpubench.backends.kernel import Buffers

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
    extra: str | None = None  # that installs it; by default the CUDA extra that suits the driver
    packages: tuple[str, ...] = ()  # whose versions its times depend on, besides the device's toolchain
    has_ceilings: bool = False  # its module `ceilings` has the probes for its kinds of device
    tensor_core_note: str | None = None  # what a reader of its tensor-core times should know
    # Calls a plugin's `bind` with the device's buffers, and later its launch with the stream, in this backend's types.
    adapt: Callable[[Binding, Buffers], Callable[[Any], object]] = lambda bind, buffers: bind(buffers)
