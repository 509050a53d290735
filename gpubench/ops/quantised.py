"""Quantised weights: what each format stores, and what a product with them means. docs/plugin-reference.md has both.

A weight is its code's value times its scales, and nothing is rounded on the way.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike
from pydantic import BeforeValidator

from gpubench.ops import bounds
from gpubench.ops.codes import E2M1, E4M3, E8M0, INT4, INT8, Code
from gpubench.ops.fields import whole
from gpubench.ops.op import Arrays, Tensor
from gpubench.ops.precision import PRECISIONS, Precision

DEFAULT_GROUP = 128
_FP8_SM = 89
_CHUNK, _MOST_CHUNK_UNITS = 1 << 16, 512  # the weights that are dequantised at once, and the units for a long batch
_DEVIATIONS = 6  # of a sum of roundings, in roundoffs over the root of its terms; one standard deviation is about 0.7


@dataclass(frozen=True)
class Format:
    name: str
    code: Code
    group: int | None = None  # the features that share a scale, where the format fixes them
    block_units: int = 1  # the units that share a scale
    scale_code: Code | None = None  # None: float32 for fp8, and otherwise 16 bits
    has_tensor_scale: bool = False

    @property
    def is_integer(self) -> bool:
        """Whether a layer chooses its `group`."""
        return self.code in (INT4, INT8)

    @property
    def quantises_activations(self) -> bool:
        """To e4m3 too, with a scale for as many features as a weight's covers."""
        return self.code == E4M3

    def beyond(self, sm: int, dtype: str) -> str | None:
        """Why a GPU of this generation does not multiply activations of this dtype by such weights, if it does not."""
        if self.quantises_activations and sm < _FP8_SM:
            return f"{self.name} weights need sm_{_FP8_SM} or later; this GPU is sm_{sm}"
        if dtype in ("float32", "tf32"):
            return f"on a GPU, {self.name} weights take 16-bit activations, not {dtype}; add --dtype bfloat16"
        return None


FORMATS = {
    one.name: one
    for one in (
        Format("int4", INT4),
        Format("int8", INT8),
        Format("mxfp4", E2M1, 32, scale_code=E8M0),
        Format("nvfp4", E2M1, 16, scale_code=E4M3, has_tensor_scale=True),
        Format("fp8", E4M3),
        Format("fp8_block", E4M3, 128, block_units=128),
    )
}


def format_name(word: Any) -> str:
    """The format that a word names, in any letter case; ValueError if none."""
    if (name := str(word).strip().lower()) not in FORMATS:
        raise ValueError(f"the format {word!r:.60} is not supported; choose from {', '.join(FORMATS)}")
    return name


def multiplied_in(dtype: str, weights: object) -> str:
    """The dtype whose peak limits a product with these weights, which are None if they are plain."""
    chosen = FORMATS.get(str(weights))
    return "float8_e4m3" if chosen and chosen.quantises_activations else dtype


FormatName = Annotated[str, BeforeValidator(format_name)]


def with_default_group(fields: Any) -> Any:
    """An op's fields with a `group` for an integer format and none for another, so that a case has one key."""
    chosen = FORMATS.get(str(fields.get("weights")).strip().lower()) if isinstance(fields, dict) else None
    if chosen is None or whole(fields.get("group")) not in (None, chosen.group):
        return fields
    return fields | {"group": DEFAULT_GROUP if chosen.is_integer else None}


def require_storable(weights: str | None, group: int | None, features: int, what: str = "features") -> None:
    """ValueError naming the field, if rows of so many features cannot be stored so."""
    if weights is None:
        if group is not None:
            raise ValueError("group: it is for int4 and int8 weights, and this layer sets no weights")
        return
    chosen = FORMATS[weights]
    if chosen.is_integer:
        group = group or DEFAULT_GROUP
        if features % group:
            fitting = math.gcd(features, group)
            raise ValueError(f"group: {group} does not divide the {features} {what}, as {fitting} does")
        if group % chosen.code.per_byte:
            raise ValueError(f"group: int4 has two weights a byte, so a group must be even, got {group}")
    elif group not in (None, chosen.group):
        shared = f"every {chosen.group} features" if chosen.group else "each unit"
        raise ValueError(f"group: {weights} has a scale for {shared}, got {group}; only int4 and int8 take a group")
    elif chosen.group and features % chosen.group and not chosen.quantises_activations:
        raise ValueError(f"weights: {weights} has blocks of {chosen.group}, which do not divide the {features} {what}")


@dataclass(frozen=True)
class Quantised:
    """A matrix of [units, features], or with more axes before those a stack of them, such as a layer's experts.

    It is stored as `name`, `name_scale` and for nvfp4 `name_tensor_scale`. `at` picks a matrix from a stack.
    """

    format: Format
    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    group: int  # the features that share a scale. Only fp8_block may end a row with fewer

    @classmethod
    def of(
        cls, weights: str, group: int | None, name: str, shape: tuple[int, ...], axes: tuple[str, ...]
    ) -> "Quantised":
        chosen = FORMATS[weights]
        shared = group or DEFAULT_GROUP if chosen.is_integer else chosen.group or shape[-1]
        return cls(chosen, name, shape, axes, shared)

    @property
    def units(self) -> int:
        return self.shape[-2]

    @property
    def features(self) -> int:
        return self.shape[-1]

    @property
    def groups(self) -> int:
        return -(-self.features // self.group)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, f"{self.name}_scale", *[f"{self.name}_tensor_scale"] * self.format.has_tensor_scale

    @property
    def has_whole_blocks(self) -> bool:
        """Whether the scales run along the units' axis, with `format.block_units` units to each of their rows."""
        return self.units % self.format.block_units == 0

    def tensors(self) -> dict[str, Tensor]:
        chosen, code, (*stack, unit, feature) = self.format, self.format.code, self.axes
        count, limit = self.shape[:-2], self.features**-0.5 / code.largest
        packed = (*count, self.units, self.features // code.per_byte)
        scale = Tensor(
            (*count, -(-self.units // chosen.block_units), self.groups),
            "matrix",
            E4M3.largest if chosen.has_tensor_scale else limit,
            always_float32=chosen.quantises_activations,
            axes=(*stack, unit if self.has_whole_blocks else f"{unit}_block", f"{feature}_group"),
            code=chosen.scale_code,
            is_scale=True,
        )
        overall = Tensor((*count, 1), "matrix", limit / E4M3.largest, True, axes=(*stack, "tensor"), is_scale=True)
        stored = Tensor(packed, "matrix", code.largest, axes=self.axes, code=code), scale, overall
        return dict(zip(self.names, stored, strict=False))

    @property
    def stored_bytes(self) -> int:
        """Those of its codes and scales together."""
        return sum(one.size * (1 if one.code else 4 if one.always_float32 else 2) for one in self.tensors().values())

    def dequantised(
        self, arrays: Arrays, dtype: DTypeLike = np.float64, at: Any = ..., units: slice = slice(None),
        absolute: bool = False,
    ) -> np.ndarray:  # fmt: skip
        """The weights' values, or with `absolute` their magnitudes. The arrays may hold only the first units."""
        chosen, (stored, scales, *overall) = self.format, (arrays[name][at] for name in self.names)
        scales = scales[..., np.arange(stored.shape[-2])[units] // chosen.block_units, :]
        scales = chosen.scale_code.decode(scales, dtype) if chosen.scale_code else scales.astype(dtype)
        scales = scales * overall[0].astype(dtype)[..., None] if overall else scales
        values = chosen.code.decode(stored[..., units, :], dtype, absolute)
        if self.features % self.group:
            return np.asanyarray(values * np.repeat(scales, self.group, -1)[..., : self.features])
        grouped = values.reshape(*scales.shape, self.group)
        return np.multiply(grouped, scales[..., None], out=grouped).reshape(values.shape)

    def product(self, x: np.ndarray, arrays: Arrays, at: Any = ..., absolute: bool = False) -> np.ndarray:
        """[rows, features] times one matrix's transpose, in x's precision. It holds few dequantised weights at once."""
        units, step = arrays[self.name].shape[-2], max(1, _CHUNK // self.features, min(len(x), _MOST_CHUNK_UNITS))
        part = partial(self.dequantised, arrays, x.dtype, at, absolute=absolute)
        return np.concatenate([x @ part(slice(first, first + step)).T for first in range(0, units, step)], 1)

    def quantisable(self, x: np.ndarray) -> np.ndarray:
        """Activations near these, of which the format's quantising loses nothing.

        For fp8, each group becomes e4m3 values times a power of two, with one of them at e4m3's largest. Its scale is
        then that power however a kernel works it out. Whole numbers stay whole, as the largest becomes at least 7.
        """
        if not self.format.quantises_activations:
            return x
        rows = x.reshape(-1, self.features)
        padded = np.pad(rows, ((0, 0), (0, -self.features % self.group))).reshape(-1, self.group)
        sizes = np.abs(padded)
        largest = sizes.max(1, keepdims=True)
        least = 7 if (x == np.rint(x)).all() else 2.0**-100
        scales = np.exp2(np.ceil(np.log2(np.maximum(largest, least) / E4M3.largest))).astype(np.float32)
        rounded = (padded / scales).astype(E4M3.storage).astype(np.float32)
        rounded[np.abs(rounded) < 1] = 0  # so that a scale of twice the size makes no subnormals
        # Of several that are equally large, any may become the largest.
        lots = np.random.default_rng(self.group).integers(1, 256, padded.shape, np.uint8)
        top = np.arange(len(padded)), np.argmax((sizes == largest) * lots, 1)
        rounded[top] = np.sign(padded[top]) * E4M3.largest
        return np.ascontiguousarray((rounded * scales).reshape(len(rows), -1)[:, : self.features]).reshape(x.shape)

    def error_bounds(self, plain: bounds.Bounds, precision: Precision) -> bounds.Bounds:
        """Those of one product with it, from those of the same product with plain weights.

        A right kernel may round each dequantised weight to the activations' dtype, as tensor cores need it to.
        """
        roundoff = precision.operand_roundoff * min(1, _DEVIATIONS / math.sqrt(self.features))
        worst = plain.worst + max(roundoff, 2 * bounds.ROUNDOFF)
        if self.format.quantises_activations:  # a sum of fp8 products lasts until its scale changes
            worst += bounds.sum_bounds(self.group, 0, PRECISIONS["float8_e4m3"], True).worst
        return replace(plain, worst=worst, rms=math.inf)
