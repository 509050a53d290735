"""Kernels for the host's processor: numba, every core, explicit SIMD."""

from gpubench.backends.backend import Backend

BACKEND = Backend(("cpu",), is_default=True, has_ceilings=True)
