"""A large product, which on Hopper and Blackwell goes faster than mma.sync can. It is also the only probe of fp8."""

from typing import Any

from gpubench.backends import Launch
from gpubench.backends.cupy.ceilings import square_side
from gpubench.devices import Device
from gpubench.ops import Case, Matmul


def _product(device: Device, dtype: str, turns: int) -> tuple[Launch, int] | None:
    side, repeats = square_side(device, turns)
    case = Case(Matmul(m=side, n=side, k=side, transpose_b=True), "forward", dtype)
    if device.info.sm < 90 and not case.precision.scaled:
        return None
    from gpubench.backends.triton.product import TritonProduct  # only now, as Triton takes a second to import

    kernel = TritonProduct(case, device.info)
    if kernel.unsupported():
        return None
    tile = kernel.default_tile({})
    sizes = {name: tensor.size * case.itemsize(tensor, name == "y") for name, tensor in case.tensors.items()}
    buffers = {
        name: device.allocate(size + 1) for name, size in (sizes | {"workspace": kernel.workspace_bytes(tile)}).items()
    }
    for buffer in buffers.values():
        device.fill(buffer, 0)
    once = kernel.bind(tile, buffers)

    def run(stream: Any, keep_alive: object = buffers) -> None:
        for _ in range(repeats):
            once(stream)

    return Launch(run), repeats * case.flops


ARITHMETIC_PROBES = [_product]
