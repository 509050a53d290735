"""Kernels written in numba.cuda. Each kernel file has a `build` that closes over one program's constants."""

from collections.abc import Callable
from typing import Any

from gpubench.backends.backend import Backend, Binding
from gpubench.backends.kernel import Buffers


def _adapt(bind: Binding, buffers: Buffers) -> Callable[[Any], object]:
    """Converts the arrays and the stream once, rather than at each launch."""
    import cupy

    from gpubench.backends.numba.language import cuda

    launch = bind({name: cuda.as_cuda_array(array, sync=False) for name, array in buffers.items()})
    stream = cuda.external_stream(cupy.cuda.get_current_stream().ptr)
    return lambda _: launch(stream)


BACKEND = Backend(("cuda",), is_default=True, adapt=_adapt)
