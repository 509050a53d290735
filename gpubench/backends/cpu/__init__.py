"""Kernels for the host's processor: numba, every core, explicit SIMD."""

from gpubench.backends.backend import Backend
from gpubench.backends.registry import kernels_on_demand

BACKEND = Backend(("cpu",), is_default=True, has_ceilings=True)
__getattr__ = kernels_on_demand(__name__)
