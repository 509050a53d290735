"""Which kernel runs each form of product."""

from gpubench.backends import Kernel
from gpubench.backends.sparse import sparse_form
from gpubench.backends.torch.product import TorchConv, TorchDense, TorchMatmul
from gpubench.backends.torch.quantised import TorchQuantised
from gpubench.backends.torch.scaled import TorchScaled
from gpubench.backends.torch.sparse import TorchEmbedding, TorchSparseDense, TorchSparseMatmul
from gpubench.devices import DeviceInfo
from gpubench.ops import Case


def _dense(case: Case, device: DeviceInfo) -> Kernel:
    if case.op.weight_format:
        return TorchQuantised(case, device)
    if case.scales:
        return TorchScaled(case, device)
    return (TorchDense if sparse_form(case) == "product" else TorchSparseDense)(case, device)


def _matmul(case: Case, device: DeviceInfo) -> Kernel:
    if case.scales:
        return TorchScaled(case, device)
    return (TorchMatmul if sparse_form(case) == "product" else TorchSparseMatmul)(case, device)


KERNELS = {"conv": TorchConv, "dense": _dense, "matmul": _matmul, "embedding": TorchEmbedding}
