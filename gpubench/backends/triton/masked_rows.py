"""Prepares an fp8 dense layer's dy, as [row][unit]: writes it with the ReLU's mask applied, and sums it for the bias.

A program owns block_rows by block_columns, and writes its sums to sums[block of rows][unit].
"""

import triton
import triton.language as tl


@triton.jit
def masked_rows(
    dy: tl.tensor, y: tl.tensor, scale: tl.tensor, masked: tl.tensor, sums: tl.tensor, C: tl.constexpr
) -> None:
    across: tl.constexpr = (C.units + C.block_columns - 1) // C.block_columns
    part = tl.program_id(0) // across
    rows = part * C.block_rows + tl.arange(0, C.block_rows)
    units = tl.program_id(0) % across * C.block_columns + tl.arange(0, C.block_columns)
    at, valid = rows[:, None] * C.units + units[None, :], (rows < C.rows)[:, None] & (units < C.units)[None, :]
    values = tl.load(dy + at, valid, 0.0).to(tl.float32)
    if C.masked:
        values = tl.where(tl.load(y + at, valid, 0.0) > 0, values, 0.0)
        tl.store(masked + at, values.to(masked.dtype.element_ty), valid)
    if C.sums:
        tl.store(sums + part * C.units + units, tl.sum(values, 0) * tl.load(scale), units < C.units)
