"""Device memory with a guard band on either side."""

import math

import numpy as np

from gpubench.devices import Device
from gpubench.measure.layout import batch_last_shape, from_batch_last, to_batch_last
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
        self, device: Device, case: Case, tensor: Tensor, batch_last: bool, is_read: bool, is_written: bool
    ) -> None:
        shape = batch_last_shape(tensor) if batch_last else tensor.shape
        super().__init__(device, shape, case.storage(tensor, is_written), is_input=not is_written)
        self.tensor, self.batch_last, self._format = tensor, batch_last, case.dtype_of(tensor, is_written)
        # What a tensor that is updated in place held at first.
        self._original = device.allocate(self._bytes.size) if is_read and is_written else None

    def set(self, values: np.ndarray | None) -> None:
        """Loads values given in PyTorch's layout, or zeros if None."""
        if values is None:
            self._device.fill(self._bytes, 0)
        else:
            values = values / self._format.scale(values) if self._format.scaled_to else values
            with self._device.filling(self._bytes) as raw:
                self._lay_out(values, raw.view(self._dtype).reshape(self._shape))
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

    def laid_out(self, values: np.ndarray, dtype: type) -> np.ndarray:
        """A copy on the host in this buffer's layout."""
        target: np.ndarray = np.empty(self._shape, dtype)
        self._lay_out(values, target)
        return target

    def _lay_out(self, values: np.ndarray, target: np.ndarray) -> None:
        if self.batch_last:
            to_batch_last(self.tensor, values.reshape(self.tensor.shape), target)
        else:
            target[...] = values.reshape(self._shape)

    def values(self) -> np.ndarray:
        """The contents in PyTorch's layout. On a CPU this may be the buffer's own memory."""
        values = from_batch_last(self.tensor, self.read()) if self.batch_last else self.read()
        if self.tensor.touched:
            values = np.where(values.view(np.int32) == -1, np.float32(0), values)  # still poisoned
        return values if self.tensor.is_integer else values.astype(np.float32, copy=False)
