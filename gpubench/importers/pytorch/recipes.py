"""How to work out a meta tensor's values on the CPU, should anything ask for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from gpubench.importers.masks import MOST_ELEMENTS
from gpubench.importers.pytorch.calls import name_of

_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "slice", "alias", "detach", "clone", "expand")


@dataclass(frozen=True, eq=False)
class Recipe:
    shape: tuple[int, ...]
    dtype: Any
    function: Any  # an operator or a plain function. With none, the values are unknown, and zeros stand in
    args: tuple[Any, ...] = ()  # with a recipe for each tensor
    kwargs: tuple[tuple[str, Any], ...] = ()
    place: int = 0  # among the function's results
    is_partial: bool = False  # zeros stand in somewhere, so it shows what a mask hides and nothing else
    is_guess: bool = False  # it follows from choices of experts that were made up

    @property
    def keeps_rows(self) -> bool:
        """Whether each of its rows comes from the same row of its arguments."""
        if not isinstance(self.function, torch._ops.OpOverload):
            return False
        name = name_of(self.function)
        if name not in _RESHAPES:
            return _is_pointwise(self.function)
        source = self.args[0].shape
        return name == "expand" or (source[-2:] == self.shape[-2:] and math.prod(source) == math.prod(self.shape))


@cache
def _is_pointwise(function: Any) -> bool:
    return torch.Tag.pointwise in function.tags or name_of(function) in ("_to_copy", "masked_fill", "where")


def even_choices(shape: tuple[int, ...], experts: int) -> Any:
    """In place of a topk's indices: each token takes the next few experts in turn."""
    return torch.arange(math.prod(shape), device="cpu").view(shape) % experts


def with_each(values: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments with each one of this kind changed, and lists as tuples."""
    if isinstance(values, list | tuple):
        return tuple(with_each(one, kind, change) for one in values)
    return change(values) if isinstance(values, kind) else values


class Evaluator:
    """Works recipes out, each once. OverflowError if that takes too large a tensor."""

    def __init__(self) -> None:
        self._made: dict[Recipe, Any] = {}

    def whole(self, recipe: Recipe) -> Any:
        if math.prod(recipe.shape) > MOST_ELEMENTS:
            raise OverflowError
        if recipe not in self._made:
            by_rows = recipe.keeps_rows or recipe.function is None
            made = self.rows(recipe, slice(None)) if by_rows else self._applied(recipe, self.whole)
            self._made[recipe] = made.expand(recipe.shape).contiguous()
        return self._made[recipe]

    def rows(self, recipe: Recipe, rows: slice) -> Any:
        """Part of its last axis but one. An axis along which it only repeats may come back with a length of 1."""
        rank = len(recipe.shape)
        rows = rows if rank > 1 and recipe.shape[-2] > 1 else slice(None)
        if recipe.function is None:
            return torch.zeros([1] * rank, dtype=recipe.dtype, device="cpu")
        if not recipe.keeps_rows:
            return self.whole(recipe)[..., rows, :] if rank > 1 else self.whole(recipe)
        if (name := name_of(recipe.function)) not in _RESHAPES:
            return self._applied(recipe, lambda one: self.rows(one, rows))
        source = self.rows(recipe.args[0], rows)
        if name == "expand" or math.prod(source.shape[:-2]) == 1:
            return source.reshape((*[1] * rank, *source.shape)[source.ndim :])
        plane = source.shape[-2:]
        return source.expand(*recipe.args[0].shape[:-2], *plane).reshape(*recipe.shape[:-2], *plane)

    @staticmethod
    def _applied(recipe: Recipe, value_of: Callable[[Recipe], Any]) -> Any:
        kwargs = dict(with_each(recipe.kwargs, Recipe, value_of))
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        result = recipe.function(*with_each(recipe.args, Recipe, value_of), **kwargs)
        return (result[recipe.place] if isinstance(result, list | tuple) else result).to(recipe.dtype)
