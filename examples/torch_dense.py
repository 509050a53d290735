"""A function over torch tensors as a kernel for a built-in op. Its backward passes come from autograd.

gpubench run smoke --layer dense --plugin examples/torch_dense.py
"""

import torch

from gpubench import plugin


@plugin.torch_kernel("dense")
def by_einsum(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None, relu: bool) -> torch.Tensor:
    y = torch.einsum("...i,oi->...o", x, w)
    y = y if b is None else y + b
    return y.relu() if relu else y
