"""CTC's forward pass on the CPU: both recursions, the occupancy, and the best path.

Each state's probability is a mantissa with an exponent of its own, renormalised at every frame; docs/workloads.md says
why. Pair j is blank j and the label after it (for alpha) or before it (for beta), which makes the two recursions mirror
images and lets a vector run along the pairs. Label j is kept in slot j + 1. A frame's history is four rows of `pitch`:
the blanks' mantissas and exponents, then the labels'.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpubench.backends import Buffers, Kernel, Launch, Tile
from gpubench.backends.cpu.elementary import larger, split_exp
from gpubench.backends.cpu.simd import (
    LANES,
    advanced,
    floats,
    fma,
    int32s,
    load,
    power_of_two,
    splat,
    split_exponent,
    store,
)
from gpubench.backends.cpu.softmax import LossKernel
from gpubench.backends.cpu.tasks import inline, launcher, record, record_type, task
from gpubench.backends.product import ceil_div, round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Ctc

_SETTINGS = record_type(
    "steps batch classes width pitch block x lengths labels label_lengths normaliser occupancy y decoded edit_distance "
    "history scratch"
)
_NEVER = -1e30  # the exponent of a probability of zero
_ROWS = 12  # of scratch memory a thread


@inline
def _plus(m: Any, e: Any, other_m: Any, other_e: Any) -> tuple[Any, Any]:
    top = larger(e, other_e)
    return fma(m, power_of_two(e - top), other_m * power_of_two(other_e - top)), top


@inline
def _emit(rows: Any, at: int, pitch: int, m: Any, e: Any, log_probability: Any, barred: Any) -> None:
    factor, power = split_exp(log_probability)
    m, carry = split_exponent(m * factor)
    store(rows, at, m)
    store(rows, at + pitch, e + power + carry + barred)


@inline
def _history(s: Any, is_alpha: int, sequence: int, t: int) -> Any:
    return advanced(floats(s.history), ((is_alpha * s.batch + sequence) * s.steps + t) * 4 * s.pitch)


@task(_SETTINGS)
def _recursion(s: Any, number: int, thread: int) -> None:
    """One sequence in one direction. Alpha's history is after a frame's emission, and beta's before it."""
    sequence, is_alpha, pitch, frames = number // 2, number % 2, s.pitch, s.steps * s.batch
    length, count = int32s(s.lengths)[sequence], int32s(s.label_lengths)[sequence]
    label, pairs = advanced(int32s(s.labels), sequence * s.width), (count + LANES) // LANES * LANES
    states = advanced(floats(s.scratch), thread * _ROWS * pitch)
    emissions, barred, no_skip = advanced(states, 8 * pitch), advanced(states, 9 * pitch), advanced(states, 10 * pitch)
    for at in range(pitch):
        for row in range(0, 8 * pitch, 2 * pitch):
            states[row + at], states[row + pitch + at] = 1, _NEVER
        emissions[at], barred[at] = 0, 0 if 1 <= at <= count else _NEVER
        no_skip[at] = 0 if 1 <= at < count and label[at - 1] != label[at] else _NEVER
    states[pitch + (0 if is_alpha else count)] = 0
    for step in range(length):
        t = step if is_alpha else length - 1 - step
        old, new = advanced(states, step % 2 * 4 * pitch), advanced(states, (1 - step % 2) * 4 * pitch)
        x, history = advanced(floats(s.x), t * s.batch + sequence), _history(s, is_alpha, sequence, t)
        normaliser = floats(s.normaliser)[t * s.batch + sequence]
        blank = splat(x[(s.classes - 1) * frames] - normaliser)
        for at in range(count):
            emissions[at + 1] = x[label[at] * frames] - normaliser
        for at in range(0, pairs, LANES):
            own, other = 2 * pitch + at + is_alpha, 2 * pitch + at + 1 - is_alpha
            blank_m, blank_e = load(old, at), load(old, at + pitch)
            other_m, other_e = load(old, other), load(old, other + pitch)
            m, e = _plus(load(old, own), load(old, own + pitch), blank_m, blank_e)
            m, e = _plus(m, e, other_m, other_e + load(no_skip, at))
            blank_m, blank_e = _plus(blank_m, blank_e, other_m, other_e)
            _emit(new, at, pitch, blank_m, blank_e, blank, splat(0))
            _emit(new, own, pitch, m, e, load(emissions, at + is_alpha), load(barred, at + is_alpha))
            store(history, at, load(new, at) if is_alpha else blank_m)
            store(history, at + pitch, load(new, at + pitch) if is_alpha else blank_e)
            store(history, own, load(new, own) if is_alpha else m)
            store(history, own + pitch, load(new, own + pitch) if is_alpha else e)
        if not is_alpha:
            history[2 * pitch + pairs], history[3 * pitch + pairs] = 1, _NEVER


@task(_SETTINGS)
def _occupy(s: Any, number: int, thread: int) -> None:
    """Normalises alpha times beta in each of a block of frames. The first frame's total is the likelihood."""
    pitch, frames = s.pitch, s.steps * s.batch
    weights = advanced(floats(s.scratch), thread * _ROWS * pitch)
    lanes = advanced(weights, pitch)
    for frame in range(number * s.block, min((number + 1) * s.block, frames)):
        t, sequence, out = frame // s.batch, frame % s.batch, advanced(floats(s.occupancy), frame)
        count, top = int32s(s.label_lengths)[sequence], np.float32(_NEVER)
        alpha, beta, pairs = _history(s, 1, sequence, t), _history(s, 0, sequence, t), count + 1
        if t < int32s(s.lengths)[sequence]:
            tops = splat(top)
            for at in range(0, pairs, LANES):
                tops = larger(tops, load(alpha, pitch + at) + load(beta, pitch + at))
                tops = larger(tops, load(alpha, 3 * pitch + at + 1) + load(beta, 3 * pitch + at + 1))
            store(lanes, 0, tops)
            for lane in range(LANES):
                top = max(top, lanes[lane])
        written, loss = 0, np.inf
        out[s.width * frames] = 0
        if top > _NEVER / 2:
            blanks, symbols = splat(0), splat(0)
            for at in range(0, pairs, LANES):
                weight = _weight(alpha, beta, 2 * pitch + at + 1, pitch, top)
                store(weights, at, weight)
                blanks, symbols = blanks + _weight(alpha, beta, at, pitch, top), symbols + weight
            store(lanes, 0, blanks)
            store(lanes, LANES, symbols)
            blank, total = np.float32(0), np.float32(0)
            for lane in range(LANES):
                blank, total = blank + lanes[lane], total + lanes[lane] + lanes[LANES + lane]
            inverse, written = np.float32(1) / total, count
            for at in range(count):
                out[at * frames] = weights[at] * inverse
            out[s.width * frames] = blank * inverse
            if t == 0:
                loss = -(float(top) * math.log(2) + math.log(total))
        for at in range(written, s.width):
            out[at * frames] = 0
        if t == 0:
            floats(s.y)[sequence] = loss


@inline
def _weight(alpha: Any, beta: Any, at: int, pitch: int, top: Any) -> Any:
    power = load(alpha, at + pitch) + load(beta, at + pitch) - splat(top)
    return load(alpha, at) * load(beta, at) * power_of_two(power)


@task(_SETTINGS)
def _decode(s: Any, sequence: int, thread: int) -> None:
    frames, blank, count = s.steps * s.batch, s.classes - 1, int32s(s.label_lengths)[sequence]
    label, path = advanced(int32s(s.labels), sequence * s.width), advanced(int32s(s.decoded), sequence * s.steps)
    row, kept, last = int32s(s.scratch + 4 * thread * _ROWS * s.pitch), 0, -1
    for at in range(count + 1):
        row[at] = at
    for t in range(int32s(s.lengths)[sequence]):
        x, best = advanced(floats(s.x), t * s.batch + sequence), 0
        for symbol in range(1, s.classes):
            best = symbol if x[symbol * frames] > x[best * frames] else best
        if best != blank and best != last:
            path[kept], kept = best, kept + 1
            diagonal, row[0] = row[0], kept
            for at in range(count):
                diagonal, row[at + 1] = row[at + 1], min(row[at] + 1, row[at + 1] + 1, diagonal + (label[at] != best))
        last = best
    for t in range(kept, s.steps):
        path[t] = blank
    int32s(s.edit_distance)[sequence] = row[count]


class CtcForward(LossKernel):
    def __init__(self, case: Case, device: DeviceInfo) -> None:
        super().__init__(case, device)
        assert isinstance(case.op, Ctc)
        self.op, self.pitch = case.op, round_up(case.op.labels + 1, LANES) + LANES

    def _scratch_bytes(self, tile: Tile) -> int:
        return round_up(max(super().workspace_bytes(tile), 4 * self.threads * _ROWS * self.pitch), 64)

    def workspace_bytes(self, tile: Tile) -> int:
        return self._scratch_bytes(tile) + 32 * self.frames * self.pitch

    def bind(self, tile: Tile, buffers: Buffers) -> Launch:
        op, workspace = self.op, buffers["workspace"]
        own = {"steps": op.input.steps, "batch": op.batch, "classes": op.classes, "width": op.width}
        own |= {
            "pitch": self.pitch,
            "block": tile["z"],
            "scratch": workspace,
            "history": workspace[self._scratch_bytes(tile) :],
        }
        settings = record(_SETTINGS, **{name: buffers.get(name) for name in _SETTINGS.names or ()} | own)
        stages = [
            self.softmax_stage(tile, buffers),
            self.stage(_recursion(), settings, 2 * op.batch),
            self.stage(_occupy(), settings, ceil_div(self.frames, tile["z"])),
        ]
        decode = launcher([self.stage(_decode(), settings, op.batch)])
        return replace(launcher(stages), collect=lambda: decode(None))


def ctc_kernel(case: Case, device: DeviceInfo) -> Kernel:
    return (CtcForward if case.pass_ == "forward" else LossKernel)(case, device)


KERNELS = {"ctc": ctc_kernel}
