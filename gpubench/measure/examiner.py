"""Judges what is in a kernel's output buffers, by the cheapest means that gives the full check's answer.

Bytes that have passed before pass again. Otherwise a GPU scores them where they lie. Only a failure, which has to be
described, and what a GPU cannot score are read back and compared on the host.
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
from gpubench.measure.reference import SEEDED, Dataset, Reference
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
            {name: (buffer.loaded_digest, buffer.batch_last) for name, buffer in self._inputs.items()},
            {name: buffer.digest() for name, buffer in self._outputs.items()},
        )
        found = ledger.find(reference.page, key) or self._scored_on_device(dataset, bounds)
        if found is None:
            data = reference.data(dataset)
            verdict = check(reference.case, {name: one.values() for name, one in self._outputs.items()}, data, bounds)
            if verdict.failure:
                return verdict
            found = Errors(verdict.error, verdict.rms_error)
        ledger.add(key, found)
        if for_later_runs and reference.page:
            ledger.store(reference.page, key, found)
        return Ruling(*found, bounds)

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
            self._expected = {name: self._uploaded(dataset, name) for name in self._outputs}
        errors, rms_errors = [], []
        for name, buffer in self._outputs.items():
            dtype = bounds.stored_as or self._reference.case.dtype_of(buffer.tensor, written=True)
            error, squares = scorer(buffer.array, *self._expected[name], dtype.roundoff, dtype.underflow)
            errors.append(error)
            rms_errors.append(math.sqrt(squares / buffer.tensor.size))
            if not is_within(error, rms_errors[-1], buffer.tensor.size, bounds):
                return None
        return Errors(max(errors), max(rms_errors))

    def _uploaded(self, dataset: Dataset, name: str) -> tuple[Any, Any]:
        buffer, device = self._outputs[name], self._device

        def laid_out() -> tuple[np.ndarray, np.ndarray]:
            data = self._reference.data(dataset)
            assert data.magnitudes is not None
            return buffer.laid_out(data.expected[name], np.float64), buffer.laid_out(data.magnitudes[name], np.float32)

        def uploaded(values: np.ndarray) -> Any:
            target = device.allocate(values.nbytes)
            device.upload(target, values.reshape(-1).view(np.uint8))
            return target

        expected, magnitudes = (
            self._reference.kept((name, buffer.batch_last), laid_out) if dataset == SEEDED else laid_out()
        )
        return uploaded(expected), uploaded(magnitudes)
