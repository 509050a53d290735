"""Activations, sums, products and rotations.

A thread owns `items` vectors, a block's width apart. Where an op has pairs, an item is a vector from each half.
"""

from typing import Any

from gpubench.backends.cuda.elementwise import ElementConstants
from gpubench.backends.numba.language import FLOATS, copier, cuda, f32, inline, libdevice, quotient, remainder, u32
from gpubench.backends.rows import ADD, ROTATE
from gpubench.ops.activation import FUNCTIONS


def _make_activate(kind: int) -> Any:
    """From x to a value and its slope. An operand of a sum or a product is itself."""
    name = FUNCTIONS[kind] if kind < ADD else "identity"
    is_plain, is_clipped, is_tanh, is_sigmoid = (
        name in names for names in (["identity"], ["relu", "relu6"], ["tanh"], ["sigmoid"])
    )
    is_gelu, is_hard, top = name == "gelu", name == "hardswish", 6.0 if name == "relu6" else 3e38
    scale, cube = (1.59576912, 0.0713548163) if name == "gelu_tanh" else (1.0, 0.0)

    @inline
    def activate(x: Any) -> tuple[Any, Any]:
        zero, one = f32(0), f32(1)
        if is_plain:
            return x, one
        if is_clipped:
            return zero if x < zero else f32(top) if x > f32(top) else x, one if (x > zero) & (x < f32(top)) else zero
        if is_tanh:
            value = libdevice.tanhf(x)
            return value, one - value * value
        if is_gelu:
            share = f32(0.5) + f32(0.5) * libdevice.erff(f32(0.707106781) * x)
            rise = f32(0.398942280) * libdevice.fast_expf(f32(-0.5) * x * x)
        elif is_hard:
            share = libdevice.saturatef(x * f32(1 / 6) + f32(0.5))
            rise = f32(1 / 6) if x * x < f32(9) else zero
        else:
            exponent = libdevice.fminf(-x * (f32(scale) + f32(cube) * x * x), f32(80))
            share = libdevice.fast_fdividef(one, one + libdevice.fast_expf(exponent))
            rise = share * (one - share) * (f32(scale) + f32(3 * cube) * x * x)
        return (share, rise) if is_sigmoid else (x * share, share + x * rise)

    return activate


def build(c: ElementConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    vector, items, size, run, runs_a_step, backward, gated = (
        c.vector,
        c.items,
        c.size,
        c.run,
        c.runs_a_step,
        c.backward,
        c.gated,
    )
    copy, activate, adds, has_two = copier(vector), _make_activate(c.kind), c.kind == ADD, c.gated or c.kind >= ADD

    def rotate(x: Any, w: Any, dy: Any, sin: Any, out: Any, dw: Any) -> None:
        first, second = cuda.local.array(vector, f32, alignment=16), cuda.local.array(vector, f32, alignment=16)
        cosines, sines = cuda.local.array(vector, f32, alignment=16), cuda.local.array(vector, f32, alignment=16)
        for item in range(items):
            at = u32(((cuda.blockIdx.x * items + item) * threads + cuda.threadIdx.x) * vector)
            if at < u32(size):
                start = at + quotient(at, run) * run
                table = quotient(at, run * runs_a_step) * run + remainder(at, run)
                copy(first, 0, dy if backward else x, start)
                copy(second, 0, dy if backward else x, start + run)
                copy(cosines, 0, w, table)
                copy(sines, 0, sin, table)
                for i in range(vector):
                    a, b, sine = first[i], second[i], -sines[i] if backward else sines[i]
                    first[i], second[i] = a * cosines[i] - b * sine, b * cosines[i] + a * sine
                copy(out, start, first, 0)
                copy(out, start + run, second, 0)

    def elementwise(x: Any, w: Any, dy: Any, sin: Any, out: Any, dw: Any) -> None:
        first, second = cuda.local.array(vector, f32, alignment=16), cuda.local.array(vector, f32, alignment=16)
        arriving = cuda.local.array(vector, f32, alignment=16)
        for item in range(items):
            at = u32(((cuda.blockIdx.x * items + item) * threads + cuda.threadIdx.x) * vector)
            if at >= u32(size):
                return
            if adds & backward:
                copy(out, at, dy, at)
                continue
            copy(first, 0, x, at)
            if has_two:
                copy(second, 0, x if gated else w, at + size * gated)
            if backward:
                copy(arriving, 0, dy, at)
            for i in range(vector):
                (value, slope), other = activate(first[i]), second[i] if has_two else f32(1)
                if backward:
                    first[i], second[i] = arriving[i] * other * slope, arriving[i] * value
                else:
                    first[i] = value + other if adds else value * other
            copy(out, at, first, 0)
            if backward & has_two:
                copy(out if gated else dw, at + size * gated, second, 0)

    return rotate if c.kind == ROTATE else elementwise, (FLOATS,) * 6
