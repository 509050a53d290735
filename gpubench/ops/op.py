"""What every op provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from gpubench.ops import bounds
from gpubench.ops.fields import Count, Fields
from gpubench.ops.hard import Arrays, HardData
from gpubench.ops.inputs import Input, Sequences
from gpubench.ops.precision import Precision
from gpubench.ops.tensor import Tensor

__all__ = ["PASSES", "Arrays", "Op", "Ports", "Split", "Tensor"]

PASSES = ("forward", "coefficient", "gradient")


class Ports(NamedTuple):
    """The tensors by which a layer joins its neighbours."""

    input: str = "x"
    output: str = "y"
    output_gradient: str = "dy"
    input_gradient: str = "dx"


@dataclass(frozen=True)
class Split:
    """An axis along which the reference's work is independent, so that it can be done a part at a time."""

    name: str
    length: int
    # For each tensor that runs along it, which of its axes does, with a whole number of indices to a row.
    # Other inputs are shared, and other outputs summed.
    axes: dict[str, int]
    part: Callable[[int], "Op"]  # the op whose reference takes so many of its rows


class _AsIsProduct:
    def __get__(self, op: object, kind: type["Op"]) -> bool:
        return kind.is_product


class Op(Fields, ABC):
    """A layer with its input and batch: everything that fixes the work apart from the pass and dtype."""

    name: ClassVar[str]
    passes: ClassVar[tuple[str, ...]] = ("forward", "gradient")
    optional_passes: ClassVar[tuple[str, ...]] = ()  # which run only where a layer lists them
    # Mostly sums of products. Such ops are rated in FLOP/s, others in B/s.
    is_product: ClassVar[bool] = False
    # Small integers give the same result in any order of summing. So it is for a product, unless it says otherwise.
    is_exact: ClassVar[bool] = _AsIsProduct()  # type: ignore[assignment]
    # Takes no input from the layer before and has no batch.
    stands_alone: ClassVar[bool] = False
    # It measures a device or its links rather than arithmetic, and its kernels bring their own memory and check.
    is_probe: ClassVar[bool] = False
    # It runs in a process on each of several devices, so it can be no part of one device's launch.
    spans_devices: ClassVar[bool] = False
    ports: ClassVar[Ports] = Ports()

    batch: Count

    @model_validator(mode="after")
    def _has_a_length_each(self) -> Self:
        lengths = self.sequences.lengths if self.sequences else None
        if isinstance(lengths, tuple) and len(lengths) != self.batch:
            raise ValueError(f"input: lengths: {len(lengths)} are listed, but the batch is {self.batch}")
        return self

    @classmethod
    def all_passes(cls) -> tuple[str, ...]:
        return (*cls.passes, *cls.optional_passes)

    def _require_features(self) -> Self:
        if self.sequences and not self.sequences.features:
            raise ValueError(f"input: {self.name} needs features, but gets tokens; put an embedding before it")
        return self

    @property
    def parameters(self) -> int:
        """The numbers that it learns: the forward pass's inputs whose gradients are kept in float32."""
        tensors = self.tensors()
        learnt = (
            name for name in self.reads("forward") if f"d{name}" in tensors and tensors[f"d{name}"].always_float32
        )
        return sum(tensors[name].size for name in learnt)

    @property
    def sequences(self) -> Sequences | None:
        """The input, if it is one of sequences."""
        source = self.__dict__.get("input")
        return source if isinstance(source, Sequences) else None

    @property
    def tokens(self) -> int | None:
        """The batch's steps that are not padding."""
        return int(self.sequences.lengths_for(self.batch).sum()) if self.sequences else None

    @property
    def density(self) -> float | None:
        """The share of the dense product's terms that a sparse one has."""
        return None

    @property
    def weight_format(self) -> str | None:
        """The format of its weights, if they are quantised. Only a kernel that lists it may run the op."""
        return None

    @property
    def forward_only(self) -> str | None:
        """The field that leaves it no pass but the forward one, if any does."""
        return "weights" if self.weight_format else None

    def scaled_operands(self, pass_: str) -> tuple[str, ...]:
        """The inputs that fp8 stores with a scale each. An op with none does not run in fp8."""
        return ()

    def describe(self) -> dict[str, Any]:
        """Every field that has a value."""
        return self.model_dump(mode="json", exclude_none=True)

    @property
    def extras(self) -> tuple[str, ...]:
        """The optional fields that make it more than the plain op. Only a kernel that lists them all may run it."""
        return ()

    def with_batch(self, batch: int) -> Self:
        resized = {"input": self.sequences.for_batch(batch)} if self.sequences else {}
        return self.model_copy(update={"batch": batch} | resized)

    def with_steps(self, steps: int) -> Self:
        """For an op that treats each step of a sequence by itself. It has no padding."""
        assert self.sequences is not None
        return self.model_copy(update={"input": self.sequences.model_copy(update={"steps": steps, "lengths": None})})

    def fitted(self, dtype: str, multiprocessors: int | None) -> tuple[Self, str]:
        """The op and dtype to run on a GPU with so many multiprocessors, or on a CPU if None."""
        return self, dtype

    def across(self, gpus: int) -> Self:
        """The op to run on a machine with so many GPUs, or on its CPU if 0."""
        return self

    @property
    def devices(self) -> int:
        """How many it runs on at once."""
        return 1

    def traffic(self, dtype: str) -> dict[str, int]:
        """The fields of its result that say what passes between those devices."""
        return {}

    @property
    @abstractmethod
    def output(self) -> Input | None:
        """What the next layer receives."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        return output.shape if (output := self.output) else self.tensors()[self.ports.output].shape

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor of every pass, by name."""

    @abstractmethod
    def reads(self, pass_: str) -> tuple[str, ...]: ...

    def read_share(self, pass_: str, name: str) -> float | None:
        """How much of a tensor the pass touches, if not all of it."""
        return None

    def writes(self, pass_: str) -> tuple[str, ...]:
        return ("y",) if pass_ == "forward" else ("dx",)

    @abstractmethod
    def flops(self, pass_: str) -> int: ...

    def useful_flops(self, pass_: str) -> int:
        """Those that no kernel can skip."""
        return self.flops(pass_)

    @abstractmethod
    def terms(self, pass_: str) -> int:
        """The most terms summed into one output element."""

    def extra_roundings(self) -> float:
        """Float32 rounding errors that a result may carry beyond those of its sum."""
        return 0.0

    @abstractmethod
    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        """The pass's outputs, in the inputs' precision, for any number of the batch's rows."""

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """For each output element, the sum of its terms' magnitudes: the scale of its rounding error.

        With `magnitude_sees_the_layer`, `inputs` has the reference's outputs too, and what the inputs came from.
        """
        return self.reference(pass_, {name: np.abs(values) for name, values in inputs.items()})

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return self._has_sequences_or_integers

    @property
    def _has_sequences_or_integers(self) -> bool:
        return any(tensor.role in ("sequence", "integers") for tensor in self.tensors().values())

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        """Those along which the reference can run in parts: the batch, unless the op has sequences or integers."""
        return () if self._has_sequences_or_integers else ("batch",)

    def resized(self, axis: str, length: int) -> "Op":
        """The op whose reference takes so many rows of one of its `split_axes`."""
        return self.with_batch(length)

    def splits(self, pass_: str) -> list[Split]:
        tensors = self.tensors()
        if not all(tensor.axes for tensor in tensors.values()):
            return self._split_by_growth() if "batch" in self.split_axes(pass_) else []
        splits = []
        for axis in self.split_axes(pass_):
            places = {name: tensor.axes.index(axis) for name, tensor in tensors.items() if axis in tensor.axes}
            length = min((tensors[name].shape[place] for name, place in places.items()), default=1)
            splits.append(Split(axis, length, places, partial(self.resized, axis)))
        return splits

    def _split_by_growth(self) -> list[Split]:
        """Where axes have no names, the batch's is the one that grows with it. None may grow in another way."""
        larger, places = self.with_batch(self.batch + 1).tensors(), {}
        for name, tensor in self.tensors().items():
            if larger[name].shape != tensor.shape:
                growth = [*(new - old for old, new in zip(tensor.shape, larger[name].shape, strict=False)), 1]
                places[name] = growth.index(1)
                if sum(map(abs, growth)) != 2 or tensor.shape[places[name] :][:1] != (self.batch,):
                    return []
        return [Split("batch", self.batch, places, self.with_batch)]

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> bounds.Bounds:
        """How far a right result may err. `inexact` and `roundings` are for a kernel that rounds more than once."""
        if inexact and not roundings:
            return bounds.inexact_bounds(self.terms(pass_), self.extra_roundings(), precision)
        return bounds.sum_bounds(self.terms(pass_), self.extra_roundings() + roundings, precision, self.is_exact)

    def coherent_growth(self, pass_: str, precision: Precision) -> float:
        """On inputs whose signs are not random, an element's magnitude counts as at least this many times itself."""
        return bounds.coherent_growth(self.terms(pass_), precision) if self.is_exact else 0.0

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        """The inputs that break naive kernels of this kind."""
        return []

    def alternatives(self, pass_: str, inputs: Arrays, outputs: Arrays, expected: Arrays) -> Arrays:
        """Expected outputs to use instead, where right kernels differ and this one's `outputs` took another way."""
        return {}

    def settled(self, layer: Arrays) -> Arrays:
        """Inputs of the backward passes to use instead, on which it does not matter how a forward pass rounded."""
        return {}

    def quantisable(self, inputs: Arrays) -> Arrays:
        """Inputs to use instead, of which a kernel that has to quantise them loses nothing."""
        return {}

    def integers(self) -> Arrays:
        """Seeded values for the inputs whose role is integers."""
        return {"lengths": self.sequences.lengths_for(self.batch)} if self.sequences else {}

    def realistic(self, name: str, noise: np.ndarray) -> np.ndarray:
        """An input's test values, made from uniform noise."""
        return noise

    def metrics(self, inputs: Arrays, outputs: Arrays) -> dict[str, float]:
        """Figures that people know a forward pass's result by."""
        return {}

    def dumped(self, arrays: Arrays) -> Arrays:
        """What a dump holds besides the tensors."""
        return {}
