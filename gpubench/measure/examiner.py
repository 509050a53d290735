"""Judges what is in a kernel's output buffers, by the cheapest means that gives the full check's answer.

Bytes that have passed before pass again. Where the data's rows repeat and the output's do too, bit for bit, its first
rows stand for all. Otherwise a GPU scores the output where it lies. Only a failure, which has to be described, and what
is left over are compared whole on the host.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpubench.devices import Device
from gpubench.files import digest
from gpubench.measure.buffers import TensorBuffer
from gpubench.measure.check import Ruling, check, is_within
from gpubench.measure.ledger import Errors
from gpubench.measure.reference import Dataset, Reference
from gpubench.ops.bounds import Bounds

_BYTES_TO_SCORE = 12  # an element: its float64 value and its float32 magnitude


class Examiner:
    def __init__(
        self,
        device: Device,
        reference: Reference,
        inputs: Mapping[str, TensorBuffer],
        outputs: Mapping[str, TensorBuffer],
    ) -> None:
        self._device, self._reference, self._inputs, self._outputs = device, reference, inputs, outputs
        self._expected: dict[str, tuple[Any, Any]] = {}  # on the device

    def forget(self) -> None:
        """The inputs are about to change."""
        self._expected = {}

    def examine(self, dataset: Dataset, bounds: Bounds, for_later_runs: bool) -> Ruling:
        reference, ledger = self._reference, self._reference.ledger
        key = digest(
            repr(reference.case),
            (dataset.name, dataset.is_exact, reference.whole_layer),
            bounds,
            {name: (buffer.loaded_digest, buffer.layout.order(buffer.tensor)) for name, buffer in self._inputs.items()},
            {name: (buffer.digest(), buffer.layout.order(buffer.tensor)) for name, buffer in self._outputs.items()},
        )
        shortcut = self._scored_on_device if reference.part(dataset) == reference.case else self._scored_by_period
        found = ledger.find(reference.page, key) or shortcut(dataset, bounds)
        if found is None:
            data = reference.whole_data(dataset)
            verdict = check(reference.case, {name: one.values() for name, one in self._outputs.items()}, data, bounds)
            if verdict.failure:
                return verdict
            found = Errors(verdict.error, verdict.rms_error)
        ledger.add(key, found)
        if for_later_runs and reference.page:
            ledger.store(reference.page, key, found)
        return Ruling(*found, bounds)

    def _scored_by_period(self, dataset: Dataset, bounds: Bounds) -> Errors | None:
        """None unless every output repeats its first rows, and those are within the bounds."""
        part, firsts = self._reference.part(dataset), {}
        for name, buffer in self._outputs.items():
            if (first := buffer.period(part.outputs[name])) is None:
                return None
            firsts[name] = first
        verdict = check(part, firsts, self._reference.data(dataset), bounds)
        return None if verdict.failure else Errors(verdict.error, verdict.rms_error)

    def _scored_on_device(self, dataset: Dataset, bounds: Bounds) -> Errors | None:
        """None unless every output was scored there and is within the bounds."""
        scorer, tensors = self._device.scorer, [buffer.tensor for buffer in self._outputs.values()]
        if (
            not scorer
            or dataset.is_exact
            or bounds.is_normwise
            or any(tensor.is_integer or tensor.touched for tensor in tensors)
        ):
            return None
        if not self._expected:
            # Half is left for the workspaces of the tiles to come.
            if _BYTES_TO_SCORE * sum(tensor.size for tensor in tensors) > self._device.free_bytes() // 2:
                return None
            _, expected, magnitudes = self._reference.data(dataset)
            assert magnitudes is not None
            self._expected = {
                name: (one.uploaded(expected[name], np.dtype(float)), one.uploaded(magnitudes[name], np.dtype("f4")))
                for name, one in self._outputs.items()
            }
        errors, rms_errors = [], []
        for name, buffer in self._outputs.items():
            dtype = bounds.stored_as or self._reference.case.dtype_of(buffer.tensor, written=True)
            error, squares = scorer(buffer.array, *self._expected[name], dtype.roundoff, dtype.underflow)
            errors.append(error)
            rms_errors.append(math.sqrt(squares / buffer.tensor.size))
            if not is_within(error, rms_errors[-1], buffer.tensor.size, bounds):
                return None
        return Errors(max(errors), max(rms_errors))
