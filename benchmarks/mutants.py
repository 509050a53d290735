"""The share of each op's mutants that the checks catch, at the sizes of the bundled models.

    python -m benchmarks.mutants [--dtype bfloat16] [--op NAME]... [--sample N] [--extras] [--survivors]

A mutant is judged as a plugin's PyTorch function is: it may round partial sums, and only its public outputs are seen.
"""

import argparse
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.mutation import Mutant, mutants_of
from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.devices import DeviceInfo
from gpubench.files import PACKAGE
from gpubench.measure.check import check
from gpubench.measure.reference import SEEDED, Dataset, Reference
from gpubench.measure.repeats import repeated
from gpubench.measure.standard import standard_for
from gpubench.ops import OPS, Arrays, Case, Op
from gpubench.ops.quantised import FORMATS
from gpubench.suite import expand, load_suite

TARGET = 0.95
# A mutant runs its reference once for each set of data, so the axes that no sum runs over are cut to about this.
_ELEMENTS, _FLOPS = 300_000, 1e8
_MOST_WORK = 8  # times that, for a case that cannot be cut enough
_UNCHANGED = 1e-9  # of an output's largest element
_UNBUNDLED = [
    "attention batch=2 steps=1 features=1024 heads=8 kv_heads=2 key_lengths=2500,1111 page=16",
    "attention batch=1 steps=1 features=1024 heads=16 kv_heads=2 keys=2048 page=16 sinks=true",
    "attention batch=1 steps=1 features=9216 heads=16 kv_heads=1 keys=1024 page=64 value_size=512 shared_values=true",
    "attention batch=1 steps=512 features=192 heads=1 value_size=128 causal=true",
    "attention batch=1 steps=256 features=512 heads=2 kv_heads=1 softcap=50 causal=true",
    "cache_write batch=8 steps=1 features=4096 heads=32 kv_heads=8 keys=4000 page=16",
    "layer_norm batch=8 steps=1 features=4096 residual=true",
    "rms_norm batch=8 steps=1 features=4096 residual=true",
    "conv_transpose batch=2 channels=512 height=8 width=8 filters=16 kernel=4 stride=2 padding=1",
    *(f"dense batch=8 features=4096 units=14336 bias=false weights={name}" for name in FORMATS),
    "group_norm batch=2 channels=64 height=48 width=48 groups=2",
    "moe batch=4 features=2048 experts=3 active=2 units=768 bias=true",
    "multiply batch=8 steps=1 features=14336",
    "rnn batch=4 steps=32 features=512 units=512",
    "softmax batch=8 features=32000",
]


class _Function(Kernel):
    rounds_sums = True

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        raise TypeError("mutants are not launched")


class Score(NamedTuple):
    caught: int
    survivors: list[Mutant]


def _work(case: Case) -> float:
    """A product's reference is quick, and with few outputs two of its integers are too often alike."""
    elements = sum(tensor.size for tensor in case.tensors.values() if not tensor.looked_up)
    return max(elements / _ELEMENTS / (4 if case.op.is_exact else 1), case.flops / _FLOPS)


def _cut(case: Case) -> Case:
    """With all of its sums at their full length, but for those over the batch, which a suite is free to choose."""
    while _work(case) > 1:
        free = [one for one in case.op.splits(case.pass_) if one.length > 2]
        free = [one for one in free if case.outputs.keys() <= one.axes.keys()] or [
            one for one in free if one.name in ("batch", "step")
        ]
        if free:
            longest = max(free, key=lambda one: one.length)
            case = replace(case, op=longest.part(max(2, longest.length // 2)))
        elif case.op.batch > 1:
            case = case.with_batch(case.op.batch // 2)
        else:
            break
    return case


@cache
def _bundled() -> list[Op]:
    suites = [*sorted(map(str, (PACKAGE.parent / "suites").glob("*.toml"))), *_UNBUNDLED]
    return list(dict.fromkeys(entry.case.op for suite in suites for entry in expand(load_suite(suite))))


def _form(op: Op) -> tuple[tuple[str, ...], str | None]:
    return op.extras, op.weight_format


def real_cases(name: str, dtype: str, others: Iterable[Op] = ()) -> list[Case]:
    """For each form and pass of an op, the bundled case with the longest sums that can be afforded.

    `others` stand in for an op that is not bundled.
    """
    ops = [op for op in (*_bundled(), *others) if op.name == name]
    cases = []
    forms = dict.fromkeys([((), None), *(_form(op) for op in _bundled() if op.name == name)])
    for form, pass_ in itertools.product(forms, OPS[name].all_passes()):
        having = (op for op in ops if _form(op) == form and (pass_ == "forward" or not (op.density or op.forward_only)))
        cut = [_cut(Case(op, pass_, dtype)) for op in having]
        if cut:
            cases.append(max(cut, key=lambda case: (-max(_work(case), _MOST_WORK), case.op.terms(case.pass_))))
    return cases


def score(case: Case, sample: int | None = None) -> Score:
    """A mutant that gives the right result on the seeded data is no fault, and does not count."""
    reference, standard = Reference(case), standard_for(_Function(case, DeviceInfo(kind="cpu", name="any")))
    shown = {name: tensor for name, tensor in case.outputs.items() if not (tensor.internal or tensor.role == "index")}

    def inputs_of(dataset: Dataset) -> Arrays:
        drawn = {
            name: repeated(reference.inputs(dataset)[name], case.inputs[name].shape)
            for name in case.op.reads(case.pass_)
        }
        return {name: values if values.dtype.kind in "iu" else values.astype(float) for name, values in drawn.items()}

    def is_caught(outputs: Arrays, dataset: Dataset) -> bool:
        stored = {
            name: outputs[name].astype(case.storage(shown[name], written=True)).astype(np.float32) for name in shown
        }
        return check(case, stored, reference.whole_data(dataset), standard.bounds_on(dataset)).failure is not None

    inputs = inputs_of(SEEDED)
    right, mutants = case.op.reference(case.pass_, inputs), mutants_of(case, inputs)
    random.Random(0).shuffle(mutants)
    count, alive = 0, []
    with np.errstate(all="ignore"):
        for mutant in mutants:
            outputs = mutant.run(inputs)
            if count == sample:
                break
            if not all(
                np.allclose(outputs[n], right[n], 0, _UNCHANGED * np.abs(right[n][np.isfinite(right[n])]).max())
                for n in shown
            ):
                count += 1
                alive += [] if is_caught(outputs, SEEDED) else [mutant]
        for dataset in sorted(
            [*standard.exact_sets(reference), *standard.hard_sets(reference)], key=lambda one: one.turn
        ):
            if not alive:
                break
            inputs = inputs_of(dataset)
            if is_caught(case.op.reference(case.pass_, inputs), dataset):
                raise AssertionError(f"{case}: the reference itself fails on {dataset.name}")
            alive = [mutant for mutant in alive if not is_caught(mutant.run(inputs), dataset)]
    return Score(count - len(alive), alive)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--op", action="append")
    parser.add_argument("--sample", type=int, help="of each case's mutants; by default all")
    parser.add_argument("--extras", action="store_true", help="only the forms that optional fields give an op")
    parser.add_argument("--survivors", action="store_true", help="list them")
    arguments, shares = parser.parse_args(), defaultdict[str, list[int]](lambda: [0, 0])
    for name in arguments.op or [name for name, kind in OPS.items() if not kind.is_probe]:
        for case in real_cases(name, arguments.dtype):
            if arguments.extras and not case.op.extras:
                continue
            caught, survivors = score(case, arguments.sample)
            shares[name] = [shares[name][0] + caught, shares[name][1] + caught + len(survivors)]
            if case.op.extras:
                print(f"  {case.pass_} with {', '.join(case.op.extras)}: {caught} of {caught + len(survivors)}")
            for mutant in survivors if arguments.survivors else ():
                print(f"  {case.op.weight_format or case.pass_}: {mutant.rule}: {mutant.where}")
        if name in shares:
            caught, count = shares[name]
            print(f"{name}: {caught} of {count} caught, {caught / count:.1%}", flush=True)
    caught, count = (sum(column) for column in zip(*shares.values(), strict=True))
    print(f"all: {caught:,} of {count:,} caught, {caught / count:.1%}; the target is {TARGET:.0%}")
    return int(caught < TARGET * count)


if __name__ == "__main__":
    sys.exit(main())
