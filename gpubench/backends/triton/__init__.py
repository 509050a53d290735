"""Kernels in Triton, whose one source reaches wgmma on Hopper and tcgen05 on Blackwell. They need no PyTorch."""

from collections.abc import Callable
from typing import Any

from gpubench.backends.backend import Backend, Binding
from gpubench.backends.kernel import Buffers
from gpubench.ops import PRECISIONS


def _adapt(bind: Binding, buffers: Buffers) -> Callable[[Any], object]:
    from gpubench.backends.triton.launching import adapt

    return adapt(bind, buffers)


BACKEND = Backend(
    ("cuda",),
    joins_from_sm=90,
    extra="triton",
    packages=("triton",),
    dtypes=tuple(name for name in PRECISIONS if name != "float32"),
    has_ceilings=True,
    adapt=_adapt,
)
