"""Runs an op's reference along an independent axis, in chunks of bounded memory, on all cores."""

import math
from threading import Lock
from typing import Any

import numpy as np

from gpubench.errors import InputError
from gpubench.measure.noise import is_kept_as_stored
from gpubench.measure.repeats import periods
from gpubench.ops import Arrays, Case, Op, Tensor, is_built_in
from gpubench.ops.op import Split
from gpubench.threads import blas, spans, thread_count, thread_map

_CHUNK, _LARGEST_CHUNK = 1 << 19, 1 << 23  # elements of the tensors that are split
_LEAST_RUN = 64  # rows of a chunk, where they are a tensor's last axis and fewer would waste cache lines


def host_bytes(case: Case) -> int:
    """Roughly the most host memory that checking a case takes, apart from a CPU's own buffers."""
    seeded = sum(_seeded_bytes(case, tensor.as_drawn) for tensor in case.inputs.values())
    hard = [tensor.as_drawn.size for tensor in periods(case, [case])[1].inputs.values()]
    inputs = max(seeded, 4 * sum(hard) + 8 * max(hard))  # hard data is changed and rounded in copies
    expected = sum(tensor.size * (_expected_dtype(case, name).itemsize + 4) for name, tensor in case.outputs.items())
    read_back = sum(tensor.size * (case.itemsize(tensor, written=True) + 4) for tensor in case.outputs.values())
    return inputs + expected + max(_working_bytes(case), read_back)


def _seeded_bytes(case: Case, tensor: Tensor) -> int:
    is_as_stored = tensor.code or is_kept_as_stored(case, tensor)
    return tensor.size * (case.itemsize(tensor) if is_as_stored else 4)


def _working_bytes(case: Case) -> int:
    """Of the reference: its tensors in float64 and in float32, and as much again for each chunk's temporaries."""
    split, tensors = _split(case), case.tensors
    if not split:
        return 16 * sum(tensor.size for tensor in tensors.values())
    shared, row = _sizes(case, split)
    chunks = _chunks(case, split)
    return 16 * shared + (4 * shared + 32 * row * chunks[0].stop) * min(len(chunks), thread_count())


def _expected_dtype(case: Case, name: str) -> np.dtype:
    """The allowance for rounding to 16 bits has far more slack than keeping the reference in float32 takes."""
    tensor = case.outputs[name]
    return np.dtype(np.float32 if case.dtype_of(tensor, written=True).roundoff else np.float64)


def evaluate(case: Case, inputs: Arrays, precision: type[np.floating], with_magnitudes: bool = False) -> list[Arrays]:
    """The expected outputs, and then their magnitudes if they are wanted.

    `inputs` may hold more of the layer's tensors than the pass reads.
    """
    op, split, reads = case.op, _split(case), case.op.reads(case.pass_)
    sees_all = with_magnitudes and op.magnitude_sees_the_layer
    inputs = inputs if sees_all else {name: inputs[name] for name in reads}
    precisions = [precision, np.float32] if with_magnitudes else [precision]
    chunks = _chunks(case, split) if split else []
    axes = split.axes if split and len(chunks) > 1 else {}
    tensors, outputs = op.tensors(), case.outputs

    def converted(arrays: Arrays, to: type[np.floating]) -> Arrays:
        as_given = {n for n, v in arrays.items() if v.dtype.kind in "iu" or (n in tensors and tensors[n].looked_up)}
        return {name: v if name in as_given else v.astype(to, copy=False) for name, v in arrays.items()}

    shared = [converted({n: v for n, v in inputs.items() if n not in axes}, one) for one in precisions]

    def computed(part: Op, own: Arrays) -> list[Arrays]:
        values = shared[0] | converted(own, precision)
        read = {name: values[name].copy() if name in outputs else values[name] for name in reads}
        expected = _as_declared(case, part.reference(case.pass_, read), whole=not axes)
        if not with_magnitudes:
            return [expected]
        results = {name: v for name, v in expected.items() if name not in case.inputs} if sees_all else {}
        seen = shared[1] | converted(own | results, np.float32)
        return [
            expected,
            part.magnitude(case.pass_, {n: v.copy() if n in case.updated else v for n, v in seen.items()}),
        ]

    if not split:
        return computed(op, {})
    totals: list[Arrays] = [{} for _ in precisions]
    lock = Lock()

    def begun(name: str, like: np.ndarray) -> np.ndarray:
        if name not in axes:
            return np.zeros(outputs[name].shape, like.dtype)
        is_expected = with_magnitudes and like.dtype == np.float64
        return np.empty(outputs[name].shape, _expected_dtype(case, name) if is_expected else like.dtype)

    def work(rows: slice) -> None:
        def along(name: str) -> tuple[slice, ...]:
            each = tensors[name].shape[axes[name]] // split.length
            return (*[slice(None)] * axes[name], slice(each * rows.start, each * rows.stop))

        own = {name: values[along(name)] for name, values in inputs.items() if name in axes}
        for total, found in zip(totals, computed(split.part(rows.stop - rows.start), own), strict=True):
            for name in outputs.keys() & found.keys():
                with lock:
                    if name not in total:
                        total[name] = begun(name, found[name])
                    if name not in axes:
                        total[name] += found[name]
                if name in axes:
                    total[name][along(name)] = found[name]

    # BLAS's own threads would spin for 0.1 s afterwards, and slow whatever is timed next on a CPU.
    with blas().limit(limits=1):
        if not axes:
            return computed(op, {})
        thread_map(work, chunks)
    return totals


def _split(case: Case) -> Split | None:
    """The one whose least chunk is smallest. A plugin's reference has promised only to take part of the batch."""
    splits = [one for one in case.op.splits(case.pass_) if one.name == "batch" or is_built_in(type(case.op))]
    return min(splits, key=lambda split: sum(_sizes(case, split)), default=None)


def _sizes(case: Case, split: Split) -> tuple[int, int]:
    """The elements that all chunks share, and those of one row."""
    sizes = {name: tensor.as_drawn.size for name, tensor in case.tensors.items() if not tensor.looked_up}
    along = sum(size for name, size in sizes.items() if name in split.axes)
    return sum(sizes.values()) - along, along // split.length


def _chunks(case: Case, split: Split) -> list[slice]:
    shared, row = _sizes(case, split)
    is_last = any(0 < split.axes.get(name, 0) == len(tensor.shape) - 1 for name, tensor in case.tensors.items())
    # A chunk also pays for the tensors that all chunks share, so it takes enough rows to outweigh them.
    budget = max(_CHUNK, min(shared, _LARGEST_CHUNK, row * split.length // thread_count() + row))
    most = max(budget // row if row else split.length, _LEAST_RUN if is_last else 1)
    return spans(split.length, math.ceil(split.length / math.ceil(split.length / most)))


def _as_declared(case: Case, outputs: Any, whole: bool) -> Arrays:
    """Refuses a reference whose outputs are not those that its op declares."""
    place, form = f"op {case.op.name}: reference", ", ".join(f"'{name}': array" for name in case.outputs)
    if not isinstance(outputs, dict) or not outputs.keys() >= case.outputs.keys():
        raise InputError(f"{place} must return {{{form}}} for the {case.pass_} pass")
    for name, tensor in case.outputs.items():
        if whole and np.size(outputs[name]) != tensor.size:
            raise InputError(
                f"{place} gave {name} the shape {np.shape(outputs[name])}, but it is declared as {tensor.shape}"
            )
    return {name: np.asarray(values) for name, values in outputs.items()}
