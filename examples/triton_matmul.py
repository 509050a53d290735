"""A Triton kernel for an existing op, tuned over its tile space.

gpubench run "matmul m=4096 n=4096 k=4096 transpose_b=true" --dtype float16 --plugin examples/triton_matmul.py
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from gpubench import plugin


@triton.jit
def matmul(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr,
) -> None:  # fmt: skip
    """y = x w^T. A program has X columns by Y rows, and takes Z terms at a time."""
    rows, columns = tl.program_id(0) * Y + tl.arange(0, Y), tl.program_id(1) * X + tl.arange(0, X)
    total = tl.zeros((Y, X), tl.float32)
    for start in range(0, k, Z):
        terms = start + tl.arange(0, Z)
        a = tl.load(x + rows[:, None] * k + terms[None, :], (rows[:, None] < m) & (terms[None, :] < k), 0.0)
        b = tl.load(w + columns[None, :] * k + terms[:, None], (columns[None, :] < n) & (terms[:, None] < k), 0.0)
        total = tl.dot(a, b, total)
    tl.store(y + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


def lacks(case: Any) -> str | None:
    op = case.op
    return None if op.transpose_b and not op.transpose_a and op.count == 1 else "it multiplies one x by one w^T"


@plugin.kernel(
    "matmul",
    backend="triton",
    dtypes=["float16", "bfloat16"],
    space={"x": [128, 64], "y": [128, 64], "z": [32, 64], "warps": [4, 8], "stages": [3, 2]},
    unsupported=lacks,
)
def my_matmul(case: Any, tile: dict[str, int], buffers: Any) -> Callable[[Any], None]:
    op = case.op
    grid = triton.cdiv(op.m, tile["y"]), triton.cdiv(op.n, tile["x"])
    arguments = buffers["x"], buffers["w"], buffers["y"], op.m, op.n, op.k, tile["x"], tile["y"], tile["z"]
    return lambda stream: matmul[grid](*arguments, num_warps=tile["warps"], num_stages=tile["stages"])
