"""The parts of a large case on which the CPU screens its tiles, and checks its winner on hard data.

A slice keeps the batch, which is the contiguous axis, and the depth of a forward sum. So its strips, strides and blocks
are those of the whole case, and there are only fewer of them. benchmarks/slices.py shows that it ranks tiles alike.
"""

import math
from dataclasses import replace

from gpubench.ops import Case, Conv, Dense, Image, Lrn, Pool, Vector

# A slice does about this much work: some tens of milliseconds on two cores, long enough to time in one launch.
_FLOPS = 2e9
_BYTES = 50e6
_LEAST_ROWS = 2  # of an image, so that not every window overlaps the padding
_UNITS_A_STEP = 256
# Of a shrunk case: more than a register tile has along each axis, and no multiple of one.
_FEW, _FEW_CHANNELS = 67, 15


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


def shrunk(case: Case) -> Case:
    """A few pixels, channels and images of a case that can be sliced, with its window, stride and padding."""
    op, small = case.op, dict[str, object]()
    if isinstance(op, Dense):
        source = op.sequences.of(_FEW) if op.sequences else Vector(features=_FEW)
        small = {"input": source, "units": min(op.units, _FEW)}
    elif isinstance(op, Conv | Pool | Lrn):
        groups = 1 if isinstance(op, Pool) else min(op.groups, 2)
        each = op.input.channels // (1 if isinstance(op, Pool) else op.groups)
        reaches = (1, 1) if isinstance(op, Lrn) else (slide.reach + 2 * slide.stride for slide in op.slides)
        height, width = (min(size, reach) for size, reach in zip(op.input.shape[1:], reaches, strict=True))
        small = {"input": Image(channels=groups * min(each, _FEW_CHANNELS), height=height, width=width)}
        small |= {} if isinstance(op, Pool) else {"groups": groups}
        small |= {"filters": groups * min(op.filters // op.groups, _FEW_CHANNELS)} if isinstance(op, Conv) else {}
    return replace(case, op=op.model_copy(update=small).with_batch(min(op.batch, _FEW)))
