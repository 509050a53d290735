"""Kernels written in numba.cuda. Each kernel file has a `build` that closes over one program's constants."""

from gpubench.backends.cuda.catalogue import catalogue
from gpubench.backends.numba.compiler import compile_program

KERNELS = catalogue(__name__, compile_program, follows="cupy")
