"""Kernels that do nothing but copy or multiply, to find what the GPU can reach."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpubench.backends import Launch
from gpubench.backends.cuda.program import Program, load
from gpubench.backends.cupy import cublas
from gpubench.backends.cupy.compiler import compile_program
from gpubench.devices import Device
from gpubench.ops import DTYPES

_THREADS = 256
_LARGEST_SIDE = 8192
# A thread's multiply-adds in one turn of ceilings.cu.
_TURN = {
    "float32": 256,
    "tf32": 8 * 16 * 8 * 8 // 32,
    "float16": 8 * 16 * 8 * 16 // 32,
    "bfloat16": 8 * 16 * 8 * 16 // 32,
}


class CeilingConstants(NamedTuple):
    copies: bool
    dtype: str


def _launch(device: Device, constants: CeilingConstants, blocks: int, memory: Any, count: int) -> Launch:
    function = load(compile_program(Program("ceilings", constants, _THREADS), device.info.sm), 0)
    return Launch(lambda stream: function((blocks,), (_THREADS,), (memory, np.uint32(count)), 0, stream))


def copy_launch(device: Device, memory: Any) -> Launch:
    """Copies the first half of `memory`, a whole number of blocks' 16 bytes a thread, to the second."""
    vectors = memory.size // 32
    return _launch(device, CeilingConstants(True, "float32"), vectors // _THREADS, memory, vectors)


def copy_probe(device: Device) -> tuple[Launch, int]:
    """A launch, and the bytes that it reads and writes."""
    blocks = min(16 * device.info.l2_bytes, device.free_bytes() // 4) // (16 * _THREADS)
    memory = device.allocate(2 * 16 * _THREADS * blocks)
    device.fill(memory, 1)
    return copy_launch(device, memory), memory.size


def _in_registers(device: Device, dtype: str, turns: int) -> tuple[Launch, int] | None:
    """A launch whose length grows with `turns`, and its FLOPs; None for a dtype with no kernel."""
    if dtype not in _TURN or (dtype != "float32" and device.info.sm < 80):
        return None
    blocks = 4 * device.info.units
    launch = _launch(device, CeilingConstants(False, dtype), blocks, device.allocate(4 * _THREADS * blocks), turns)
    return launch, 2 * blocks * _THREADS * turns * _TURN[dtype]


def square_side(device: Device, turns: int) -> tuple[int, int]:
    """The side of a square product, and how often to repeat it, for a probe of this length."""
    fitting = 1 << (math.isqrt(device.free_bytes() // 24).bit_length() - 1)
    side = min(64 * math.isqrt(turns), _LARGEST_SIDE, fitting)
    return side, max(1, turns * 64**2 // side**2)


def _in_cublas(device: Device, dtype: str, turns: int) -> tuple[Launch, int] | None:
    if dtype == "float32" or dtype not in cublas.SUPPORTED or device.info.sm < cublas.least_sm(dtype):
        return None
    side, repeats = square_side(device, turns)
    matrices = [device.allocate(side * side * DTYPES[dtype].itemsize) for _ in range(3)]
    for matrix in matrices:
        device.fill(matrix, 0)  # zeros draw the least power, so the clock stays at its highest
    once = cublas.product(dtype, side, *matrices)
    return Launch(lambda stream: [once(stream) for _ in range(repeats)], capturable=False), 2 * repeats * side**3


ARITHMETIC_PROBES = [_in_registers, _in_cublas]
