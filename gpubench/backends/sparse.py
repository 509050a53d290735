"""What every backend makes of a product with a sparse operand."""

from dataclasses import dataclass

from gpubench.ops import Case, Dense, Embedding, Matmul


@dataclass(frozen=True)
class SparseRows:
    """out[row] = sum over the row's nonzeros of value * w[index], and its transpose for the gradient of w.

    Without `starts` it is an embedding: a row is one index of value 1, or none past its sequence's length.
    """

    rows: int
    columns: int
    features: int  # the rows of w
    nonzeros: int
    starts: str | None
    indices: str
    values: str | None
    batch: int = 1
    transposed: bool = True  # y and dy are [column][row]
    bias: bool = False
    relu: bool = False


def sparse_rows(case: Case) -> SparseRows:
    op = case.op
    if isinstance(op, Embedding):
        rows = op.input.steps * op.batch
        return SparseRows(rows, op.units, op.vocabulary, rows, None, "x", None, op.batch)
    if isinstance(op, Matmul):
        return SparseRows(op.m, op.n, op.k, op.sparse["x"].count, *op.sparse["x"].names, transposed=False)
    assert isinstance(op, Dense)
    x = op.sparse()
    assert x is not None
    return SparseRows(x.rows, op.units, x.columns, x.count, *x.names, bias=op.bias, relu=op.relu)


def sparse_form(case: Case) -> str:
    """Which kernel a case needs: product, gather (rows of w), scatter (into rows of dw) or merge (sparse rows of w)."""
    op = case.op
    if isinstance(op, Matmul):
        return "merge" if op.density_b else "gather" if op.density_a else "product"
    if isinstance(op, Embedding) or (isinstance(op, Dense) and op.sparse(case.pass_)):
        return "gather" if case.pass_ == "forward" else "scatter"
    return "product"


def lacking(case: Case) -> str | None:
    op = case.op
    if isinstance(op, Matmul) and (op.transpose_a or op.transpose_b):
        return f"this backend has no kernel for {op.combination}"
    return None
