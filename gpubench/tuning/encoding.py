"""Turns candidates into coordinates in which distance means something for any kernel's parameters."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Kind = Literal["size", "identity", "alignment", "product", "cost"]

_MOST_IDENTITIES = 32
_MOST_PAIRED = 12
_SMALL = 4  # up to here a value is a count or a choice, which need not suit the hardware's widths


@dataclass(frozen=True)
class Encoding:
    levels: np.ndarray  # [candidate, parameter]: the rank of each value among its parameter's
    points: np.ndarray  # [candidate, coordinate]
    groups: np.ndarray  # for each coordinate, the group whose weight it shares
    kinds: list[Kind]  # of each group
    odd_sizes: np.ndarray  # for each candidate, how many of its larger values are no power of two
    costs: np.ndarray | None  # rough guesses at the candidates' times, if any tell them apart


def _unit(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1.0)


def encode(candidates: Sequence[Mapping[str, Any]]) -> Encoding:
    columns = []
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        column = [candidate.get(name) for candidate in candidates]
        is_numeric = all(isinstance(value, int | float | np.number) for value in column)
        columns.append(np.array(column, float) if is_numeric else np.array(list(map(repr, column))))
    return encode_columns(columns, len(candidates))


def encode_columns(columns: Sequence[np.ndarray], count: int, costs: np.ndarray | None = None) -> Encoding:
    """A parameter counts by its size, by which value it is, and by whether it is a power of two.

    Pairs of sizes also count by their product, since threads, registers and shared memory are products.
    """
    levels, logarithms, odd_sizes = [], [], np.zeros(count, int)
    blocks: list[tuple[Kind, np.ndarray]] = []
    if costs is not None and not np.ptp(costs):  # as for a plugin's kernel, which has no cost model
        costs = None
    if costs is not None and costs.min() > 0:
        blocks.append(("cost", _unit(np.log(costs))[:, None]))
    for column in columns:
        (values, level), is_numeric = np.unique(column, return_inverse=True), column.dtype.kind != "U"
        if len(values) == 1:
            continue
        levels.append(level)
        if len(values) <= _MOST_IDENTITIES or not is_numeric:
            blocks.append(("identity", np.eye(_MOST_IDENTITIES)[level % _MOST_IDENTITIES, : len(values)] / np.sqrt(2)))
        if is_numeric:
            odd_sizes += (column > _SMALL) & (np.log2(np.maximum(column, 1)) % 1 != 0)
        if not is_numeric or len(values) == 2:
            continue
        if values[0] <= 0:
            blocks.append(("size", _unit(level)[:, None]))
            continue
        logarithm = np.log2(values)[level]
        logarithms.append(logarithm)
        blocks.append(("size", _unit(logarithm)[:, None]))
        if np.ptp(is_power := (logarithm % 1 == 0).astype(float)):
            blocks.append(("alignment", is_power[:, None]))
    blocks += [("product", _unit(a + b)[:, None]) for a, b in itertools.combinations(logarithms[:_MOST_PAIRED], 2)]
    nothing = [np.zeros((count, 1))]
    return Encoding(
        levels=np.column_stack(levels or nothing).astype(np.int32),
        points=np.hstack([block for _, block in blocks] or nothing),
        groups=np.array([group for group, (_, block) in enumerate(blocks) for _ in range(block.shape[1])] or [0]),
        kinds=[kind for kind, _ in blocks] or ["size"],
        odd_sizes=odd_sizes,
        costs=costs,
    )
