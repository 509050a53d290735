"""Activations, sums, products and rotations on the GPU: tiles and launch geometry."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.catalogue import Listed
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.backends.rows import Elements, element_tensors, elements
from gpubench.ops import Case


class ElementConstants(NamedTuple):
    """Mirrors Constants in elementwise.cu."""

    kind: int
    backward: bool
    size: int
    run: int
    gated: bool
    runs_a_step: int
    vector: int
    items: int
    dtype: str


def widest_vector(case: Case, length: int) -> int:
    """The most elements, up to 16 bytes of them, into which runs of this length divide."""
    return math.gcd(length, 16 // case.precision.operands.itemsize)


def element_call(
    case: Case, work: Elements, arguments: Sequence[str | int | None], items: int = 2, threads: int = 256
) -> Call:
    constants = ElementConstants(*work, widest_vector(case, work.run), items, case.dtype)
    return Call(
        Program("elementwise", constants, threads),
        (ceil_div(work.size, constants.vector * items * threads),),
        arguments,
    )


class ElementwiseKernel(CudaKernel):
    """A block has z threads, and each has x vectors."""

    is_generic = True

    def space(self) -> dict[str, list[int]]:
        return {"x": [2, 1, 4], "z": [256, 128, 512]}

    def calls(self, tile: Tile) -> list[Call]:
        return [element_call(self.case, elements(self.case), element_tensors(self.case), tile["x"], tile["z"])]


class RotaryKernel(ElementwiseKernel):
    buffer_layout = PYTORCH


KERNELS = dict.fromkeys(("activation", "add", "multiply"), Listed("elementwise", lambda case: ElementwiseKernel))
KERNELS["rotary"] = Listed("elementwise", lambda case: RotaryKernel)
