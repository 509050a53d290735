"""The direct convolution's two innermost loops, emitted as LLVM vector IR.

Both run their vectors along a band's planes, in which a term (one tap of one source) is one shift.
"""

from functools import cache, partial
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import (
    FLOATS,
    INT64,
    INTEGERS,
    LANES,
    REGISTERS,
    VECTOR,
    emit_load,
    emit_outer_product,
    emit_splat,
    emit_store,
    keep_vectors_whole,
)
from gpubench.backends.kernel import Build

MOST_VECTORS = 8
_SUMS = REGISTERS * 3 // 4  # that the registers hold, beside the factors
# terms, source, each term's shift, w, each term's offset in w, the step between targets in w, out, the step between
# targets in out, floats of a plane, each target's bias or null, whether to add to out, the least value to store
_WEIGHING = types.void(
    types.int64, FLOATS, INTEGERS, FLOATS, INTEGERS, types.int64, FLOATS, *[types.int64] * 2, FLOATS, types.int64,
    types.float32,
)  # fmt: skip
# floats of a plane, source, each term's shift, dy, the step between targets in dy, sums, the step between targets there
_CORRELATING = types.void(types.int64, FLOATS, INTEGERS, FLOATS, types.int64, FLOATS, types.int64)


def terms_at_once(targets: int) -> int:
    """Of the correlation. Each term and each target needs an address register."""
    return min(9 if targets < 3 else 6, _SUMS // targets)


def _element(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer, [index]))


def _rows(builder: Any, first: Any, step: Any, count: int) -> list[Any]:
    return [builder.gep(first, [builder.mul(step, INT64(row))]) for row in range(count)]


def _emit_strips(builder: Any, targets: int, vectors: int, first: Any, end: Any, arguments: Any) -> None:
    """The weighted sums from `first` to `end` of the planes, `vectors` at a time."""
    terms, source, shifts, w, weight_at, w_step, out, out_step, _, bias, adds, floor = arguments
    sums = [[cgutils.alloca_once(builder, VECTOR) for _ in range(vectors)] for _ in range(targets)]
    weights, lanes = _rows(builder, w, w_step, targets), [INT64(v * LANES) for v in range(vectors)]

    def weight(row: Any, at: Any) -> Any:
        return emit_splat(builder, _element(builder, row, at))

    with cgutils.for_range_slice(builder, first, end, INT64(vectors * LANES)) as (at, _):
        outs = _rows(builder, builder.gep(out, [at]), out_step, targets)
        places = [(t, total, lane) for t, row in enumerate(sums) for total, lane in zip(row, lanes, strict=True)]
        for _, total, _ in places:
            builder.store(VECTOR(None), total)
        with cgutils.for_range(builder, terms) as term:
            x = builder.gep(builder.gep(source, [at]), [_element(builder, shifts, term.index)])
            rows = [partial(weight, row, _element(builder, weight_at, term.index)) for row in weights]
            emit_outer_product(builder, rows, [partial(emit_load, builder, x, lane) for lane in lanes], sums)
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            for t, total, _ in places:
                builder.store(builder.fadd(builder.load(total), weight(bias, INT64(t))), total)
        with builder.if_then(cgutils.is_not_null(builder, adds)):
            for t, total, lane in places:
                builder.store(builder.fadd(builder.load(total), emit_load(builder, outs[t], lane)), total)
        least = emit_splat(builder, floor)
        for t, total, lane in places:
            value = builder.load(total)
            emit_store(builder, outs[t], lane, builder.select(builder.fcmp_ordered(">", least, value), least, value))


def _emit_weighing(builder: Any, targets: int, arguments: Any) -> None:
    vectors, count = min(_SUMS // targets, MOST_VECTORS), arguments[8]
    if targets < 4:  # one vector of each would leave too few sums under way, so the last strip runs past the end
        _emit_strips(builder, targets, vectors, INT64(0), count, arguments)
        return
    width = INT64(vectors * LANES)
    whole = builder.mul(builder.sdiv(builder.add(count, INT64(LANES - 1)), width), width)
    _emit_strips(builder, targets, vectors, INT64(0), whole, arguments)
    _emit_strips(builder, targets, 1, whole, count, arguments)


def _emit_correlating(builder: Any, targets: int, arguments: Any) -> None:
    count, source, shifts, dy, dy_step, out, out_step = arguments
    lines = [builder.gep(source, [_element(builder, shifts, INT64(term))]) for term in range(terms_at_once(targets))]
    sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in lines] for _ in range(targets)]
    planes = _rows(builder, dy, dy_step, targets)
    with cgutils.for_range_slice(builder, INT64(0), count, INT64(LANES)) as (at, _):
        rows, columns = ([partial(emit_load, builder, line, at) for line in side] for side in (planes, lines))
        emit_outer_product(builder, rows, columns, sums)
    for row, row_sums in zip(_rows(builder, out, out_step, targets), sums, strict=True):
        for term, total in enumerate(row_sums):
            at = INT64(term * LANES)
            emit_store(builder, row, at, builder.fadd(emit_load(builder, row, at), builder.load(total)))


@intrinsic(prefer_literal=True)
def _body(typing: Any, targets: Any, correlates: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        keep_vectors_whole(builder)
        loop = _emit_correlating if correlates.literal_value else _emit_weighing
        loop(builder, targets.literal_value, cgutils.unpack_tuple(builder, args[2]))

    return types.void(targets, correlates, arguments), emit


@cache
def direct_tile(targets: int, correlates: bool) -> Compiled:
    """A loop as a C function. Calling the result compiles it, and gives its address."""

    def weigh(
        terms: int, source: Any, shifts: Any, w: Any, weight_at: Any, w_step: int,
        out: Any, out_step: int, count: int, bias: Any, adds: int, floor: float,
    ) -> None:  # fmt: skip
        _body(targets, False, (terms, source, shifts, w, weight_at, w_step, out, out_step, count, bias, adds, floor))

    def correlate(count: int, source: Any, shifts: Any, dy: Any, dy_step: int, sums: Any, sums_step: int) -> None:
        _body(targets, True, (count, source, shifts, dy, dy_step, sums, sums_step))

    function: Any = correlate if correlates else weigh
    function.__qualname__ = f"{function.__name__}_{targets}"  # so that each has its own file in the cache
    return Compiled(function, partial(numba.cfunc, _CORRELATING if correlates else _WEIGHING))


def _compile(targets: int, correlates: bool) -> None:
    direct_tile(targets, correlates)()


def direct_tile_builds(targets: int, correlates: bool) -> list[Build]:
    return direct_tile(targets, correlates).builds(_compile, targets, correlates)
