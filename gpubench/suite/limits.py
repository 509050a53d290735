"""How large a suite may be. Each limit is far above real use, and keeps a mistake from exhausting the machine."""

from gpubench.ops import Op
from gpubench.ops.case import tensors_of

FILE_BYTES = 4_000_000
LAYERS = 10_000
STEP_LAYERS = 50_000  # with their repeats
CASES = 100_000
LISTED_VALUES = 1_000
SEARCH_SPACE = 200_000
TENSOR_ELEMENTS = 2**56
SEQUENCE_BATCH = 1_000_000
# Of what is imported.
TABLE_ROWS = 50_000
GRAPH_NODES = 50_000
GRAPH_BYTES = 50_000_000


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} is over the limit of {limit:,}")


def require_sane(op: Op) -> None:
    for name, tensor in tensors_of(op).items():
        require_within(tensor.size, TENSOR_ELEMENTS, f"elements in {name}")
    if op.sequences:
        require_within(op.batch, SEQUENCE_BATCH, "sequences in a batch")
