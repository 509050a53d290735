"""What a kernel is held to: its bounds, its sets of data and its repeats. Nothing else decides any of them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpubench.backends import Kernel
from gpubench.backends.kernel import Origin, Rounding
from gpubench.measure import thinning
from gpubench.measure.reference import INTEGER, REPEATING, SEEDED, Dataset, Reference
from gpubench.ops import Arrays, Case
from gpubench.ops.bounds import Bounds
from gpubench.ops.spotlight import MOST_TURNS

# The least bound on coarse data, which looks for errors of 5%, and the roundings that a 16-bit kernel may have there.
_COARSE, _COARSE_ROUNDINGS = 2.0**-7, 4
_ROUNDED_PARTS = 8  # of a sum, such as a key's gradients from the heads that share it, which may each underflow
_MOST_DEAR_SETS = 8  # of sparse integers, beyond the time that is allowed for them


class Scrutiny(NamedTuple):
    """How long a kernel is examined."""

    least_repeats: int
    most_repeats: int
    repeating_s: float
    turns_s: float  # for each kind of data that comes in several sets, by an estimate that is the same on any machine


# A fault that comes and goes, or that touches one term, needs many launches to show. Others have had theirs in tests.
_OF_A_PLUGIN, _OF_OTHERS = Scrutiny(20, 256, 1.0, 4.0), Scrutiny(1, 16, 0.02, 0.0)
_LEAST_TURNS = 2
# What a set of data is taken to cost: a fixed part, a reference's arithmetic and memory, and a launch's memory.
_SET_S, _REFERENCE_FLOPS_S, _REFERENCE_BYTES_S, _LAUNCH_BYTES_S = 0.003, 2e10, 1e8, 2e9


@dataclass(frozen=True)
class Standard:
    case: Case
    rounding: Rounding
    bounds: Bounds
    scrutiny: Scrutiny
    may_miss_exact: bool

    def bounds_on(self, dataset: Dataset) -> Bounds:
        bounds, hard = self.bounds, dataset.hard
        if hard is None:
            return bounds
        if hard.is_coarse:
            bounds = replace(bounds, worst=max(bounds.worst, _COARSE), rms=math.inf)
        if self.rounding is Rounding.ONCE:
            return bounds
        roundings = max(hard.roundings, _COARSE_ROUNDINGS) if hard.is_coarse else hard.roundings
        worst = max(bounds.worst, roundings * self.case.precision.operand_roundoff)
        # What was rounded on the way mixes the errors of large elements into small ones. Coarse data has zeros to show.
        return replace(bounds, worst=worst, is_normwise=self.rounding is Rounding.INEXACT or not hard.is_coarse)

    def excuses(self, outputs: Arrays) -> bool:
        """Whether an inexact algorithm explains outputs that missed the exact check.

        Such an algorithm leaves fractions. Whole numbers that are wrong have lost or gained a term, unless the sums
        were too large for a reduced dtype, as they may be on the dense integers of a kernel that is declared inexact.
        """
        if not self.may_miss_exact or not all(np.isfinite(values).all() for values in outputs.values()):
            return False
        may_round_whole_numbers = self.rounding is Rounding.INEXACT and self.case.precision.operand_roundoff > 0
        return may_round_whole_numbers or any((values != np.rint(values)).any() for values in outputs.values())

    @property
    def bounds_in_a_chain(self) -> Bounds:
        """A tf32 kernel gets its neighbour's float32 output there, and rounds it as it multiplies."""
        case, precision = self.case, self.case.precision
        rounds_operands = case.op.is_product and precision.operand_roundoff > precision.output.roundoff
        return bounds_for(case, inexact=True) if rounds_operands else self.bounds

    def exact_sets(self, reference: Reference) -> list[Dataset]:
        if not self.case.op.is_exact:
            return []
        if self.rounding is not Rounding.SUMS:
            return [INTEGER]
        part = reference.part(REPEATING)
        needed = min(thinning.least_sets(part), _MOST_DEAR_SETS) if self.scrutiny.turns_s else 0
        turns = min(max(self._turns(part), needed), thinning.set_count(part))
        return [Dataset.of(thinning.thinned_set(part, turn), is_thinned=True) for turn in range(turns)]

    def hard_sets(self, reference: Reference) -> list[Dataset]:
        turns = self._turns(reference.part(REPEATING))
        sets = [one for one in reference.hard_sets if one.turn < turns]
        return sets if self.rounding is Rounding.ONCE else [replace(one, is_exact=False) for one in sets]

    def _turns(self, part: Case) -> int:
        """A set takes a reference of the part, and a launch of the whole."""
        reference_s = part.flops / _REFERENCE_FLOPS_S + part.memory_bytes / _REFERENCE_BYTES_S
        each_s = _SET_S + reference_s + self.case.memory_bytes / _LAUNCH_BYTES_S
        return min(max(int(self.scrutiny.turns_s / each_s), _LEAST_TURNS), MOST_TURNS)


def bounds_for(case: Case, inexact: bool = False, roundings: float = 0.0) -> Bounds:
    return case.op.error_bounds(case.pass_, case.precision, inexact, roundings)


def standard_for(kernel: Kernel, missed_exact: bool = False, rounding: Rounding | None = None) -> Standard:
    """One that may be inexact and has `missed_exact` turns out to be so. `rounding` stands in for the kernel's own."""
    case, declared = kernel.case, rounding or kernel.rounding
    may_miss_exact = declared is Rounding.INEXACT or kernel.may_be_inexact
    rounding = Rounding.INEXACT if missed_exact and may_miss_exact and case.op.is_exact else declared
    bounds = bounds_for(case, rounding is not Rounding.ONCE, kernel.extra_roundings())
    if rounding is not Rounding.ONCE and case.precision.output.roundoff:
        output = case.precision.output
        bounds = replace(bounds, stored_as=replace(output, underflow=_ROUNDED_PARTS * output.underflow))
    bounds = replace(bounds, is_normwise=declared is Rounding.INEXACT)
    scrutiny = _OF_A_PLUGIN if kernel.origin is Origin.PLUGIN else _OF_OTHERS
    return Standard(case, rounding, bounds, scrutiny, may_miss_exact)


def timed_dataset(kernel: Kernel, reference: Reference) -> Dataset:
    """Where launches are dear the reference is too, so rows repeat.

    The kernel is bound and checked on data with another period first, which tells apart the rows that are alike here.
    """
    return reference.quickest if kernel.miniature() and kernel.rounding is Rounding.ONCE else SEEDED
