"""Softmax over [class][frame] logits, for both losses. A task has z frames, and its vectors run along them."""

import math
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.elementary import exp, larger
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    int32s,
    load,
    load_some,
    splat,
    store,
    store_some,
    where_equal,
)
from gpubench.backends.cpu.tasks import CpuKernel, Stage, inline, launcher, record, record_type, task
from gpubench.backends.product import ceil_div
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Ctc, SoftmaxLoss

_SETTINGS = record_type(
    "frames batch classes width block x lengths labels label_lengths normaliser occupancy y dy dx scratch"
)


@inline
def _is_live(s: Any, frame: int) -> bool:
    return bool(s.lengths == 0 or frame // s.batch < int32s(s.lengths)[frame % s.batch])


@task(_SETTINGS)
def _normalise(s: Any, number: int, thread: int) -> None:
    first, peaks = number * s.block, advanced(floats(s.scratch), 2 * thread * s.block)
    count, sums, x = min(s.block, s.frames - first), advanced(peaks, s.block), advanced(floats(s.x), first)
    for at in range(0, count, LANES):
        store(peaks, at, splat(-np.inf))
        store(sums, at, splat(0))
    for row in range(0, s.classes * s.frames, s.frames):
        for at in range(0, count, LANES):
            store(peaks, at, larger(load_some(x, row + at, count - at), load(peaks, at)))
    for row in range(0, s.classes * s.frames, s.frames):
        for at in range(0, count, LANES):
            store(sums, at, load(sums, at) + exp(load_some(x, row + at, count - at) - load(peaks, at)))
    for at in range(count):
        frame, is_live = first + at, _is_live(s, first + at)
        total = peaks[at] + math.log(np.float64(sums[at]))
        floats(s.normaliser)[frame] = total if is_live else 0
        if s.occupancy == 0:
            floats(s.y)[frame] = total - x[int32s(s.labels)[frame] * s.frames + at] if is_live else 0


@task(_SETTINGS)
def _gradient(s: Any, number: int, thread: int) -> None:
    first, scales = number * s.block, advanced(floats(s.scratch), 2 * thread * s.block)
    count, frames, zero = min(s.block, s.frames - first), s.frames, splat(0)
    x, dx, occupancy = advanced(floats(s.x), first), advanced(floats(s.dx), first), advanced(floats(s.occupancy), first)
    for at in range(count):
        scales[at] = 0 if s.occupancy else _is_live(s, first + at)
    for position in range(s.width + 1 if s.occupancy else 0):  # it sums to 1 where the loss depends on the frame
        for at in range(count):
            scales[at] += occupancy[position * frames + at]
    for at in range(count):
        scales[at] = floats(s.dy)[(first + at) % s.batch if s.occupancy else first + at] if scales[at] > 0.5 else 0
    for row in range(0, s.classes * frames, frames):
        for at in range(0, count, LANES):
            shifted = load_some(x, row + at, count - at) - load_some(floats(s.normaliser), first + at, count - at)
            store_some(
                dx, row + at, where_equal(load(scales, at), zero, zero, load(scales, at) * exp(shifted)), count - at
            )
    labels = int32s(s.labels)
    for at in range(count):
        if s.occupancy == 0:
            dx[labels[first + at] * frames + at] -= scales[at]
            continue
        sequence = (first + at) % s.batch
        dx[(s.classes - 1) * frames + at] -= scales[at] * occupancy[s.width * frames + at]
        for position in range(int32s(s.label_lengths)[sequence]):
            dx[labels[sequence * s.width + position] * frames + at] -= scales[at] * occupancy[position * frames + at]


class LossKernel(CpuKernel):
    """Either pass of softmax_loss, and the gradient of CTC."""

    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, SoftmaxLoss | Ctc)
        self.classes, self.frames = case.op.classes, case.tensors["normaliser"].size

    def space(self) -> dict[str, list[int]]:
        return {"z": [z for z in (16, 32, 64, 128, 256, 512, 1024) if z < 2 * max(self.frames, 16)]}

    def default_tile(self, given: Tile) -> Tile:
        fits = [z for z in self.space()["z"] if z * self.threads <= self.frames and z * self.classes <= 2**16]
        return {"z": max(fits, default=16)} | given

    def impossible(self, tile: Tile) -> str | None:
        return "z must be a multiple of 16" if tile["z"] % 16 else None

    def workspace_bytes(self, tile: Tile) -> int:
        return 8 * self.threads * tile["z"]

    def softmax_stage(self, tile: Tile, buffers: Buffers) -> Stage:
        op = self.case.op
        sizes = {"frames": self.frames, "batch": op.batch, "classes": self.classes, "block": tile["z"]}
        own = sizes | {"width": op.width if isinstance(op, Ctc) else 0, "scratch": buffers["workspace"]}
        settings = record(_SETTINGS, **{name: buffers.get(name) for name in _SETTINGS.names or ()} | own)
        code = _normalise if self.case.pass_ == "forward" else _gradient
        return self.stage(code(), settings, ceil_div(self.frames, tile["z"]))

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        return launcher([self.softmax_stage(tile, buffers)])


KERNELS = {"softmax_loss": LossKernel}
