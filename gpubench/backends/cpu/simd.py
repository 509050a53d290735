"""A float32 vector of the host's width as a numba type, and raw pointers to load it through."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gpubench.devices.cpu import simd

_INSTRUCTION_SET, LANES, REGISTERS = simd()
# LLVM finds these by itself only where it cannot take the picks apart ahead of a loop.
_PERMUTE = {"avx2": "llvm.x86.avx2.permps", "avx512f": "llvm.x86.avx512.permvar.sf.512"}.get(_INSTRUCTION_SET)

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
FLOATS, INTEGERS = types.CPointer(types.float32), types.CPointer(types.int64)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


vector = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


def emit_load(builder: Any, pointer: Any, offset: Any, lanes: int = LANES) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


def emit_converted_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    """Stores floats as the pointer's own type."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    emit_store(builder, pointer, offset, value if kind == VECTOR else builder.fptoui(value, kind))


def emit_shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(picks)), picks))


def emit_splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(VECTOR, ir.Undefined), value, INT32(0))
    return emit_shuffle(builder, single, single, [0] * LANES)


def emit_math(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(VECTOR, [VECTOR] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), operands)


def emit_outer_product(builder: Any, rows: list[Any], columns: list[Any], sums: list[list[Any]]) -> None:
    """Adds to the sums. The factors are functions that load them, so that only the fewer kind stays in registers."""
    if len(rows) < len(columns):
        rows, columns, sums = columns, rows, [list(column) for column in zip(*sums, strict=True)]
    held = [column() for column in columns]
    for row, row_sums in zip(rows, sums, strict=True):
        factor = row()
        for other, total in zip(held, row_sums, strict=True):
            builder.store(emit_math(builder, "fmuladd", factor, other, builder.load(total)), total)


def emit_prefetch(builder: Any, pointer: Any, offset: Any, locality: int = 3) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, INT32(0), INT32(locality), INT32(1)])


def _cast_to(pointer_type: Any) -> Any:
    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        return pointer_type(types.int64), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(pointer_type))

    return cast


# Each turns an address into a pointer, which numba indexes with no bounds, wraparound or reference counts.
floats, integers = _cast_to(FLOATS), _cast_to(INTEGERS)
uint8s, int32s = _cast_to(types.CPointer(types.uint8)), _cast_to(types.CPointer(types.int32))


@intrinsic
def address_of(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda c, builder, s, args: builder.ptrtoint(args[0], ir.IntType(64))


@intrinsic
def advanced(typing: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda c, builder, s, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    """Loads LANES elements; integers are converted."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = emit_load(builder, *args)
        return value if pointer == FLOATS else builder.sitofp(_widened(builder, value), VECTOR)

    return vector(pointer, types.int64), emit


def _widened(builder: Any, value: Any) -> Any:
    return value if value.type.element == INT32 else builder.zext(value, ir.VectorType(INT32, LANES))


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    return types.void(pointer, types.int64, vector), lambda c, builder, s, args: emit_converted_store(builder, *args)


def emit_masked(builder: Any, pointer: Any, offset: Any, mask: Any, value: Any = None) -> Any:
    """Loads a vector, or stores `value`, touching only the lanes of a mask. The others load as zeros."""
    kind, address = ir.VectorType(pointer.type.pointee, LANES), builder.gep(pointer, [offset])
    where = [builder.bitcast(address, kind.as_pointer()), INT32(1), mask]
    verb, result, operands = (
        ("load", kind, [*where, kind(None)]) if value is None else ("store", ir.VoidType(), [value, *where])
    )
    name = f"llvm.masked.{verb}.v{LANES}{kind.element.intrinsic_name}.p0"
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _emit_some(builder: Any, pointer: Any, offset: Any, count: Any, value: Any = None) -> Any:
    """Loads a vector, or stores `value`, with a mask only if `count` needs one: AMD's masked stores are slow."""
    slot = cgutils.alloca_once(builder, ir.VectorType(pointer.type.pointee, LANES))
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, partial):
        with whole:
            if value is None:
                builder.store(emit_load(builder, pointer, offset), slot)
            else:
                emit_store(builder, pointer, offset, value)
        with partial:
            limit = builder.insert_element(_WORDS(ir.Undefined), builder.trunc(count, INT32), INT32(0))
            mask = builder.icmp_signed("<", _WORDS([*range(LANES)]), emit_shuffle(builder, limit, limit, [0] * LANES))
            loaded = emit_masked(builder, pointer, offset, mask, value)
            if value is None:
                builder.store(loaded, slot)
    return builder.load(slot) if value is None else None


@intrinsic
def load_some(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """Loads at most `count` floats or int32s, and zeros after them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _emit_some(builder, *args)
        return value if pointer == FLOATS else builder.sitofp(value, VECTOR)

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def store_some(typing: Any, pointer: Any, offset: Any, value: Any, count: Any) -> Any:
    signature = types.void(FLOATS, types.int64, vector, types.int64)
    return signature, lambda c, builder, s, args: _emit_some(builder, args[0], args[1], args[3], args[2])


@intrinsic
def fma(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    return vector(vector, vector, vector), lambda c, builder, s, args: emit_math(builder, "fmuladd", *args)


@intrinsic
def rounded(typing: Any, value: Any) -> Any:
    return vector(vector), lambda c, builder, s, args: emit_math(builder, "rint", *args)


@intrinsic
def power_of_two(typing: Any, power: Any) -> Any:
    """2 to the power of a whole number up to 127. Under -126 it is zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        least = VECTOR([-127.0] * LANES)
        clamped = builder.select(builder.fcmp_ordered(">", args[0], least), args[0], least)
        biased = builder.add(builder.fptosi(clamped, _WORDS), _WORDS([127] * LANES))
        return builder.bitcast(builder.shl(biased, _WORDS([23] * LANES)), VECTOR)

    return vector(vector), emit


@intrinsic
def split_exponent(typing: Any, value: Any) -> Any:
    """Positive numbers as mantissas from 1 to 2, and their powers of two."""
    result = types.UniTuple(vector, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _WORDS)
        mantissa = builder.or_(builder.and_(bits, _WORDS([2**23 - 1] * LANES)), _WORDS([127 << 23] * LANES))
        power = builder.sub(builder.lshr(bits, _WORDS([23] * LANES)), _WORDS([127] * LANES))
        return context.make_tuple(builder, result, [builder.bitcast(mantissa, VECTOR), builder.sitofp(power, VECTOR)])

    return result(vector), emit


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    return types.void(pointer, types.int64), lambda c, builder, s, args: emit_prefetch(builder, *args)


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return vector(types.float32), lambda c, builder, s, args: emit_splat(builder, args[0])


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    return vector(vector), lambda c, builder, s, args: emit_math(builder, "sqrt", *args)


@intrinsic
def power(typing: Any, base: Any, exponent: Any) -> Any:
    return vector(vector, vector), lambda c, builder, s, args: emit_math(builder, "pow", *args)


def _selector(comparison: str) -> Any:
    @intrinsic
    def select(typing: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, args[0], args[1]), args[2], args[3])

        return vector(vector, vector, vector, vector), emit

    return select


def _folder(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def fold(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            folded, distance = args[0], LANES // 2
            while distance:
                swapped = emit_shuffle(builder, folded, folded, [lane ^ distance for lane in range(LANES)])
                folded, distance = combine(builder, folded, swapped), distance // 2
            return builder.extract_element(folded, INT32(0))

        return types.float32(vector), emit

    return fold


# Of a vector's lanes.
total = _folder(lambda builder, first, second: builder.fadd(first, second))
peak = _folder(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return vector(), lambda c, builder, s, args: VECTOR([float(lane) for lane in range(LANES)])


where_greater, where_equal = _selector(">"), _selector("==")


@intrinsic
def load_picks(typing: Any, pointer: Any) -> Any:
    """LANES int32s for `picked`, with their bits as they are."""
    return vector(pointer), lambda c, builder, s, args: builder.bitcast(emit_load(builder, args[0], INT32(0)), VECTOR)


@intrinsic
def picked(typing: Any, value: Any, picks: Any) -> Any:
    """value[picks[lane]] in each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places, result = builder.bitcast(args[1], _WORDS), ir.Constant(VECTOR, ir.Undefined)
        if _PERMUTE:
            keep_vectors_whole(builder)
            kind = ir.FunctionType(VECTOR, [VECTOR, _WORDS])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, _PERMUTE), [args[0], places])
        for lane in map(INT32, range(LANES)):
            element = builder.extract_element(args[0], builder.extract_element(places, lane))
            result = builder.insert_element(result, element, lane)
        return result

    return vector(vector, vector), emit


@intrinsic
def evens(typing: Any, first: Any, second: Any) -> Any:
    """Every other lane of two vectors."""
    return vector(vector, vector), lambda c, builder, s, args: emit_shuffle(
        builder, args[0], args[1], [*range(0, 2 * LANES, 2)]
    )


@intrinsic
def zipped(typing: Any, first: Any, second: Any) -> Any:
    """The lanes of two vectors in turn, as two vectors."""
    result, picks = types.UniTuple(vector, 2), [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [emit_shuffle(builder, args[0], args[1], half) for half in (picks[:LANES], picks[LANES:])]
        return context.make_tuple(builder, result, halves)

    return result(vector, vector), emit


def _define(symbols: tuple[Callable[..., Any], ...], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, first: Any, second: Any) -> Any:
        return vector(vector, vector), lambda c, builder, s, args: getattr(builder, instruction)(*args)

    def choose(first: Any, second: Any) -> Any:
        def implementation(first: Any, second: Any) -> Any:
            return apply(first, second)

        return implementation if first == second == vector else None

    for symbol in symbols:
        overload(symbol)(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub,), "fsub")
_define((operator.mul,), "fmul")
_define((operator.truediv,), "fdiv")


@contextmanager
def emit_rolled_loop(builder: Any, start: Any, stop: Any) -> Iterator[Any]:
    """A loop that LLVM does not unroll, which would add branches to a short one. It gives its index."""
    with cgutils.for_range(builder, stop, start=start) as loop:
        yield loop.index
        last = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    last.terminator.set_metadata("llvm.loop", node)


def keep_vectors_whole(builder: Any) -> None:
    """Stops Intel's tuning from splitting 512-bit vectors in two."""
    set.add(builder.function.attributes, f'"min-legal-vector-width"="{32 * LANES}"')
