"""cuBLAS's square product, by which a GPU's peak is judged."""

from collections.abc import Callable
from typing import Any

import numpy as np

# CUDA's number for each dtype's storage, and cuBLAS's for its arithmetic. Sums are float32 throughout.
_TYPES = {"float32": (0, 68), "tf32": (0, 77), "float16": (2, 68), "bfloat16": (14, 68)}
SUPPORTED = tuple(_TYPES)


def least_sm(dtype: str) -> int:
    return 80 if dtype in ("tf32", "bfloat16") else 0


def product(dtype: str, side: int, x: Any, w: Any, y: Any) -> Callable[[Any], None]:
    """A launch of y = x w^T on CuPy's current stream, for matrices stored row by row."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    (storage, arithmetic), factors = _TYPES[dtype], np.array([1, 0], np.float32)
    handle, transposes = cupy.cuda.device.get_cublas_handle(), (cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N)

    def launch(stream: Any) -> None:
        one, zero = factors.ctypes.data, factors[1:].ctypes.data
        a, b, c = ((matrix.data.ptr, storage, side) for matrix in (w, x, y))
        cublas.gemmEx(
            handle, *transposes, side, side, side, one, *a, *b, zero, *c, arithmetic, cublas.CUBLAS_GEMM_DEFAULT
        )

    return launch
