"""A new op with its reference in PyTorch, and a kernel for it.

gpubench run examples/rms_norm.toml --plugin examples/rms_norm.py
"""

import torch

from gpubench import plugin


@plugin.op
class RmsNorm(plugin.TorchOp):
    name = "my_rms_norm"
    eps: float = 1e-5

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": self.shape, "w": self.shape[-1:], "y": self.shape}

    def forward(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * w


@plugin.torch_kernel("my_rms_norm")
def fused(x: torch.Tensor, w: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)
