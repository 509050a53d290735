"""Reads which keys an ONNX model's masks hide."""

import itertools
import warnings
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gpubench.importers.masks import MOST_SLABS, Mask, keys_seen, mask_of
from gpubench.importers.onnx_recipes import Evaluator, Recipe, Recipes
from gpubench.importers.onnx_shapes import Shapes, attributes

_MOST_UNKNOWNS = 4  # in one mask, which is worked out for every combination of them


class _Band(NamedTuple):
    """What an Attention node hides by its own settings."""

    first: int = 0  # the first query's position among the keys
    before: int = -1  # how many keys before its own a query sees; -1 for all
    after: int = -1

    def seen(self, rows: slice, keys: int) -> np.ndarray:
        positions, columns = self.first + np.arange(rows.start, rows.stop)[:, None], np.arange(keys)
        from_start = columns >= positions - self.before if self.before >= 0 else True
        to_end = columns <= positions + self.after if self.after >= 0 else True
        return np.asarray(from_start & to_end)


class Masks:
    """A part that is not known, such as a padding mask among the inputs, is tried as all 0 and as all 1.

    A key counts as seen if it is either way, so a causal mask or a window that it was joined to is still found.
    """

    def __init__(self, recipes: Recipes, shapes: Shapes) -> None:
        self._recipes, self._shapes = recipes, shapes
        self._read: dict[object, Mask] = {}

    def of_scores(self, name: str, plane: tuple[int, ...]) -> Mask | None:
        """From scores that have had it applied. None if it cannot be worked out."""
        return self._of_value(name, plane, _Band()) if (self._shapes.of(name) or ())[-2:] == plane else None

    def of_attention(self, node: Any, plane: tuple[int, int], past_keys: int) -> Mask:
        """Its queries follow the past keys. With `nonpad_kv_seqlen` they end a cache whose filling is not known."""
        settings, (queries, keys), has_lengths = attributes(node), plane, any(node.input[6:7])
        after = 0 if settings.get("is_causal") else settings.get("right_window_size", -1)
        band = _Band(keys - queries if has_lengths else past_keys, settings.get("left_window_size", -1), after)
        has_mask = any(node.input[3:4])
        given = self._of_value(node.input[3], plane, band) if has_mask else None
        mask = given or self._covering(None, plane, band)
        return mask._replace(has_unknowns=True) if has_lengths or (has_mask and not given) else mask

    def _of_value(self, name: str, plane: tuple[int, ...], band: _Band) -> Mask | None:
        # ONNX's evaluator raises errors of every type on a node that it does not like.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            if len((recipe := self._recipes.of(name)).unknowns) <= _MOST_UNKNOWNS:
                return self._covering(recipe, plane, band)._replace(has_unknowns=bool(recipe.unknowns))
        return None

    def _covering(self, recipe: Recipe | None, plane: tuple[int, ...], band: _Band) -> Mask:
        unknowns = recipe.unknowns if recipe else ()
        fillings = itertools.product((0, 1), repeat=len(unknowns))
        evaluators = [Evaluator(self._shapes, dict(zip(unknowns, fills, strict=True))) for fills in fillings]

        def seen(rows: slice) -> np.ndarray:
            if recipe is None:
                return band.seen(rows, plane[1])
            each = (keys_seen(one.rows(recipe, rows), is_added=recipe.dtype.kind not in "biu") for one in evaluators)
            return np.asarray(reduce(np.logical_or, each) & band.seen(rows, plane[1]))

        if (key := (recipe, plane, band)) not in self._read:
            self._read[key] = mask_of(seen, plane, MOST_SLABS)
        return self._read[key]
