"""The corpus's cases, and plain float32 kernels for them into which a variation can be put."""

import numpy as np

from gpubench.ops import AvgPool, Case, Conv, Ctc, Dense, Embedding, Lrn, Lstm, Matmul, MaxPool, SoftmaxLoss, Vector
from gpubench.ops.inputs import Sequences
from gpubench.ops.window import taps
from tests.shapes import image, sequences

MATMUL = Case(Matmul(m=64, n=64, k=256), "forward")
DENSE = Case(Dense(input=Vector(features=96), batch=16, units=40, relu=True), "forward")
# Large enough for the rows of its exact and hard data to repeat, every 1019 and 1021 units.
WIDE = Case(Dense(input=Vector(features=1024), batch=8, units=2200, bias=False), "forward")
CONV = Case(Conv(input=image(16, 12, 12), batch=4, filters=8, kernel=3, padding=1), "forward")
SOFTMAX = Case(SoftmaxLoss(input=Vector(features=1000), batch=8), "forward")
MAX_POOL = Case(MaxPool(input=image(2, 20, 20), batch=2, kernel=5, stride=3), "forward")
AVG_POOL = Case(AvgPool(input=image(2, 9, 9), batch=2, kernel=3, stride=2, padding=1), "forward")
EMBEDDING = Case(Embedding(input=Sequences(steps=5, vocabulary=50000), batch=4, units=8), "coefficient")
LSTM = Case(Lstm(input=sequences(20, 8), batch=4, units=16), "forward")
LRN = Case(Lrn(input=image(96, 4, 4), batch=2, size=5), "forward")
CTC = Case(Ctc(input=sequences(300, 29), batch=3, labels=40), "forward")


def softmax(b, peak=lambda x: x.max(-1, keepdims=True), exp=np.exp, seen=lambda x: x, total=np.sum):
    x = seen(b["x"])
    top = peak(x)
    b["normaliser"][:] = (top + np.log(total(exp(x - top), axis=-1, keepdims=True)))[:, 0]
    b["y"][:] = b["normaliser"] - x[np.arange(len(x)), b["labels"]]


def max_pool(op, b, start=-np.inf, beats=np.greater):
    b["y"][:], b["argmax"][:] = start, 0
    for row, column, outputs, pixels in taps(*op.slides):
        wins = beats(b["x"][pixels], b["y"][outputs])
        b["argmax"][outputs][wins], b["y"][outputs][wins] = row * op.kernel[1] + column, b["x"][pixels][wins]


def lstm(op, b, tanh=np.tanh, sigmoid=lambda v: 1 / (1 + np.exp(-v)), kept=lambda cell: cell):
    output = cell = np.zeros((op.batch, op.units), np.float32)
    for t, x in enumerate(b["x"]):
        i, f, g, o = np.split(x @ b["w_ih"].T + b["b_ih"] + output @ b["w_hh"].T + b["b_hh"], 4, -1)
        i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
        b["previous"][t], b["gates"][t], cell = output, np.hstack([i, f, g, o]), kept(f * cell + i * g)
        b["cells"][t], b["y"][t] = cell, (output := o * tanh(cell))


def winograd(b, outputs, transforms):
    """A padded 3x3 convolution, in tiles of `outputs` by `outputs`."""
    (data, filters, back), size = (np.array(matrix, np.float32) for matrix in transforms), outputs + 2
    padded = np.pad(b["x"], ((0, 0), (0, 0), (1, 1), (1, 1)))
    tiles = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[:, :, ::outputs, ::outputs]
    products = np.einsum("ncpqij,kcij->nkpqij", data @ tiles @ data.T, filters @ b["w"] @ filters.T)
    b["y"][:] = (back @ products @ back.T).swapaxes(3, 4).reshape(b["y"].shape) + b["b"][:, None, None]
