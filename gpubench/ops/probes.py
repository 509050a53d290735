"""The measurements of `gpubench health`. They stand alone, and each checks its own work on the device.

A size that a suite leaves out is chosen for the device, so that a small one is not kept for minutes. Every full-size
GPU gets the same.
"""

from typing import ClassVar, Literal, Self

from gpubench.ops.fields import Count
from gpubench.ops.op import Arrays, Op, Tensor

MEGABYTE = 2**20
# By the fewest multiprocessors that get them: a product's side, and a copy's megabytes.
_GPU_SIZES = {40: (8192, 1024), 14: (4096, 256), 0: (512, 16)}
_CPU_SIZES = 1024, 256


class Probe(Op):
    passes: ClassVar[tuple[str, ...]] = ("forward",)
    stands_alone: ClassVar[bool] = True
    is_probe: ClassVar[bool] = True

    batch: Count = 1

    @property
    def output(self) -> None:
        return None

    def fitted(self, dtype: str, multiprocessors: int | None) -> tuple[Self, str]:
        """Fills in the sizes that the suite left out."""
        side, megabytes = (
            _CPU_SIZES if multiprocessors is None else next(v for n, v in _GPU_SIZES.items() if multiprocessors >= n)
        )
        sizes = {"side": side, "megabytes": megabytes}
        missing = {name: size for name, size in sizes.items() if vars(self).get(name, 0) is None}
        return self.model_copy(update=missing), dtype

    def reads(self, pass_: str) -> tuple[str, ...]:
        return tuple(name for name in self.tensors() if name != "y")

    def flops(self, pass_: str) -> int:
        return 0

    def terms(self, pass_: str) -> int:
        return 1

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        raise TypeError(f"{self.name} checks its own work, so it has no reference")


class Transfer(Probe):
    """Its bytes cross a link, and so count once."""

    megabytes: Count | None = None

    @property
    def size_bytes(self) -> int:
        return MEGABYTE * (self.megabytes or _GPU_SIZES[40][1])

    def tensors(self) -> dict[str, Tensor]:
        return {"y": Tensor((self.size_bytes // 4,), "integers")}


class HostCopy(Transfer):
    """From or to pinned memory."""

    name: ClassVar[str] = "host_copy"

    direction: Literal["to_device", "from_device"] = "to_device"


class PeerCopy(Transfer):
    """To each other GPU of the machine. The slowest is the one that is timed."""

    name: ClassVar[str] = "peer_copy"


class MemoryCopy(Transfer):
    name: ClassVar[str] = "memory_copy"

    def tensors(self) -> dict[str, Tensor]:
        return dict.fromkeys("xy", super().tensors()["y"])


class MemoryTest(MemoryCopy):
    """Writes patterns over the free memory and reads them back. One pattern over `megabytes` is what is timed."""

    name: ClassVar[str] = "memory_test"


class EmptyLaunch(Probe):
    name: ClassVar[str] = "empty_launch"

    def tensors(self) -> dict[str, Tensor]:
        return {"y": Tensor((0,), "integers")}


class PeakProduct(Probe):
    """`count` products of square matrices of small integers, in the vendor's library."""

    name: ClassVar[str] = "peak_product"
    is_product: ClassVar[bool] = True

    side: Count | None = None
    count: Count = 1

    @property
    def size(self) -> int:
        return self.side or _GPU_SIZES[40][0]

    def tensors(self) -> dict[str, Tensor]:
        return dict.fromkeys("xwy", Tensor((self.count, self.size, self.size), "matrix"))

    def scaled_operands(self, pass_: str) -> tuple[str, ...]:
        return "x", "w"

    def flops(self, pass_: str) -> int:
        return 2 * self.count * self.size**3


class SustainedProduct(PeakProduct):
    """The same, again and again for some seconds, with every result checked."""

    name: ClassVar[str] = "sustained_product"

    count: Count = 8

    def fitted(self, dtype: str, multiprocessors: int | None) -> tuple[Self, str]:
        """A CPU sustains the one dtype that it has."""
        return super().fitted("float32" if multiprocessors is None else dtype, multiprocessors)
