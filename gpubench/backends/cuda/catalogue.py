"""Gives a GPU backend the kernels that this package's modules list, where it has their programs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

from gpubench.backends import Kernel
from gpubench.backends.cuda.program import Compiler, CudaKernel
from gpubench.backends.registry import KernelMaker, kernels_in
from gpubench.devices import DeviceInfo
from gpubench.ops import PLAIN_DTYPES, Case

Choice = Callable[[Case], type[CudaKernel]]


@dataclass(frozen=True)
class Listed:
    """An entry of a module's KERNELS."""

    program: str  # a backend with no source file of this name lacks the op
    choose: Choice


def catalogue(
    package: str,
    compiler: Compiler,
    in_any_dtype: bool = False,
    replace: Callable[[type[CudaKernel], Case], type[CudaKernel]] = lambda kind, case: kind,
    follows: str | None = None,
) -> dict[str, KernelMaker]:
    """A backend's KERNELS: each listed kernel whose program it has, bound to its compiler.

    `in_any_dtype` says that the backend's generic programs take every dtype. `replace` swaps in its own kernels.
    """

    @cache
    def own(kind: type[CudaKernel]) -> type[CudaKernel]:
        dtypes = PLAIN_DTYPES if in_any_dtype and kind.is_generic else kind.dtypes
        members = {"__module__": package, "compiler": compiler, "dtypes": dtypes, "follows": follows}
        return type(kind.__name__, (kind,), members)

    def maker(listed: Listed) -> KernelMaker:
        def make(case: Case, device: DeviceInfo) -> Kernel:
            return own(replace(listed.choose(case), case))(case, device)

        return make

    programs = {file.stem for file in Path(import_module(package).__path__[0]).iterdir()}
    return {op: maker(listed) for op, listed in kernels_in(__package__).items() if listed.program in programs}
