"""Exchanges between ranks: processes that each have a device of their own. The input is one rank's.

A rank's tensor travels as one block of memory. Where it is cut or joined, a rank's part is one stretch of that block,
and the next layer sees the part as so many more or fewer features.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, model_validator

from gpubench.ops.dtypes import DType
from gpubench.ops.fields import whole
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.op import Tensor
from gpubench.ops.precision import PRECISIONS
from gpubench.ops.probes import Probe
from gpubench.ops.shaped import tensor_of

# So that each can add at least 1 to a sum that bfloat16 holds exactly.
MOST_RANKS = 256
FEWEST_RANKS = 2
# The lengths after which test data may repeat. No tensor is large enough to be a multiple of them all.
_PRIMES = 65521, 65519, 65497, 65479
_FLOAT32_ROUNDOFF = 2.0**-24


class Part(NamedTuple):
    """A stretch of a rank's output: the sum, over some ranks, of the same stretch of each one's input."""

    ranks: range
    start: int
    length: int


def _ranks(value: Any) -> Any:
    count = whole(value)
    if value in ("all", "gpus") or (type(count) is int and FEWEST_RANKS <= count <= MOST_RANKS):
        return count
    raise ValueError(f'expected a whole number from {FEWEST_RANKS} to {MOST_RANKS}, "all" or "gpus", got {value!r:.60}')


class Collective(Probe):
    """It is a layer, but like a probe it brings its own memory and check, since no one process has all of its data."""

    stands_alone: ClassVar[bool] = False
    spans_devices: ClassVar[bool] = True
    is_cut: ClassVar[bool] = False  # the input has a part for each rank
    # How often each byte of the message has to cross a link, were there ever so many ranks.
    crossings: ClassVar[int] = 1

    input: Vector | Sequences
    # "all" is a rank for each GPU, or two on a CPU. "gpus" is the same, but is skipped on a CPU.
    ranks: Annotated[int | Literal["all", "gpus"], BeforeValidator(_ranks)]

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        self._require_features()
        if self.is_cut and isinstance(self.ranks, int) and self.features % self.ranks:
            raise ValueError(
                f"ranks: {self.name} gives each rank an equal part, "
                f"but {self.ranks} does not divide {self.features} features"
            )
        return self

    @property
    def features(self) -> int:
        return self.input.shape[-1]

    @property
    def devices(self) -> int:
        """The fewest, until a machine has settled it."""
        return self.ranks if isinstance(self.ranks, int) else FEWEST_RANKS

    def across(self, gpus: int) -> Self:
        """A suite cannot know which counts will have to divide its features, so those are rounded up."""
        if isinstance(self.ranks, int) or (self.ranks == "gpus" and not gpus):
            return self
        ranks = max(gpus, FEWEST_RANKS)
        features = self.features + (-self.features % ranks if self.is_cut else 0)
        return self.model_copy(update={"ranks": ranks, "input": self.input.model_copy(update={"features": features})})

    @property
    @abstractmethod
    def output_features(self) -> int: ...

    @property
    def _result(self) -> Vector | Sequences:
        return self.input.model_copy(update={"features": self.output_features})

    @property
    def output(self) -> Any:
        """None while it depends on the machine, so that the next layer takes this one's input."""
        return self._result if isinstance(self.ranks, int) or self.output_features == self.features else None

    def tensors(self) -> dict[str, Tensor]:
        return {"x": tensor_of(self.input, self.batch), "y": tensor_of(self._result, self.batch)}

    def message_bytes(self, dtype: str) -> int:
        """What nccl-tests calls its size: the larger of a rank's input and output."""
        return max(tensor.size for tensor in self.tensors().values()) * PRECISIONS[dtype].operands.itemsize

    def traffic(self, dtype: str) -> dict[str, int]:
        """`bus_bytes` is what each rank has to send, and so gives nccl-tests' bus bandwidth."""
        size, ranks = self.message_bytes(dtype), self.devices
        return {"ranks": ranks, "message_bytes": size, "bus_bytes": self.crossings * size * (ranks - 1) // ranks}

    @abstractmethod
    def parts(self, rank: int) -> list[Part]:
        """A rank's right output, in order. The parts are of one length."""

    @property
    def _elements(self) -> int:
        return self.tensors()["x"].size

    @property
    def period(self) -> int:
        """It does not divide the input, so no rank's part of that is like another's."""
        return next(prime for prime in _PRIMES if self._elements % prime)

    def patterns(self, dtype: DType) -> np.ndarray:
        """One period of each rank's input.

        No value is 0, so every rank shows in every sum. They are integers as large as leave all partial sums exact.
        """
        largest = int(1 / (dtype.roundoff or _FLOAT32_ROUNDOFF)) // self.devices
        generator, shape = np.random.default_rng(0), (self.devices, self.period)
        return generator.integers(1, largest, shape, endpoint=True) * generator.choice([-1, 1], shape)


class AllReduce(Collective):
    """Each rank gets the sum of all the inputs."""

    name: ClassVar[str] = "all_reduce"
    crossings: ClassVar[int] = 2

    @property
    def output_features(self) -> int:
        return self.features

    def parts(self, rank: int) -> list[Part]:
        return [Part(range(self.devices), 0, self._elements)]


class AllGather(Collective):
    """Each rank gets all the inputs, in the order of their ranks."""

    name: ClassVar[str] = "all_gather"

    @property
    def output_features(self) -> int:
        return self.features * self.devices

    def parts(self, rank: int) -> list[Part]:
        return [Part(range(source, source + 1), 0, self._elements) for source in range(self.devices)]


class ReduceScatter(Collective):
    """Each rank gets its own part of the sum of all the inputs."""

    name: ClassVar[str] = "reduce_scatter"
    is_cut: ClassVar[bool] = True

    @property
    def output_features(self) -> int:
        return -(-self.features // self.devices)

    def parts(self, rank: int) -> list[Part]:
        length = self._elements // self.devices
        return [Part(range(self.devices), rank * length, length)]


class AllToAll(Collective):
    """Each rank gets its own part of every input, in the order of their ranks."""

    name: ClassVar[str] = "all_to_all"
    is_cut: ClassVar[bool] = True

    @property
    def output_features(self) -> int:
        return self.features

    def parts(self, rank: int) -> list[Part]:
        length = self._elements // self.devices
        return [Part(range(source, source + 1), rank * length, length) for source in range(self.devices)]
