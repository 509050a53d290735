"""Copies an activation from [channel][position] to [position][channel], and applies a ReLU's mask if it has one.

A block owns CHANNELS by POSITIONS, which cross in shared memory so that both sides are coalesced.
"""

from typing import Any

from gpubench.backends.cuda.turning import CHANNELS, POSITIONS, TurnConstants
from gpubench.backends.numba.language import FLOATS, cuda, f32, quotient, remainder, u32
from gpubench.backends.product import ceil_div


def build(c: TurnConstants, threads: int) -> tuple[Any, tuple[Any, ...]]:
    channels, positions, masked, across = c.channels, c.positions, c.masked, ceil_div(c.channels, CHANNELS)
    turns, floats = CHANNELS * POSITIONS // threads, CHANNELS * (POSITIONS + 1)

    def turn(source: Any, mask: Any, target: Any) -> None:
        tile = cuda.shared.array(floats, f32)
        channel, position = remainder(cuda.blockIdx.x, across) * CHANNELS, quotient(cuda.blockIdx.x, across) * POSITIONS
        for number in range(turns):
            i = u32(number * threads + cuda.threadIdx.x)
            row, column = quotient(i, POSITIONS), remainder(i, POSITIONS)
            if (u32(channel + row) < u32(channels)) & (u32(position + column) < u32(positions)):
                at = u32((channel + row) * positions + position + column)
                value = source[at]
                if masked:
                    value = value if mask[at] > f32(0) else f32(0)
                tile[u32(row * (POSITIONS + 1) + column)] = value
        cuda.syncthreads()
        for number in range(turns):
            i = u32(number * threads + cuda.threadIdx.x)
            row, column = remainder(i, CHANNELS), quotient(i, CHANNELS)
            if (u32(channel + row) < u32(channels)) & (u32(position + column) < u32(positions)):
                target[u32((position + column) * channels + channel + row)] = tile[u32(row * (POSITIONS + 1) + column)]

    return turn, (FLOATS,) * 3
