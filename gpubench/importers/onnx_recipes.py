"""How to work out a value of an ONNX graph from the graph's constants, a few rows at a time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpubench.importers.masks import MOST_ELEMENTS
from gpubench.importers.onnx_shapes import Shapes, attributes

_LOGIC = ("Not", "And", "Or", "Xor", "Where")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip", "Tanh", "Cast", "CastLike", "Identity")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_POINTWISE = (*_LOGIC, *_ARITHMETIC, *_COMPARISONS, "Mod")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice")
_MOVES = (*_RESHAPES, "Expand", "Transpose", "Tile", "Trilu", "Gather", "Split")
_PRODUCTS = ("MatMul", "Gemm", "Einsum")


@dataclass(frozen=True, eq=False)
class Recipe:
    """It has its values, or a node that makes them. With neither, they are unknown until the model runs."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray | None = None  # in any shape that broadcasts to its own
    node: Any = None
    operands: "tuple[Recipe, ...]" = ()  # for those of the node's inputs that are given
    place: int = 0  # among the node's outputs

    @cached_property
    def unknowns(self) -> "frozenset[Recipe]":
        if self.values is None and self.node is None:
            return frozenset([self])
        return frozenset().union(*(one.unknowns for one in self.operands))


class Recipes:
    """Equal values have one recipe. Zeros stand in for attention's scores, so what is left is their mask."""

    def __init__(self, model: Any, shapes: Shapes, data: set[str], load: Callable[[Any], np.ndarray | None]) -> None:
        """`data` are the values that depend on the model's input, and `load` gives a stored tensor's numbers."""
        self._shapes, self._data, self._load = shapes, data, load
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._by_name: dict[str, Recipe] = {}
        self._distinct: dict[object, Recipe] = {}

    def of(self, name: str) -> Recipe:
        """LookupError if it needs a value whose shape is not known."""
        if name not in self._by_name:
            key, recipe = self._new(name)
            self._by_name[name] = self._distinct.setdefault((key, recipe.shape, recipe.dtype), recipe)
        return self._by_name[name]

    def _new(self, name: str) -> tuple[object, Recipe]:
        """With what tells it from other recipes of its shape and dtype."""
        shape, dtype, node = self._shapes.of(name), self._shapes.dtype_of(name), self._makers.get(name)
        if shape is None:
            raise LookupError(name)
        if (small := self._shapes.values.get(name)) is not None:
            return small.tobytes(), Recipe(shape, dtype, small)
        if name in self._shapes.stored:
            stored = self._load(self._shapes.stored[name]) if math.prod(shape) <= MOST_ELEMENTS else None
            return name, Recipe(shape, dtype, stored)
        if self._is_a_score(name):
            return None, Recipe(shape, dtype, np.zeros([1] * len(shape), dtype))
        if node is None or not self._can_follow(node):
            return name, Recipe(shape, dtype)
        operands, place = tuple(self.of(one) for one in node.input if one), list(node.output).index(name)
        settings = tuple(one.SerializeToString() for one in node.attribute)
        return (node.op_type, settings, operands, place), Recipe(shape, dtype, None, node, operands, place)

    def _is_a_score(self, name: str) -> bool:
        """Whether it is a product of activations that has at most been moved, scaled or capped since."""
        if name not in self._data or (node := self._makers.get(name)) is None:
            return False
        if node.op_type in (*_MOVES, "Cast", "Identity", "Div", "Tanh"):
            return self._is_a_score(node.input[0])
        return any(map(self._is_a_score, node.input)) if node.op_type == "Mul" else node.op_type in _PRODUCTS

    def _can_follow(self, node: Any) -> bool:
        """What depends on the model's input is followed only where it may be a flag, and not a position or a count."""
        if node.op_type.startswith("Random") or any(one.HasField("g") for one in node.attribute):
            return False
        places = {at for at, name in enumerate(node.input) if name in self._data}
        if node.op_type in _MOVES:
            return places <= {0}
        if node.op_type == "ScatterND":  # whose second input is its indices
            return 1 not in places
        return not places or node.op_type in (*_LOGIC, *_ARITHMETIC, "Concat")


class Evaluator:
    """Works recipes out, with each unknown value all of one number. OverflowError if that takes too large a tensor."""

    def __init__(self, shapes: Shapes, fills: Mapping[Recipe, int]) -> None:
        self._shapes, self._fills = shapes, fills
        self._made: dict[Recipe, np.ndarray] = {}

    def rows(self, recipe: Recipe, rows: slice) -> np.ndarray:
        """Part of its last axis but one. An axis along which it only repeats may come back with a length of 1."""
        rank, kind = len(recipe.shape), recipe.node.op_type if recipe.node else None
        rows = rows if rank > 1 and recipe.shape[-2] > 1 else slice(None)
        if recipe in self._fills:
            return np.full([1] * rank, self._fills[recipe], recipe.dtype)
        if kind == "ConstantOfShape":
            return self._applied(recipe, [np.ones(rank, np.int64)])
        if kind in _POINTWISE:
            return self._applied(recipe, [self.rows(one, rows) for one in recipe.operands])
        if kind == "Trilu":
            return self._triangle(recipe, rows)
        if kind == "Expand" or self._keeps_plane(recipe):
            return self._spread(recipe, rows)
        values = self._made_whole(recipe) if recipe.values is None else recipe.values
        return values[..., rows, :] if rank > 1 and values.shape[-2] > 1 else values

    def _whole(self, recipe: Recipe) -> np.ndarray:
        _require_small(recipe)
        return np.broadcast_to(self.rows(recipe, slice(None)), recipe.shape)

    def _made_whole(self, recipe: Recipe) -> np.ndarray:
        _require_small(recipe)
        if recipe not in self._made:
            self._made[recipe] = self._applied(recipe, [self._whole(one) for one in recipe.operands])
        return self._made[recipe]

    def _applied(self, recipe: Recipe, operands: list[np.ndarray]) -> np.ndarray:
        given = dict(zip(filter(None, recipe.node.input), operands, strict=True))
        return self._shapes.evaluate(recipe.node, given)[recipe.place]

    def _triangle(self, recipe: Recipe, rows: slice) -> np.ndarray:
        source, chosen = self.rows(recipe.operands[0], rows), range(recipe.shape[-2])[rows]
        source = np.broadcast_to(source, (*source.shape[:-2], len(chosen), recipe.shape[-1]))
        diagonal = chosen.start + sum(self._whole(one).item() for one in recipe.operands[1:])
        return np.triu(source, diagonal) if attributes(recipe.node).get("upper", 1) else np.tril(source, diagonal)

    def _keeps_plane(self, recipe: Recipe) -> bool:
        """Whether it only regroups the axes before the last two."""
        if recipe.node is None or recipe.node.op_type not in _RESHAPES:
            return False
        source = recipe.operands[0].shape
        is_flipped = any((self._whole(steps) < 0).any() for steps in recipe.operands[4:])  # a Slice's fifth input
        return source[-2:] == recipe.shape[-2:] and math.prod(source) == math.prod(recipe.shape) and not is_flipped

    def _spread(self, recipe: Recipe, rows: slice) -> np.ndarray:
        """For an Expand, or a node that keeps its plane."""
        source, rank = self.rows(recipe.operands[0], rows), len(recipe.shape)
        if recipe.node.op_type == "Expand" or math.prod(source.shape[:-2]) == 1:
            return source.reshape((*[1] * rank, *source.shape)[source.ndim :])
        plane = source.shape[-2:]
        return np.broadcast_to(source, (*recipe.operands[0].shape[:-2], *plane)).reshape(*recipe.shape[:-2], *plane)


def _require_small(recipe: Recipe) -> None:
    if math.prod(recipe.shape) > MOST_ELEMENTS:
        raise OverflowError
