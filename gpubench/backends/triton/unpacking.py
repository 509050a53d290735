"""Loads tiles of quantised weights and unpacks them in registers, for any program that multiplies by them.

A block's sums are [unit, row], since wgmma takes only its left operand from registers. With few rows the weights are
the right operand instead, which gets mma.sync on every GPU, and there each thread reads whole words of them. Scales
lie as [group, unit], which makes a step's scales neighbours in memory.
"""

import math

import triton
import triton.language as tl

from gpubench.backends.layouts import Layout
from gpubench.backends.triton.constants import Frozen
from gpubench.ops import Case, Tensor
from gpubench.ops.quantised import Quantised

FEW_ROWS = 32  # of a block


class _ScalesByGroup(Layout):
    def order(self, tensor: Tensor) -> tuple[int, ...]:
        axes = super().order(tensor)
        return (*axes[:-2], *axes[:-3:-1]) if tensor.is_scale else axes


SCALES_BY_GROUP = _ScalesByGroup()  # the `buffer_layout` of a kernel that uses this module


def stored_pointers(matrix: Quantised, case: Case) -> tuple[str, str, str]:
    """The dtypes of `w`, `w_scale` and `w_tensor_scale`, for a program's `Specialised`."""
    codes = {"int8": "int8", "e4m3": "float8_e4m3"}
    scale = "uint8" if matrix.format.scale_code else case.dtype_of(matrix.tensors()[matrix.names[1]]).name
    return codes.get(matrix.format.code.name, "uint8"), scale, "float32"


def unpacking(matrix: Quantised, step: int, block_units: int, is_aligned: bool = True, reach: int = 0) -> Frozen:
    """The constants Q, for blocks of so many units that take `step` features at a time.

    `is_aligned` says that every block starts at a multiple of its units. `reach` is where the last split of the
    features ends, if that is past the last step.
    """
    chosen = matrix.format
    # With one scale a step, Triton would send the unpacked weights through shared memory on their way to wgmma.
    span = math.gcd(matrix.group, step if chosen.quantises_activations else step // 2)
    return Frozen(
        code=chosen.code.name,
        per_byte=chosen.code.per_byte,
        scale_code=chosen.scale_code.name if chosen.scale_code else "",
        has_tensor_scale=chosen.has_tensor_scale,
        is_fp8=chosen.quantises_activations,
        units=matrix.units,
        features=matrix.features,
        group=matrix.group,
        groups=matrix.groups,
        scale_units=chosen.block_units,
        scale_pitch=-(-matrix.units // chosen.block_units),
        step=step,
        block_units=block_units,
        few_rows=FEW_ROWS,
        span=span,  # of a step's features, that are sure to share a scale
        shares_a_scale=is_aligned and chosen.block_units % block_units == 0,  # all of a block's units do
        is_scaled_last=matrix.groups == 1,
        whole_units=is_aligned and matrix.units % block_units == 0,
        whole_steps=matrix.features % step == 0 and reach <= matrix.features,
    )


@triton.jit
def _nibble_pairs(packed: tl.tensor) -> tl.tensor:
    """A word for each byte, with one of its nibbles at the bottom of each half."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 low, high;
        and.b32 low, $4, 0x0f0f0f0f; shr.u32 high, $4, 4; and.b32 high, high, 0x0f0f0f0f;
        prmt.b32 $0, low, high, 0x8480; prmt.b32 $1, low, high, 0x8581;
        prmt.b32 $2, low, high, 0x8682; prmt.b32 $3, low, high, 0x8783; }""",
        "=r,=r,=r,=r,r", [packed], tl.uint32, True, 4,
    )  # fmt: skip


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    low, high = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.uint16, tl.uint16), True, 1
    )  # fmt: skip
    return tl.interleave(low, high).to(DTYPE, bitcast=True)


@triton.jit
def decoded(stored: tl.tensor, DTYPE: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """The values of some codes. They are moved into a float's bits, since a GPU converts integers slowly."""
    is_half: tl.constexpr = DTYPE.is_fp16()
    unit: tl.constexpr = 0x6400 if is_half else 0x4300  # 1,024 or 128, whose last bit is worth 1
    if CODE == "int4":
        biased = _halves(_nibble_pairs(stored) | unit * 0x10001, DTYPE)
        return biased - tl.full((), 1024 + 8 if is_half else 128 + 8, DTYPE)
    elif CODE == "e2m1":  # its sign goes to the sign, and the rest to the foot of the exponent
        pairs = _nibble_pairs(stored)
        bits = (pairs << 9) & 0x0E000E00 | (pairs << 12) & 0x80008000 if is_half else (pairs * 0x1040) & 0x81C081C0
        return _halves(bits, DTYPE) * tl.full((), 2.0**14 if is_half else 2.0**126, DTYPE)
    else:  # int8 is its low seven bits, less its top one
        low, top = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b; prmt.b32 a, $4, $5, 0x4140; prmt.b32 b, $4, $5, 0x4342;
            and.b32 $0, a, 0xff7fff7f; and.b32 $1, b, 0xff7fff7f;
            and.b32 $2, a, 0xff80ff80; and.b32 $3, b, 0xff80ff80; }""",
            "=r,=r,=r,=r,r,r", [stored, tl.full(stored.shape, unit >> 8, tl.int8)], (tl.int16, tl.int16), True, 4,
        )  # fmt: skip
        return low.to(DTYPE, bitcast=True) - top.to(DTYPE, bitcast=True)


@triton.jit
def load_codes(w: tl.tensor, first_unit: tl.tensor, first: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """The stored bytes of a block's units, for the step that starts at feature `first`."""
    pitch: tl.constexpr = Q.features // Q.per_byte
    units = first_unit + tl.arange(0, Q.block_units)
    places = tl.multiple_of(first // Q.per_byte, Q.step // Q.per_byte) + tl.arange(0, Q.step // Q.per_byte)
    pointers = w + (units[:, None] * pitch + places[None, :])
    if Q.whole_units and Q.whole_steps:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (units < Q.units)[:, None] & (places < pitch)[None, :], 0.0)


@triton.jit
def load_scales(w_scale: tl.tensor, first_unit: tl.tensor, first: tl.tensor, Q: tl.constexpr) -> tl.tensor:
    """A step's scales as they are stored, [unit, span]. Past the last feature they are the last group's."""
    spans: tl.constexpr = 1 if Q.is_scaled_last else Q.step // Q.span
    units = first_unit + tl.arange(0, 1 if Q.shares_a_scale else Q.block_units)
    groups = tl.minimum((first + tl.arange(0, spans) * Q.span) // Q.group, Q.groups - 1)
    pointers = w_scale + (groups[None, :] * Q.scale_pitch + (units // Q.scale_units)[:, None])
    if Q.whole_units:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (units < Q.units)[:, None], 0.0)


@triton.jit
def _scale_values(stored: tl.tensor, DTYPE: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    if Q.scale_code == "e8m0":
        if DTYPE.is_bf16():
            return (stored.to(tl.uint16) << 7).to(DTYPE, bitcast=True)
        else:
            return (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True).to(DTYPE)
    elif Q.scale_code == "e4m3":  # which has no sign here, and no instruction before sm_89
        return ((stored.to(tl.uint16) << 7).to(tl.float16, bitcast=True) * tl.full((), 256, tl.float16)).to(DTYPE)
    else:
        return stored.to(DTYPE)


@triton.jit
def unpacked(stored: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    """A step's weights in 16 bits, [unit, feature], but for the scales that `finished_sums` applies."""
    values = decoded(stored, DTYPE, Q.code)
    if Q.is_scaled_last:
        return values
    else:
        spread = _scale_values(scales, DTYPE, Q)[:, :, None].broadcast_to(Q.block_units, Q.step // Q.span, Q.span)
        return values * spread.reshape(Q.block_units, Q.step)


@triton.jit
def added(
    total: tl.tensor, stored: tl.tensor, scales: tl.tensor, x: tl.tensor, x_scales: tl.tensor, Q: tl.constexpr
) -> tl.tensor:
    """The sums after one more step. `x` is [feature, row], and for fp8 it is quantised and has a scale for each row."""
    if not Q.is_fp8 and x.shape[1] <= Q.few_rows:
        return tl.dot(x.T, unpacked(stored, scales, x.dtype, Q).T, total.T).T
    elif not Q.is_fp8:
        return tl.dot(unpacked(stored, scales, x.dtype, Q), x, total)
    elif Q.is_scaled_last:
        return total + tl.dot(stored, x) * x_scales[None, :]
    else:
        return total + tl.dot(stored, x) * (scales * x_scales[None, :])


@triton.jit
def finished_sums(
    total: tl.tensor, w_scale: tl.tensor, w_tensor_scale: tl.tensor, first_unit: tl.tensor, Q: tl.constexpr
) -> tl.tensor:
    """Applies the scales that are the same for all of a unit's features."""
    if Q.is_scaled_last:
        total *= _scale_values(load_scales(w_scale, first_unit, 0, Q), tl.float32, Q)
    if Q.has_tensor_scale:
        total *= tl.load(w_tensor_scale)
    return total


@triton.jit
def block_sums(
    w: tl.tensor, w_scale: tl.tensor, w_tensor_scale: tl.tensor, first_unit: tl.tensor, x_rows: tl.tensor,
    x_scales: tl.tensor, X_SCALE_PITCH: tl.constexpr, is_row: tl.tensor, start: tl.tensor, STEPS: tl.constexpr,
    Q: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[unit, row] in float32: a block of one matrix's units times some rows, over STEPS steps from feature `start`.

    `x_rows` points to each row's first feature. For fp8 the rows are quantised, and `x_scales` points to each one's
    first scale, with the next X_SCALE_PITCH further on. A step may lie past the last feature unless Q.whole_steps.
    """
    total = tl.zeros((Q.block_units, x_rows.shape[0]), tl.float32)
    # Scales are too few for Triton's asynchronous copies, so each step loads those of the next.
    scales, row_scales = load_scales(w_scale, first_unit, start, Q), tl.zeros(x_rows.shape, tl.float32)
    if Q.is_fp8:
        row_scales = tl.load(x_scales + start // Q.group * X_SCALE_PITCH, is_row, 0.0)
    for step in range(STEPS):
        first = tl.multiple_of(start + step * Q.step, Q.step)
        next_scales, next_row_scales = scales, row_scales
        if not Q.is_scaled_last:
            next_scales = load_scales(w_scale, first_unit, first + Q.step, Q)
            if Q.is_fp8:
                group = tl.minimum((first + Q.step) // Q.group, Q.groups - 1)
                next_row_scales = tl.load(x_scales + group * X_SCALE_PITCH, is_row, 0.0)
        features = first + tl.arange(0, Q.step)
        is_read = is_row[None, :] if Q.whole_steps else is_row[None, :] & (features < Q.features)[:, None]
        x = tl.load(x_rows[None, :] + features[:, None], is_read, 0.0)
        total = added(total, load_codes(w, first_unit, first, Q), scales, x, row_scales, Q)
        scales, row_scales = next_scales, next_row_scales
    return finished_sums(total, w_scale, w_tensor_scale, first_unit, Q)
