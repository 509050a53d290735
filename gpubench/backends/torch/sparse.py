"""Sparse products and embeddings through PyTorch."""

import warnings
from typing import Any

import torch
import torch.nn.functional as functional

from gpubench.backends import Tile
from gpubench.backends.torch.product import TorchWeighted
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Dense, Embedding, Matmul
from gpubench.ops.sparse import Csr


def _matrix(csr: Csr, inputs: Tensors) -> Any:
    """PyTorch wants a row's indices sorted and distinct, so they are made so outside the timing."""
    starts, indices, values = (inputs[name] for name in csr.names)
    rows = torch.repeat_interleave(starts.diff().long())
    with warnings.catch_warnings(action="ignore"):  # that its sparse tensors are in beta
        places = torch.stack([rows, indices.long()])
        return (
            torch.sparse_coo_tensor(places, values, (csr.rows, csr.columns), check_invariants=True)
            .coalesce()
            .to_sparse_csr()
        )


class TorchSparseDense(TorchWeighted):
    """Its gradient of w is dense: PyTorch has no product that writes only the rows present."""

    dtypes = ("float32",)

    def space(self) -> dict[str, list[int]]:
        return {}

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        csr = self.op.sparse() if isinstance(self.op, Dense) else None
        assert csr is not None
        x = _matrix(csr, inputs)
        if self.case.pass_ == "forward":
            w = inputs["w"].t().contiguous()
            return lambda: (self.rectified(torch.addmm(inputs["b"], x, w) if self.op.bias else torch.mm(x, w)),)

        def coefficient() -> tuple[Any, ...]:
            dy = self.masked(inputs)
            return torch.mm(x.t().to_sparse_csr(), dy).t(), dy.sum(0) if self.op.bias else None

        return coefficient


class TorchSparseMatmul(TorchKernel):
    dtypes = ("float32",)

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        op = self.case.op
        assert isinstance(op, Matmul)
        a, b = (_matrix(op.sparse[name], inputs) if name in op.sparse else inputs[name] for name in "xw")

        def flipped(matrix: Any) -> Any:
            return matrix.t().to_sparse_csr() if matrix.is_sparse_csr else matrix.t()

        return lambda: (torch.mm(flipped(a) if op.transpose_a else a, flipped(b) if op.transpose_b else b).to_dense(),)


class TorchEmbedding(TorchKernel):
    dtypes = ("float32",)

    def space(self) -> dict[str, list[int]]:
        return {"sparse": [1, 0]} if self.case.pass_ == "coefficient" else {}

    def step(self, tile: Tile, inputs: Tensors) -> PassFunction:
        op, tokens = self.case.op, inputs["x"].long()
        assert isinstance(op, Embedding)
        # Padding is a token of its own, whose row is zeros.
        tokens[torch.arange(len(tokens), device=tokens.device)[:, None] >= inputs["lengths"]] = op.vocabulary
        if self.case.pass_ == "forward":
            table = functional.pad(inputs["w"], (0, 0, 0, 1))
            return lambda: (functional.embedding(tokens, table),)

        def coefficient() -> tuple[Any, ...]:
            dw = torch.ops.aten.embedding_backward(
                inputs["dy"], tokens, op.vocabulary + 1, op.vocabulary, False, bool(tile["sparse"])
            )
            return (dw.coalesce() if tile["sparse"] else dw,)

        return coefficient

    def export(self, name: str, result: Any) -> Any:
        return result.to_dense()[:-1] if name == "dw" else result
