"""Compares every element of a kernel's output with the reference. Numbers in, a verdict out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpubench.measure.data import Data
from gpubench.ops import Arrays, Case, DType
from gpubench.ops.bounds import Bounds
from gpubench.threads import spans, thread_map

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Ruling:
    error: float
    rms_error: float
    bounds: Bounds
    failure: str | None = None


class _Chunk(NamedTuple):
    """The errors of some of an output's elements."""

    worst: float
    at: int  # the worst one's place in the output
    beyond: int  # how many are over the bound
    squares: float  # their sum


def is_within(error: float, rms_error: float, elements: int, bounds: Bounds) -> bool:
    """Whether an output with these errors passes. The mean of few elements is noisy, so it gets some room."""
    return error <= bounds.worst and rms_error <= bounds.rms * (1 + 3 / math.sqrt(elements))


def check(case: Case, outputs: Arrays, data: Data, bounds: Bounds) -> Ruling:
    """Real-valued data is held to the bounds, and integer data to equality."""
    verdict = _check(case, outputs, data, bounds)
    if verdict.failure and (instead := case.op.alternatives(case.pass_, data.inputs, outputs, data.expected)):
        return _check(case, outputs, data._replace(expected=data.expected | instead), bounds)
    return verdict


def _check(case: Case, outputs: Arrays, data: Data, bounds: Bounds) -> Ruling:
    if data.magnitudes is None:
        failures = (_unequal(name, outputs[name], data.expected[name]) for name in outputs)
        return Ruling(0.0, 0.0, Bounds(0.0), next(filter(None, failures), None))
    verdicts = []
    for name in [name for name in case.outputs if name in outputs]:
        tensor, got, expected = case.outputs[name], outputs[name], data.expected[name]
        if tensor.is_integer:
            verdicts.append(Ruling(0.0, 0.0, bounds, _unequal(name, got, expected)))
        else:
            dtype = bounds.stored_as or case.dtype_of(tensor, written=True)
            verdicts.append(_within(name, got, expected, data.magnitudes[name], dtype, bounds))
    failure = next((verdict.failure for verdict in verdicts if verdict.failure), None)
    return Ruling(max(v.error for v in verdicts), max(v.rms_error for v in verdicts), bounds, failure)


def _describe(name: str, got: np.ndarray, expected: np.ndarray, count: int, worst: int, how: str) -> str:
    place = ", ".join(str(int(index)) for index in np.unravel_index(worst, got.shape))
    values = f"{float(got.flat[worst]):.9g} instead of {float(expected.flat[worst]):.9g}"
    cause = " (the reference itself is NaN: the op's realistic() must keep its inputs where it is defined)"
    values += cause if np.isnan(expected.flat[worst]) else ""
    return f"{count:,} of {got.size:,} elements of {name} {how}; the worst is {name}[{place}] = {values}"


def _unequal(name: str, got: np.ndarray, expected: np.ndarray) -> str | None:
    flat, wanted = got.reshape(-1), expected.reshape(-1)
    count = sum(thread_map(lambda s: int(np.count_nonzero(flat[s] != wanted[s])), spans(flat.size, 16 * _CHUNK)))
    if not count:
        return None
    with np.errstate(invalid="ignore"):
        errors = np.subtract(flat, wanted, dtype=np.float32)
        worst = int(np.argmax(np.abs(errors, out=errors)))  # a NaN counts as the largest
    return _describe(name, got, expected, count, worst, "differ from the exact result")


def _within(
    name: str, got: np.ndarray, expected: np.ndarray, magnitude: np.ndarray, dtype: DType, bounds: Bounds
) -> Ruling:
    flat, wanted, scale = got.reshape(-1), expected.reshape(-1), magnitude.reshape(-1)
    if bounds.is_normwise:
        scale = np.maximum(scale, scale.mean(dtype=np.float64), dtype=np.float32)

    def measure(block: slice) -> list[_Chunk]:
        found = []
        for start in range(block.start, block.stop, _CHUNK):
            span = slice(start, min(start + _CHUNK, block.stop))
            with np.errstate(invalid="ignore", over="ignore"):
                error = np.abs((flat[span] - wanted[span]).astype(np.float32))
                if not np.isfinite(error.max()):  # an infinite loss is right where the reference's is too
                    error[flat[span] == wanted[span]] = 0
                if dtype.roundoff:
                    allowance = dtype.roundoff * np.abs(wanted[span]) + dtype.underflow
                    error = np.maximum(error - allowance, 0, dtype=np.float32)
                error /= scale[span] + np.float32(1e-30)
                at = int(np.argmax(error))
                worst = math.inf if np.isnan(error[at]) else float(error[at])
                beyond = 0 if worst <= bounds.worst else int(np.count_nonzero(~(error <= bounds.worst)))
                found.append(_Chunk(worst, start + at, beyond, float(np.square(error).sum())))
        return found

    parts = [part for block in thread_map(measure, spans(flat.size, 16 * _CHUNK)) for part in block]
    error, at, _, _ = max(parts, key=lambda part: part.worst)
    count, rms = sum(part.beyond for part in parts), math.sqrt(sum(part.squares for part in parts) / flat.size)
    failure = None
    if count:
        how = f"are beyond the error bound {bounds.worst:.1e}"
        failure = f"{_describe(name, got, expected, count, at, how)}, an error of {error:.1e}"
    elif not is_within(error, rms, flat.size, bounds):
        how = f"have a root-mean-square error of {rms:.1e}, beyond float32's {bounds.rms:.1e}"
        failure = _describe(name, got, expected, flat.size, at, how)
    return Ruling(error, rms if math.isfinite(rms) else math.inf, bounds, failure)
