"""Runs a model on the meta device, where tensors have shapes and no values.

A model still needs some values: it branches on positions, and builds its masks from them. So each tensor that depends
on no weight and no random number keeps a recipe, which is worked out on the CPU when its values are asked for.
The one exception is a router's choices, which are made up so that a loop over experts can run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from gpubench.importers.masks import MOST_ELEMENTS, MOST_SLABS, Mask, MaskReader, mask_of
from gpubench.importers.pytorch.calls import Call, memory_of, name_of, tensors_among
from gpubench.importers.pytorch.masks import seen_in
from gpubench.importers.pytorch.recipes import Evaluator, Recipe, even_choices, with_each

_MASKING = ("add", "sub", "where", "masked_fill", "maximum")  # which hide a score whatever its value
_OVERWRITING = ("fill", "zero", "copy")


class MetaDevice:
    """Enter `running` both to build a model and to run it."""

    def __init__(self) -> None:
        self._mode = _Recipes()
        self._masks: dict[tuple[Recipe, tuple[int, ...]], Mask | None] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with _Literals(), self._mode:
            yield

    @property
    def has_guessed(self) -> bool:
        return self._mode.has_guessed

    def mask_reader(self, tensor: Any) -> MaskReader | None:
        """For the tensor as it is now. Equal masks have one recipe, so a model's blocks share one reading."""
        recipe = self._mode.recipe_of(tensor)
        return partial(self._mask, recipe) if recipe and not recipe.is_guess else None

    def _mask(self, recipe: Recipe, plane: tuple[int, ...]) -> Mask | None:
        if (recipe, plane) not in self._masks:
            evaluator = Evaluator()
            try:
                self._masks[recipe, plane] = mask_of(
                    lambda rows: seen_in(evaluator.rows(recipe, rows)), plane, MOST_SLABS
                )
            except (OverflowError, RecursionError):
                self._masks[recipe, plane] = None
        return self._masks[recipe, plane]


class _Literals(TorchFunctionMode):
    """Numbers in torch.tensor or in an index are dropped before any operator sees them, so they go by the CPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[1], tuple):
            args = args[0], tuple(map(_as_index, args[1])), *args[2:]
        is_literal = function in (torch.tensor, torch.as_tensor) and args and not tensors_among(args[:1])
        if is_literal and torch.device(kwargs.get("device") or torch.get_default_device()).type == "meta":
            return function(*args, **kwargs | {"device": "cpu"}).to("meta")
        return function(*args, **kwargs)


class _Recipes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.has_guessed = False
        self._held = WeakIdKeyDictionary()  # for a tensor: its recipe, and how often its memory had been written then
        self._writes = WeakIdKeyDictionary()
        self._distinct: dict[object, Recipe] = {}
        self._layouts: dict[object, tuple[Any, ...] | None] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(function, args, kwargs or {})
        try:
            call.result = self._shaped(call)
        except (RuntimeError, NotImplementedError):  # the result, or its shape, depends on values
            if not call.inputs or not all((one := self.recipe_of(each)) and not one.is_partial for each in call.inputs):
                raise
            call.result = self._computed(call)
        self._remember(call)
        return call.result

    def recipe_of(self, tensor: Any) -> Recipe | None:
        if isinstance(tensor, torch.nn.Parameter):
            return None
        if not tensor.is_meta:
            return self._constant(tensor)
        recipe, writes = self._held.get(tensor, (None, 0))
        return recipe if recipe and writes == self._writes.get(memory_of(tensor), 0) else None

    def _constant(self, tensor: Any) -> Recipe | None:
        if tensor.numel() > MOST_ELEMENTS:
            return None
        recipe = Recipe(tuple(tensor.shape), tensor.dtype, tensor.detach().to("cpu", copy=True).clone)
        return recipe if tensor.ndim else self._distinct.setdefault((tensor.dtype, tensor.item()), recipe)

    def _shaped(self, call: Call) -> Any:
        """Most meta kernels are slow Python, and a model's blocks repeat their calls, so results' layouts are kept."""
        if call.name == "_grouped_mm":
            return _grouped_result(call["self"], call["mat2"], call["offs"])
        if not (_is_repeatable(call.function) and call.inputs and all(one.is_meta for one in call.inputs)):
            return call.function(*call.args, **call.kwargs)
        given = with_each((call.args, tuple(call.kwargs.items())), torch.Tensor, _layout)
        key = call.function, torch.get_default_dtype(), with_each(given, float, repr)  # 1.0 is not 1
        if key in self._layouts:
            layout = self._layouts[key]
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta") if layout else call.args[0]
        result = call.function(*call.args, **call.kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            self._layouts[key] = None if result is call.args[0] else _layout(result)
        return result

    def _computed(self, call: Call) -> Any:
        evaluator = Evaluator()

        def values(tensor: Any) -> Any:
            recipe = self.recipe_of(tensor)
            self.has_guessed |= bool(recipe and recipe.is_guess)
            return recipe and evaluator.whole(recipe)

        result = call.function(*with_each(call.args, torch.Tensor, values), **call.kwargs)
        return result if call.name == "_to_copy" else with_each(result, torch.Tensor, lambda one: one.to("meta"))

    def _remember(self, call: Call) -> None:
        outputs = [one for one in call.outputs if one.is_meta]
        if not outputs:
            return
        recipe, written = self._recipe_for(call), call.written
        # A write into a view, as in mask[:, :8] = 0, changes the tensor that it is a view of.
        base = written[0]._base if recipe and written else None
        before = self.recipe_of(base) if base is not None and base.is_contiguous() else None
        for memory in map(memory_of, written):
            self._writes[memory] = self._writes.get(memory, 0) + 1
        for place, tensor in enumerate(outputs):
            made = recipe and self._once(replace(recipe, shape=tuple(tensor.shape), dtype=tensor.dtype, place=place))
            self._held[tensor] = made, self._writes.get(memory_of(tensor), 0)
            if made and before and base is not None and not place:
                where = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - base.storage_offset()
                after = Recipe(before.shape, before.dtype, torch.as_strided_scatter, (before, made, *where))
                after = replace(after, is_partial=before.is_partial or made.is_partial)
                after = replace(after, is_guess=before.is_guess or made.is_guess)
                self._held[base] = after, self._writes[memory_of(base)]
        if call.name == "topk" and not recipe and call["dim"] in (-1, call["self"].ndim - 1):
            shape, experts = tuple(outputs[1].shape), call["self"].shape[-1]
            guess = Recipe(shape, torch.int64, even_choices, (shape, experts), is_guess=True)
            self._held[outputs[1]] = self._once(guess), self._writes.get(memory_of(outputs[1]), 0)

    def _once(self, recipe: Recipe) -> Recipe:
        return self._distinct.setdefault(with_each(tuple(vars(recipe).values()), float, repr), recipe)

    def _recipe_for(self, call: Call) -> Recipe | None:
        """For its first output."""
        if not (function := _pure_form(call.function)):
            return None
        recipes = {id(one): self.recipe_of(one) for one in call.inputs}
        unknown = [one for one in call.inputs if not recipes[id(one)]]
        is_overwritten = call.name in _OVERWRITING or call.only_borrows_a_shape
        lacking = [one for one in unknown if not (is_overwritten and one is call.args[0])]
        is_masked = call.name in _MASKING and len(lacking) == 1 < len(call.inputs) and lacking[0].is_floating_point()
        if lacking and not is_masked:
            return None
        recipes |= {id(one): self._once(Recipe(tuple(one.shape), one.dtype, None)) for one in unknown}
        args, kwargs = with_each((call.args, tuple(call.kwargs.items())), torch.Tensor, lambda one: recipes[id(one)])
        output, is_partial = call.outputs[0], is_masked or any(one and one.is_partial for one in recipes.values())
        recipe = Recipe(tuple(output.shape), output.dtype, function, args, kwargs, is_partial=is_partial)
        recipe = replace(recipe, is_guess=any(one and one.is_guess for one in recipes.values()))
        return None if is_partial and not (output.is_floating_point() and recipe.keeps_rows) else recipe


def _as_index(given: Any) -> Any:
    is_listed = isinstance(given, list) and given and all(isinstance(one, int) for one in given)
    return torch.tensor(given, device="cpu") if is_listed else given


def _layout(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_meta


def _grouped_result(a: Any, b: Any, ends: Any) -> Any:
    """PyTorch's meta kernel asks for the dtype and alignment that a GPU would, which no shape depends on."""
    groups = () if a.ndim != b.ndim else (len(a) if a.ndim == 3 else len(ends),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])


@cache
def _is_repeatable(function: Any) -> bool:
    """Whether its result's layout follows from its arguments', and it neither shares nor reshapes their memory."""
    names = [one.name for one in function._schema.arguments]
    changes_layout = torch.Tag.inplace_view in function.tags or "out" in names
    return not (function.is_view or changes_layout or name_of(function) == "_unsafe_view")


@cache
def _pure_form(function: Any) -> Any:
    """The operator that gives the same values and changes no argument. None if they are random or undefined."""
    name = name_of(function)
    if torch.Tag.nondeterministic_seeded in function.tags or "empty" in name or name == "as_strided":
        return None
    if not function._schema.is_mutable:
        return function
    twin = getattr(getattr(torch.ops.aten, name, None), function._overloadname, None)
    return twin if twin and not twin._schema.is_mutable else None
