"""The part of a large case on which the CPU screens its tiles.

A slice keeps the batch, which is the contiguous axis, and the depth of a forward sum. So its strips, strides and blocks
are those of the whole case, and there are only fewer of them. benchmarks/slices.py shows that it ranks tiles alike.
"""

import math
from dataclasses import replace

from gpubench.ops import Case, Conv, Dense, Lrn, Pool

# A slice does about this much work: some tens of milliseconds on two cores, long enough to time in one launch.
_FLOPS = 2e9
_BYTES = 50e6
_LEAST_ROWS = 2  # of an image, so that not every window overlaps the padding
_UNITS_A_STEP = 256


def sliced(case: Case) -> Case:
    """The case itself, unless a slice would save at least half of the work."""
    op = case.op
    share = min(_FLOPS / max(case.flops, 1), _BYTES / case.bytes)
    if share > 0.5:
        return case
    if isinstance(op, Conv | Pool):
        down, _ = op.slides
        dropped_rows = down.outputs - max(math.ceil(share * down.outputs), _LEAST_ROWS)
        height = op.input.height - max(dropped_rows, 0) * down.stride
    elif isinstance(op, Lrn):
        height = math.ceil(share * op.input.height)
    elif isinstance(op, Dense) and not op.density:
        units = min(math.ceil(share * op.units / _UNITS_A_STEP) * _UNITS_A_STEP, op.units)
        return replace(case, op=op.model_copy(update={"units": units}))
    else:
        return case
    image = op.input.model_copy(update={"height": max(height, 1)})
    return replace(case, op=op.model_copy(update={"input": image}))
