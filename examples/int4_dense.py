"""A PyTorch function as a kernel for int4 weights. It gets them as they are stored.

gpubench run "dense batch=4 features=512 units=256 weights=int4 dtype=bf16" --plugin examples/int4_dense.py
"""

import torch

from gpubench import plugin


@plugin.torch_kernel("dense", weight_formats=["int4"])
def by_groups(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, b: torch.Tensor | None, group: int, relu: bool
) -> torch.Tensor:
    codes = torch.stack([w & 15, w >> 4], 2).view(len(w), -1, group)
    weights = (codes.to(x.dtype) - 8) * w_scale[..., None]
    y = torch.nn.functional.linear(x, weights.flatten(1), b)
    return y.relu() if relu else y
