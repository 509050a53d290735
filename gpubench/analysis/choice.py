"""Narrows a table by layer, pass and dtype."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import pandas as pd

from gpubench.errors import InputError, suggest
from gpubench.suite import Selection
from gpubench.suite.selection import named_dtypes, named_passes


def matching(layers: pd.Series, patterns: Sequence[str], among: str = "layer") -> pd.Series:
    """Which layers any pattern names, or all if there is none. A layer's name also stands for its variants."""
    names, matches = sorted(set(layers)), set[str]()
    for pattern in patterns:
        forms = ((name, one) for name in names for one in (name, name.partition("@")[0]))
        if not (found := {name for name, one in forms if one == pattern or fnmatchcase(one, pattern)}):
            hint = f"; {suggest(pattern, names)}" if names else ""
            raise InputError(f"--layer: no {among} matches '{pattern}'{hint}")
        matches |= found
    return layers.isin(matches if patterns else names)


def chosen(table: pd.DataFrame, selection: Selection) -> pd.DataFrame:
    """Each side's rows that match. A side that calls those layers by other names keeps the same work."""
    for column, wanted in (("pass", named_passes(selection)), ("dtype", named_dtypes(selection))):
        present = sorted(set(table.loc[~table["is_step"], column]))
        if missing := [name for name in wanted if name not in present]:
            raise InputError(f"--{column}: these results have no {missing[0]}, only {', '.join(present)}")
        table = table[table[column].isin(wanted)] if wanted else table
    is_named = matching(table["layer"], selection.layers)
    has_names = table["side"].isin(table.loc[is_named, "side"])
    return table[is_named | (~has_names & table["work"].isin(table.loc[is_named, "work"]))]
