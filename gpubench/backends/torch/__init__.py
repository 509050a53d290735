"""The vendor baseline through PyTorch: cuDNN and cuBLAS on a GPU, oneDNN on a CPU."""

from gpubench.backends.backend import Backend
from gpubench.backends.registry import kernels_on_demand

BACKEND = Backend(("cuda", "cpu"), is_baseline=True, extra="torch", packages=("torch",))
__getattr__ = kernels_on_demand(__name__)
