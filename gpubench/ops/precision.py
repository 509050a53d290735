"""What a case's dtype means: the formats that a kernel reads, sums in and writes."""

import math
from dataclasses import dataclass

from gpubench.ops.dtypes import DTYPES, DType


@dataclass(frozen=True)
class Precision:
    name: str
    operands: DType
    output: DType
    accumulator: DType = DTYPES["float32"]
    # Its products run on tensor cores, which truncate as they add, where other hardware rounds to nearest.
    truncates: bool = True
    # The relative error of rounding a float32 value to an operand, as an algorithm's intermediate results are.
    operand_roundoff: float = 0.0
    # Of the exact check's inputs. Large sums would hide a fault in the rounding of a 16-bit output.
    largest_integer: int = 4
    # Hard data scales tensors by up to this power of two, either way, without their sums leaving the format's range.
    reach: int = 30
    largest_exponent: int = 127  # of the output's format
    scaled: bool = False  # each operand comes with a scale factor

    def reach_for(self, terms: int) -> int:
        """As `reach`, for a tensor of which so many terms are summed into the output's format."""
        return max(0, min(self.reach, int(self.largest_exponent - math.log2(4 * math.sqrt(terms)))))


def _plain(name: str, **facts: object) -> Precision:
    return Precision(name, DTYPES[name], DTYPES[name], **facts)  # type: ignore[arg-type]


PRECISIONS = {
    precision.name: precision
    for precision in (
        _plain("float32", truncates=False),
        _plain("tf32", operand_roundoff=2.0**-11),
        _plain("float16", operand_roundoff=2.0**-11, largest_integer=2, reach=6, largest_exponent=15),
        _plain("bfloat16", operand_roundoff=2.0**-8, largest_integer=2),
        *(
            Precision(name, DTYPES[name], DTYPES["bfloat16"], operand_roundoff=2.0**-8, largest_integer=2, scaled=True)
            for name in ("float8_e4m3", "float8_e5m2")
        ),
    )
}
# Those in which any op can run. The others are for the products whose op has `scaled_operands`.
PLAIN_DTYPES = tuple(name for name, precision in PRECISIONS.items() if not precision.scaled)
