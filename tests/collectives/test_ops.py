"""What the collectives compute and count, and what their check catches. No rank is started."""

import numpy as np
import pytest

from gpubench import load_suite
from gpubench.errors import InputError
from gpubench.ops import DTYPES, OPS, Sequences, Vector

NAMES = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
each_op = pytest.mark.parametrize("name", NAMES)


def collective(name, ranks, features=24, batch=5):
    return OPS[name](input=Vector(features=features), batch=batch, ranks=ranks)


def delivered(name, inputs):
    """Each rank's output, from a row of input for each, as NCCL's manual defines it."""
    ranks = len(inputs)
    return {
        "all_reduce": np.tile(inputs.sum(0), (ranks, 1)),
        "all_gather": np.tile(inputs.ravel(), (ranks, 1)),
        "reduce_scatter": inputs.sum(0).reshape(ranks, -1),
        "all_to_all": inputs.reshape(ranks, ranks, -1).swapaxes(0, 1).reshape(ranks, -1),
    }[name]


@each_op
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_its_parts_are_what_the_collective_delivers(name, ranks):
    op = collective(name, ranks)
    inputs = np.random.default_rng(0).integers(0, 1000, (ranks, op.tensors()["x"].size))
    for rank, right in enumerate(delivered(name, inputs)):
        parts = [inputs[list(one.ranks), one.start : one.start + one.length].sum(0) for one in op.parts(rank)]
        assert np.concatenate(parts).tolist() == right.tolist() and len(right) == op.tensors()["y"].size


@pytest.mark.parametrize(
    ("name", "features", "message", "factor"),
    [("all_reduce", 64, 1, 2 * 7 / 8), ("all_gather", 512, 8, 7 / 8), ("reduce_scatter", 8, 1, 7 / 8),
     ("all_to_all", 64, 1, 7 / 8)],
)  # fmt: skip
def test_sizes_and_bus_factors_are_those_of_nccl_tests(name, features, message, factor):
    op = OPS[name](input=Sequences(steps=3, features=64), batch=2, ranks=8)
    size = message * 3 * 64 * 2 * 2
    assert op.traffic("bfloat16") == {"ranks": 8, "message_bytes": size, "bus_bytes": size * factor}
    assert op.output == Sequences(steps=3, features=features) and op.flops("forward") == op.parameters == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("ranks", [2, 7, 64])
def test_every_rank_shows_in_a_sum_that_is_exact_in_any_order(dtype, ranks):
    patterns = collective("all_reduce", ranks).patterns(DTYPES[dtype])
    worst = np.arange(np.abs(patterns).sum(0).max() - 99, np.abs(patterns).sum(0).max() + 1)
    assert patterns.all() and (DTYPES[dtype].round(worst.astype(np.float32)) == worst).all()


def test_no_two_ranks_parts_are_alike_though_they_are_whole_periods():
    usual = collective("all_to_all", 2).period
    assert usual % collective("all_to_all", 2, 2 * usual).period


def test_all_ranks_are_the_machines_gpus_or_two_processes():
    fitted = [collective("reduce_scatter", "all", 64).across(gpus) for gpus in (0, 1, 6, 8)]
    assert [(op.ranks, op.features) for op in fitted] == [(2, 64), (2, 64), (6, 66), (8, 64)]
    assert [collective("all_reduce", "gpus").across(gpus).ranks for gpus in (0, 4)] == ["gpus", 4]
    assert collective("all_reduce", 4).across(8).ranks == 4


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        ("all_reduce features=8", "ranks: this key is required"),
        *((f"all_reduce features=8 ranks={bad}", "ranks: expected a whole") for bad in (1, 0, 2.5, 257, "many")),
        ("all_to_all features=9 ranks=2", "ranks: .* 2 does not divide 9 features"),
        ("reduce_scatter steps=2 features=8 ranks=3", "ranks: .* 3 does not divide 8 features"),
        ("all_gather steps=2 vocabulary=9 ranks=2", "input: all_gather needs features"),
        ("all_gather channels=1 height=2 width=2 ranks=2", "input: all_gather needs a vector or a sequence"),
        ("all_reduce features=8 ranks=2 passes=gradient", "passes: all_reduce has no gradient pass"),
    ],
)
def test_a_mistake_names_its_layer_and_field(layer, complaint):
    with pytest.raises(InputError, match=f"layer '{layer.split()[0]}': {complaint}"):
        load_suite(layer)


FAULTS = {
    "nothing arrives": lambda name, inputs, before, own: own,
    "the last launch's data": lambda name, inputs, before, own: delivered(name, before)[1],
    "a rank is left out": lambda name, inputs, before, own: delivered(name, inputs * [[1], [1], [0]])[1],
    "a rank comes twice": lambda name, inputs, before, own: delivered(name, inputs[[0, 1, 0]])[1],
    "its thirds change places": lambda name, inputs, before, own: np.roll(delivered(name, inputs)[1], len(own) // 3),
    "the last element is off by 1": lambda name, inputs, before, own: (
        delivered(name, inputs)[1] + (np.arange(len(own)) == len(own) - 1)
    ),
}


@each_op
@pytest.mark.parametrize(("dtype", "features"), [("bfloat16", 9), ("bfloat16", 45_000), ("float32", 45_000)])
def test_the_check_passes_the_right_output_and_no_other(name, dtype, features, cpu):
    torch = pytest.importorskip("torch")
    from gpubench.backends.distributed._exchange import Exchange

    ranks = [Exchange(collective(name, 3, features), DTYPES[dtype], cpu, rank) for rank in range(3)]

    def prepared():
        for rank in ranks:
            rank.prepare()
        return np.stack([rank._x.double().numpy() for rank in ranks])

    def fault_of(rank, output):
        rank._y.copy_(torch.from_numpy(output))
        return rank.fault()

    inputs = prepared()
    assert [fault_of(*pair) for pair in zip(ranks, delivered(name, inputs), strict=True)] == [None] * 3
    for what, fault in FAULTS.items():
        before, inputs = inputs, prepared()
        found = fault_of(ranks[1], fault(name, inputs, before, ranks[1]._y.double().numpy()))
        assert found and "of its output" in found, what
    assert found.startswith(f"element {len(ranks[1]._y) - 1:,} ")
    if name != "all_reduce":
        ranks[0]._x[2] = 0
        assert fault_of(ranks[0], delivered(name, inputs)[0]) == "element 2 of its input was overwritten"
