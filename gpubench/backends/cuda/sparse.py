"""Sparse products and embeddings on the GPU: tiles and launch geometry."""

from typing import NamedTuple

from gpubench.backends import Tile
from gpubench.backends.cuda.program import Call, CudaKernel, Program
from gpubench.backends.product import ceil_div
from gpubench.backends.sparse import lacking, sparse_rows
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Matmul


class SparseConstants(NamedTuple):
    """Mirrors Constants in sparse.cuh."""

    rows: int
    columns: int
    batch: int
    csr: bool
    transposed: bool
    bias: bool
    relu: bool
    vector: int
    block_rows: int
    lanes: int
    dtype: str
    clears: bool = False


class MergeConstants(NamedTuple):
    """Mirrors Constants in merge.cu."""

    n: int
    k: int
    csr: bool
    lanes: int


class SparseRowsKernel(CudaKernel):
    """A thread has x columns, and a block y rows by z threads across. For the gradient, a thread has all y rows."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        self.sparse, self.is_forward = sparse_rows(case), case.pass_ == "forward"

    def unsupported(self) -> str | None:
        return super().unsupported() or lacking(self.case)

    def space(self) -> dict[str, list[int]]:
        vectors = [x for x in (1, 2, 4) if self.sparse.columns % x == 0] if self.is_forward else [1]
        return {"x": vectors, "y": [1, 2, 4, 8, 16, 32, 64], "z": [1, 2, 4, 8, 16, 32, 64, 128]}

    def _threads(self, tile: Tile) -> int:
        return tile["z"] * (tile["y"] if self.is_forward else 1)

    def _blocks(self, tile: Tile) -> int:
        return ceil_div(self.sparse.rows, tile["y"]) * ceil_div(self.sparse.columns, tile["x"] * tile["z"])

    def impossible(self, tile: Tile) -> str | None:
        if tile["x"] not in self.space()["x"]:
            return "x must be 1, 2 or 4 and divide the columns, and 1 for the gradient of w"
        return "a block would have over 1024 threads" if self._threads(tile) > 1024 else None

    def cost(self, tile: Tile) -> float:
        threads, each = self._threads(tile), self.sparse.nonzeros / self.sparse.rows
        warps = self._blocks(tile) * ceil_div(threads, 32)
        # Sectors that a warp moves: along w's rows for each nonzero, and once across the rows of y or dy.
        along = each * (4 + max(4 * tile["x"], 32 / tile["z"]))
        across = 32 * tile["x"] / min(tile["y"], 8) if self.sparse.transposed else 4 * tile["x"]
        serial = 1 if self.is_forward else tile["y"]
        return max(warps, 16 * self.device.units) * serial * (along + across + 8) * (1 + 16 / threads + threads / 4096)

    def calls(self, tile: Tile) -> list[Call]:
        s, known = self.sparse, self.case.tensors
        flags = s.starts is not None, s.transposed, s.bias, s.relu
        c = SparseConstants(s.rows, s.columns, s.batch, *flags, tile["x"], tile["y"], tile["z"], self.case.dtype)
        own = ("w", "b", "y") if self.is_forward else ("dy", "y", "dw", "db")
        arguments = [name if name in known else None for name in (s.starts, s.indices, s.values, "lengths", *own)]
        programs = [("gather", c)] if self.is_forward else [("scatter", c._replace(clears=True)), ("scatter", c)]
        return [Call(Program(*program, self._threads(tile)), (self._blocks(tile),), arguments) for program in programs]


class EmbeddingKernel(SparseRowsKernel):
    is_generic = True


class MergeKernel(CudaKernel):
    """A sparse or dense matrix times a sparse one. A block of z threads has a row, and x of them share a row of w."""

    def unsupported(self) -> str | None:
        return super().unsupported() or lacking(self.case)

    def space(self) -> dict[str, list[int]]:
        return {"x": [16, 2, 4, 8, 32], "z": [256, 64, 128, 512]}

    def impossible(self, tile: Tile) -> str | None:
        return "z must be a multiple of x, and at most 1024" if tile["z"] % tile["x"] or tile["z"] > 1024 else None

    def calls(self, tile: Tile) -> list[Call]:
        op = self.case.op
        assert isinstance(op, Matmul)
        left = op.sparse["x"].names if op.density_a else (None, None, "x")
        program = Program("merge", MergeConstants(op.n, op.k, bool(op.density_a), tile["x"]), tile["z"])
        return [Call(program, (op.m,), (*left, *op.sparse["w"].names, "y"))]
