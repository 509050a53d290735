"""A PyTorch module to benchmark: gpubench run examples/model.py:build"""

import torch


def build() -> tuple[torch.nn.Module, torch.Tensor]:
    block = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return block.eval(), torch.rand(8, 128, 256)
