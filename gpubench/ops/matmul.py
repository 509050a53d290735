"""`count` independent products y = x w of an m-by-k and a k-by-n matrix, stored row by row.

An operand with a density under 1 is stored in compressed sparse rows. The result is always dense.
"""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, model_validator

from gpubench.ops.fields import Count, Real, Switch
from gpubench.ops.hard import HardData, for_products
from gpubench.ops.op import Arrays, Op, Tensor
from gpubench.ops.precision import Precision
from gpubench.ops.sparse import Csr, share_hit


def _share(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise ValueError(f"must be over 0 and at most 1, got {value:g}")
    return None if value == 1 else value


_Density = Annotated[Real | None, AfterValidator(_share)]


class Matmul(Op):
    name: ClassVar[str] = "matmul"
    passes: ClassVar[tuple[str, ...]] = ("forward",)
    optional_passes: ClassVar[tuple[str, ...]] = ("coefficient", "gradient")
    is_product: ClassVar[bool] = True
    stands_alone: ClassVar[bool] = True

    batch: Count = 1
    m: Count
    n: Count
    k: Count
    transpose_a: Switch = False
    transpose_b: Switch = False
    count: Count = 1
    density_a: _Density = None
    density_b: _Density = None

    @model_validator(mode="after")
    def _is_one_if_sparse(self) -> Self:
        if self.density and self.count > 1:
            raise ValueError("count: a sparse product cannot be batched; use repeat")
        return self

    @property
    def output(self) -> None:
        return None

    @property
    def density(self) -> float | None:
        return (self.density_a or 1) * (self.density_b or 1) if self.density_a or self.density_b else None

    @property
    def stored(self) -> dict[str, tuple[int, int]]:
        return {
            "x": (self.k, self.m) if self.transpose_a else (self.m, self.k),
            "w": (self.n, self.k) if self.transpose_b else (self.k, self.n),
        }

    @property
    def sparse(self) -> dict[str, Csr]:
        densities = {"x": self.density_a, "w": self.density_b}
        return {name: Csr(name, *self.stored[name], density) for name, density in densities.items() if density}

    @property
    def combination(self) -> str:
        """Such as "sparse times transposed dense"."""
        operands = (("x", self.transpose_a), ("w", self.transpose_b))
        return " times ".join(
            "transposed " * flipped + ("sparse" if name in self.sparse else "dense") for name, flipped in operands
        )

    def tensors(self) -> dict[str, Tensor]:
        def matrix(rows: str, columns: str, is_transposed: bool = False, limit: float = 1.0) -> Tensor:
            sides = (columns, rows) if is_transposed else (rows, columns)
            axes = ("count", *sides) if self.count > 1 else sides
            return Tensor(tuple(getattr(self, axis) for axis in axes), "matrix", limit, axes=axes)

        x, y = matrix("m", "k", self.transpose_a), matrix("m", "n")
        w = matrix("k", "n", self.transpose_b, self.k**-0.5)
        return {"x": x, "w": w, "y": y, "dy": y, "dx": x, "dw": w} | {
            name: tensor for operand in self.sparse.values() for name, tensor in operand.tensors().items()
        }

    def as_forward(self, pass_: str) -> tuple["Matmul", dict[str, str]]:
        """The product whose forward pass is this pass, and what its x, w and y are called here."""
        m, n, k, a, b = self.m, self.n, self.k, self.transpose_a, self.transpose_b
        if pass_ == "gradient":
            values, names = ((k, m, n, b, True), "w dy dx") if a else ((m, k, n, False, not b), "dy w dx")
        elif pass_ == "coefficient":
            values, names = ((n, k, m, True, a), "dy x dw") if b else ((k, n, m, not a, False), "x dy dw")
        else:
            values, names = (m, n, k, a, b), "x w y"
        fields = dict(zip(("m", "n", "k", "transpose_a", "transpose_b"), values, strict=True))
        return self.model_copy(update=fields), dict(zip("xwy", names.split(), strict=True))

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ({"forward": "y", "gradient": "dx", "coefficient": "dw"}[pass_],)

    def reads(self, pass_: str) -> tuple[str, ...]:
        if pass_ != "forward":
            return ("w" if pass_ == "gradient" else "x", "dy")
        return tuple(part for name in "xw" for part in (self.sparse[name].names if name in self.sparse else [name]))

    def scaled_operands(self, pass_: str) -> tuple[str, ...]:
        return () if self.density else self.reads(pass_)

    def read_share(self, pass_: str, name: str) -> float | None:
        return share_hit(self.k, self.sparse["x"].count) if self.density_a and name.startswith("w") else None

    def flops(self, pass_: str) -> int:
        dense = 2 * self.count * self.m * self.n * self.k
        return max(2, round(dense * self.density)) if self.density else dense

    def terms(self, pass_: str) -> int:
        return {"forward": self.k, "gradient": self.n, "coefficient": self.m}[pass_]

    def integers(self) -> Arrays:
        return {name: part for operand in self.sparse.values() for name, part in operand.pattern().items()}

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        if pass_ != "forward":
            product, names = self.as_forward(pass_)
            return {names["y"]: product.reference("forward", {name: inputs[names[name]] for name in "xw"})["y"]}
        if not self.sparse:
            a, b = inputs["x"], inputs["w"]
            return {"y": (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)}
        left, right = (self.sparse[name].matrix(inputs) if name in self.sparse else inputs[name] for name in "xw")
        y: Any = (left.T if self.transpose_a else left) @ (right.T if self.transpose_b else right)
        return {"y": np.ascontiguousarray(y.toarray() if len(self.sparse) == 2 else y)}

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        return () if self.sparse else ("m", "n", "k")

    def resized(self, axis: str, length: int) -> Self:
        return self.model_copy(update={axis: length})

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        left, right = (self.sparse[name].names[2] if name in self.sparse else name for name in self._operands(pass_))
        return for_products(
            left, right, precision.reach if pass_ == "forward" else precision.reach_for(self.terms(pass_))
        )

    def _operands(self, pass_: str) -> tuple[str, ...]:
        return ("x", "w") if pass_ == "forward" else self.reads(pass_)

    def dumped(self, arrays: Arrays) -> Arrays:
        return {name: operand.matrix(arrays).toarray() for name, operand in self.sparse.items()}
