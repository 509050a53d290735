"""The kernels that the GPU backends share, in float32."""

from gpubench.backends.cuda.catalogue import catalogue
from gpubench.backends.numba.compiler import compile_program

KERNELS = catalogue(__package__, compile_program, follows="cupy")
