"""Either product of a mixture of experts.

A block has one batch of pairs (see routing.py), and some rows of that expert's weights; if they are a gate's, their
partners too. Its sums are [row, pair], so that a few tokens fill a tensor core's narrow side. It gathers its operand's
rows and scatters its results by the pairs' numbers, so nothing is ever moved into sorted order. The blocks go through a
group of batches before they go to the next rows, so those under way share their operands in the L2 cache.
"""

import triton
import triton.language as tl

from gpubench.backends.triton.routing import batch_at, pairs_of
from gpubench.backends.triton.unpacking import block_sums


@triton.jit
def _activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "relu":
        return tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu6":
        return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif FUNCTION == "gelu":
        return x * (0.5 + 0.5 * tl.erf(x * 0.70710678))
    elif FUNCTION == "gelu_tanh":
        return x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif FUNCTION == "silu":
        return x * tl.sigmoid(x)
    elif FUNCTION == "sigmoid":
        return tl.sigmoid(x)
    elif FUNCTION == "tanh":
        return 2 * tl.sigmoid(2 * x) - 1
    else:
        tl.static_assert(FUNCTION == "hardswish")
        return x * tl.clamp(x / 6 + 0.5, 0.0, 1.0)


@triton.jit
def _plain_sums(w: tl.tensor, rows: tl.tensor, x_rows: tl.tensor, is_pair: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The rows' sums, and their partners' if there are any. Rows past the last repeat the first."""
    steps = tl.arange(0, C.step)
    weights = w + ((rows % C.outputs)[:, None] * C.depth + steps[None, :])
    operands = x_rows[None, :] + steps[:, None]
    sums = tl.zeros((C.block_rows, x_rows.shape[0]), tl.float32)
    others = sums
    for first in range(0, C.depth, C.step):
        exists = tl.full((C.step,), True, tl.int1) if C.depth % C.step == 0 else first + steps < C.depth
        x = tl.load(operands + first, exists[:, None] & is_pair[None, :], 0.0)
        sums = tl.dot(tl.load(weights + first, exists[None, :], 0.0), x, sums, C.precision)
        if C.gated:
            partners = tl.load(weights + (first + C.outputs * C.depth), exists[None, :], 0.0)
            others = tl.dot(partners, x, others, C.precision)
    return sums, others


@triton.jit
def _block(
    operand: tl.tuple, layer: tl.tuple, out: tl.tensor, first_row: tl.tensor, pairs: tl.tensor,
    count: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    x, x_scale = operand
    w, w_scale, w_tensor_scale, bias = layer
    rows, is_pair = first_row + tl.arange(0, C.block_rows), tl.arange(0, pairs.shape[0]) < count
    sources = pairs // C.pairs_a_row
    x_rows = x + sources.to(tl.int64) * C.depth
    if C.is_packed:
        steps: tl.constexpr = (C.depth + C.step - 1) // C.step
        sums = block_sums(
            w, w_scale, w_tensor_scale, first_row, x_rows, x_scale + sources, C.x_rows, is_pair, 0, steps, C.weights
        )
        if C.gated:
            others = block_sums(
                w, w_scale, w_tensor_scale, first_row + C.outputs, x_rows, x_scale + sources, C.x_rows, is_pair, 0,
                steps, C.weights,
            )  # fmt: skip
    else:
        sums, others = _plain_sums(w, rows, x_rows, is_pair, C)
    if C.bias:
        sums += tl.load(bias + rows, rows < C.outputs, 0.0).to(tl.float32)[:, None]
        if C.gated:
            others += tl.load(bias + C.outputs + rows, rows < C.outputs, 0.0).to(tl.float32)[:, None]
    if C.is_up:
        sums = _activated(sums, C.function)
        if C.gated:
            sums *= others
        if C.precision == "tf32":  # which is cut, so half a unit first makes that rounding
            sums = (sums.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    places = pairs.to(tl.int64)[None, :] * C.outputs + rows[:, None]
    tl.store(out + places, sums.to(out.dtype.element_ty), is_pair[None, :] & (rows < C.outputs)[:, None])


@triton.jit
def expert_product(
    x: tl.tensor, x_scale: tl.tensor, w: tl.tensor, w_scale: tl.tensor, w_tensor_scale: tl.tensor, bias: tl.tensor,
    choices: tl.tensor, order: tl.tensor, batches: tl.tensor, out: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out[pair, row]: going up the hidden values, and going down the experts' results."""
    R: tl.constexpr = C.routing
    in_group: tl.constexpr = C.group * ((C.outputs + C.block_rows - 1) // C.block_rows)
    first_place, own = tl.program_id(0) // in_group * C.group, tl.program_id(0) % in_group
    height = tl.minimum(C.places - first_place, C.group)
    batch, first_row = batch_at(choices, batches, first_place + own % height, R), own // height * C.block_rows
    expert, count = batch[0].to(tl.int64), batch[2]
    if count > 0:
        scales = w_scale + expert * C.scale_pitch, w_tensor_scale + expert
        layer = w + expert * C.w_pitch, scales[0], scales[1], bias + expert * C.rows
        if C.narrow > 0 and count <= C.narrow:  # an expert's last batch is often far from full
            _block((x, x_scale), layer, out, first_row, pairs_of(choices, order, batch, C.narrow, R), count, C)
        else:
            pairs = pairs_of(choices, order, batch, R.block_pairs, R)
            _block((x, x_scale), layer, out, first_row, pairs, count, C)
