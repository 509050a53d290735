"""Sequences, losses and sparse inputs."""

from gpubench.ops import Ctc, Dense, Embedding, Gru, Lstm, Matmul, Recurrent, Rnn, Sequences, SoftmaxLoss, Vector
from tests.examples import sequences

RAGGED = {"min": 1, "max": 6}
EXAMPLES = {
    "lstm-both": Lstm(input=sequences(7, 5, RAGGED), batch=20, units=28, direction="both"),
    "lstm-batch-1": Lstm(input=sequences(9, 3), batch=1, units=13),
    "gru-reverse": Gru(input=sequences(5, 9, [5, 1, 3]), batch=3, units=43, direction="reverse"),
    "gru-both": Gru(input=sequences(4, 16), batch=36, units=16, direction="both"),
    "rnn-one-step": Rnn(input=sequences(1, 1), batch=2, units=1),
    "rnn-both": Rnn(input=sequences(6, 4, RAGGED), batch=9, units=30, direction="both"),
    "dense-steps": Dense(input=sequences(6, 11, RAGGED), batch=5, units=7, relu=True),
    "embedding": Embedding(input=Sequences(steps=7, vocabulary=50, lengths=RAGGED), batch=11, units=44),
    "softmax-1000": SoftmaxLoss(input=Vector(features=1000), batch=19),
    "softmax-steps": SoftmaxLoss(input=sequences(7, 2, RAGGED), batch=6),
    "ctc": Ctc(input=sequences(90, 7, {"min": 50, "max": 88}), batch=5, labels=33),
    "ctc-too-long": Ctc(input=sequences(6, 2, RAGGED), batch=9, labels=5),
    "ctc-empty": Ctc(input=sequences(3, 4), batch=1, labels=0),
    "sparse-dense": Dense(input=Vector(features=300, nonzeros=9.5), batch=37, units=52, relu=True),
    "sparse-thin": Dense(input=Vector(features=40, nonzeros=0.4), batch=6, units=3, bias=False),
    "sparse-a": Matmul(m=21, n=76, k=90, density_a=0.2),
    "sparse-b": Matmul(m=5, n=33, k=40, density_b=0.3),
    "sparse-both": Matmul(m=30, n=70, k=50, density_a=0.1, density_b=0.05),
}


def pytorch_recurrent(torch, op, t):
    rnn = torch.nn.utils.rnn
    layer = getattr(torch.nn, op.name.upper())(op.features, op.units, bidirectional=True).double()
    # A lone direction is one half of PyTorch's two-direction layer.
    weights = {
        f"{kind}_{part}_l0{suffix}": t[f"{kind[0]}_{part}"].chunk(len(op.reversals))[side]
        for kind in ("weight", "bias")
        for part in ("ih", "hh")
        for side, suffix in ((0, ""), (-1, "_reverse"))
    }
    packed = rnn.pack_padded_sequence(t["x"], t["lengths"], enforce_sorted=False)
    y = rnn.pad_packed_sequence(torch.func.functional_call(layer, weights, (packed,))[0], total_length=op.input.steps)[
        0
    ]
    return y if op.direction == "both" else y.chunk(2, 2)[op.direction == "reverse"]


def pytorch(torch, op, t):
    functional = torch.nn.functional
    if isinstance(op, Recurrent):
        return pytorch_recurrent(torch, op, t)
    if isinstance(op, Matmul):
        return t["x"] @ t["w"]
    if isinstance(op, Dense):
        y = functional.linear(t["x"], t["w"], t.get("b"))
        return y.relu() if op.relu else y
    if isinstance(op, Ctc):
        given = t["x"].log_softmax(2), t["labels"].long(), t["lengths"].long(), t["label_lengths"].long()
        impossible = functional.ctc_loss(*given, op.classes - 1, "none").isinf()
        return functional.ctc_loss(*given, op.classes - 1, "none", True) + torch.where(impossible, torch.inf, 0)
    live = torch.arange(op.sequences.steps)[:, None] < t["lengths"] if op.sequences else 1
    if isinstance(op, Embedding):
        return functional.embedding(t["x"], t["w"]) * live[..., None]
    return functional.cross_entropy(t["x"].movedim(-1, 1), t["labels"].long(), reduction="none") * live
