"""One call of an operator, as the tracer saw it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch


def tensors_among(values: Iterable[Any]) -> list[Any]:
    """An operator's arguments and results are tensors, lists of them, or neither."""
    flat = (one for value in values for one in (value if isinstance(value, list | tuple) else (value,)))
    return [one for one in flat if isinstance(one, torch.Tensor)]


def memory_of(tensor: Any) -> Any:
    """The same object for all views of one allocation, on the meta device too."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


@cache
def name_of(function: Any) -> str:
    """An operator that works in place is named as the one that does not."""
    name: str = function.overloadpacket.__name__
    if function.namespace != "aten":
        return f"{function.namespace}::{name}"
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


@cache
def _signature(function: Any) -> tuple[dict[str, Any], list[str]]:
    """Each argument's default, and the names of those that are written."""
    arguments = function._schema.arguments
    written = [one.name for one in arguments if one.alias_info and one.alias_info.is_write]
    return {one.name: one.default_value for one in arguments}, written


@dataclass(eq=False)
class Call:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    counted: int = 0  # the FLOPs of its products, by PyTorch's counter
    is_unknown: bool = False  # it may have products that the counter cannot see
    recorded: range = range(0)  # the numbers of the nodes that autograd made for it
    seconds: float = 0.0

    @property
    def name(self) -> str:
        return name_of(self.function)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        defaults, _ = _signature(self.function)
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @cached_property
    def inputs(self) -> list[Any]:
        return tensors_among(value for name, value in self.arguments.items() if name != "out")

    @property
    def written(self) -> list[Any]:
        """The arguments whose elements it changes."""
        names = () if torch.Tag.inplace_view in self.function.tags else _signature(self.function)[1]
        return tensors_among(self[name] for name in names)

    @cached_property
    def outputs(self) -> list[Any]:
        returned = tensors_among([self.result])
        return returned + [one for one in self.written if not any(one is other for other in returned)]

    @property
    def only_borrows_a_shape(self) -> bool:
        """Whether it reads nothing of its first argument but its shape or dtype, as zeros_like and new_ones do."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    @cached_property
    def is_view(self) -> bool:
        """Whether its result is an argument's elements, where they are."""
        gives_it_back = bool(self.args) and self.result is self.args[0] and not self.written
        return self.function.is_view or gives_it_back or self.name == "_unsafe_view"
