"""Narrows stored results by layer, pass and dtype."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from gpubench.errors import InputError, suggest
from gpubench.suite import Selection
from gpubench.suite.selection import named_dtypes, named_passes

Item = TypeVar("Item")


class About(NamedTuple):
    layer: str
    pass_: str
    dtype: str
    work: str


def chosen(sides: Sequence[list[Item]], about: Callable[[Item], About], selection: Selection) -> list[list[Item]]:
    """Each side's cases that match. A side that calls those layers by other names keeps the same work."""
    if not (selection.layers or selection.passes or selection.dtypes):
        return list(sides)
    known = [[(about(item), item) for item in side] for side in sides]
    for option, field, wanted in (("--pass", 1, named_passes(selection)), ("--dtype", 2, named_dtypes(selection))):
        present = sorted({facts[field] for side in known for facts, _ in side})
        if missing := [name for name in wanted if name not in present]:
            raise InputError(f"{option}: these results have no {missing[0]}, only {', '.join(present)}")
        known = [[pair for pair in side if not wanted or pair[0][field] in wanted] for side in known]
    names, matches = sorted({facts.layer for side in known for facts, _ in side}), set[str]()
    for pattern in selection.layers:
        found = {
            name
            for name in names
            if any(one == pattern or fnmatchcase(one, pattern) for one in (name, name.partition("@")[0]))
        }
        if not found:
            raise InputError(f"--layer: no layer matches '{pattern}'; {suggest(pattern, names)}")
        matches |= found
    named = [[pair for pair in side if not selection.layers or pair[0].layer in matches] for side in known]
    work = {facts.work for side in named for facts, _ in side}
    return [[item for facts, item in own or side if facts.work in work] for own, side in zip(named, known, strict=True)]
