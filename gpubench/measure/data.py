"""Seeded inputs for a case, and the outputs that its reference expects of them. All in PyTorch's layouts."""

import math
import zlib
from collections.abc import Collection
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from gpubench.ops import Arrays, Case, Tensor
from gpubench.threads import spans, thread_map

_FRESH = 1 << 18  # random values that are drawn for a tensor
_NOISE_BLOCK = 131071  # a prime, so that no stride of a tensor lines up with it
_BLOCKS_A_TASK = 16
_REFERENCE_CHUNK = 1 << 19  # activation elements; a convolution's patches are several times as many


class Data(NamedTuple):
    inputs: Arrays
    expected: Arrays
    # Each expected element's sum of its terms' magnitudes. None for integer data, where nothing may round.
    magnitudes: Arrays | None


def _is_whole(case: Case) -> bool:
    """Whether the reference needs the whole batch at once."""
    return any(tensor.role in ("sequence", "integers") for tensor in case.tensors.values())


def host_bytes(case: Case) -> int:
    """Roughly the most host memory that checking a case takes, apart from a CPU's own buffers."""
    inputs, outputs = ([tensor.size for tensor in side.values()] for side in (case.inputs, case.outputs))
    working = 16 * sum(inputs + outputs) if _is_whole(case) else 8 * max(inputs + outputs)
    return 4 * sum(inputs) + 12 * sum(outputs) + working


def real_data(case: Case, true_output: bool = False) -> Data:
    """With `true_output`, a backward pass's `y` is the layer's real output rather than noise, which costs more."""
    return data_for(case, real_inputs(case, true_output))


def data_for(case: Case, inputs: Arrays) -> Data:
    """`inputs` may hold more of the layer's tensors than the pass reads."""
    read = {name: inputs[name] for name in case.inputs}
    expected = evaluate(case, read, np.float64)
    magnitudes = evaluate(case, inputs | expected if _is_whole(case) else read, np.float32, magnitudes=True)
    return Data(inputs, expected, magnitudes)


def chained_data(case: Case, inputs: Arrays) -> Data:
    """Neighbours' outputs have no random signs. A sum that does not cancel rounds at its own size with every term."""
    data = data_for(case, inputs)
    if case.op.is_exact and case.dtype == "float32" and data.magnitudes:
        growth = math.sqrt(case.op.terms(case.pass_)) / 2
        for name, magnitude in data.magnitudes.items():
            data.magnitudes[name] = np.maximum(magnitude, growth * np.abs(data.expected[name]), dtype=np.float32)
    return data


def seeded(case: Case, names: Collection[str], largest_integer: int = 0) -> Arrays:
    """Values that depend only on the op, the dtype and the tensor's name, so that every pass sees the same."""
    tensors, integers = case.op.tensors(), case.op.integers()
    noise = {name: _random(case, name, tensors[name], largest_integer) for name in names if name not in integers}
    made = noise if largest_integer else {name: case.op.realistic(name, values) for name, values in noise.items()}
    return made | {name: integers[name] for name in names if name in integers}


def real_inputs(case: Case, true_output: bool = False) -> Arrays:
    """A pass that reads internal tensors also gets all that they were computed from."""
    op, inputs = case.op, case.inputs
    if any(tensor.internal for tensor in inputs.values()):
        values = seeded(case, [*op.reads("forward"), "dy"])
        for earlier in ("forward", "gradient"):
            if not values.keys() >= inputs.keys():
                outputs = _stored_outputs(replace(case, pass_=earlier), values)
                values |= {name: array for name, array in outputs.items() if op.tensors()[name].internal}
        return {name: array for name, array in values.items() if name in inputs or not op.tensors()[name].internal}
    saved = [name for name in inputs if case.pass_ != "forward" and name in op.writes("forward")]
    computed = [name for name in saved if true_output or inputs[name].role == "index"]
    outputs = forward_outputs(case) if computed else {}
    return seeded(case, [name for name in inputs if name not in computed]) | {name: outputs[name] for name in computed}


def forward_outputs(case: Case) -> Arrays:
    """What the layer's forward pass gives on its seeded inputs."""
    return _stored_outputs(replace(case, pass_="forward"), seeded(case, case.op.reads("forward")))


def _stored_outputs(case: Case, inputs: Arrays) -> Arrays:
    """The reference's outputs, rounded as a kernel would store them."""
    outputs = evaluate(case, {name: inputs[name] for name in case.inputs}, np.float64)
    return {
        name: outputs[name] if tensor.is_integer else outputs[name].astype(case.storage(tensor)).astype(np.float32)
        for name, tensor in case.outputs.items()
    }


def exact_data(case: Case) -> Data:
    inputs = exact_inputs(case)
    return Data(inputs, exact_outputs(case, inputs), None)


def exact_inputs(case: Case) -> Arrays:
    """Non-zero integers so small that a float32 sum of their products is exact in any order.

    Past 2^24 terms even ones can overflow that range in principle, but with random signs no partial sum comes near it.
    """
    # Large sums would hide a fault in the rounding of a 16-bit output.
    most = 4 if case.dtype in ("float32", "tf32") else 2
    largest = max(1, min(most, math.isqrt((2**24 - 1) // case.op.terms(case.pass_))))
    return seeded(case, case.inputs, largest)


def exact_outputs(case: Case, inputs: Arrays) -> Arrays:
    expected = evaluate(case, inputs, np.float32)
    for name, tensor in case.outputs.items():
        with np.errstate(over="ignore"):
            expected[name] = expected[name].astype(case.storage(tensor), copy=False).astype(np.float32, copy=False)
    return expected


def _random(case: Case, name: str, tensor: Tensor, largest_integer: int = 0) -> np.ndarray:
    """A large tensor's blocks are copied from random places in one ring of noise, ten times faster than drawing them.

    The ring holds each value with both signs, so that long sums still cancel.
    """
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    noise = generator.random(min(tensor.size, _FRESH), np.float32) - np.float32(0.5)
    if largest_integer:
        noise = np.floor(noise * np.float32(2 * largest_integer))
        noise += noise >= 0
    else:
        # The odd factor fills every bit of the mantissa, so that a kernel which drops some shows it.
        noise = case.dtype_of(tensor).round(noise * np.float32(2 * 0.9973 * tensor.limit))
    ring = np.concatenate([noise, -noise, noise[:_NOISE_BLOCK]]) if tensor.size > _FRESH else noise
    if name == "y":
        ring = np.maximum(ring, 0)  # as a ReLU leaves it
    if tensor.size <= _FRESH:
        return ring.reshape(tensor.shape)
    values, blocks = np.empty(tensor.size, np.float32), spans(tensor.size, _NOISE_BLOCK)
    starts = generator.integers(2 * _FRESH, size=len(blocks))

    def fill(numbers: slice) -> None:
        for block, start in zip(blocks[numbers], starts[numbers], strict=True):
            values[block] = ring[start : start + block.stop - block.start]

    thread_map(fill, spans(len(blocks), _BLOCKS_A_TASK))
    return values.reshape(tensor.shape)


def evaluate(case: Case, inputs: Arrays, precision: type[np.floating], magnitudes: bool = False) -> Arrays:
    """Runs the reference through the batch in chunks, on all cores."""
    function = case.op.magnitude if magnitudes else case.op.reference
    tensors, batch = case.tensors, case.op.batch

    def converted(values: np.ndarray) -> np.ndarray:
        return values if values.dtype.kind in "iu" else values.astype(precision, copy=False)

    if _is_whole(case):
        return function(case.pass_, {name: converted(values) for name, values in inputs.items()})
    shared = {name: converted(values) for name, values in inputs.items() if not tensors[name].batched}
    row = sum(tensor.size // batch for tensor in tensors.values() if tensor.batched)
    # A chunk also pays for the weights, so it takes enough rows to outweigh them.
    budget = max(_REFERENCE_CHUNK, sum(tensor.size for tensor in tensors.values() if not tensor.batched))
    chunks = spans(batch, max(1, budget // row) if row else batch)
    if len(chunks) == 1:
        return function(case.pass_, {name: converted(values) for name, values in inputs.items()})
    outputs: Arrays = {
        name: (np.empty if tensor.batched else np.zeros)(
            tensor.shape, np.int32 if tensor.role == "index" else precision
        )
        for name, tensor in case.outputs.items()
    }
    lock = Lock()

    def work(rows: slice) -> None:
        own = {name: converted(values[rows]) for name, values in inputs.items() if name not in shared}
        for name, values in function(case.pass_, shared | own).items():
            if tensors[name].batched:
                outputs[name][rows] = values
            else:
                with lock:
                    outputs[name] += values

    with threadpool_limits(1, "blas"):
        thread_map(work, chunks)
    return outputs
