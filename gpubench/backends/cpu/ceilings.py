"""Kernels that do nothing but copy or multiply, to find what the processor can reach."""

import ctypes
from typing import Any

import numpy as np

from gpubench.backends import Launch
from gpubench.backends.cpu.panels import TALL
from gpubench.backends.cpu.register_tile import register_tile
from gpubench.backends.cpu.simd import LANES, floats, integers
from gpubench.backends.cpu.tasks import Stage, call, launcher, record, record_type, task
from gpubench.backends.product import ceil_div
from gpubench.devices import Device

_COPY = record_type("memmove source target size chunk")
_MULTIPLY = record_type("register_tile memory turns")
_COPY_BYTES = 256 << 20  # well past any last-level cache's share
_DEPTH, _AREA = 128, 1 << 15  # the strips stay in L1


@task(_COPY)
def _copy(s: Any, number: int, thread: int) -> None:
    call(s.memmove, (s.target + number * s.chunk, s.source + number * s.chunk, min(s.chunk, s.size - number * s.chunk)))


@task(_MULTIPLY)
def _multiply(s: Any, number: int, thread: int) -> None:
    zeros, out = s.memory + 2 * thread * _AREA, floats(s.memory + (2 * thread + 1) * _AREA)
    for _ in range(s.turns):
        arguments = (np.int64(_DEPTH), floats(zeros), floats(zeros), out, integers(zeros), floats(zeros))
        call(s.register_tile, (*arguments, np.int64(0), np.float32(0)))


def copy_launch(device: Device, memory: np.ndarray) -> Launch:
    """Copies the first half of `memory` to the second."""
    memmove = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value
    half, threads = memory.size // 2, device.info.units
    settings = record(
        _COPY, memmove=memmove, source=memory, target=memory[half:], size=half, chunk=ceil_div(half, threads)
    )
    return launcher([Stage(_copy(), settings, threads, threads)], memory)


def copy_probe(device: Device) -> tuple[Launch, int]:
    """A launch, and the bytes that it reads and writes."""
    memory = device.allocate(2 * _COPY_BYTES)
    device.fill(memory, 0)
    return copy_launch(device, memory), memory.size


def _in_registers(device: Device, dtype: str, turns: int) -> tuple[Launch, int] | None:
    """A launch whose length grows with `turns`, and its FLOPs; None for a dtype with no kernel."""
    if dtype != "float32":
        return None
    threads, rows = device.info.units, TALL
    memory = device.allocate(2 * _AREA * threads)
    device.fill(memory, 0)
    settings = record(_MULTIPLY, register_tile=register_tile(2, rows)(), memory=memory, turns=turns)
    flops = 2 * 16 * threads * turns * _DEPTH * 2 * LANES * rows
    return launcher([Stage(_multiply(), settings, 16 * threads, threads)], memory), flops


ARITHMETIC_PROBES = [_in_registers]
