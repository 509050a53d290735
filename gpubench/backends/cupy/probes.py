"""A GPU's memory and arithmetic, for `gpubench health`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from gpubench.backends import Launch
from gpubench.backends.cupy import cublas
from gpubench.backends.cupy.ceilings import copy_launch
from gpubench.backends.cupy.inspector import Inspector
from gpubench.backends.kernel import Declined
from gpubench.backends.probe import PATTERN_KEYS, EmptyLaunchProbe, ProbeKernel, Rig, corruption, periodic_product
from gpubench.devices import Device
from gpubench.ops.probes import MEGABYTE, MemoryCopy, PeakProduct

# The memory test leaves this much free, or a tenth if that is less, for the driver and any display.
_SPARED_BYTES = 512 * MEGABYTE


class CopyProbe(ProbeKernel):
    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        assert isinstance(self.case.op, MemoryCopy)
        size, inspector = self.case.op.size_bytes, Inspector(device)
        memory = device.allocate(2 * size)
        inspector.write(memory[:size])

        def fault() -> str | None:
            inspector.check(memory[size:])
            device.fill(memory[size:], 0)
            return inspector.pattern_fault("that were copied")

        yield Rig(copy_launch(device, memory), fault)


class PatternProbe(ProbeKernel):
    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        assert isinstance(self.case.op, MemoryCopy)
        size, inspector = self.case.op.size_bytes, Inspector(device)
        parts, free = [device.allocate(size)], device.free_bytes()
        left = free // 2 if device.shares_host_memory else free - min(_SPARED_BYTES, free // 10)
        with suppress(RuntimeError):  # as CuPy runs out without its pool; another process may have taken some
            for start in range(0, left - MEGABYTE, size):
                parts.append(device.allocate(min(size, (left - start) // MEGABYTE * MEGABYTE)))
        # All of it is written before any is read, so that nothing is read back from a cache.
        for key in PATTERN_KEYS:
            for action in (inspector.write, inspector.check):
                for number, part in enumerate(parts):
                    action(part, key, number * size)

        def run(stream: Any) -> None:
            inspector.write(parts[0])
            inspector.check(parts[0])

        tested = {"tested_bytes": float(sum(part.size for part in parts))}
        yield Rig(Launch(run), lambda: inspector.pattern_fault("of its memory"), tested)


def _scaled_product(dtype: str, side: int, x: Any, w: Any, y: Any) -> Callable[[Any], None]:
    """CuPy has no cuBLASLt, in which cuBLAS keeps fp8, so PyTorch calls it."""
    lacking = Declined("cuBLAS's fp8 product is reached through PyTorch, which needs a CUDA build here")
    try:
        import torch
    except ImportError:
        raise lacking from None
    if not torch.cuda.is_available():
        raise lacking
    a, b, out = (
        torch.from_dlpack(array).view(kind).view(side, side)
        for array, kind in ((x, torch.float8_e4m3fn), (w, torch.float8_e4m3fn), (y, torch.bfloat16))
    )
    one = torch.ones((), device=a.device)
    torch.cuda.synchronize(a.device)

    def launch(stream: Any) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, a.device)):
            torch._scaled_mm(a, b.t(), one, one, out_dtype=torch.bfloat16, out=out)

    return launch


class ProductProbe(ProbeKernel):
    dtypes = (*cublas.SUPPORTED, "float8_e4m3")

    def unsupported(self) -> str | None:
        if self.device.sm < (least := cublas.least_sm(self.case.dtype)):
            return f"{self.case.dtype} needs sm_{least} or later; this GPU is {self.device.architecture}"
        return super().unsupported()

    @contextmanager
    def rig(self, device: Device) -> Iterator[Rig]:
        op, precision, inspector = self.case.op, self.case.precision, Inspector(device)
        assert isinstance(op, PeakProduct)
        (*periods, exact), side, itemsize = periodic_product(op.size), op.size, precision.output.itemsize

        def uploaded(values: np.ndarray) -> Any:
            target = device.allocate(values.nbytes)
            device.upload(target, values.reshape(-1).view(np.uint8))
            return target

        x, w = (uploaded(np.resize(rows.astype(precision.operands.storage), (side, side))) for rows in periods)
        table, results = (
            uploaded(exact.astype(precision.output.storage)),
            device.allocate(op.count * side**2 * itemsize),
        )
        product = _scaled_product if precision.scaled else cublas.product
        launches = [product(self.case.dtype, side, x, w, y) for y in results.reshape(op.count, -1)]

        def fault() -> str | None:
            inspector.check_products(results, table, side, itemsize)
            count, first = inspector.faults()
            return corruption(count, "the products' results", f"in row {first // side % side}, column {first % side}")

        yield Rig(Launch(lambda stream: [launch(stream) for launch in launches], capturable=False), fault)


KERNELS = {
    "memory_copy": CopyProbe,
    "memory_test": PatternProbe,
    "empty_launch": EmptyLaunchProbe,
    **dict.fromkeys(("peak_product", "sustained_product"), ProductProbe),
}
