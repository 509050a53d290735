"""Sizes that a suite gives as { sweep = [...] }."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gpubench.errors import blaming
from gpubench.ops.fields import CountOrZero
from gpubench.suite import limits
from gpubench.suite.schema import listed, refuse_unknown

# A value of each swept size, named as OWNER.FIELD. The owner is a layer, or "input" for the suite's own.
Point = dict[str, int]

_SIZES = TypeAdapter(list[CountOrZero])


def is_sweep(value: Any) -> bool:
    return isinstance(value, dict) and "sweep" in value


def _values(sweep: dict[str, Any]) -> list[int]:
    refuse_unknown(sweep, ["sweep"])
    try:
        return listed(_SIZES.validate_python(listed(sweep["sweep"])))
    except ValidationError as invalid:
        raise ValueError(f"sweep: expected whole numbers, got {invalid.errors()[0]['input']!r:.60}") from None


def _sweeps(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], list[int]]]:
    if is_sweep(value):
        with blaming(_field(path)):
            values = _values(value)
        yield path, values
    elif isinstance(value, dict | list) and len(path) < 3:  # as deep as one side of the padding
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                yield from _sweeps(item, (*path, key))


def _field(path: tuple[str | int, ...]) -> str:
    return "_".join(map(str, path))


def _with(value: Any, path: tuple[str | int, ...], size: int) -> Any:
    if not path:
        return size
    changed = value.copy()
    changed[path[0]] = _with(value[path[0]], path[1:], size)
    return changed


def points(table: dict[str, Any], owner: str) -> list[tuple[Point, dict[str, Any]]]:
    """The table at every combination of its sweeps' values, the first values first."""
    sweeps = dict(_sweeps(table, ()))
    limits.require_within(math.prod(map(len, sweeps.values())), limits.LISTED_VALUES, "combinations of swept sizes")
    found = []
    for sizes in itertools.product(*sweeps.values()):
        filled = table
        for path, size in zip(sweeps, sizes, strict=True):
            filled = _with(filled, path, size)
        found.append(({f"{owner}.{_field(path)}": size for path, size in zip(sweeps, sizes, strict=True)}, filled))
    return found


def short_names(point: Mapping[str, int]) -> dict[str, str]:
    """Each swept size's name without its owner, unless two would then be alike."""
    fields = {name: name.rpartition(".")[2] for name in point}
    counts = Counter(fields.values())
    return {name: field if counts[field] == 1 else name for name, field in fields.items()}


def label(point: Point) -> str:
    return ",".join(f"{short}={point[name]}" for name, short in short_names(point).items())


def without_idle(outputs: list[tuple[Point, Any]]) -> list[tuple[Point, Any]]:
    """Drops each swept size that the output does not depend on, so that later layers are not run again for it."""
    for name, first in list(outputs[0][0].items()):
        rests = [({key: size for key, size in point.items() if key != name}, output) for point, output in outputs]
        kept = {
            repr(rest): (rest, output)
            for (rest, output), (point, _) in zip(rests, outputs, strict=True)
            if point[name] == first
        }
        if all(kept[repr(rest)][1] == output for rest, output in rests):
            outputs = list(kept.values())
    return outputs
