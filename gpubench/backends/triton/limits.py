"""Which tiles of a Triton product cannot run."""

from collections.abc import Callable, Iterator

from gpubench.backends.cuda.product import Geometry, Tiles
from gpubench.backends.tiles import Each
from gpubench.devices import DeviceInfo

FP8_MOST_STEP = 128  # terms, after which a tensor core's sum of fp8 products has to move to float32
_MOST_SUMS = 192  # in a thread's registers


def product_limits(
    tile: Tiles, geometry: Callable[[Tiles], Geometry], device: DeviceInfo, least_depth: int, promotes: bool
) -> Iterator[tuple[Each, str]]:
    """A kernel that `promotes` its fp8 sums keeps each of them twice."""
    for name, least in (("x", 16), ("y", 16), ("z", least_depth), ("warps", 1)):
        is_odd = tile[name] & (tile[name] - 1) != 0
        yield is_odd | (tile[name] < least), f"{name} must be a power of two, from {least}"
    yield promotes & (tile["z"] > FP8_MOST_STEP), f"an fp8 sum has to move to float32 every {FP8_MOST_STEP} terms"
    shape = geometry(tile)
    sums = shape.block_rows * shape.block_columns * (1 + promotes)
    yield sums > _MOST_SUMS * shape.threads, "it has more sums than a thread's registers hold"
    yield (
        shape.shared_bytes > device.shared_bytes_per_block,
        f"it may need more shared memory than the {device.shared_bytes_per_block:,} bytes of a block",
    )
