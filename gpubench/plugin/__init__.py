"""Registers users' own kernels and ops. docs/plugins.md walks through it."""

from gpubench.backends import Kernel, Launch
from gpubench.backends.layouts import Layout
from gpubench.ops import Arrays, Case, Image, Op, Sequences, Tensor, Vector
from gpubench.ops.hard import HardData
from gpubench.plugin.kernels import kernel, register, torch_kernel
from gpubench.plugin.loading import load_plugins
from gpubench.plugin.ops import op
from gpubench.plugin.simple import Indices, NumpyOp, TorchOp

__all__ = [
    "Arrays", "Case", "HardData", "Image", "Indices", "Kernel", "Launch", "Layout", "NumpyOp", "Op", "Sequences",
    "Tensor", "TorchOp", "Vector", "kernel", "load_plugins", "op", "register", "torch_kernel",
]  # fmt: skip
