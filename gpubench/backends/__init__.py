"""The kernels. A backend is a package that describes itself in `backend.Backend`; its kernels load when first used."""

from gpubench.backends.kernel import Buffers, Kernel, Launch, Tile
from gpubench.backends.registry import backends, default_backends, kernel_for, load_backend

# The kinds of device that each backend runs on.
BACKENDS = {name: backend.devices for name, backend in backends().items()}

__all__ = ["BACKENDS", "Buffers", "Kernel", "Launch", "Tile", "default_backends", "kernel_for", "load_backend"]
