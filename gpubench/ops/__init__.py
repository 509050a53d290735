"""The kinds of layer, one file an op: fields, tensors, counts, a reference and what checks it. NumPy only.

OPS holds every Op with a name of its own in this folder, so a new op is listed nowhere.
"""

import pkgutil
from importlib import import_module

from gpubench.ops.activation import Activation
from gpubench.ops.arithmetic import Add, Multiply
from gpubench.ops.attention import Attention
from gpubench.ops.cache_write import CacheWrite
from gpubench.ops.case import Case
from gpubench.ops.conv import Conv
from gpubench.ops.conv_transpose import ConvTranspose
from gpubench.ops.ctc import Ctc
from gpubench.ops.dense import Dense
from gpubench.ops.dtypes import DTYPES, DType
from gpubench.ops.embedding import Embedding
from gpubench.ops.inputs import Image, Input, Sequences, Vector
from gpubench.ops.lrn import Lrn
from gpubench.ops.matmul import Matmul
from gpubench.ops.moe import Moe
from gpubench.ops.norms import BatchNorm, GroupNorm, LayerNorm, Norm, RmsNorm
from gpubench.ops.op import PASSES, Arrays, Op, Tensor
from gpubench.ops.pool import AvgPool, MaxPool, Pool
from gpubench.ops.precision import PLAIN_DTYPES, PRECISIONS, Precision
from gpubench.ops.recurrent import Gru, Lstm, Recurrent, Rnn
from gpubench.ops.rotary import Rotary
from gpubench.ops.softmax import Softmax
from gpubench.ops.softmax_loss import SoftmaxLoss

OPS: dict[str, type[Op]] = {
    kind.name: kind
    for module in pkgutil.iter_modules(__path__)
    for kind in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(kind, type) and issubclass(kind, Op) and "name" in vars(kind)
}

__all__ = [
    "DTYPES", "OPS", "PASSES",
    "PLAIN_DTYPES", "PRECISIONS", "Activation", "Add", "Arrays", "Attention", "AvgPool", "BatchNorm",
    "CacheWrite", "Case",
    "Conv", "ConvTranspose", "Ctc", "DType", "Dense", "Embedding", "GroupNorm", "Gru", "Image", "Input", "LayerNorm",
    "Lrn", "Lstm", "Matmul", "MaxPool", "Moe", "Multiply", "Norm", "Op", "Pool", "Precision", "Recurrent", "RmsNorm",
    "Rnn",
    "Rotary", "Sequences", "Softmax", "SoftmaxLoss", "Tensor", "Vector", "is_built_in",
]  # fmt: skip


def is_built_in(kind: type[Op]) -> bool:
    return kind.__module__.startswith(f"{__name__}.")
