"""Which kernel runs each form of product."""

from gpubench.backends import Kernel
from gpubench.backends.cpu.grouped import GroupedKernel
from gpubench.backends.cpu.merge import MergeKernel
from gpubench.backends.cpu.product import ProductKernel
from gpubench.backends.cpu.sparse import SparseRowsKernel
from gpubench.backends.cpu.thin import ThinKernel
from gpubench.backends.forms import form
from gpubench.devices import DeviceInfo
from gpubench.ops import Case


def _product(case: Case, device: DeviceInfo) -> Kernel:
    kinds: dict[str, type[Kernel]] = {
        "product": ProductKernel,
        "grouped": GroupedKernel,
        "thin": ThinKernel,
        "merge": MergeKernel,
    }
    return kinds.get(form(case), SparseRowsKernel)(case, device)


KERNELS = dict.fromkeys(("conv", "dense", "matmul", "embedding"), _product)
