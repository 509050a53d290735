"""The number formats that a case can run in."""

import math
from dataclasses import dataclass

import numpy as np

_ML_DTYPES = {"bfloat16": "bfloat16", "float8_e4m3": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}


@dataclass(frozen=True)
class DType:
    name: str
    itemsize: int
    roundoff: float  # the largest relative error of storing a float32 result
    underflow: float = 0.0  # the largest absolute error of storing a subnormal one
    # For a format whose tensors come with a scale: a tensor's values over its scale are at most this.
    scaled_to: float | None = None

    @property
    def storage(self) -> np.dtype:
        if self.name not in _ML_DTYPES:
            return np.dtype(f"f{self.itemsize}")
        import ml_dtypes  # which takes a second

        return np.dtype(getattr(ml_dtypes, _ML_DTYPES[self.name]))

    def scale(self, values: np.ndarray) -> np.float32:
        """What a tensor's stored elements are multiplied by. A power of two, so that multiplying rounds nothing."""
        largest = max(float(values.max()), -float(values.min())) if self.scaled_to else 0
        return np.float32(2.0 ** math.ceil(math.log2(largest / self.scaled_to)) if self.scaled_to and largest else 1)

    def round(self, values: np.ndarray) -> np.ndarray:
        """The float32 values nearest to these that an operand of this dtype can hold."""
        if self.name == "tf32":
            bits = values.astype(np.float32).view(np.uint32)
            return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
        if self.scaled_to:
            scale = self.scale(values)
            return (values / scale).astype(self.storage).astype(np.float32) * scale
        return values.astype(self.storage, copy=False).astype(np.float32, copy=False)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float32", 4, 0.0),
        DType("tf32", 4, 0.0),
        DType("float16", 2, 2.0**-11, 2.0**-25),
        DType("bfloat16", 2, 2.0**-8),
        DType("float8_e4m3", 1, 2.0**-4, scaled_to=448),
        DType("float8_e5m2", 1, 2.0**-3, scaled_to=57344),
    )
}
