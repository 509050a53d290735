"""The gradient of either loss: the softmax, less the label or CTC's occupancy, [position][frame].

A block owns `lanes` frames; a thread owns one slice of the classes of one of them.
"""

from typing import Any

from gpubench.backends.cuda.loss import LossConstants
from gpubench.backends.numba.language import FLOATS, INTEGERS, cuda, f32, libdevice, quotient, remainder, u32
from gpubench.backends.numba.loss import make_is_live


def build(c: LossConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    steps, batch, classes, width, _, _, lanes, _ = c
    frames, slices, is_ctc, is_live = steps * batch, threads // lanes, width > 0, make_is_live(c)

    def softmax_gradient(
        x: Any, lengths: Any, labels: Any, label_lengths: Any, normaliser: Any, occupancy: Any, dy: Any, dx: Any
    ) -> None:
        part = quotient(cuda.threadIdx.x, lanes)
        frame = u32(cuda.blockIdx.x * lanes + remainder(cuda.threadIdx.x, lanes))
        if frame >= u32(frames):
            return
        sequence = remainder(frame, batch)
        count, target = u32(label_lengths[sequence] if is_ctc else 0), u32(classes - 1 if is_ctc else labels[frame])
        # The occupancy sums to 1 where the loss depends on the frame.
        total = certain = occupancy[u32(width * frames + frame)] if is_ctc else f32(is_live(frame, lengths))
        for i in range(count):
            if total > f32(0.5):
                break
            total += occupancy[u32(i * frames + frame)]
        live, scale, shift = total > f32(0.5), dy[sequence if is_ctc else frame], normaliser[frame]
        for k in range(part, u32(classes), u32(slices)):
            at = u32(k * frames + frame)
            dx[at] = scale * (libdevice.expf(x[at] - shift) - (certain if k == target else f32(0))) if live else f32(0)
        for i in range(count if live else u32(0)):
            symbol = u32(labels[u32(sequence * width + i)])
            if remainder(symbol, slices) == part:
                dx[u32(symbol * frames + frame)] -= scale * occupancy[u32(i * frames + frame)]

    return softmax_gradient, (FLOATS, *[INTEGERS] * 3, *[FLOATS] * 4)
