"""Layer norm, RMS norm and softmax over contiguous rows.

`lanes` threads share a row, and a thread owns every lanes-th vector of it. They stay in registers if they fit, so that
each byte is read once. In a norm's backward pass a block takes row after row, and leaves its shares of dw and db.
"""

from typing import Any

from gpubench.backends.cuda.rowwise import RowConstants
from gpubench.backends.numba.across import make_across
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, inline, libdevice, quotient, remainder, u32
from gpubench.backends.product import ceil_div


def build(c: RowConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    vector, lanes, length, rows, kept, eps = c.vector, c.lanes, c.length, c.rows, c.kept, c.eps
    is_softmax, centred, has_bias, block_rows, warps = c.softmax, c.centred, c.bias, threads // lanes, threads // 32
    items = ceil_div(length, vector * lanes)
    held, copy, total, peak = (
        vector * (items if kept else 1),
        copier(vector),
        make_across(lanes),
        make_across(lanes, True),
    )

    @inline
    def place(item: int, exists: bool) -> tuple[Any, Any, Any]:
        """Whether the thread has such a vector, and where it is in the row and in the registers."""
        at = u32((item * lanes + remainder(u32(cuda.threadIdx.x), lanes)) * vector)
        return exists & (at < u32(length)), at, u32(item * vector * kept)

    def forward(x: Any, w: Any, b: Any, dy: Any, means: Any, rstds: Any, y: Any, dw: Any, db: Any) -> None:
        values, shared = cuda.local.array(held, f32, alignment=16), cuda.shared.array(warps, f32)
        weights, biases = cuda.local.array(vector, f32, alignment=16), cuda.local.array(vector, f32, alignment=16)
        row = u32(cuda.blockIdx.x * block_rows + quotient(u32(cuda.threadIdx.x), lanes))
        exists, start, centre, spread = row < u32(rows), u32(row * length), f32(-3e38 if is_softmax else 0), f32(0)
        for item in range(items if kept | centred | is_softmax else 0):
            has, at, slot = place(item, exists)
            if has:
                copy(values, slot, x, start + at)
                for i in range(vector):
                    value = values[u32(slot + i)]
                    centre = libdevice.fmaxf(centre, value) if is_softmax else centre + value
        centre = peak(centre, shared) if is_softmax else total(centre, shared) / f32(length) if centred else f32(0)
        for item in range(items):
            has, at, slot = place(item, exists)
            if has:
                if not kept:
                    copy(values, slot, x, start + at)
                for i in range(vector):
                    value = values[u32(slot + i)] - centre
                    spread += libdevice.fast_expf(value) if is_softmax else value * value
        spread = total(spread, shared)
        scale = f32(1) / spread if is_softmax else libdevice.rsqrtf(spread / f32(length) + f32(eps))
        if exists & (not is_softmax) & (remainder(u32(cuda.threadIdx.x), lanes) == u32(0)):
            rstds[row] = scale
            if centred:
                means[row] = centre
        for item in range(items):
            has, at, slot = place(item, exists)
            if has:
                if not kept:
                    copy(values, slot, x, start + at)
                if not is_softmax:
                    copy(weights, 0, w, at)
                if has_bias:
                    copy(biases, 0, b, at)
                for i in range(vector):
                    value = values[u32(slot + i)] - centre
                    value = libdevice.fast_expf(value) * scale if is_softmax else value * scale * weights[i]
                    values[u32(slot + i)] = value + biases[i] if has_bias else value
                copy(y, start + at, values, slot)

    @inline
    def move_shares(dw: Any, db: Any, at: int, dw_sums: Any, db_sums: Any, slot: int) -> None:
        copy(dw, at, dw_sums, slot)
        if has_bias:
            copy(db, at, db_sums, slot)

    def gradient(x: Any, w: Any, b: Any, dy: Any, means: Any, rstds: Any, dx: Any, dw: Any, db: Any) -> None:
        """For softmax, x is its output."""
        values, arriving = cuda.local.array(held, f32, alignment=16), cuda.local.array(held, f32, alignment=16)
        dw_sums, db_sums = cuda.local.array(held, f32, alignment=16), cuda.local.array(held, f32, alignment=16)
        weights, shared = cuda.local.array(vector, f32, alignment=16), cuda.shared.array(warps, f32)
        own = quotient(u32(cuda.threadIdx.x), lanes)
        share = u32((cuda.blockIdx.x * block_rows + own) * length)
        for i in range(held):
            dw_sums[i] = db_sums[i] = f32(0)
        for item in range(0 if kept | is_softmax else items):
            has, at, slot = place(item, True)
            if has:
                move_shares(dw, db, share + at, dw_sums, db_sums, slot)
        for first in range(u32(cuda.blockIdx.x * block_rows), u32(rows), u32(cuda.gridDim.x * block_rows)):
            exists = u32(first + own) < u32(rows)
            row = u32(first + own) if exists else u32(0)
            start, offset, slope = u32(row * length), f32(0), f32(0)
            mean, rstd = means[row] if centred else f32(0), f32(1) if is_softmax else rstds[row]
            for item in range(items):
                has, at, slot = place(item, exists)
                if has:
                    copy(values, slot, x, start + at)
                    copy(arriving, slot, dy, start + at)
                    if not is_softmax:
                        copy(weights, 0, w, at)
                        if not kept:
                            move_shares(dw_sums, db_sums, slot, dw, db, share + at)
                    for i in range(vector):
                        lane, weight = u32(slot + i), f32(1) if is_softmax else weights[i]
                        term = arriving[lane] * (values[lane] - mean) * rstd
                        offset, slope = offset + arriving[lane] * weight, slope + term * weight
                        dw_sums[lane], db_sums[lane] = dw_sums[lane] + term, db_sums[lane] + arriving[lane]
                    if not (kept | is_softmax):
                        move_shares(dw, db, share + at, dw_sums, db_sums, slot)
            offset, slope = total(offset, shared) / f32(length) if centred else f32(0), total(slope, shared)
            slope = slope if is_softmax else slope * rstd / f32(length)
            for item in range(items):
                has, at, slot = place(item, exists)
                if has:
                    if not kept:
                        copy(values, slot, x, start + at)
                        copy(arriving, slot, dy, start + at)
                    if not is_softmax:
                        copy(weights, 0, w, at)
                    for i in range(vector):
                        lane = u32(slot + i)
                        if is_softmax:
                            arriving[lane] = values[lane] * (arriving[lane] - slope)
                        else:
                            arriving[lane] = (
                                arriving[lane] * weights[i] - offset - (values[lane] - mean) * slope
                            ) * rstd
                    copy(dx, start + at, arriving, slot)
        for item in range(items if kept & (not is_softmax) else 0):
            has, at, slot = place(item, True)
            if has:
                move_shares(dw, db, share + at, dw_sums, db_sums, slot)

    return gradient if c.backward else forward, (FLOATS,) * 9
