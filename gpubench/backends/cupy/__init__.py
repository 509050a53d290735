"""Kernels in CUDA C++, compiled by NVRTC and launched through CuPy. The .cu files are the kernels."""

from gpubench.backends.backend import Backend

_MMA = (
    "cupy's tensor-core kernels use mma.sync, which cannot reach this GPU's peak. "
    "Install the triton extra (gpubench doctor says if it cannot run), or add --backend torch."
)
BACKEND = Backend(("cuda",), is_default=True, has_ceilings=True, tensor_core_note=_MMA, misses_peak_on=range(90, 120))
