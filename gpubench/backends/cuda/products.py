"""Which kernel runs each form of product."""

from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.grouped import GroupedKernel, fits_a_block
from gpubench.backends.cuda.program import CudaKernel
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.cuda.sparse import EmbeddingKernel, MergeKernel, SparseRowsKernel
from gpubench.backends.cuda.thin import ThinKernel
from gpubench.backends.forms import form
from gpubench.ops import Case


def _kind(case: Case) -> type[CudaKernel]:
    kinds: dict[str, type[CudaKernel]] = {
        "product": SimtProduct,
        "grouped": GroupedKernel,
        "thin": ThinKernel,
        "merge": MergeKernel,
    }
    kind = kinds.get(form(case), SparseRowsKernel)
    return SimtProduct if kind is GroupedKernel and not fits_a_block(case) else kind


KERNELS = dict.fromkeys(("conv", "dense", "matmul"), Listed("simt", _kind))
KERNELS["embedding"] = Listed("gather", lambda case: EmbeddingKernel)
