"""Device memory with a guard band on either side."""

import math
from typing import Any

import numpy as np

from gpubench.backends.layouts import Layout
from gpubench.devices import Device
from gpubench.measure.layout import in_pytorchs_layout, pieces
from gpubench.measure.repeats import period_of
from gpubench.ops import Case, Tensor

GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float format, and no valid index
# Around outputs: a finite number, since adding to a NaN would leave its bits as they were.
_FENCE = 0x4B


class Buffer:
    """An array between two guard bands. An input's guards are NaN, so that reading them spoils the result."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype, is_input: bool = False) -> None:
        self._device, self._shape, self._dtype = device, shape, dtype
        self._guard = POISON if is_input else _FENCE
        self.loaded_digest = ""  # of what was last put in
        size = math.prod(shape) * dtype.itemsize
        block = device.allocate(size + 2 * GUARD_BYTES)
        self._bytes = block[GUARD_BYTES : GUARD_BYTES + size]
        self._guards = {"before": block[:GUARD_BYTES], "after": block[GUARD_BYTES + size :]}
        self.array = self._bytes.view(dtype).reshape(shape)
        self._raise_guards()

    def _raise_guards(self) -> None:
        for guard in self._guards.values():
            self._device.fill(guard, self._guard)

    def poison(self) -> None:
        self._device.fill(self._bytes, POISON)
        self._raise_guards()

    def read(self) -> np.ndarray:
        return self._device.download(self._bytes).view(self._dtype).reshape(self._shape)

    def digest(self) -> str:
        return self._device.digest(self._bytes)

    def is_unchanged(self) -> bool:
        return self.digest() == self.loaded_digest

    def breach(self) -> str | None:
        """Which side's guard was written to, if either."""
        guards = self._guards.items()
        return next((side for side, guard in guards if (self._device.download(guard) != self._guard).any()), None)


class TensorBuffer(Buffer):
    """Holds a tensor in a kernel's layout, and gives and takes it in PyTorch's."""

    def __init__(
        self, device: Device, case: Case, tensor: Tensor, layout: Layout, is_read: bool, is_written: bool
    ) -> None:
        shape = layout.shape(tensor)
        super().__init__(device, shape, case.storage(tensor, is_written), is_input=not is_written)
        self.tensor, self.layout, self._format = tensor, layout, case.dtype_of(tensor, is_written)
        # What a tensor that is updated in place held at first.
        self._original = device.allocate(self._bytes.size) if is_read and is_written else None

    def set(self, values: np.ndarray | None) -> None:
        """Loads values given in PyTorch's layout, or zeros if None. If they have too few rows, those repeat."""
        if values is None:
            self._device.fill(self._bytes, 0)
        else:
            values = values / self._format.scale(values) if self._format.scaled_to else values
            values = values.view(self._dtype) if self.tensor.code else values
            self._write(values, self._bytes, self._dtype)
            self.loaded_digest = self.digest()
        if self._original is not None:
            self._device.copy(self._original, self._bytes)
        self._raise_guards()

    def poison(self) -> None:
        """A tensor that is updated in place is put back as it was instead."""
        if self._original is None:
            super().poison()
        else:
            self._device.copy(self._bytes, self._original)

    def uploaded(self, values: np.ndarray, dtype: np.dtype) -> Any:
        """New bytes on the device that hold these values in this buffer's layout."""
        target = self._device.allocate(self.tensor.size * dtype.itemsize)
        self._write(values, target, dtype)
        return target

    def _write(self, values: np.ndarray, target: Any, dtype: np.dtype) -> None:
        for span, write in pieces(self.tensor, values, self.layout, dtype):
            with self._device.filling(target[span.start * dtype.itemsize : span.stop * dtype.itemsize]) as raw:
                write(raw.view(dtype))

    def values(self) -> np.ndarray:
        """The contents in PyTorch's layout. On a CPU this may be the buffer's own memory."""
        return self._as_values(self.tensor, self.read())

    def period(self, part: Tensor) -> np.ndarray | None:
        """The values of the first rows, which make up `part`, if all of the others repeat them bit for bit."""
        first = period_of(self.read(), self.layout.shape(part))
        return None if first is None else self._as_values(part, first)

    def _as_values(self, tensor: Tensor, stored: np.ndarray) -> np.ndarray:
        if tensor.touched:
            stored = np.where(stored.view(np.int32) == -1, np.float32(0), stored)  # still poisoned
        dtype = stored.dtype if tensor.is_integer else np.dtype(np.float32)
        return in_pytorchs_layout(tensor, stored, self.layout, dtype)
