"""Kernels in CUDA C++, compiled by NVRTC and launched through CuPy. The .cu files are the kernels."""

from gpubench.backends.backend import Backend
from gpubench.backends.registry import kernels_on_demand

_MMA = (
    "The tensor-core kernels use mma.sync, which cannot reach the peak of Hopper or Blackwell; "
    "on those GPUs the torch backend's time is the fairer one."
)
BACKEND = Backend(("cuda",), is_default=True, has_ceilings=True, tensor_core_note=_MMA)
__getattr__ = kernels_on_demand(__name__)
