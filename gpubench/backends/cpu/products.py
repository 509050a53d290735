"""Which kernel runs each form of product."""

import math

from gpubench.backends import Kernel
from gpubench.backends.cpu.depthwise import DepthwiseKernel
from gpubench.backends.cpu.direct import DirectKernel
from gpubench.backends.cpu.indirect import IndirectKernel
from gpubench.backends.cpu.merge import MergeKernel
from gpubench.backends.cpu.product import ProductKernel
from gpubench.backends.cpu.simd import LANES
from gpubench.backends.cpu.sliding import SlidingKernel
from gpubench.backends.cpu.sparse import SparseRowsKernel
from gpubench.backends.cpu.tasks import StagedKernel
from gpubench.backends.cpu.thin import ThinKernel, as_dense
from gpubench.backends.cpu.windows import FEW_CHANNELS
from gpubench.backends.forms import form
from gpubench.backends.grouped import Grouped, has_small_groups
from gpubench.backends.product import round_up
from gpubench.backends.thin import as_thin
from gpubench.devices import DeviceInfo
from gpubench.ops import Case, Conv

# About where one kernel overtakes another on a Zen 4. Sources and targets are a group's planes read and written.
_MOST_LANE_POSITIONS = 3500  # under one window's rows, at a vector each, that stay in the second cache
_FEW_TARGETS, _MOST_PLANES = 8, 64
_MOST_BAND = 2**18  # floats of all the sources under one window's rows, where a band has to hold them all
_MOST_SUMS, _LEAST_POSITIONS = 10_000, 1500  # the coefficient pass keeps a vector for each weight, and folds it last
# Of the forward pass's own kernels, on a Zen 5.
_LEAST_FILL = 0.6
_MOST_ROW_TAPS, _MOST_ROW_VECTORS = 11, 1024  # a sliding row is unrolled, and takes longer to compile
_MOST_TERMS = 2048  # of a sliding sum, whose weights stay in the first cache
_MOST_TAPS = 128  # each is an entry in the indirect tables, for every position
_FEW_PIXELS = 3  # up to which a 1x1 convolution of one-pixel images is quicker with no packing
_DEEP, _FEW_POSITIONS = 96, 512 if LANES == 16 else 128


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


def _fill(count: int) -> float:
    """The share of their vectors' lanes that this many floats fill."""
    return float(count / round_up(count, LANES))


def _suits_sliding(op: Conv) -> bool:
    """Whether its rows make good vectors, and a group has too few channels or filters to repay any copy."""
    across, taps = op.slides[1], math.prod(op.kernel)
    channels, filters, length = op.input.channels // op.groups, op.filters // op.groups, across.outputs * op.batch
    is_in_whole_vectors = op.batch % LANES == 0
    is_regular = is_in_whole_vectors or across.stride == 1 or (across.stride == 2 and LANES % op.batch == 0)
    vectors = across.outputs if is_in_whole_vectors else length // LANES
    if not is_regular or across.kernel > _MOST_ROW_TAPS or vectors > _MOST_ROW_VECTORS or _fill(length) < _LEAST_FILL:
        return False
    if _suits_channel_lanes(op):  # there a small batch's taps are aligned, and do not wait for each other
        return op.batch >= 4 or (taps <= 9 and length >= 3 * LANES)
    if taps == 1:
        return op.groups > 1 and max(channels, filters) <= LANES
    is_narrow = filters < 2 * LANES and channels * taps <= _MOST_TERMS
    return is_narrow or channels <= FEW_CHANNELS or (max(channels, filters) <= 2 * LANES and 2 * op.batch >= LANES)


def _suits_indirect(op: Conv) -> bool:
    """Whether its filters make good vectors, and its sums are deep enough to repay two transposes."""
    channels, filters, taps = op.input.channels // op.groups, op.filters // op.groups, math.prod(op.kernel)
    if channels < FEW_CHANNELS or _fill(filters) < _LEAST_FILL or taps > _MOST_TAPS:
        return False
    if taps > 1:
        # A product skips padding too where each strip has one pixel. Narrow vectors make its packing cheap beside that.
        return LANES == 16 or op.batch % (4 * LANES) != 0 or filters < _DEEP
    # A 1x1 product packs nothing twice. But few columns fill its tiles badly, and wide vectors wait for what it packs.
    packs_much = LANES == 16 and (op.stride != (1, 1) or channels >= 2 * max(filters, _DEEP))
    return channels >= _DEEP and (packs_much or op.output.height * op.output.width * op.batch <= _FEW_POSITIONS)


def convolution(case: Case, device: DeviceInfo) -> StagedKernel:
    op = case.op
    assert isinstance(op, Conv)
    if case.pass_ == "forward" and _suits_sliding(op):
        return SlidingKernel(case, device)
    if case.pass_ == "forward" and _suits_indirect(op):
        return IndirectKernel(case, device)
    if _suits_channel_lanes(op):
        return DepthwiseKernel(case, device)
    return (DirectKernel if has_small_groups(op) or _suits_direct(case) else ProductKernel)(case, device)


def _product(case: Case, device: DeviceInfo) -> Kernel:
    if isinstance(case.op, Conv):
        is_thin = case.op.batch <= _FEW_PIXELS and as_thin(as_dense(case))
        return ThinKernel(case, device) if is_thin else convolution(case, device)
    kinds: dict[str, type[Kernel]] = {"product": ProductKernel, "thin": ThinKernel, "merge": MergeKernel}
    return kinds.get(form(case), SparseRowsKernel)(case, device)


KERNELS = dict.fromkeys(("conv", "dense", "matmul", "embedding"), _product)
