"""Which kernel runs each form of product."""

import math

from gpubench.backends import Kernel
from gpubench.backends.cpu.depthwise import DepthwiseKernel
from gpubench.backends.cpu.direct import DirectKernel
from gpubench.backends.cpu.merge import MergeKernel
from gpubench.backends.cpu.product import ProductKernel
from gpubench.backends.cpu.simd import LANES
from gpubench.backends.cpu.sparse import SparseRowsKernel
from gpubench.backends.cpu.tasks import StagedKernel
from gpubench.backends.cpu.thin import ThinKernel
from gpubench.backends.forms import form
from gpubench.backends.grouped import Grouped, has_small_groups
from gpubench.backends.product import round_up
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv

# About where one kernel overtakes another on a Zen 4. Sources and targets are a group's planes read and written.
_MOST_LANE_POSITIONS = 3500  # under one window's rows, at a vector each, that stay in the second cache
_FEW_TARGETS, _MOST_PLANES = 8, 64
_MOST_BAND = 2**18  # floats of all the sources under one window's rows, where a band has to hold them all
_MOST_SUMS, _LEAST_POSITIONS = 10_000, 1500  # the coefficient pass keeps a vector for each weight, and folds it last


def _suits_channel_lanes(op: Conv) -> bool:
    is_depthwise = op.groups == op.filters == op.input.channels
    positions = op.slides[0].reach * (op.input.width + sum(op.padding[1])) * op.batch
    return is_depthwise and op.groups >= 0.8 * round_up(op.groups, LANES) and positions <= _MOST_LANE_POSITIONS


def _suits_direct(case: Case) -> bool:
    """Whether a product would pack each element many times, and then use it for few targets."""
    shape = Grouped.of(case)
    op, taps, across = shape.op, math.prod(shape.op.kernel), shape.across
    positions, is_coefficient = op.output.height * op.output.width * op.batch, case.pass_ == "coefficient"
    is_mostly_padding = across.span > across.reads or shape.down.span > shape.down.reads
    if math.prod(op.stride) > 16 or is_mostly_padding or (taps == 1 and not is_coefficient):
        return False
    if shape.targets <= _FEW_TARGETS:
        return positions >= 16 * LANES or not is_coefficient
    if max(op.stride) > 2 or 2 * across.span > across.reads + 2:
        return False
    if is_coefficient:
        planes = shape.sources * shape.targets
        return planes <= _MOST_PLANES**2 and planes * taps <= _MOST_SUMS and positions >= _LEAST_POSITIONS
    is_shallow = shape.sources * taps < 64 and op.batch >= LANES  # the copy out of a band would cost more than packing
    fits = shape.sources * shape.down.span * across.reads * op.batch <= _MOST_BAND
    return max(shape.sources, shape.targets) <= _MOST_PLANES and fits and not is_shallow


def convolution(case: Case, device: DeviceInfo) -> StagedKernel:
    op = case.op
    assert isinstance(op, Conv)
    if _suits_channel_lanes(op):
        return DepthwiseKernel(case, device)
    return (DirectKernel if has_small_groups(op) or _suits_direct(case) else ProductKernel)(case, device)


def _product(case: Case, device: DeviceInfo) -> Kernel:
    if isinstance(case.op, Conv):
        return convolution(case, device)
    kinds: dict[str, type[Kernel]] = {"product": ProductKernel, "thin": ThinKernel, "merge": MergeKernel}
    return kinds.get(form(case), SparseRowsKernel)(case, device)


KERNELS = dict.fromkeys(("conv", "dense", "matmul", "embedding"), _product)
