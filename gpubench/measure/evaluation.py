"""Runs an op's reference along its independent axis, in chunks of bounded memory, on all cores."""

from functools import cache
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gpubench.errors import InputError
from gpubench.ops import Arrays, Case, Op
from gpubench.ops.op import Split
from gpubench.threads import spans, thread_map

_CHUNK = 1 << 19  # elements of the tensors that are split


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def host_bytes(case: Case) -> int:
    """Roughly the most host memory that checking a case takes, apart from a CPU's own buffers."""
    inputs, outputs = ([tensor.size for tensor in side.values()] for side in (case.inputs, case.outputs))
    working = 8 * max(inputs + outputs) if case.op.split() else 16 * sum(inputs + outputs)
    return 4 * sum(inputs) + 12 * sum(outputs) + working


def evaluate(case: Case, inputs: Arrays, precision: type[np.floating], with_magnitudes: bool = False) -> list[Arrays]:
    """The expected outputs, and then their magnitudes if they are wanted.

    `inputs` may hold more of the layer's tensors than the pass reads.
    """
    op, split, reads = case.op, case.op.split(), case.op.reads(case.pass_)
    sees_all = with_magnitudes and op.magnitude_sees_the_layer
    inputs = inputs if sees_all else {name: inputs[name] for name in reads}
    precisions = [precision, np.float32] if with_magnitudes else [precision]
    chunks = _chunks(case, split) if split else []
    axes = split.axes if split and len(chunks) > 1 else {}
    shared = [_converted({n: v for n, v in inputs.items() if n not in axes}, one) for one in precisions]

    def computed(part: Op, own: Arrays) -> list[Arrays]:
        values = shared[0] | _converted(own, precision)
        read = {name: values[name].copy() if name in case.outputs else values[name] for name in reads}
        expected = _as_declared(case, part.reference(case.pass_, read), whole=not axes)
        if not with_magnitudes:
            return [expected]
        results = {name: v for name, v in expected.items() if name not in case.inputs} if sees_all else {}
        seen = shared[1] | _converted(own | results, np.float32)
        return [
            expected,
            part.magnitude(case.pass_, {n: v.copy() if n in case.updated else v for n, v in seen.items()}),
        ]

    if not split or not axes:
        return computed(op, {})
    totals: list[Arrays] = [{} for _ in precisions]
    lock = Lock()

    def work(rows: slice) -> None:
        def along(name: str) -> tuple[slice, ...]:
            return (*[slice(None)] * axes[name], rows)

        own = {name: values[along(name)] for name, values in inputs.items() if name in axes}
        for total, found in zip(totals, computed(split.part(rows.stop - rows.start), own), strict=True):
            for name in case.outputs.keys() & found.keys():
                with lock:
                    if name not in total:
                        total[name] = (np.empty if name in axes else np.zeros)(
                            case.outputs[name].shape, found[name].dtype
                        )
                    if name not in axes:
                        total[name] += found[name]
                if name in axes:
                    total[name][along(name)] = found[name]

    with _blas().limit(limits=1):
        thread_map(work, chunks)
    return totals


def _chunks(case: Case, split: Split) -> list[slice]:
    sizes = {name: tensor.size for name, tensor in case.tensors.items()}
    row = sum(size // split.length for name, size in sizes.items() if name in split.axes)
    # A chunk also pays for the tensors that all chunks share, so it takes enough rows to outweigh them.
    budget = max(_CHUNK, sum(size for name, size in sizes.items() if name not in split.axes))
    return spans(split.length, max(1, budget // row) if row else split.length)


def _converted(arrays: Arrays, precision: type[np.floating]) -> Arrays:
    return {n: v if v.dtype.kind in "iu" else v.astype(precision, copy=False) for n, v in arrays.items()}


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
