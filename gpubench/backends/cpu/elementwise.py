"""Activations, sums, products and rotations. A task has z thousand items, and its vectors run along them."""

from typing import Any

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.elementary import larger, normal, sigmoid, tanh
from gpubench.backends.cpu.simd import LANES, floats, fma, load, load_some, splat, store, store_some, where_greater
from gpubench.backends.cpu.tasks import CFunction, CpuKernel, Stage, inline, launcher, record, record_type, task
from gpubench.backends.layouts import PYTORCH
from gpubench.backends.product import ceil_div
from gpubench.backends.rows import ADD, MULTIPLY, ROTATE, Elements, element_tensors, elements
from gpubench.ops.activation import FUNCTIONS

_TENSORS = "x", "w", "dy", "sin", "out", "dw"
_SETTINGS = record_type(" ".join([*Elements._fields, *_TENSORS, "block"]))
_RELU, _RELU6, _GELU, _GELU_TANH, _SILU, _SIGMOID, _TANH, _HARDSWISH = range(len(FUNCTIONS))


@inline
def value_and_slope(kind: int, x: Any) -> tuple[Any, Any]:
    zero, one = splat(0), splat(1)
    if kind <= _RELU6:
        top = splat(6) if kind == _RELU6 else splat(3e38)
        slope = where_greater(top, x, where_greater(x, zero, one, zero), zero)
        return where_greater(x, top, top, larger(zero, x)), slope
    if kind == _TANH:
        value = tanh(x)
        return value, one - value * value
    if kind == _GELU:
        share, rise = normal(x)
    elif kind == _HARDSWISH:
        share = larger(zero, fma(x, splat(1 / 6), splat(0.5)))
        share, rise = where_greater(share, one, one, share), where_greater(splat(9), x * x, splat(1 / 6), zero)
    else:
        scale, cube = (splat(1.59576912), splat(0.0713548163)) if kind == _GELU_TANH else (one, zero)
        share = sigmoid(x * fma(cube * x, x, scale))
        rise = share * (one - share) * fma(splat(3) * cube * x, x, scale)
    return (share, rise) if kind == _SIGMOID else (x * share, fma(x, rise, share))


@inline
def _activate_pairs(kind: int, x: Any, out: Any, first: int, end: int) -> int:
    """Activates two vectors at a time, so that their long chains of steps overlap, and gives where it stopped."""
    end -= (end - first) % (2 * LANES)
    for at in range(first, end, 2 * LANES):
        one, other = value_and_slope(kind, load(x, at))[0], value_and_slope(kind, load(x, at + LANES))[0]
        store(out, at, one)
        store(out, at + LANES, other)
    return end


@task(_SETTINGS)
def _activate(s: Any, number: int, thread: int) -> None:
    kind, gated, size, x, out = s.kind, s.gated, s.size, floats(s.x), floats(s.out)
    first, end = number * s.block, min((number + 1) * s.block, size)
    if kind == _GELU and not gated:
        first = _activate_pairs(_GELU, x, out, first, end)
    for at in range(first, end, LANES):
        value, _ = value_and_slope(kind, load_some(x, at, size - at))
        store_some(out, at, value * load_some(x, size + at, size - at) if gated else value, size - at)


@task(_SETTINGS)
def _activation_gradient(s: Any, number: int, thread: int) -> None:
    kind, gated, size, x, dy, out = s.kind, s.gated, s.size, floats(s.x), floats(s.dy), floats(s.out)
    for at in range(number * s.block, min((number + 1) * s.block, size), LANES):
        value, slope = value_and_slope(kind, load_some(x, at, size - at))
        arriving = load_some(dy, at, size - at)
        if gated:
            store_some(out, size + at, arriving * value, size - at)
            arriving = arriving * load_some(x, size + at, size - at)
        store_some(out, at, arriving * slope, size - at)


@task(_SETTINGS)
def _combine(s: Any, number: int, thread: int) -> None:
    adds, backward, size = s.kind == ADD, s.backward, s.size
    x, w, dy, out, dw = floats(s.x), floats(s.w), floats(s.dy), floats(s.out), floats(s.dw)
    for at in range(number * s.block, min((number + 1) * s.block, size), LANES):
        left = size - at
        result = load_some(dy if backward else x, at, left)
        if not adds:
            if backward:
                store_some(dw, at, result * load_some(x, at, left), left)
            result = result * load_some(w, at, left)
        elif not backward:
            result = result + load_some(w, at, left)
        store_some(out, at, result, left)


@task(_SETTINGS)
def _rotate(s: Any, number: int, thread: int) -> None:
    source, out, pairs = floats(s.dy if s.backward else s.x), floats(s.out), s.run
    cosines, sines, sign = floats(s.w), floats(s.sin), splat(-1 if s.backward else 1)
    for run in range(number * s.block // pairs, min((number + 1) * s.block, s.size) // pairs):
        start, table = 2 * run * pairs, run // s.runs_a_step * pairs
        for at in range(0, pairs, LANES):
            left = pairs - at
            first, second = load_some(source, start + at, left), load_some(source, start + pairs + at, left)
            cos, sin = load_some(cosines, table + at, left), sign * load_some(sines, table + at, left)
            store_some(out, start + at, first * cos - second * sin, left)
            store_some(out, start + pairs + at, fma(first, sin, second * cos), left)


def code_of(work: Elements) -> CFunction:
    others = {ADD: _combine, MULTIPLY: _combine, ROTATE: _rotate}
    return others.get(work.kind, _activation_gradient if work.backward else _activate)


def element_stage(kernel: CpuKernel, work: Elements, arrays: list[Any], block: int = 16384) -> Stage:
    """The stage that does `work` on `arrays`, which are in the order of `element_tensors`."""
    settings = record(_SETTINGS, **work._asdict(), **dict(zip(_TENSORS, arrays, strict=True)), block=block)
    return kernel.stage(code_of(work)(), settings, ceil_div(work.size, block))


class ElementwiseKernel(CpuKernel):
    def space(self) -> dict[str, list[int]]:
        return {"z": [16, 4, 64]}

    def functions(self) -> list[CFunction]:
        return [code_of(elements(self.case))]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        arrays = [buffers.get(name or "") for name in element_tensors(self.case)]
        return launcher([element_stage(self, elements(self.case), arrays, 1024 * tile["z"])])


class RotaryKernel(ElementwiseKernel):
    buffer_layout = PYTORCH


KERNELS = dict.fromkeys(("activation", "add", "multiply"), ElementwiseKernel) | {"rotary": RotaryKernel}
