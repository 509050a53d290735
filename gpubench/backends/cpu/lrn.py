"""Local response normalisation on the CPU.

A task owns z vectors of positions through all channels of one group. It copies them into scratch rows that stay in
the cache, so each element passes to or from memory once.
"""

from typing import Any

from gpubench.backends import Buffers, Launch, Tile
from gpubench.backends.cpu.simd import LANES, advanced, floats, load, power, splat, sqrt, store
from gpubench.backends.cpu.tasks import CpuKernel, jit, launcher, record, record_type, task
from gpubench.backends.product import ceil_div
from gpubench.ops import Lrn

_SETTINGS = record_type("x dy target channels positions before after width blocks scratch", "k alpha beta")
_AREAS = 3  # x, the direct part of the result, and the gradient's terms


@jit
def _copy(source: Any, target: Any, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@jit
def _inverse_power(scale: Any, beta: float) -> Any:
    if beta == 0.75:
        root = sqrt(scale)
        return splat(1) / (root * sqrt(root))
    if beta == 0.5:
        return splat(1) / sqrt(scale)
    return splat(1) / scale if beta == 1 else power(scale, splat(-beta))


@task(_SETTINGS)
def _normalise(s: Any, number: int, thread: int) -> None:
    group, first = number // s.blocks, number % s.blocks * s.width
    count, area = min(s.width, s.positions - first), s.channels * s.width
    origin = group * s.channels * s.positions + first
    x = advanced(floats(s.scratch), thread * _AREAS * area)
    direct, terms = advanced(x, area), advanced(x, 2 * area)
    for channel in range(s.channels):
        at = origin + channel * s.positions
        _copy(advanced(floats(s.x), at), advanced(x, channel * s.width), count)
        if s.dy:
            _copy(advanced(floats(s.dy), at), advanced(direct, channel * s.width), count)
    for channel in range(s.channels):
        for lane in range(0, count, LANES):
            at, squares = channel * s.width + lane, splat(0)
            for other in range(max(channel - s.before, 0), min(channel + s.after + 1, s.channels)):
                value = load(x, other * s.width + lane)
                squares += value * value
            scale = splat(s.k) + splat(s.alpha) * squares
            part = load(direct if s.dy else x, at) * _inverse_power(scale, s.beta)
            store(direct, at, part)
            if s.dy:
                store(terms, at, part * load(x, at) / scale)
    for channel in range(s.channels):
        if s.dy:
            for lane in range(0, count, LANES):
                at, total = channel * s.width + lane, splat(0)
                for other in range(max(channel - s.after, 0), min(channel + s.before + 1, s.channels)):
                    total += load(terms, other * s.width + lane)
                store(direct, at, load(direct, at) - splat(2 * s.alpha * s.beta) * load(x, at) * total)
        _copy(advanced(direct, channel * s.width), advanced(floats(s.target), origin + channel * s.positions), count)


class LrnKernel(CpuKernel):
    @property
    def op(self) -> Lrn:
        assert isinstance(self.case.op, Lrn)
        return self.case.op

    def space(self) -> dict[str, list[int]]:
        return {"z": [8, 16, 32, 64, 128]}

    def default_tile(self, given: Tile) -> Tile:
        return {"z": 32} | given

    def workspace_bytes(self, tile: Tile) -> int:
        return 4 * self.threads * _AREAS * self.op.input.channels // self.op.groups * tile["z"] * LANES

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, width = self.op, tile["z"] * LANES
        positions = op.input.height * op.input.width * op.batch
        blocks = ceil_div(positions, width)
        settings = record(
            _SETTINGS,
            x=buffers["x"],
            dy=buffers.get("dy"),
            target=buffers["y" if self.case.pass_ == "forward" else "dx"],
            channels=op.input.channels // op.groups,
            positions=positions,
            before=op.size // 2,
            after=(op.size - 1) // 2,
            width=width,
            blocks=blocks,
            scratch=buffers["workspace"],
            k=op.k,
            alpha=op.alpha / op.size,
            beta=op.beta,
        )
        return launcher([self.stage(_normalise(), settings, op.groups * blocks)])


KERNELS = {"lrn": LrnKernel}
