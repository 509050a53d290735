"""Ops that need only their tensors' shapes and a formula for the forward pass."""

import inspect
import math
import zlib
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gpubench.errors import InputError
from gpubench.ops import Arrays, Image, Input, Op, Precision, Sequences, Tensor, Vector
from gpubench.ops.bounds import ROUNDOFF, Bounds
from gpubench.ops.hard import HardData, scaled
from gpubench.ops.spotlight import Spotlight

# The inputs are jittered by this much of themselves to see how far the outputs move. It is far over float64's rounding.
_JITTER, _JITTERS = 2.0**-24, 2
# Roundings that a right kernel may add to those of its sums: float32's, and a 16-bit format's if it is inexact.
_ROUNDINGS, _INEXACT_ROUNDINGS = 16, 4
_OUTLIERS, _BACKGROUND, _TURNS = 4, 2.0**-6, 2  # in a row; the size of its other values; the sets of them


@dataclass(frozen=True)
class Indices:
    """The shape of a tensor of int32 from 0 to just under `below`. They are distinct if there is room."""

    shape: tuple[int, ...]
    below: int


class FormulaOp(Op):
    """`forward`'s parameters name the inputs. The other tensors in `shapes` are its results, in order."""

    passes: ClassVar[tuple[str, ...]] = ("forward",)
    updates: ClassVar[tuple[str, ...]] = ()  # inputs that `forward` changes in place

    input: Image | Vector | Sequences

    @abstractmethod
    def shapes(self) -> dict[str, Any]:
        """Each tensor's shape, or its Indices, or a Tensor to set the size of its values."""

    @abstractmethod
    def forward(self, *inputs: Any, **named: Any) -> Any:
        """The result, or a tuple of them. It gets float64 inputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's, with the batch first."""
        return (self.batch, *self.input.shape)

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.forward).parameters)

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(name for name in self.shapes() if name not in self.operands)

    @property
    def output_shape(self) -> tuple[int, ...]:
        shape = self.tensors()[self.writes("forward")[0]].shape
        return shape[1:] if shape[:1] == (self.batch,) and len(shape) > 1 else shape

    @property
    def output(self) -> Input | None:
        shape = self.output_shape
        if shape == self.input.shape:
            return self.input
        if self.sequences and shape[:-1] == (self.sequences.steps,):
            return self.sequences.of(shape[-1])
        if len(shape) == 3:
            return Image(channels=shape[0], height=shape[1], width=shape[2])
        return Vector(features=shape[0]) if len(shape) == 1 else None

    def tensors(self) -> dict[str, Tensor]:
        shapes, place = self.shapes(), f"op {self.name}: shapes()"
        if not isinstance(shapes, dict):
            raise InputError(f'{place} must return a dict, as in {{"x": self.shape, "y": self.shape}}')
        if missing := [name for name in (*self.operands, *self.updates) if name not in shapes]:
            raise InputError(
                f'{place} lacks "{missing[0]}". Each of forward\'s parameters is a tensor; a field is self.NAME'
            )
        if not (self.results or self.updates):
            raise InputError(f'{place} has no result; add one, as in "y": self.shape')
        tensors = {name: _tensor(shape, f'{place}: "{name}"') for name, shape in shapes.items()}
        return tensors | {f"d{name}": Tensor(t.shape, "matrix") for name, t in tensors.items() if not t.is_integer}

    def _real(self, names: tuple[str, ...]) -> list[str]:
        tensors = self.tensors()
        return [name for name in names if not tensors[name].is_integer]

    def reads(self, pass_: str) -> tuple[str, ...]:
        return self.operands if pass_ == "forward" else (*self.operands, *(f"d{n}" for n in self._real(self.results)))

    def writes(self, pass_: str) -> tuple[str, ...]:
        return (
            (*self.results, *self.updates) if pass_ == "forward" else tuple(f"d{n}" for n in self._real(self.operands))
        )

    def flops(self, pass_: str) -> int:
        return sum(self.tensors()[name].size for name in self.writes(pass_))

    def terms(self, pass_: str) -> int:
        """A guess: the longest axis, or the most inputs to one output."""
        inputs, outputs = (
            [self.tensors()[name] for name in names] for names in (self.reads(pass_), self.writes(pass_))
        )
        longest = max(size for tensor in inputs for size in (1, *tensor.shape))
        return max(longest, max(tensor.size for tensor in inputs) // min(tensor.size for tensor in outputs))

    def integers(self) -> Arrays:
        def drawn(name: str, tensor: Tensor) -> np.ndarray:
            generator, below = np.random.default_rng(zlib.crc32(name.encode())), int(tensor.limit)
            return generator.choice(below, tensor.shape, replace=tensor.size > below).astype(np.int32)

        return {name: drawn(name, tensor) for name, tensor in self.tensors().items() if tensor.is_integer}

    def split_axes(self, pass_: str) -> tuple[str, ...]:
        """A formula may mix the batch's rows, as batch normalisation does."""
        return ()

    @property
    def magnitude_sees_the_layer(self) -> bool:
        return False

    def magnitude(self, pass_: str, inputs: Arrays) -> Arrays:
        """An element's size and its tensor's, plus how far rounding the inputs moves both, over the rounding."""
        generator = np.random.default_rng(0)

        def outputs(jitter: float) -> Arrays:
            def moved(values: np.ndarray) -> np.ndarray:
                is_real = values.dtype.kind == "f"
                return values * (1 + jitter * generator.uniform(-1, 1, values.shape)) if is_real else values.copy()

            return self.reference(pass_, {name: moved(values) for name, values in inputs.items()})

        exact, jittered = outputs(0.0), [outputs(_JITTER) for _ in range(_JITTERS)]
        magnitudes = {}
        with np.errstate(invalid="ignore", over="ignore"):
            for name, values in exact.items():
                moves = np.max([np.abs(other[name] - values) for other in jittered], axis=0) / _JITTER
                own = np.nan_to_num(np.abs(values) + moves, nan=0, posinf=0)
                # A jump, where the formula has a step, must not set the scale for the other elements.
                magnitudes[name] = (own + np.minimum(own, np.quantile(own, 0.999)).mean()).astype(np.float32)
        return magnitudes

    def error_bounds(self, pass_: str, precision: Precision, inexact: bool, roundings: float = 0.0) -> Bounds:
        """A magnitude here is about the result's own size, beside which a long sum's error grows."""
        worst = ROUNDOFF * (_ROUNDINGS + self.extra_roundings() + roundings + math.sqrt(self.terms(pass_)))
        if inexact:
            return Bounds(min(64 * worst + _INEXACT_ROUNDINGS * precision.operand_roundoff, 0.05))
        # In tf32 a product's operands are rounded again wherever they are intermediate results.
        rounds_again = precision.operand_roundoff > precision.output.roundoff
        return Bounds(worst + _INEXACT_ROUNDINGS * precision.operand_roundoff if rounds_again else worst)

    def hard_data(self, pass_: str, precision: Precision) -> list[HardData]:
        """The first input scaled, as far as a formula of unknown kind can be expected to bear."""
        first, power = self._real(self.operands)[:1], min(precision.reach // 3, 7)
        sets = (scaled(f"{size} values", dict.fromkeys(first, by)) for size, by in (("large", power), ("tiny", -power)))
        uneven = self._uneven(first[0]) if first and precision.operand_roundoff else []
        return [replace(one, may_overflow=True) for one in (*sets, *uneven)]

    def _uneven(self, name: str) -> list[HardData]:
        """Shows in 16 bits a statistic of another row, or of part of one. Values stay within their range."""
        shape, arriving = self.tensors()[name].shape, [f"d{result}" for result in self.results]
        light = Spotlight(shape, (len(shape) - 1,), _OUTLIERS)

        def rows(inputs: Arrays) -> Arrays:
            x = inputs[name] * np.random.default_rng(0).uniform(0.25, 1, (*shape[:-1], 1)).astype(np.float32)
            alike = [key for key in arriving if key in inputs and inputs[key].shape == shape]
            return {name: x} | {key: (inputs[key] + inputs[name]) / 2 for key in alike}

        def outliers(turn: int, inputs: Arrays) -> Arrays:
            x = inputs[name]
            return {name: np.where(light.mask(turn), np.where(x < 0, x.min(), x.max()), x * np.float32(_BACKGROUND))}

        unlike = HardData("rows that differ in scale", rows, is_coarse=True)
        return [unlike, *light.in_turns("a few outliers in each row", outliers)[:_TURNS]]

    def _named(self, returned: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """The forward pass's outputs, from what `forward` returned and what it did to its inputs."""
        values = returned if isinstance(returned, tuple | list) else [returned]
        if self.results and (returned is None or len(values) != len(self.results)):
            raise InputError(f"op {self.name}: forward must end in: return {', '.join(self.results)}")
        outputs = dict(zip(self.results, values, strict=False)) | {name: inputs[name] for name in self.updates}
        for name, value in outputs.items():
            if (shape := tuple(np.shape(value))) != (declared := self.tensors()[name].shape):
                raise InputError(f"op {self.name}: forward gave {name} the shape {shape}, but shapes() says {declared}")
        return outputs


def _tensor(shape: Any, place: str) -> Tensor:
    if isinstance(shape, Tensor):
        return shape
    if isinstance(shape, Indices):
        return Tensor(_tensor(shape.shape, place).shape, "integers", shape.below)
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise InputError(f"{place} must be a tuple of sizes, as in (self.batch, 64); got {shape!r:.80}")
    return Tensor(tuple(map(int, sizes)), "matrix")


class NumpyOp(FormulaOp):
    """`forward` takes and gives NumPy arrays."""

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        own = {name: inputs[name].copy() for name in self.operands}
        return self._named(self.forward(**own), own)


class TorchOp(FormulaOp):
    """`forward` takes and gives torch tensors. Autograd gives the gradient pass, unless an input is updated."""

    passes: ClassVar[tuple[str, ...]] = ("forward", "gradient")

    @classmethod
    def __pydantic_init_subclass__(cls, **settings: Any) -> None:
        if cls.updates and "passes" not in vars(cls):
            cls.passes = ("forward",)

    def reference(self, pass_: str, inputs: Arrays) -> Arrays:
        import torch

        learning = self._real(self.operands) if pass_ != "forward" else []
        own = {name: torch.tensor(inputs[name], requires_grad=name in learning) for name in self.operands}
        outputs = self._named(self.forward(**own), own)
        if pass_ == "forward":
            return {name: values.detach().numpy() for name, values in outputs.items()}
        results = self._real(self.results)
        gradients = torch.autograd.grad(
            [outputs[name] for name in results],
            [own[name] for name in learning],
            [torch.tensor(inputs[f"d{name}"]) for name in results],
            materialize_grads=True,
        )
        return {f"d{name}": gradient.numpy() for name, gradient in zip(learning, gradients, strict=True)}
