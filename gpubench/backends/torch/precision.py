"""PyTorch's precision flags, which belong to the whole process."""

import torch

_allows_tf32: bool | None = None  # as last set here


def set_precision(dtype: str) -> None:
    """Sets the older flags and the newer ones alike, since PyTorch refuses to read either kind while they disagree."""
    global _allows_tf32
    _allows_tf32 = dtype == "tf32"
    backends = torch.backends
    torch.set_float32_matmul_precision("high" if _allows_tf32 else "highest")
    backends.cudnn.allow_tf32 = _allows_tf32
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "tf32" if _allows_tf32 else "ieee"
    backends.mkldnn.conv.fp32_precision = backends.mkldnn.rnn.fp32_precision = "ieee"
    backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def keep_precision(dtype: str) -> None:
    """Sets the flags if a launch of another precision came last. It is cheap enough to go in front of every launch."""
    if _allows_tf32 != (dtype == "tf32"):
        set_precision(dtype)
