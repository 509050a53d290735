"""Which kernel runs each form of product."""

from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import CudaKernel
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.cuda.sparse import EmbeddingKernel, MergeKernel, SparseRowsKernel
from gpubench.backends.sparse import form
from gpubench.ops import Case


def _kind(case: Case) -> type[CudaKernel]:
    kinds: dict[str, type[CudaKernel]] = {"product": SimtProduct, "merge": MergeKernel}
    return kinds.get(form(case), SparseRowsKernel)


KERNELS = dict.fromkeys(("conv", "dense", "matmul"), Listed("simt", _kind))
KERNELS["embedding"] = Listed("gather", lambda case: EmbeddingKernel)
