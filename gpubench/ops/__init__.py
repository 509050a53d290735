"""The kinds of layer, one file an op: fields, tensors, counts, a reference and what checks it. NumPy only.

OPS holds every Op with a name of its own in this folder, so a new op is listed nowhere.
"""

import pkgutil
from importlib import import_module

from gpubench.ops.case import Case
from gpubench.ops.conv import Conv
from gpubench.ops.ctc import Ctc
from gpubench.ops.dense import Dense
from gpubench.ops.dtypes import DTYPES, DType
from gpubench.ops.embedding import Embedding
from gpubench.ops.inputs import Image, Input, Sequences, Vector
from gpubench.ops.lrn import Lrn
from gpubench.ops.matmul import Matmul
from gpubench.ops.op import PASSES, Arrays, Op, Tensor
from gpubench.ops.pool import AvgPool, MaxPool, Pool
from gpubench.ops.precision import PRECISIONS, Precision
from gpubench.ops.recurrent import Gru, Lstm, Recurrent, Rnn
from gpubench.ops.softmax_loss import SoftmaxLoss

OPS: dict[str, type[Op]] = {
    kind.name: kind
    for module in pkgutil.iter_modules(__path__)
    for kind in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(kind, type) and issubclass(kind, Op) and "name" in vars(kind)
}

__all__ = [
    "DTYPES", "OPS", "PASSES", "PRECISIONS", "Arrays", "AvgPool", "Case", "Conv", "Ctc", "DType", "Dense", "Embedding",
    "Gru", "Image", "Input", "Lrn", "Lstm", "Matmul", "MaxPool", "Op", "Pool", "Precision", "Recurrent", "Rnn",
    "Sequences", "SoftmaxLoss", "Tensor", "Vector",
]  # fmt: skip
