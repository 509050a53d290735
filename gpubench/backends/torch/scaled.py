"""Dense and matmul in fp8, through `torch._scaled_mm`. The copies that it needs are timed with it."""

from typing import Any

import torch

from gpubench.backends import Tile
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import PRECISIONS, Dense, Matmul

_MULTIPLE = 16  # of which cuBLAS wants the depth and the columns to be


class TorchScaled(TorchKernel):
    dtypes = tuple(name for name, precision in PRECISIONS.items() if precision.scaled)

    def unsupported(self) -> str | None:
        if (reason := super().unsupported()) or self.device.kind == "cpu":
            return reason
        if self.case.dtype == "float8_e5m2":
            return "cuBLAS does not multiply two float8_e5m2 matrices"
        op, pass_ = self.case.op, self.case.pass_
        depth = op.terms(pass_) - (isinstance(op, Dense) and op.bias and pass_ == "forward")
        columns = next(iter(self.case.outputs.values())).shape[-1]
        if depth % _MULTIPLE or columns % _MULTIPLE:
            return f"torch._scaled_mm needs multiples of {_MULTIPLE}, but the depth is {depth} and the width {columns}"
        return None

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        op, pass_, scales = self.case.op, self.case.pass_, self.case.scales

        def product(a: Any, b: Any, names: tuple[str, str], **options: Any) -> Any:
            """Both operands have to be contiguous along the depth."""
            scale_a, scale_b = (tensors[scales[name]].view(()) for name in names)
            options.setdefault("out_dtype", torch.bfloat16)
            return torch._scaled_mm(a.contiguous(), b.t().contiguous().t(), scale_a, scale_b, **options)

        if isinstance(op, Matmul):
            plain, names = op.as_forward(pass_)
            x, w = (tensors[names[name]].view(-1, *plain.stored[name]) for name in "xw")
            pairs = list(zip(x.mT if plain.transpose_a else x, w.mT if plain.transpose_b else w, strict=True))
            return lambda: ([product(a, b, (names["x"], names["w"])) for a, b in pairs],)

        assert isinstance(op, Dense)
        rows = {name: values.flatten(0, 1) if values.ndim == 3 else values for name, values in tensors.items()}

        def masked() -> Any:
            dy = rows["dy"]
            return (dy.view(torch.uint8) * (rows["y"] > 0)).view(dy.dtype) if op.relu else dy

        def forward() -> tuple[Any, ...]:
            y = product(rows["x"], rows["w"].t(), ("x", "w"), bias=rows.get("b"))
            return (y.relu_() if op.relu else y,)

        def coefficient() -> tuple[Any, ...]:
            dy = masked()
            dw = product(dy.t(), rows["x"], ("dy", "x"), out_dtype=torch.float32)
            return dw, dy.float().sum(0) * rows["dy_scale"] if op.bias else None

        def gradient() -> tuple[Any, ...]:
            return (product(masked(), rows["w"], ("dy", "w")),)

        return {"forward": forward, "coefficient": coefficient, "gradient": gradient}[pass_]

    def export(self, name: str, result: Any) -> Any:
        return (torch.stack(result) if isinstance(result, list) else result).view(self.case.outputs[name].shape)
