"""The kernels that the GPU backends share, with tensor cores for the products that are not float32."""

from gpubench.backends.cuda.catalogue import catalogue
from gpubench.backends.cuda.program import CudaKernel
from gpubench.backends.cuda.rowwise import RowwiseKernel
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.cuda.thin import ThinKernel
from gpubench.backends.cupy.compiler import compile_program
from gpubench.backends.cupy.tensor import TensorProduct
from gpubench.backends.thin import as_thin
from gpubench.ops import Case

# From so many rows on, a fragment of 16 is two thirds full, and ordinary arithmetic no longer keeps up with memory.
_FILLS_A_FRAGMENT = 11


class ResidualRows(RowwiseKernel):
    """rowwise.cu takes a residual and its sum as two more arguments, which numba's program does not."""

    extras = ("residual",)


def _own(kind: type[CudaKernel], case: Case) -> type[CudaKernel]:
    return ResidualRows if kind is RowwiseKernel else _on_tensor_cores(kind, case)


def _on_tensor_cores(kind: type[CudaKernel], case: Case) -> type[CudaKernel]:
    thin = as_thin(case) if kind is ThinKernel else None
    suits = kind is SimtProduct or (thin is not None and thin.few >= _FILLS_A_FRAGMENT)
    return TensorProduct if suits and case.dtype in TensorProduct.dtypes else kind


KERNELS = catalogue(__package__, compile_program, in_any_dtype=True, replace=_own)
