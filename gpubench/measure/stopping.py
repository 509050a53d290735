"""When to stop sampling. It sees only numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpubench.samples import median_uncertainty

NEVER = -1.0  # a precision that no samples reach, so that only the limits end them


@dataclass(frozen=True)
class Stopping:
    """After `least` samples, it ends once the median is known to `precision`, at the time limit, or at `most`."""

    least: int
    most: int
    seconds: float = math.inf
    precision: float = 0.0  # half-width of the median's 95% interval, over the median
    # Quick launches are sampled across this long, since a disturbance can outlast hundreds of them.
    span_s: float = 0.0

    def is_done(self, samples: Sequence[float], elapsed_s: float) -> bool:
        if len(samples) < self.least:
            return False
        if len(samples) >= self.most or elapsed_s >= self.seconds:
            return True
        return elapsed_s >= self.span_s and median_uncertainty(samples) <= self.precision


WARM_UP_S = 0.05
FINAL = {
    "cuda": Stopping(10, 500, seconds=1.0, precision=0.002, span_s=0.2),
    # A CPU's speed drifts between runs by more than a longer look would gain.
    "cpu": Stopping(6, 200, seconds=0.3, precision=0.005, span_s=0.3),
}
# The baseline is timed beside a winner only for their ratio. Where launches are long, two pairs of them give that.
RIVAL = Stopping(2, 500, seconds=0.5, precision=NEVER)
