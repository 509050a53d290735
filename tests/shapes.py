"""Awkward ops for the tests: fixed ones that each pin a corner, and seeded random ones."""

import random

from pydantic import ValidationError

from gpubench.ops import (
    AvgPool,
    Case,
    Conv,
    Ctc,
    Dense,
    Embedding,
    Gru,
    Image,
    Lrn,
    Lstm,
    Matmul,
    MaxPool,
    Rnn,
    Sequences,
    SoftmaxLoss,
    Vector,
)


def image(channels, height, width):
    return Image(channels=channels, height=height, width=width)


AWKWARD = {
    "conv-vectors": Conv(input=image(32, 5, 4), batch=16, filters=64, kernel=3, padding=1, relu=True),
    "conv-strided": Conv(
        input=image(6, 11, 8), batch=8, filters=16, kernel=(5, 3), stride=2, padding=1, groups=2, relu=True
    ),
    "conv-batch-1": Conv(
        input=image(3, 9, 23), batch=1, filters=7, kernel=(2, 5), padding=((0, 2), (3, 1)), bias=False
    ),
    "conv-depthwise": Conv(
        input=image(5, 7, 9), batch=3, filters=10, kernel=3, stride=(1, 3), dilation=2, groups=5, padding=2
    ),
    "conv-gaps": Conv(input=image(4, 9, 10), batch=2, filters=6, kernel=(1, 3), stride=(3, 4), dilation=2, relu=True),
    "conv-1x1": Conv(input=image(12, 4, 6), batch=1, filters=20, kernel=1, relu=True),
    "dense-deep": Dense(input=Vector(features=1031), batch=5, units=37, relu=True),
    "matmul-nn": Matmul(m=35, n=72, k=40, count=2),
    "matmul-tt": Matmul(m=24, n=19, k=300, transpose_a=True, transpose_b=True),
    "max-overlap": MaxPool(input=image(3, 9, 12), batch=24, kernel=3, stride=2, padding=1, ceil_mode=True),
    "max-wide": MaxPool(input=image(2, 17, 19), batch=9, kernel=(16, 17), stride=1),
    "avg-uneven": AvgPool(
        input=image(3, 10, 7), batch=20, kernel=(2, 3), stride=(3, 1), padding=((1, 0), (0, 2)), ceil_mode=True
    ),
    "lrn-even": Lrn(input=image(22, 3, 4), batch=6, size=4, groups=2, beta=0.6, k=2.0),
    "lrn-wide": Lrn(input=image(3, 5, 3), batch=1, size=7),
}


def sequences(steps, features, lengths=None):
    return Sequences(steps=steps, features=features, lengths=lengths)


RAGGED = {"min": 1, "max": 6}
WORKLOADS = {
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


def random_workload(seed):
    rng = random.Random(seed)
    batch, steps, size = rng.choice([1, 2, 4, 7, 16, 35]), rng.randint(1, 12), rng.choice([1, 2, 8, 15, 24, 50])
    lengths = rng.choice([None, [rng.randint(1, steps) for _ in range(batch)]])
    base, features = {"batch": batch}, rng.choice([2, 3, 8, 21])
    source, direction = sequences(steps, features, lengths), rng.choice(["forward", "reverse", "both"])
    return [
        *(kind(input=source, units=size, direction=direction, **base) for kind in (Lstm, Gru, Rnn)),
        Ctc(input=source, labels=rng.randint(0, 9), **base),
        SoftmaxLoss(input=source, **base),
        Embedding(input=Sequences(steps=steps, vocabulary=features, lengths=lengths), units=size, **base),
        Dense(input=Vector(features=70, nonzeros=rng.choice([0.1, 3, 70])), units=size, relu=steps % 2 == 0, **base),
        Matmul(m=batch, n=size, k=9 * steps, density_a=rng.choice([0.02, 0.5]), density_b=rng.choice([1, 0.3])),
    ][seed % 8]


def random_op(seed):
    rng = random.Random(seed)
    kind = (Conv, MaxPool, Conv, AvgPool, Conv, Dense, Matmul, Lrn)[seed % 8]

    def pair(least, most):
        return rng.randint(least, most), rng.randint(least, most)

    while True:
        groups, flag = rng.choice([1, 1, 2, 3]), lambda: rng.random() < 0.5
        source = image(groups * rng.choice([1, 2, 3, 8, 17]), rng.randint(1, 12), rng.randint(1, 20))
        base = {"input": source, "batch": rng.choice([1, 2, 3, 4, 8, 12, 16, 33])}
        window = {"kernel": pair(1, 5), "stride": pair(1, 4), "padding": (pair(0, 2), pair(0, 2))}
        weighted = {"bias": flag(), "relu": flag()}
        try:
            if kind is Conv:
                filters = groups * rng.choice([1, 2, 5, 8, 16, 21])
                return Conv(**base, **window, **weighted, filters=filters, groups=groups, dilation=pair(1, 3))
            if kind is Dense:
                return Dense(**base, **weighted, units=rng.randint(1, 70))
            if kind is Lrn:
                return Lrn(**base, size=rng.randint(1, 7), groups=groups, beta=rng.choice([0.5, 0.75, 1.0, 1.3]))
            if kind is Matmul:
                m, n, k = (rng.choice([1, 7, 16, 40, 67, 136]) for _ in range(3))
                return Matmul(m=m, n=n, k=k, count=rng.randint(1, 3), transpose_a=flag(), transpose_b=flag())
            return kind(**base, **window, ceil_mode=flag())
        except ValidationError:
            continue


def cases(op, dtype="float32"):
    return [Case(op, pass_, dtype) for pass_ in op.passes]


def random_tile(kernel, seed):
    """Any possible tile, however poor."""
    rng, space = random.Random(seed), kernel.space()
    while True:
        tile = {name: rng.choice(values) for name, values in space.items()}
        if not kernel.impossible(tile):
            return tile


def assert_right(device, kernel, tile):
    from gpubench.measure.audit import verify
    from gpubench.measure.bench import Bench, Reference

    checked = verify(Bench(device, kernel, Reference(kernel.case, kernel.recomputes_forward)), tile)
    assert checked.verdict.failure is None, f"{kernel.case} with {tile}: {checked.verdict.failure}"
    return checked
