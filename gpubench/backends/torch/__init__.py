"""The vendor baseline through PyTorch: cuDNN and cuBLAS on a GPU, oneDNN on a CPU."""

from gpubench.backends.backend import Backend

BACKEND = Backend(("cuda", "cpu"), is_baseline=True, fills_in_quantised=True, extra="torch", packages=("torch",))
