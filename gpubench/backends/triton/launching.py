"""Lets a plugin launch its own `kernel[grid](...)` on the runner's buffers and stream, with no PyTorch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher, CudaUtils

from gpubench.backends.backend import Binding
from gpubench.backends.kernel import Buffers, Declined
from gpubench.backends.triton import BACKEND

_TYPES = {"bfloat16": tl.bfloat16, "float8_e4m3fn": tl.float8e4nv, "float8_e5m2": tl.float8e5}


class Array:
    """A buffer with as much of a torch tensor's interface as a Triton launch uses. `array` is CuPy's."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.ndim = array, array.shape, array.ndim
        self.dtype = _TYPES.get(array.dtype.name, array.dtype)

    def data_ptr(self) -> int:
        return int(self.array.data.ptr)

    def numel(self) -> int:
        return int(self.array.size)

    def stride(self, axis: int | None = None) -> Any:
        """In elements."""
        strides = tuple(step // self.array.itemsize for step in self.array.strides)
        return strides if axis is None else strides[axis]


@cache
def _use_cupy() -> None:
    import cupy

    class CupyDriver(CudaDriver):
        def __init__(self) -> None:
            self.utils, self.launcher_cls = CudaUtils(), CudaLauncher

        def get_current_device(self) -> int:
            return int(cupy.cuda.runtime.getDevice())

        def get_current_stream(self, device: int) -> int:
            return int(cupy.cuda.get_current_stream(device).ptr)

        def get_device_capability(self, device: int) -> tuple[int, int]:
            return divmod(int(cupy.cuda.Device(device).compute_capability), 10)

    triton.runtime.driver.set_active(CupyDriver())


def adapt(bind: Binding, buffers: Buffers) -> Callable[[Any], object]:
    import cupy

    from gpubench.devices.cuda import describe

    if reason := BACKEND.obstacle(describe(cupy.cuda.runtime.getDevice())):
        raise Declined(reason)
    _use_cupy()
    launch = bind({name: Array(array) for name, array in buffers.items()})
    # Scratch memory for descriptors is allocated by the first launch, and kept, since a graph cannot allocate.
    scratch = cache(lambda size: Array(cupy.empty(size, np.uint8)))

    def run(stream: Any) -> None:
        triton.set_allocator(lambda size, alignment, stream: scratch(size))
        launch(stream)

    return run
