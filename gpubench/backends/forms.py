"""Which kind of kernel a convolution, dense layer, matmul or embedding needs."""

from gpubench.backends import sparse
from gpubench.backends.grouped import has_small_groups
from gpubench.backends.thin import as_thin
from gpubench.ops import Case, Conv


def form(case: Case) -> str:
    """grouped, thin or product, or one of the forms of `sparse.sparse_form`."""
    if (kind := sparse.sparse_form(case)) != "product":
        return kind
    if isinstance(case.op, Conv) and has_small_groups(case.op):
        return "grouped"
    return "thin" if as_thin(case) else "product"
