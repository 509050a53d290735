"""Kernels in Triton, whose one source reaches wgmma on Hopper and tcgen05 on Blackwell. They need no PyTorch."""

import re
from collections.abc import Callable
from typing import Any

from gpubench.backends.backend import Backend, Binding
from gpubench.backends.kernel import Buffers
from gpubench.devices import DeviceInfo
from gpubench.ops import PRECISIONS


def _adapt(bind: Binding, buffers: Buffers) -> Callable[[Any], object]:
    from gpubench.backends.triton.launching import adapt

    return adapt(bind, buffers)


def _needs_newer_driver(device: DeviceInfo) -> str | None:
    """Triton brings its own assemblers, and a CUDA 12 driver cannot load what CUDA 13's has made."""
    if not re.search(r"CUDA 12\.", device.driver or ""):
        return None
    import triton
    from triton.backends.nvidia.compiler import get_ptxas

    if (release := get_ptxas(device.sm).version).startswith("12."):
        return None
    return (
        f"Triton {triton.__version__} compiles for {device.architecture} with CUDA {release}, which needs driver 580 "
        "or later. Update the driver, or: pip install 'triton==3.6.*'"
    )


BACKEND = Backend(
    ("cuda",),
    joins_from_sm=90,
    fills_in_from_sm=80,
    extra="triton",
    packages=("triton",),
    dtypes=tuple(name for name in PRECISIONS if name != "float32"),
    has_ceilings=True,
    adapt=_adapt,
    obstacle=_needs_newer_driver,
)
