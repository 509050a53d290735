"""Compiles CPU code and runs it on every core.

A kernel is a numbered set of tasks that read their settings from one NumPy record. Each thread starts on its own
run of them, so that it streams through memory that no other touches. It then helps with the others' runs, so a
core that is slow or busy holds nothing up.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpubench.backends import Buffers, Kernel, Launch, Tile, kernel_for
from gpubench.backends.cpu.compiled import Compiled
from gpubench.backends.cpu.simd import INT64, INTEGERS, advanced, integers
from gpubench.backends.cpu.slices import shrunk, sliced
from gpubench.backends.kernel import Build, Origin
from gpubench.backends.layouts import BATCH_LAST, Layout
from gpubench.backends.product import round_up
from gpubench.ops import Case

_GRAIN = 1 << 17  # bytes, or eights of FLOPs: some microseconds of one core
_COUNTER_PITCH = 16  # so that no two threads' counters share a pair of cache lines
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For the parts of a task.
jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inline = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


class Stage(NamedTuple):
    """Tasks that all end before the next stage's begin."""

    code: int  # a task's address
    settings: np.ndarray
    tasks: int
    threads: int
    tables: object = None  # that the settings point to, and so must outlive the launch


def areas(sizes: dict[str, int]) -> dict[str, int]:
    """Lays areas end to end on cache lines. The key "end" gives the total."""
    starts = accumulate((round_up(size, 64) for size in sizes.values()), initial=0)
    return dict(zip([*sizes, "end"], starts, strict=True))


def record_type(integers: str, floats: str = "", **nested: np.dtype) -> np.dtype:
    fields: list[tuple[str, Any]] = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *nested.items(), *((name, np.float32) for name in floats.split())], align=True)


def record(kind: np.dtype, /, **values: Any) -> np.ndarray:
    """A record with every field given. An array stands for its address, and None for a null one.

    A nested record is a tuple of its fields, or a dict of them.
    """

    def plain(value: Any, field: np.dtype) -> Any:
        if field.names is None:
            return value.ctypes.data if isinstance(value, np.ndarray) else value or 0
        items = [value[name] for name in field.names] if isinstance(value, dict) else value
        return tuple(plain(item, field[name]) for item, name in zip(items, field.names, strict=True))

    return np.array([plain(values, kind)], kind)


class CFunction(Compiled):
    """A function at a module's top level that returns nothing. Calling it gives its compiled code's address."""

    def __init__(self, arguments: tuple[Any, ...], function: Callable[..., None]) -> None:
        super().__init__(function, partial(numba.cfunc, types.void(*arguments), **_OPTIONS))
        self.place = function.__module__, function.__name__


def c_function(*arguments: Any) -> Callable[[Callable[..., None]], CFunction]:
    return partial(CFunction, arguments)


def task(settings: np.dtype) -> Callable[[Callable[[Any, int, int], None]], CFunction]:
    """Decorates f(settings, task, thread)."""
    return c_function(numba.from_dtype(settings), types.int64, types.int64)


def _compile(module: str, name: str) -> object:
    return getattr(import_module(module), name).code


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple's items."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), emit


def record_at(kind: np.dtype) -> Any:
    """A function for compiled code, from an address to the record that lies there."""
    result = numba.from_dtype(kind)

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        return result(types.int64), lambda c, builder, s, args: builder.inttoptr(args[0], c.get_value_type(result))

    return cast


@intrinsic
def _take_number(typing: Any, counter: Any) -> Any:
    return types.int64(INTEGERS), lambda c, builder, s, args: builder.atomic_rmw("add", args[0], INT64(1), "monotonic")


@jit
def _work(function: int, settings: int, tasks: int, threads: int, thread: int, counters: int) -> None:
    """Does the thread's own run of the tasks, and then whatever is left of the others'."""
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        counter = advanced(integers(counters), owner * _COUNTER_PITCH)
        while first + counter[0] < end:  # a look costs the owner less than taking a number
            number = first + _take_number(counter)
            if number < end:
                call(function, (settings, number, thread))


def _share_out(function: int, settings: int, tasks: int, threads: int, counters: int) -> None:
    if threads == 1:
        _work(function, settings, tasks, threads, np.int64(0), counters)
    else:
        for thread in numba.prange(threads):
            _work(function, settings, tasks, threads, np.int64(thread), counters)


_run = Compiled(_share_out, partial(numba.njit, types.void(*[types.int64] * 5), parallel=True))


class CpuKernel(Kernel):
    buffer_layout: Layout = BATCH_LAST
    origin = Origin.OWN

    def functions(self) -> list[CFunction]:
        """Those that are worth compiling ahead, slowest first. Any other is compiled when it is bound."""
        return []

    def builds(self, tile: Tile) -> list[Build]:
        own = [build for one in self.functions() for build in one.builds(_compile, *one.place)]
        return [*own, *_run.builds(_compile, __name__, "_run")]

    def trial_case(self) -> Case:
        """The whole case, if its slice would get another kernel, which has other tiles."""
        part = sliced(self.case)
        return part if part == self.case or type(kernel_for("cpu", part, self.device)) is type(self) else self.case

    def miniature(self) -> Kernel | None:
        small = self.case if self.trial_case() == self.case else shrunk(self.case)
        return None if small == self.case else type(self)(small, self.device)

    @cached_property
    def threads(self) -> int:
        """Every core, unless the case is so small that waking them would take longer than the work."""
        return max(1, min(self.device.units, (self.case.bytes + self.case.flops // 8) // _GRAIN))

    def stage(self, code: int, settings: np.ndarray, tasks: int, tables: object = None) -> Stage:
        return Stage(code, settings, tasks, min(self.threads, tasks), tables)


class StagedKernel(CpuKernel):
    """A kernel whose stages another can run among its own."""

    @abstractmethod
    def stages(self, tile: Tile, buffers: Buffers) -> list[Stage]: ...

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        return launcher(self.stages(tile, buffers))


@lru_cache(maxsize=1)  # so that only a change costs anything
def _wake_only(threads: int) -> None:
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))


def launcher(stages: Sequence[Stage], memory: object = None) -> Launch:
    threads = max(stage.threads for stage in stages)
    counters = np.zeros(threads * _COUNTER_PITCH, np.int64)
    calls = [(one.code, one.settings.ctypes.data, one.tasks, one.threads, counters.ctypes.data) for one in stages]
    share_out = _run.code

    def run(stream: None, keep_alive: object = (stages, memory)) -> None:
        if threads > 1:
            _wake_only(threads)
        for arguments in calls:
            counters.fill(0)
            share_out(*arguments)

    return Launch(run)
