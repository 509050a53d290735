"""Exchanges between ranks: processes that each have a device of their own. The input is one rank's.

A rank's tensor travels as one block of memory. Where it is cut or joined, a rank's part is one stretch of that block,
and the next layer sees the part as so many more or fewer features.
"""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from gpubench.ops.fields import whole
from gpubench.ops.inputs import Sequences, Vector
from gpubench.ops.op import Tensor
from gpubench.ops.precision import PRECISIONS
from gpubench.ops.probes import Probe
from gpubench.ops.shaped import tensor_of

# So that each can add at least 1 to a sum that bfloat16 holds exactly.
MOST_RANKS = 256
FEWEST_RANKS = 2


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
        if isinstance(self.ranks, int) and (remainder := self.remainder):
            raise ValueError(f"ranks: {remainder}")
        return self

    @property
    def features(self) -> int:
        return self.input.shape[-1]

    @property
    def count(self) -> int:
        """Of its ranks: the fewest, until a machine has settled it."""
        return self.ranks if isinstance(self.ranks, int) else FEWEST_RANKS

    @property
    def remainder(self) -> str | None:
        """Why the input cannot be cut into equal parts, if it must be and cannot."""
        if self.is_cut and self.features % self.count:
            return (
                f"{self.name} gives each rank an equal part, but {self.count} does not divide {self.features} features"
            )
        return None

    def across(self, gpus: int) -> Self:
        if isinstance(self.ranks, int) or (self.ranks == "gpus" and not gpus):
            return self
        return self.model_copy(update={"ranks": max(gpus, FEWEST_RANKS)})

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

    @property
    def bus_factor(self) -> float:
        """The share of the message that each rank must send. Bus bandwidth is algorithm bandwidth times this."""
        return self.crossings * (self.count - 1) / self.count


class AllReduce(Collective):
    """Each rank gets the sum of all the inputs."""

    name: ClassVar[str] = "all_reduce"
    crossings: ClassVar[int] = 2

    @property
    def output_features(self) -> int:
        return self.features


class AllGather(Collective):
    """Each rank gets all the inputs, in the order of their ranks."""

    name: ClassVar[str] = "all_gather"

    @property
    def output_features(self) -> int:
        return self.features * self.count


class ReduceScatter(Collective):
    """Each rank gets its own part of the sum of all the inputs."""

    name: ClassVar[str] = "reduce_scatter"
    is_cut: ClassVar[bool] = True

    @property
    def output_features(self) -> int:
        return max(self.features // self.count, 1)


class AllToAll(Collective):
    """Each rank gets its own part of every input, in the order of their ranks."""

    name: ClassVar[str] = "all_to_all"
    is_cut: ClassVar[bool] = True

    @property
    def output_features(self) -> int:
        return self.features
