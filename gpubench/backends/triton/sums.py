"""How both product programs add a step's terms, and their epilogue."""

import triton
import triton.language as tl


@triton.jit
def accumulated(total: tl.tensor, a: tl.tensor, b: tl.tensor, scale: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.promoted:
        # An fp8 sum keeps 13 bits in the tensor core, so each step's moves to float32. Triton's own option for that
        # makes ptxas serialise every wgmma, and a plain addition would be folded back into the product.
        return total + tl.dot(a, b) * scale
    else:
        return tl.dot(a, b, total)


@triton.jit
def finished(
    total: tl.tensor, scale: tl.tensor, bias: tl.tensor, rows: tl.tensor, split: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if C.scaled and not C.promoted:
        total *= scale
    if C.bias:
        total += tl.load(bias + rows, (rows < C.rows.size) & (split == 0), 0.0).to(tl.float32)[:, None]
    if C.relu:
        total = tl.where(total < 0, 0.0, total)  # which keeps a NaN, so that a check still sees it
    return total
