"""The one rule for "slower". Samples, pairs of workers, nights and sibling cards each give it their evidence."""

import math
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["slower", "faster", "same", "unclear"]

# Evidence that cannot tell a change of this size from none does not show that nothing changed.
_BLIND = 0.3
WIDEST = 50.0  # of a logarithm, so that an infinite one still has an exponential


@dataclass(frozen=True)
class Evidence:
    ratio: float  # the new time over the base's
    margin: float  # half the interval of its logarithm; NaN if there is none
    disturbed: bool = False  # either time was taken on a shared device, or is wildly spread
    too_low: bool = False  # some of the new time's work escaped the clock
    base_too_low: bool = False

    @property
    def low(self) -> float:
        return self.ratio * math.exp(-min(self.margin, WIDEST))

    @property
    def high(self) -> float:
        return self.ratio * math.exp(min(self.margin, WIDEST))

    @property
    def is_blind(self) -> bool:
        return not self.margin <= math.log1p(_BLIND)

    @property
    def is_spoilt(self) -> bool:
        return self.disturbed or self.too_low or self.base_too_low


def verdict(evidence: Evidence, threshold: float) -> Verdict:
    """A difference counts if it is past the threshold, and its interval excludes no change."""
    size = abs(math.log(evidence.ratio))
    found: Verdict = "unclear"
    if not size > math.log1p(threshold):
        found = "unclear" if evidence.is_blind else "same"
    elif size > evidence.margin:
        found = "slower" if evidence.ratio > 1 else "faster"
    # A time that is too low and slower all the same is slower.
    stands = found == "slower" and not (evidence.disturbed or evidence.base_too_low)
    return found if stands or not evidence.is_spoilt else "unclear"
