"""A product with so few rows or columns that its time is that of reading the other operand once, as in decoding."""

from dataclasses import dataclass
from typing import NamedTuple

from gpubench.backends.lowering import lower
from gpubench.ops import Case, Conv

MOST_THIN = 16
_LEAST_WIDE = 32
_LEAST_DEPTH = 32


class Strides(NamedTuple):
    """In elements. For the output, `index` runs along the wide side and `depth` along the thin one."""

    problem: int
    index: int  # type: ignore[assignment]  # hides tuple.index
    depth: int


@dataclass(frozen=True)
class Thin:
    """out[problem, i, j] = sum over depth of thin[problem, i, depth] * wide[problem, j, depth]."""

    problems: int
    few: int
    many: int
    depth: int
    thin: str
    wide: str
    out: str
    thin_strides: Strides
    wide_strides: Strides
    out_strides: Strides
    mask: str | None  # laid out like the thin operand
    bias: str | None  # added along the wide side
    relu: bool

    @property
    def along_depth(self) -> bool:
        """Whether the wide operand is contiguous along the depth. If not, it is along its own side."""
        return self.wide_strides.depth == 1


def as_thin(case: Case) -> Thin | None:
    """The case as a Thin, or None unless it is a dense layer or matmul with at most MOST_THIN rows or columns."""
    if isinstance(case.op, Conv):
        return None
    product = lower(case.op, case.pass_)
    thin, wide = product.right, product.left
    left, right, out = (
        Strides(one.view.problem.inner, one.view.index.inner, one.view.depth.inner) for one in (wide, thin, product.out)
    )
    problems, many, few, depth = (
        axis.size for axis in (product.problems, product.rows, product.columns, product.depth)
    )
    strides = right, left, Strides(out.problem, out.depth, out.index)
    if many < few and not (product.mask or product.bias):
        few, many, thin, wide, strides = many, few, wide, thin, (left, right, out)
    if product.sums or few > MOST_THIN or many < _LEAST_WIDE or depth < _LEAST_DEPTH or 1 not in strides[1][1:]:
        return None
    names = thin.tensor, wide.tensor, product.out.tensor
    return Thin(problems, few, many, depth, *names, *strides, product.mask, product.bias, product.relu)
