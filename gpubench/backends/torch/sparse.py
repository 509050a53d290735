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


def _matrix(csr: Csr, tensors: Tensors) -> Any:
    """PyTorch wants a row's indices sorted and distinct, so they are made so outside the timing."""
    starts, indices, values = (tensors[name] for name in csr.names)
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

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        csr = self.op.sparse() if isinstance(self.op, Dense) else None
        assert csr is not None
        x = _matrix(csr, tensors)
        if self.case.pass_ == "forward":
            w = tensors["w"].t().contiguous()
            return lambda: (self.rectified(torch.addmm(tensors["b"], x, w) if self.op.bias else torch.mm(x, w)),)

        def coefficient() -> tuple[Any, ...]:
            dy = self.masked(tensors)
            return torch.mm(x.t().to_sparse_csr(), dy).t(), dy.sum(0) if self.op.bias else None

        return coefficient


class TorchSparseMatmul(TorchKernel):
    dtypes = ("float32",)

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op = self.case.op
        assert isinstance(op, Matmul)
        a, b = (_matrix(op.sparse[name], tensors) if name in op.sparse else tensors[name] for name in "xw")

        def flipped(matrix: Any) -> Any:
            return matrix.t().to_sparse_csr() if matrix.is_sparse_csr else matrix.t()

        return lambda: (torch.mm(flipped(a) if op.transpose_a else a, flipped(b) if op.transpose_b else b).to_dense(),)


class TorchEmbedding(TorchKernel):
    """A `sparse` gradient writes only the rows present. PyTorch's sparse tensors would too, but wait for the host."""

    def space(self) -> dict[str, list[int]]:
        return {"sparse": [1, 0]} if self.case.pass_ == "coefficient" else {}

    def hidden_bytes(self) -> int:
        return super().hidden_bytes() if self.case.pass_ == "coefficient" else 2 * self.case.bytes

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op, tokens = self.case.op, tensors["x"].long()
        assert isinstance(op, Embedding)
        padding = (torch.arange(len(tokens), device=tokens.device)[:, None] >= tensors["lengths"])[..., None]
        is_ragged = bool(padding.any())

        def forward() -> tuple[Any, ...]:
            y = functional.embedding(tokens, tensors["w"])
            return (y.masked_fill_(padding, 0) if is_ragged else y,)

        def coefficient() -> tuple[Any, ...]:
            dy, rows = (tensors["dy"].masked_fill(padding, 0) if is_ragged else tensors["dy"]).float(), tokens.flatten()
            if tile["sparse"]:
                return (tensors["dw"].index_fill_(0, rows, 0).index_add_(0, rows, dy.flatten(0, 1)),)
            return (torch.ops.aten.embedding_dense_backward(dy, tokens, op.vocabulary, -1, False),)

        return forward if self.case.pass_ == "forward" else coefficient
