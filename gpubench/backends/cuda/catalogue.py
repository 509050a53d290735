"""Which kernel runs each case. Both GPU backends have the same ones, and differ in the compiler of their programs."""

from collections.abc import Callable
from functools import cache

from gpubench.backends import Kernel
from gpubench.backends.cuda.loss import CtcForward, SoftmaxKernel
from gpubench.backends.cuda.lrn import GpuLrn
from gpubench.backends.cuda.pool import GpuPool
from gpubench.backends.cuda.program import Compiler, CudaKernel
from gpubench.backends.cuda.recurrent import Recurrence, RecurrentWeights
from gpubench.backends.cuda.simt import SimtProduct
from gpubench.backends.cuda.sparse import MergeKernel, SparseRowsKernel
from gpubench.backends.registry import KernelMaker
from gpubench.backends.sparse import form
from gpubench.devices import DeviceInfo
from gpubench.ops import DTYPES, Case

_Choice = Callable[[Case], type[CudaKernel]]


def catalogue(
    package: str, compiler: Compiler, tensor_cores: type[CudaKernel] | None = None, follows: str | None = None
) -> dict[str, KernelMaker]:
    """A backend with a kernel for the tensor cores has pools and LRN for their dtypes too."""

    @cache
    def own(kind: type[CudaKernel]) -> type[CudaKernel]:
        dtypes = tuple(DTYPES) if tensor_cores and kind in (GpuPool, GpuLrn) else kind.dtypes
        return type(
            kind.__name__, (kind,), {"__module__": package, "compiler": compiler, "dtypes": dtypes, "follows": follows}
        )

    def product(case: Case) -> type[CudaKernel]:
        if form(case) != "product":
            return MergeKernel if form(case) == "merge" else SparseRowsKernel
        return tensor_cores if tensor_cores and case.dtype != "float32" else SimtProduct

    def maker(choose: _Choice) -> KernelMaker:
        def make(case: Case, device: DeviceInfo) -> Kernel:
            return own(choose(case))(case, device)

        return make

    choices: dict[tuple[str, ...], _Choice] = {
        ("conv", "dense", "matmul", "embedding"): product,
        ("max_pool", "avg_pool"): lambda case: GpuPool,
        ("lrn",): lambda case: GpuLrn,
        ("lstm", "gru", "rnn"): lambda case: RecurrentWeights if case.pass_ == "coefficient" else Recurrence,
        ("softmax_loss",): lambda case: SoftmaxKernel,
        ("ctc",): lambda case: CtcForward if case.pass_ == "forward" else SoftmaxKernel,
    }
    return {name: maker(choose) for names, choose in choices.items() for name in names}
