"""From a kernel's source and constants to a cubin, and from a cubin to a launch."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.kernel import Build, Origin
from gpubench.backends.layouts import BATCH_LAST, Layout
from gpubench.cache import cache_dir, cache_trouble
from gpubench.devices.toolchain import toolchain
from gpubench.errors import RunWarning
from gpubench.files import digest, write_atomically

# Offsets are 32-bit, and a tile may reach a little past a tensor's end.
MAX_ELEMENTS = 2**31 - 2**20
STATIC_SHARED_BYTES = 48 * 1024
_HELPERS = ("mask", "turn", "reduce", "attention_merge", "masked_rows")


class Program(NamedTuple):
    """A source file of the backend, specialised by a NamedTuple of constants."""

    source: str
    constants: Any
    threads: int
    blocks_per_unit: int = 1  # registers are rationed so that this many fit, unless that would spill
    shared_bytes: int = 0  # dynamic


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int  # static
    local_bytes: int  # arrays and spills in a thread's stack frame


@dataclass(frozen=True)
class Cubin:
    entry: str
    code: bytes
    resources: Resources
    shared_bytes: int = 0  # dynamic, where the compiler decides it and not the program


Compiler = Callable[[Program, int], Cubin]


@dataclass(frozen=True)
class Call:
    program: Program
    grid: tuple[int, ...]
    # A tensor's name, a byte offset into the workspace, None for a null pointer, or a NumPy scalar.
    arguments: Sequence[str | int | np.generic | None]


def read_resources(log: str) -> Resources:
    """From what ptxas -v prints."""

    def number(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    resources = Resources(
        number(r"[Uu]sed (\d+) registers"), number(r"(\d+) bytes smem"), number(r"(\d+) (?:bytes )?stack")
    )
    if not resources.registers:
        raise RuntimeError(f"the compiler reported no register count: {log!r}")
    return resources


def compile_unspilled(compiler: Compiler, program: Program, sm: int) -> Cubin:
    cubin = compiler(program, sm)
    if cubin.resources.local_bytes and program.blocks_per_unit > 1:
        return compile_unspilled(compiler, program._replace(blocks_per_unit=program.blocks_per_unit * 3 // 4), sm)
    return cubin


def _cubin_path(key: str) -> Path:
    return cache_dir() / "cubins" / f"{key}.bin"


@lru_cache(maxsize=1024)
def _cubin(compiler: Compiler, program: Program, sm: int, key: str) -> Cubin:
    with suppress(OSError, ValueError, KeyError, TypeError):
        header, _, code = _cubin_path(key).read_bytes().partition(b"\n")
        facts = json.loads(header)
        if facts["digest"] == digest(code.hex()):
            return Cubin(facts["entry"], code, Resources(**facts["resources"]), facts["shared_bytes"])
    cubin = compile_unspilled(compiler, program, sm)
    facts = {"entry": cubin.entry, "resources": asdict(cubin.resources), "shared_bytes": cubin.shared_bytes}
    facts["digest"] = digest(cubin.code.hex())
    try:
        write_atomically(_cubin_path(key), json.dumps(facts).encode() + b"\n" + cubin.code)
    except OSError as error:
        warnings.warn(cache_trouble(error), RunWarning, stacklevel=1)
    return cubin


def load(cubin: Cubin, shared_bytes: int) -> Any:
    import cupy

    module = cupy.cuda.function.Module()
    module.load(cubin.code)
    function = module.get_function(cubin.entry)
    if shared_bytes + cubin.resources.shared_bytes > STATIC_SHARED_BYTES:
        driver = cupy.cuda.driver
        driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


class CudaKernel(Kernel):
    """A kernel that is a list of calls to programs. A backend supplies the compiler."""

    buffer_layout: Layout = BATCH_LAST
    origin = Origin.OWN
    compiler: ClassVar[Compiler]
    is_generic: ClassVar[bool] = False  # its programs take the dtype as a constant
    # The program whose registers and occupancy are reported; by default the last that is not a helper.
    main_source: ClassVar[str | None] = None

    def calls(self, tile: Tile) -> list[Call]:
        raise NotImplementedError

    def default_tile(self, given: Tile) -> Tile:
        return self.cheapest(self.space() | {name: [value] for name, value in given.items()})

    def untimed_calls(self) -> list[Call]:
        """Those that only a check needs."""
        return []

    def reach(self, name: str) -> int:
        """The elements of a tensor that 32-bit offsets have to cover."""
        return self.case.tensors[name].size

    def unsupported(self) -> str | None:
        if reason := super().unsupported():
            return reason
        if self.case.dtype != "float32" and self.device.sm < 80:
            return f"{self.case.dtype} needs sm_80 or later; this GPU is {self.device.architecture}"
        for name, tensor in self.case.tensors.items():
            if self.reach(name) > MAX_ELEMENTS:
                return f"{name} has {tensor.size:,} elements, more than 32-bit offsets reach; use a smaller batch"
        return None

    @cached_property
    def _compiled_by(self) -> str:
        return digest(self.fingerprint(), self.device.architecture, toolchain())

    def _recipe(self, program: Program) -> tuple[Compiler, Program, int, str]:
        return type(self).compiler, program, self.device.sm, digest(self._compiled_by, repr(program))

    def _programs(self, tile: Tile) -> list[Program]:
        return list(dict.fromkeys(call.program for call in (*self.calls(tile), *self.untimed_calls())))

    def cubin(self, program: Program) -> Cubin:
        return _cubin(*self._recipe(program))

    def shared_bytes(self, program: Program) -> int:
        """The dynamic shared memory of a launch."""
        needed, limit = program.shared_bytes or self.cubin(program).shared_bytes, self.device.shared_bytes_per_block
        if needed > limit:
            raise ValueError(f"the tile needs {needed:,} bytes of shared memory, and a block has {limit:,}")
        return needed

    def compile(self, tile: Tile) -> None:
        for program in self._programs(tile):
            self.cubin(program)

    def builds(self, tile: Tile) -> list[Build]:
        recipes = map(self._recipe, self._programs(tile))
        return [
            Build(recipe[-1], _cubin, recipe) for recipe in recipes if not os.access(_cubin_path(recipe[-1]), os.R_OK)
        ]

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        def argument(value: str | int | np.generic | None) -> np.generic:
            if isinstance(value, str):
                return np.uint64(buffers[value].data.ptr)
            if isinstance(value, int):
                return np.uint64(buffers["workspace"].data.ptr + value)
            return np.uint64(0) if value is None else value

        loaded = cache(lambda program: load(self.cubin(program), self.shared_bytes(program)))

        def launcher(calls: list[Call]) -> Callable[..., None]:
            queue = [
                (loaded(one), call.grid, (one.threads,), tuple(map(argument, call.arguments)), self.shared_bytes(one))
                for call in calls
                for one in [call.program]
            ]

            def run(stream: Any = None) -> None:
                for function, *settings in queue:
                    function(*settings, stream)

            return run

        calls, untimed = self.calls(tile), self.untimed_calls()
        cores = [call for call in reversed(calls) if call.program.source not in _HELPERS]
        main = next(call for call in cores if self.main_source in (None, call.program.source))
        usage = self._usage(loaded(main.program), main.program) | {"blocks": math.prod(main.grid)}
        return Launch(launcher(calls), launcher(untimed) if untimed else None, usage=usage)

    def _usage(self, function: Any, program: Program) -> dict[str, Any]:
        import cupy

        usage = asdict(self.cubin(program).resources)
        usage["shared_bytes"] += self.shared_bytes(program)
        blocks = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            function.ptr, program.threads, self.shared_bytes(program)
        )
        warps = blocks * -(-program.threads // 32)
        occupancy = 32 * warps / self.device.threads_per_unit
        return usage | {"threads": program.threads, "occupancy": occupancy, "resident_blocks": blocks}
