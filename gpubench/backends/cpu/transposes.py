"""Transposes in vector registers."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from gpubench.backends.cpu.simd import (
    FLOATS,
    INT64,
    INTEGERS,
    LANES,
    VECTOR,
    emit_converted_store,
    emit_load,
    emit_prefetch,
    emit_shuffle,
    keep_vectors_whole,
    vector,
)

_AHEAD = 256  # floats to prefetch, as a transpose has more streams than the hardware follows


def _emit_quads(builder: Any, a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    """Transposes each 4 by 4 block of four vectors. Every shuffle stays inside 128 bits, where it is cheapest."""

    def mixed(first: Any, second: Any, pattern: tuple[int, ...]) -> Any:
        picks = [quad + pick % 4 + pick // 4 * LANES for quad in range(0, LANES, 4) for pick in pattern]
        return emit_shuffle(builder, first, second, picks)

    pairs = [(mixed(a, b, turns), mixed(c, d, turns)) for turns in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(*pair, half) for pair in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _emit_square(builder: Any, lines: list[Any]) -> list[Any]:
    """Transposes LANES vectors: first their 4 by 4 blocks, and then the blocks' places."""
    lines = [line for first in range(0, LANES, 4) for line in _emit_quads(builder, *lines[first : first + 4])]
    even, odd = ([quad + at for quad in range(first, 2 * LANES, 8) for at in range(4)] for first in (0, 4))
    for distance in (one for one in (4, 8) if one < LANES):
        for low in (one for one in range(LANES) if not one & distance):
            pair = lines[low], lines[low + distance]
            lines[low], lines[low + distance] = emit_shuffle(builder, *pair, even), emit_shuffle(builder, *pair, odd)
    return lines


@intrinsic
def load_transposed(typing: Any, pointer: Any, offsets: Any, shift: Any) -> Any:
    """Four vectors, of which vector j holds pointer[offsets[lane] + shift + j]."""
    result = types.UniTuple(vector, 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base = builder.gep(args[0], [args[2]])

        def gathered(lanes: range) -> Any:
            if len(lanes) == 1:
                return emit_load(builder, base, builder.load(builder.gep(args[1], [INT64(lanes[0])])), 4)
            half = len(lanes) // 2
            return emit_shuffle(builder, gathered(lanes[:half]), gathered(lanes[half:]), list(range(4 * len(lanes))))

        columns = _emit_quads(builder, *(gathered(range(lane, LANES, 4)) for lane in range(4)))
        return context.make_tuple(builder, result, columns)

    return result(FLOATS, INTEGERS, types.int64), emit


@intrinsic
def transpose_lines(typing: Any, data: Any, mask: Any, sources: Any, target: Any, targets: Any) -> Any:
    """Sets target[targets[j] + lane] to data[sources[lane] + j], or to 0 where a mask is not positive.

    `sources` and `targets` are each a table of offsets, or one integer, the pitch. Where lines overlap at a pitch under
    LANES, the later is kept. Where a table has the same target twice, the first is.
    """
    kinds = [kind if kind == INTEGERS else types.int64 for kind in (sources, targets)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def offset(kind: Any, given: Any, line: int) -> Any:
            if kind == INTEGERS:
                return builder.load(builder.gep(given, [INT64(line)]))
            return builder.mul(given, INT64(line))

        keep_vectors_whole(builder)
        lines = []
        for lane in range(LANES):
            at = offset(kinds[0], args[2], lane)
            line = emit_load(builder, args[0], at)
            if sources == INTEGERS:
                emit_prefetch(builder, args[0], builder.add(at, INT64(_AHEAD)), locality=2)
            if mask != types.none:
                keep = builder.fcmp_ordered(">", emit_load(builder, args[1], at), VECTOR(None))
                line = builder.select(keep, line, VECTOR(None))
            lines.append(line)
        lines = _emit_square(builder, lines)
        for j in reversed(range(LANES)) if targets == INTEGERS else range(LANES):
            emit_converted_store(builder, args[3], offset(kinds[1], args[4], j), lines[j])

    return types.void(FLOATS, mask, kinds[0], target, kinds[1]), emit
