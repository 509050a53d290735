"""A case's inputs, and the outputs that its reference expects of them. All in PyTorch's layouts."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpubench.measure.evaluation import evaluate
from gpubench.measure.noise import is_kept_as_stored, noise
from gpubench.ops import Arrays, Case, Tensor, is_built_in
from gpubench.ops.hard import HardData

# The order in which a layer's passes run, so that each may read what those before it wrote.
_IN_TURN = ("forward", "gradient", "coefficient")
_VAST_FLOPS, _LONG_SUM = 1e11, 2048
# Of such a product's bound, the most that a float32 reference's own error takes. The kernel is left only the rest.
_FLOAT32_SHARE = 0.03


class Data(NamedTuple):
    inputs: Arrays
    expected: Arrays
    # Each expected element's sum of its terms' magnitudes. None for integer data, where nothing may round.
    magnitudes: Arrays | None


def with_scales(case: Case, inputs: Arrays) -> Arrays:
    """Adds each fp8 operand's scale. The operand keeps its true values; its buffer holds them over that scale."""
    operands = case.precision.operands
    return inputs | {scale: np.array([operands.scale(inputs[name])]) for name, scale in case.scales.items()}


def data_for(case: Case, inputs: Arrays) -> Data:
    """The reference and its magnitudes for these inputs, which may hold more than the pass reads."""
    if not _float32_is_enough(case):
        return Data(inputs, *evaluate(case, inputs, np.float64, with_magnitudes=True))
    expected, magnitudes = evaluate(case, inputs, np.float32, with_magnitudes=True)
    for values in magnitudes.values():
        values *= np.float32(1 - _FLOAT32_SHARE)
    return Data(inputs, expected, magnitudes)


def _float32_is_enough(case: Case) -> bool:
    """Whether it is a vast product with long sums and 16-bit results, whose bound is far over a float32 sum's error."""
    op, are_rounded = case.op, all(case.dtype_of(tensor, written=True).roundoff for tensor in case.outputs.values())
    is_vast = case.flops >= _VAST_FLOPS and op.terms(case.pass_) >= _LONG_SUM
    return is_built_in(type(op)) and op.is_exact and are_rounded and is_vast


def chained_data(case: Case, inputs: Arrays) -> Data:
    """In float64 always, and with wider magnitudes for a neighbour's outputs, whose sums may not cancel."""
    data = Data(inputs, *evaluate(case, inputs, np.float64, with_magnitudes=True))
    if (growth := case.op.coherent_growth(case.pass_, case.precision)) and data.magnitudes:
        for name, magnitude in data.magnitudes.items():
            data.magnitudes[name] = np.maximum(magnitude, growth * np.abs(data.expected[name]), dtype=np.float32)
    return data


def seeded(case: Case, names: Collection[str], largest_integer: int = 0, compact: bool = False) -> Arrays:
    """Values that depend only on the op, the dtype and the tensor's name, so that every pass sees the same.

    Real ones are float32, unless `compact` lets large weights be kept as they are stored.
    """
    op, integers = case.op, case.op.integers()
    tensors = {name: tensor.as_drawn for name, tensor in op.tensors().items()}
    names = [name for name in names if name in tensors]  # a scale follows from its tensor
    drawn = {
        name: noise(name, tensor, case.dtype_of(tensor), largest_integer, compact and is_kept_as_stored(case, tensor))
        for name, tensor in tensors.items()
        if name in names and name not in integers
    }
    for name, values in drawn.items():
        if not largest_integer and (made := op.realistic(name, values)) is not values:
            drawn[name] = _rounded(case, tensors[name], made)
    return drawn | {name: integers[name] for name in names if name in integers}


def _rounded(case: Case, tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return values if tensor.is_integer or tensor.code else case.dtype_of(tensor).round(values)


def real_inputs(case: Case, whole_layer: bool = False, hard: HardData | None = None) -> Arrays:
    """What the pass reads, and all that those were computed from.

    With `whole_layer` nothing is stood in for, and the forward pass's inputs are there whichever pass this is.
    """
    return _layer_values(case, whole_layer, hard, 0)


def exact_inputs(case: Case, whole_layer: bool = False, hard: HardData | None = None) -> Arrays:
    """Non-zero integers so small that a float32 sum of their products is exact in any order.

    Past 2^24 terms even ones can overflow that range in principle, but with random signs no partial sum comes near it.
    """
    largest = min(case.precision.largest_integer, math.isqrt((2**24 - 1) // case.op.terms(case.pass_)))
    return _layer_values(case, whole_layer, hard, max(1, largest))


def exact_outputs(case: Case, inputs: Arrays) -> Arrays:
    return _as_stored(case, evaluate(case, inputs, np.float32)[0])


def forward_outputs(case: Case) -> Arrays:
    """What the layer's forward pass gives on its seeded inputs."""
    forward = replace(case, pass_="forward")
    return _as_stored(forward, evaluate(forward, real_inputs(forward), np.float64)[0])


def earlier_passes(case: Case, whole_layer: bool) -> list[Case]:
    """Those whose references make some of the pass's inputs, in the order in which they run."""
    return _sources(case, whole_layer)[0]


def _sources(case: Case, whole_layer: bool) -> tuple[list[Case], set[str]]:
    """The earlier passes, and the tensors that are drawn."""
    op, tensors = case.op, case.op.tensors()
    wanted, earlier = set(op.reads(case.pass_)), list[Case]()
    for pass_ in reversed(_IN_TURN[: _IN_TURN.index(case.pass_)]):
        writes = op.writes(pass_) if pass_ in op.passes else ()
        is_read = any(name in wanted and (whole_layer or tensors[name].source != "rectified") for name in writes)
        if is_read or (whole_layer and pass_ == "forward"):
            earlier.insert(0, replace(case, pass_=pass_))
            wanted = (wanted - {*writes}) | {*op.reads(pass_)}
    return earlier, wanted


def _layer_values(case: Case, whole_layer: bool, hard: HardData | None, largest_integer: int) -> Arrays:
    op, tensors, (earlier, drawn) = case.op, case.op.tensors(), _sources(case, whole_layer)
    values = seeded(case, sorted(drawn), largest_integer, compact=not (hard or earlier))
    for name, changed in hard.change(values).items() if hard else ():
        values[name] = _rounded(case, tensors[name], changed)
    values |= op.quantisable(values)
    read = {name for one in (*earlier, case) for name in op.reads(one.pass_)}
    for one in earlier:
        exact = evaluate(one, values, np.float64)[0]
        outputs = _as_stored(one, exact)
        if whole_layer:  # a kernel that runs its own forward pass may save its state in any precision
            saved = [name for name, tensor in one.outputs.items() if tensor.internal and not tensor.is_integer]
            outputs |= {name: exact[name].astype(np.float32) for name in saved}
        values |= {name: array for name, array in outputs.items() if name in read}
    return with_scales(case, values | op.settled(values) if whole_layer and earlier else values)


def _as_stored(case: Case, outputs: Arrays) -> Arrays:
    """Rounded as a kernel would store them."""
    with np.errstate(over="ignore"):
        return {
            name: outputs[name]
            if tensor.is_integer
            else outputs[name].astype(case.storage(tensor, written=True), copy=False).astype(np.float32, copy=False)
            for name, tensor in case.outputs.items()
        }
