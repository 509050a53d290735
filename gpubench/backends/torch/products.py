"""Which kernel runs each form of product."""

from gpubench.backends import Kernel
from gpubench.backends.sparse import form
from gpubench.backends.torch.product import TorchConv, TorchDense, TorchMatmul
from gpubench.backends.torch.sparse import TorchEmbedding, TorchSparseDense, TorchSparseMatmul
from gpubench.devices import DeviceInfo
from gpubench.ops import Case


def _dense(case: Case, device: DeviceInfo) -> Kernel:
    return (TorchDense if form(case) == "product" else TorchSparseDense)(case, device)


def _matmul(case: Case, device: DeviceInfo) -> Kernel:
    return (TorchMatmul if form(case) == "product" else TorchSparseMatmul)(case, device)


KERNELS = {"conv": TorchConv, "dense": _dense, "matmul": _matmul, "embedding": TorchEmbedding}
