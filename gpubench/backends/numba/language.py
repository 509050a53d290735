"""The one import of numba.cuda, and the few primitives that it lacks.

numba widens all integer arithmetic to 64 bits and treats a signed index as possibly negative. Kernels therefore pass
each finished index through `u32`, which lets LLVM narrow the whole expression, and divide with `quotient`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda still refers to it
    vars(np)["row_stack"] = np.vstack

from llvmlite import ir
from numba import cuda

if getattr(cuda, "implementation", None) != "NVIDIA":
    raise ImportError("numba-cuda is not installed")

from numba.cuda import cgutils, dispatcher, libdevice, types
from numba.cuda.extending import intrinsic, register_jitable

__all__ = [
    "FLOATS",
    "INTEGERS",
    "atomic_add",
    "copier",
    "cuda",
    "f32",
    "i32",
    "inline",
    "libdevice",
    "quotient",
    "remainder",
    "targeting",
    "types",
    "u32",
    "unrolled",
]

f32, i32, u32 = types.float32, types.int32, types.uint32
FLOATS, INTEGERS = types.CPointer(f32), types.CPointer(i32)

# Local arrays stay in registers only if every function that sees them is inlined.
inline = register_jitable(forceinline=True)


def unrolled(function: Any, constants: list[Any]) -> Any:
    """A device function that calls function(constant, *its arguments) for each constant, with no loop.

    numba has no unroll pragma, and an array stays in registers only if every index into it is a constant.
    """

    @intrinsic
    def each(typing: Any, *arguments: Any) -> Any:
        kinds = types.StarArgTuple.from_types(arguments)
        callee = typing.resolve_value_type(function)
        first = types.UniTuple(types.int64, len(constants[0])) if isinstance(constants[0], tuple) else types.int64
        signature = typing.resolve_function_type(callee, (first, *arguments), {})

        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            values, call = cgutils.unpack_tuple(builder, args[0]), context.get_function(callee, signature)
            for constant in constants:
                call(builder, [context.get_constant_generic(builder, first, constant), *values])

        return types.void(kinds), emit

    return each


@contextmanager
def targeting(capability: tuple[int, int]) -> Iterator[None]:
    """numba asks the current device what to compile device functions for, which would open a context, or fail."""
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    try:
        yield
    finally:
        dispatcher.get_current_device = original


@intrinsic
def quotient(typing: Any, value: Any, unit: Any) -> Any:
    return u32(u32, u32), lambda context, builder, signature, args: builder.udiv(*args)


@intrinsic
def remainder(typing: Any, value: Any, unit: Any) -> Any:
    return u32(u32, u32), lambda context, builder, signature, args: builder.urem(*args)


@intrinsic
def atomic_add(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    """numba's own takes only arrays."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target = builder.ptrtoint(builder.gep(args[0], [builder.zext(args[1], ir.IntType(64))]), ir.IntType(64))
        kind = ir.FunctionType(ir.VoidType(), [target.type, args[2].type])
        builder.asm(kind, "red.global.add.f32 [$0], $1;", "l,f,~{memory}", [target, args[2]], side_effect=True)

    return types.void(FLOATS, u32, f32), emit


@cache
def copier(count: int) -> Any:
    """copy(target, at, source, start) moves `count` elements between arrays or pointers as one aligned vector."""

    @intrinsic
    def copy(typing: Any, target: Any, at: Any, source: Any, start: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def address(kind: Any, value: Any, index: Any) -> Any:
                data = (
                    value
                    if isinstance(kind, types.CPointer)
                    else context.make_array(kind)(context, builder, value).data
                )
                element = builder.gep(data, [builder.zext(index, ir.IntType(64))], inbounds=True)
                return builder.bitcast(element, ir.VectorType(data.type.pointee, count).as_pointer())

            alignment = count * source.dtype.bitwidth // 8
            vector = builder.load(address(source, args[2], args[3]), align=alignment)
            builder.store(vector, address(target, args[0], args[1]), align=alignment)

        return types.void(target, u32, source, u32), emit

    return copy
