"""The kernels that the GPU backends share, with tensor cores for the products that are not float32."""

from gpubench.backends.cuda.catalogue import catalogue
from gpubench.backends.cuda.program import CudaKernel
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.cupy.compiler import compile_program
from gpubench.backends.cupy.tensor import TensorProduct
from gpubench.ops import Case


def _on_tensor_cores(kind: type[CudaKernel], case: Case) -> type[CudaKernel]:
    return TensorProduct if kind is SimtProduct and case.dtype in TensorProduct.dtypes else kind


KERNELS = catalogue(__package__, compile_program, in_any_dtype=True, replace=_on_tensor_cores)
