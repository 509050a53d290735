"""The norms' hard data. On uniform noise all rows have the same statistics, and no one feature matters to them."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from gpubench.ops.hard import Arrays, HardData, draws, scaled
from gpubench.ops.precision import Precision
from gpubench.ops.spotlight import Spotlight, solid

if TYPE_CHECKING:
    from gpubench.ops.norms import Norm

_OUTLIERS = 8  # without one of so many, a row's rstd is 5% off
_STRIDES = np.sqrt([2, 3, 5, 7]) % 1  # irrational, so that their multiples never come round again
_FLOAT16_SUM = 2.0**13  # what a sum that does not cancel may come to, if a library stores it in float16


def hard_sets(op: "Norm", pass_: str, precision: Precision) -> list[HardData]:
    far = np.float32(8 if precision.operand_roundoff else 1000)
    # Squares of the large values overflow float16, and eps outweighs those of the tiny ones.
    sizes = [scaled("large values", {"x": 9}), scaled("tiny values", {"x": -9})]
    sets = [HardData("a mean far from zero", lambda inputs: {"x": inputs["x"] + far}), *sizes[not op.measures :]]
    shape, axes, weight_axes, _ = op.grouping
    if op.measures:
        outliers = Spotlight(shape, axes, _OUTLIERS)
        sets += [HardData("rows that differ in mean and scale", partial(_unlike_rows, op), is_coarse=True)]
        sets += outliers.in_turns("a few outliers in each row", partial(_only_outliers, op, outliers))
    summed = tuple(axis for axis in range(len(shape)) if axis not in weight_axes)
    if pass_ == "gradient" and not (op.measures and summed == axes):
        terms = Spotlight(shape, summed, 4)
        sets += terms.in_turns("few non-zero dy", partial(_few_gradients, op, terms))
    if not op.measures:
        sets += [scaled("variances that eps outweighs", {"running_variance": -20})]
    return sets


def _by_row(op: "Norm", stride: float) -> np.ndarray:
    """A number from -1 to 1 for each row. Neighbours differ most."""
    shape, axes, *_ = op.grouping
    each = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return (np.arange(1, math.prod(each) + 1) * stride % 1 * 2 - 1).astype(np.float32).reshape(each)


def _unlike(op: "Norm", x: np.ndarray) -> np.ndarray:
    mean, scale = (_by_row(op, stride) for stride in _STRIDES[:2])
    return np.asarray(((x.reshape(op.grouping.shape) + mean) * 4**scale).reshape(x.shape))


def _unlike_rows(op: "Norm", inputs: Arrays) -> Arrays:
    """dy follows x, so that every term of dx is as large as the first. Each weight has another neighbour."""
    shuffled = np.random.default_rng(0).permutation(op.features)
    changed = {name: inputs[name][shuffled] for name in inputs.keys() & {"w", "b"}}
    if "dy" in inputs:
        x, w, *_ = op.grouped({"x": inputs["x"], "w": changed["w"]})
        pull, drift = (solid(_by_row(op, stride)) for stride in _STRIDES[2:])
        dy = inputs["dy"] / 2 + (np.sign(w) * (pull * x + drift)).reshape(inputs["dy"].shape)
        changed["dy"] = dy * np.float32(min(1, _FLOAT16_SUM / op.terms("gradient")))
    return changed | {"x": _unlike(op, inputs["x"])}


def _few_gradients(op: "Norm", terms: Spotlight, turn: int, inputs: Arrays) -> Arrays:
    """Each element of dw and of db shows a few rows."""
    return {"x": _unlike(op, solid(inputs["x"])), "dy": terms.lit(inputs["dy"], turn)}


def _only_outliers(op: "Norm", outliers: Spotlight, turn: int, inputs: Arrays) -> Arrays:
    """The rest of a row is zero, and so is the bias, which would hide a small error of the mean."""
    size = np.float32(math.sqrt(op.length / _OUTLIERS))
    changed = {"x": outliers.lit(inputs["x"], turn) * size, "w": solid(inputs["w"])}
    changed |= {"b": np.zeros_like(inputs["b"])} if "b" in inputs else {}
    return changed | ({"dy": outliers.lit(inputs["dy"], turn)} if "dy" in inputs else {})


def in_two_terms(hard: HardData, inputs: Arrays) -> Arrays:
    """What the set makes of x becomes the sum, of which x is a quarter or three."""
    changed = hard.change(inputs)
    share = np.where(draws(inputs["x"].shape, 2), np.float32(0.25), np.float32(0.75))
    return changed | {"x": changed["x"] * share, "residual": changed["x"] * (1 - share)}
