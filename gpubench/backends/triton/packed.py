"""A dense layer with quantised weights.

x is [row, feature] and y [row, unit]. A block has some units of some rows, for one split of the features. The blocks go
through a group of rows before they go to the next units, so those under way share their operands in the L2 cache.
"""

import triton
import triton.language as tl

from gpubench.backends.triton.sums import finished
from gpubench.backends.triton.unpacking import block_sums


@triton.jit
def packed_product(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, w_tensor_scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    Q: tl.constexpr = C.weights
    row_blocks: tl.constexpr = (C.tokens + C.block_tokens - 1) // C.block_tokens
    in_group: tl.constexpr = C.group * ((Q.units + Q.block_units - 1) // Q.block_units)
    first_block, own, split = tl.program_id(0) // in_group * C.group, tl.program_id(0) % in_group, tl.program_id(1)
    height = tl.minimum(row_blocks - first_block, C.group)
    rows = (first_block + own % height) * C.block_tokens + tl.arange(0, C.block_tokens)
    first_unit, is_row = own // height * Q.block_units, rows < C.tokens
    total = block_sums(
        w, w_scale, w_tensor_scale, first_unit, x + rows * Q.features, x_scale + rows, C.tokens, is_row,
        split * (C.steps * Q.step), C.steps, Q,
    )  # fmt: skip
    units = first_unit + tl.arange(0, Q.block_units)
    block = finished(total, 1.0, bias, units, split, C).to(out.dtype.element_ty)
    places = split * (C.tokens * Q.units) + rows[None, :] * Q.units + units[:, None]
    tl.store(out + places, block, is_row[None, :] & (units < Q.units)[:, None])


@triton.jit
def quantise_rows(x: tl.tensor, quantised: tl.tensor, scales: tl.tensor, C: tl.constexpr) -> None:
    """Rounds x to e4m3. Scales are [group, row]. A block has some rows of one group, `width` features at a time."""
    rows, group = tl.program_id(0) * C.block_rows + tl.arange(0, C.block_rows), tl.program_id(1)
    largest, values = tl.zeros((C.block_rows,), tl.float32), tl.zeros((C.block_rows, C.width), tl.float32)
    for part in tl.static_range(C.parts):
        features = group * C.group + part * C.width + tl.arange(0, C.width)
        is_read = (rows < C.rows)[:, None] & (features < C.features)[None, :]
        values = tl.load(x + (rows[:, None] * C.features + features[None, :]), is_read, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(values), 1))
    scale = tl.div_rn(largest, 448.0)
    tl.store(scales + (group * C.rows + rows), scale, rows < C.rows)
    inverse = tl.where(scale > 2.0**-126, 1 / scale, 0.0)
    for part in tl.static_range(C.parts - 1, -1, -1):
        features = group * C.group + part * C.width + tl.arange(0, C.width)
        places = rows[:, None] * C.features + features[None, :]
        is_read = (rows < C.rows)[:, None] & (features < C.features)[None, :]
        if part < C.parts - 1:  # the last is still in registers
            values = tl.load(x + places, is_read, 0.0).to(tl.float32)
        tl.store(quantised + places, (values * inverse[:, None]).to(tl.float8e4nv), is_read)
