"""Batch norm and group norm. A segment is one channel's contiguous values, and `group` of them share a mean.

A block owns one part of a segment, and a thread `items` vectors of that. The first of two stages leaves two sums for
each part, as [image][part][channel]: its mean and squared deviations, or in a backward pass its shares of db and dw.
The second combines its row's sums, and applies them.
"""

from typing import Any

from gpubench.backends.cuda.rowwise import SegmentConstants
from gpubench.backends.numba.across import make_across
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, inline, libdevice, quotient, remainder, u32
from gpubench.backends.product import ceil_div


def build(c: SegmentConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    _, length, channels, group, vector, items, backward, applies, measures, sums_only, relu, eps = c
    held, part_size, warps, row_size = vector * items, threads * vector * items, threads // 32, float(length * group)
    parts, copy, total = ceil_div(length, part_size), copier(vector), make_across(threads)

    @inline
    def sums_at(segment: int, part: int) -> Any:
        return u32((quotient(segment, channels) * parts + part) * channels + remainder(segment, channels))

    @inline
    def size_of(part: int) -> Any:
        return f32(min(u32(part_size), u32(length - part * part_size)))

    @inline
    def place(part: int, item: int) -> Any:
        return u32(part * part_size + (item * threads + cuda.threadIdx.x) * vector)

    @inline
    def over_the_row(row: int, w: Any, firsts: Any, seconds: Any, mean: Any, shared: Any) -> tuple[Any, Any]:
        """Its mean and its variance about `mean`, or in a backward pass the means of db's and dw's weighted shares."""
        first = second = f32(0)
        for index in range(u32(cuda.threadIdx.x), u32(group * parts), u32(threads)):
            segment, part = u32(row * group + quotient(index, parts)), remainder(index, parts)
            at = sums_at(segment, part)
            weight = w[remainder(segment, channels)] if backward else size_of(part)
            first += weight * firsts[at]
            second += (
                weight * seconds[at] if backward else seconds[at] + weight * (firsts[at] - mean) * (firsts[at] - mean)
            )
        return total(first, shared) / f32(row_size), total(second, shared) / f32(row_size)

    def segments(
        x_data: Any, w: Any, b: Any, y_data: Any, dy_data: Any, means: Any, rstds: Any,
        running_mean: Any, running_variance: Any, out: Any, firsts: Any, seconds: Any,
    ) -> None:  # fmt: skip
        x, dy = cuda.local.array(held, f32, alignment=16), cuda.local.array(held, f32, alignment=16)
        y, shared = cuda.local.array(vector, f32, alignment=16), cuda.shared.array(warps, f32)
        segment, part = quotient(u32(cuda.blockIdx.x), parts), remainder(u32(cuda.blockIdx.x), parts)
        row, channel, start = quotient(segment, group), remainder(segment, channels), u32(segment * length)
        mean = rstd = first = second = f32(0)
        for item in range(items):
            if place(part, item) < u32(length):
                if not sums_only:
                    copy(x, item * vector, x_data, start + place(part, item))
                if backward:
                    copy(dy, item * vector, dy_data, start + place(part, item))
                if backward & relu:
                    copy(y, 0, y_data, start + place(part, item))
                for i in range(vector):
                    if backward & relu and y[i] <= f32(0):
                        dy[item * vector + i] = f32(0)
                    first += dy[item * vector + i] if backward else x[item * vector + i]
        if not measures:
            mean, rstd = running_mean[row], libdevice.rsqrtf(running_variance[row] + f32(eps))
        elif backward & (not sums_only):
            mean, rstd = means[row], rstds[row]

        if not applies:
            first = total(first, shared) / (f32(1) if backward else size_of(part))
            for item in range(0 if sums_only else items):
                if place(part, item) < u32(length):
                    for i in range(vector):
                        value = x[item * vector + i]
                        second += (
                            dy[item * vector + i] * (value - mean) * rstd
                            if backward
                            else (value - first) * (value - first)
                        )
            second = total(second, shared)
            if cuda.threadIdx.x == 0:
                firsts[sums_at(segment, part)], seconds[sums_at(segment, part)] = first, second
            return

        offset = slope = f32(0)
        if measures:
            first, second = over_the_row(row, w, firsts, seconds, mean, shared)
            if backward:
                offset, slope = first * rstd, second * rstd * rstd
            else:
                mean, rstd = first, libdevice.rsqrtf(over_the_row(row, w, firsts, seconds, first, shared)[1] + f32(eps))
                if (cuda.threadIdx.x == 0) & (part == u32(0)) & (remainder(segment, group) == u32(0)):
                    means[row], rstds[row] = mean, rstd
        scale, bias = rstd * w[channel], f32(0) if backward else b[channel]
        for item in range(items):
            if place(part, item) < u32(length):
                for i in range(vector):
                    centred = x[item * vector + i] - mean
                    value = (
                        dy[item * vector + i] * scale - offset - centred * slope if backward else centred * scale + bias
                    )
                    x[item * vector + i] = f32(0) if relu & (not backward) & (value < f32(0)) else value
                copy(out, start + place(part, item), x, item * vector)

    return segments, (FLOATS,) * 12
