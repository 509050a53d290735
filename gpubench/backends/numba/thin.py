"""A product with few rows (see backends/thin.py).

A block owns some indices of the wide side over one split of the depth, and reads that part of the wide operand once,
straight into registers. A thread sums `owned` of those indices against every row of the thin operand, which is staged
in shared memory, over one of `slices` slices of the depth.
"""

from typing import Any

from gpubench.backends.cuda.thin import ThinConstants
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, i32, inline, quotient, remainder, u32, unrolled
from gpubench.backends.product import ceil_div


def _make_stage(c: ThinConstants, threads: int) -> Any:
    few, chunk, by_index, masked, (_, row_step, depth_step) = c.few, c.chunk, c.by_index, c.masked, c.thin

    @inline
    def stage(staged: Any, thin: Any, mask: Any, base: int, start: int, end: int) -> None:
        i = u32(cuda.threadIdx.x)
        while i < u32(few * chunk):
            row, k = (remainder(i, few), quotient(i, few)) if by_index else (quotient(i, chunk), remainder(i, chunk))
            at, value = u32(base + row * row_step + (start + k) * depth_step), f32(0)
            if u32(start + k) < end:
                value = thin[at]
                if masked:
                    value = value if mask[at] > f32(0) else f32(0)
            staged[u32(row * (chunk + 4) + k)] = value
            i = u32(i + threads)

    return stage


def _make_step(c: ThinConstants, columns: int) -> Any:
    """step(sums, staged, k, wide, at, indices left, steps left) takes one run of the depth."""
    owned, run, along_depth, pitch, (_, index_step, depth_step) = c.owned, c.run, c.along_depth, c.chunk + 4, c.wide
    count, copy_run, copy_owned = owned * run, copier(run), copier(owned)

    @inline
    def add(row: int, sums: Any, staged: Any, k: int, values: Any) -> None:
        factors = cuda.local.array(run, f32, alignment=16)
        copy_run(factors, 0, staged, row * pitch + k)
        for r in range(run):
            for j in range(owned):
                value = values[j * run + r if along_depth else r * owned + j]
                sums[row * owned + j] = cuda.fma(factors[r], value, sums[row * owned + j])

    add_all = unrolled(add, list(range(c.few)))

    @inline
    def step(sums: Any, staged: Any, k: int, wide: Any, at: int, indices: int, steps: int) -> None:
        values = cuda.local.array(count, f32, alignment=16)
        for i in range(count):
            values[i] = f32(0)
        if along_depth:
            for j in range(owned):
                if j * columns < indices:
                    copy_run(values, j * run, wide, at + j * columns * index_step)
        else:
            for r in range(run):
                if (indices > 0) & (r < steps):
                    copy_owned(values, r * owned, wide, at + r * depth_step)
        add_all(sums, staged, k, values)

    return step


def _make_finish(c: ThinConstants, threads: int, extent: int) -> Any:
    """Adds up the slices a row at a time, and writes the results in the order in which they lie in memory."""
    few, many, owned, slices, has_bias, relu, line = c.few, c.many, c.owned, c.slices, c.bias, c.relu, extent + 1
    gap, (_, index_step, row_step) = extent // owned if c.along_depth else 1, c.out

    @inline
    def gather(row: int, sums: Any, staged: Any, parts: Any, own: int) -> None:
        cuda.syncthreads()
        for j in range(owned):
            parts[u32(own + j * gap)] = sums[row * owned + j]
        cuda.syncthreads()
        i = u32(cuda.threadIdx.x)
        while i < u32(extent):
            total = parts[i]
            for other in range(1, slices):
                total += parts[u32(other * line + i)]
            staged[u32(row * line + i)] = total
            i = u32(i + threads)

    gather_all = unrolled(gather, list(range(few)))

    @inline
    def finish(sums: Any, staged: Any, parts: Any, own: int, bias: Any, out: Any, base: int, first: int) -> None:
        gather_all(sums, staged, parts, own)
        cuda.syncthreads()
        i = u32(cuda.threadIdx.x)
        while i < u32(few * extent):
            row, j = (
                (quotient(i, extent), remainder(i, extent))
                if index_step == 1
                else (remainder(i, few), quotient(i, few))
            )
            if u32(first + j) < u32(many):
                value = staged[u32(row * line + j)]
                if has_bias:
                    value += bias[u32(first + j)]
                out[u32(base + row * row_step + (first + j) * index_step)] = (
                    f32(0) if relu & (value < f32(0)) else value
                )
            i = u32(i + threads)

    return finish


def build(c: ThinConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    columns, slices, run, chunk, many, depth = threads // c.slices, c.slices, c.run, c.chunk, c.many, c.depth
    extent, owned, along_depth, out_size, count = columns * c.owned, c.owned, c.along_depth, c.out_size, c.few * c.owned
    blocks, thin_step, out_step, (wide_step, index_step, depth_step) = (
        ceil_div(many, extent),
        c.thin[0],
        c.out[0],
        c.wide,
    )
    staged_floats, part_floats = c.few * max(chunk + 4, extent + 1), slices * (extent + 1)
    stage, step, finish = _make_stage(c, threads), _make_step(c, columns), _make_finish(c, threads, extent)

    def thin(narrow: Any, mask: Any, wide: Any, bias: Any, out: Any, split_depth: int) -> None:
        staged, parts = cuda.shared.array(staged_floats, f32, alignment=16), cuda.shared.array(part_floats, f32)
        problem, first = quotient(cuda.blockIdx.x, blocks), u32(remainder(cuda.blockIdx.x, blocks) * extent)
        start, thread = u32(cuda.blockIdx.y * split_depth), u32(cuda.threadIdx.x)
        end, sums = min(u32(start + split_depth), u32(depth)), cuda.local.array(count, f32)
        # Neighbouring threads read neighbouring memory, whichever way that runs.
        slice_ = remainder(thread, slices) if along_depth else quotient(thread, columns)
        index = quotient(thread, slices) if along_depth else u32(remainder(thread, columns) * owned)
        for i in range(count):
            sums[i] = f32(0)
        while start < end:
            cuda.syncthreads()
            stage(staged, narrow, mask, u32(problem * thin_step), start, end)
            cuda.syncthreads()
            k = u32(slice_ * run)
            while k < min(u32(chunk), u32(end - start)):
                at = u32(problem * wide_step + (first + index) * index_step + (start + k) * depth_step)
                step(sums, staged, k, wide, at, i32(many - first - index), i32(end - start - k))
                k = u32(k + slices * run)
            start = u32(start + chunk)
        base = u32(cuda.blockIdx.y * out_size + problem * out_step)
        finish(sums, staged, parts, u32(slice_ * (extent + 1) + index), bias, out, base, first)

    return thin, (*[FLOATS] * 5, u32)
