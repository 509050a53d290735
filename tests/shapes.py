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
    Lrn,
    Lstm,
    Matmul,
    MaxPool,
    Rnn,
    Sequences,
    SoftmaxLoss,
    Vector,
)
from tests.examples import image, images, modules, sequences

AWKWARD = images.EXAMPLES
# Every other module's, so that a new op's examples join the tests of these.
WORKLOADS = {name: op for module in modules() if module is not images for name, op in module.EXAMPLES.items()}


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
    return [Case(op, pass_, dtype) for pass_ in (["forward"] if op.density or op.forward_only else op.all_passes())]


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
