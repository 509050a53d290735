"""Runs a user's function over torch tensors as a kernel. Its backward passes are its autograd's."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch

from gpubench.backends import Tile
from gpubench.backends.kernel import Declined, Origin
from gpubench.backends.torch.autograd import graph_of
from gpubench.backends.torch.compiled import configure_compiler
from gpubench.backends.torch.vendor import PassFunction, Tensors, TorchKernel
from gpubench.ops import Tensor

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ANY_NUMBER = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# Extras that a function can tell from a tensor, without their field.
_SHOWN_BY = {"page": ("table",), "value_size": ("v",)}


class FunctionKernel(TorchKernel):
    """The function gets the forward pass's inputs, and gives its real-valued outputs. Any state is its own affair."""

    recomputes_forward = True
    function: ClassVar[Callable[..., Any]]
    takes_op: ClassVar[bool] = False  # it is a method of the op

    def _public(self, names: Sequence[str]) -> list[str]:
        tensors = self.case.op.tensors()
        return [name for name in names if not (tensors[name].internal or tensors[name].role == "index")]

    @property
    def _results(self) -> list[str]:
        op = self.case.op
        return [name for name in self._public(op.writes("forward")) if name not in op.reads("forward")]

    @property
    def _arriving(self) -> list[str]:
        """The results' gradients, which a backward pass reads."""
        tensors = self.case.op.tensors()
        return [f"d{name}" for name in self._results if f"d{name}" in tensors and self.case.pass_ != "forward"]

    @property
    def inputs(self) -> dict[str, Tensor]:
        op = self.case.op
        return {name: op.tensors()[name] for name in (*op.reads("forward"), *self._arriving)}

    @property
    def outputs(self) -> dict[str, Tensor]:
        """Its results come first, and then what it updates."""
        names = sorted(self._public(list(self.case.outputs)), key=lambda name: name in self.inputs)
        return {name: self.case.outputs[name] for name in names}

    def unsupported(self) -> str | None:
        if self.case.pass_ != "forward" and not {name[1:] for name in self.outputs} <= self.inputs.keys():
            return f"autograd cannot give {' and '.join(self.outputs)} from {', '.join(self.inputs)}"
        return super().unsupported()

    def lacks(self) -> str | None:
        """A user's function implements an extra if it has a parameter for it, or takes the whole op."""
        if self.origin is not Origin.PLUGIN:
            return super().lacks()
        function, extras = type(self).function, self.case.op.extras
        if not extras or self.takes_op:
            return None
        taken = () if inspect.isbuiltin(function) else self._parameters
        missing = [name for name in extras if not {"op", name, *_SHOWN_BY.get(name, ())} & {*taken}]
        return f"the function has no parameter called {' or '.join(missing)}, and none called op" if missing else None

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        function = type(self).function
        return inspect.signature(getattr(function, "forward", function)).parameters

    @property
    def prepares(self) -> bool:
        return self.case.pass_ != "forward"

    def form(self, tile: Tile, formula: Callable[..., Any]) -> Callable[..., Any]:
        """The function as the tile runs it."""
        return formula

    def step(self, tile: Tile, tensors: Tensors) -> PassFunction:
        if "torch._dynamo" in sys.modules:
            configure_compiler()
        operands = {name: tensors[name] for name in self.case.op.reads("forward")}
        if self.case.pass_ == "forward":
            call = self.call(tile, operands)
            return lambda: self._as_results(call())
        learning = {name[1:]: operands[name[1:]].detach().requires_grad_() for name in self.outputs}
        returned = self._as_results(self.call(tile, operands | learning)())
        results = [result for name, result in zip(self._results, returned, strict=True) if f"d{name}" in tensors]
        if not all(result.requires_grad for result in results):
            raise Declined("the function has no autograd, so only its forward pass runs")
        sources, arriving = list(learning.values()), [tensors[name] for name in self._arriving]
        graphs = list(map(graph_of, results))
        return lambda: torch.autograd.grad(graphs, sources, arriving, retain_graph=True, materialize_grads=True)

    def call(self, tile: Tile, operands: Tensors) -> Callable[[], Any]:
        """The function with its arguments.

        Tensors go by their names, or else in order. A parameter may also name a field, a tile's value or `op`.
        """
        op, function = self.case.op, type(self).function
        if self.takes_op:
            return lambda: function(op, **operands)
        if inspect.isbuiltin(function):
            return lambda: function(*operands.values())
        parameters = self._parameters
        offered = vars(op) | {"op": op} | tile | operands
        unclaimed = [tensor for name, tensor in operands.items() if name not in parameters]
        in_order, by_name = list[Any](), dict[str, Any]()
        for name, parameter in parameters.items():
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                in_order, unclaimed = [*in_order, *unclaimed], []
            if parameter.kind in _ANY_NUMBER:
                continue
            # `input` and `bias` are fields, but among the leading parameters they mean tensors, as in PyTorch.
            if unclaimed and parameter.kind in _BY_POSITION and (name not in offered or name in ("input", "bias")):
                value = unclaimed.pop(0)
            elif name == "bias" and parameter.kind in _BY_POSITION:
                value = None
            elif name in offered:
                value = offered[name]
            elif parameter.default is not parameter.empty:
                value = parameter.default
            elif name in op.tensors():  # one that this layer lacks, such as a bias
                value = None
            else:
                raise TypeError(f"{self._place}: nothing is called '{name}'. {self._form(operands)}")
            if parameter.kind in _BY_POSITION:
                in_order.append(value)
            else:
                by_name[name] = value
        if unclaimed:
            raise TypeError(f"{self._place}: it takes too few tensors. {self._form(operands)}")
        function = self.form(tile, function)
        return lambda: function(*in_order, **by_name)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: self.case.op.tensors()[name].shape for name in self._results}

    def _as_results(self, returned: Any) -> tuple[Any, ...]:
        """What the function returned, without anything that follows its results."""
        values = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        for (name, shape), value in zip(self._shapes.items(), (*values, None), strict=False):
            if not isinstance(value, torch.Tensor) or value.shape != shape:
                got = f"one of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
                raise TypeError(f"{self._place}: it must return {name}, a tensor of shape {shape}, but gave {got}")
        return values[: len(self._shapes)]

    @property
    def _place(self) -> str:
        code = getattr(inspect.unwrap(type(self).function), "__code__", None)
        return f"{code.co_filename.rpartition('/')[2]}, line {code.co_firstlineno}" if code else self.name

    def _form(self, operands: Tensors) -> str:
        fields = ", ".join(name for name in type(self.case.op).model_fields if name not in ("input", "bias"))
        return f"Write def {self.name}({', '.join(operands)}), and add any of these that it needs: {fields}, op"
