"""Sets two precisions of one model side by side, by matching their cases on their shapes alone."""

from collections import Counter

import pandas as pd

from gpubench.results.format import work_key
from gpubench.results.table import Row, rows_in

_OF_THE_FORMAT = ("weights", "group")


def _work_in_any_precision(row: Row) -> str:
    if row["is_step"]:
        return f"step {row['step']}"
    shape = {name: value for name, value in row["shape"].items() if name not in _OF_THE_FORMAT}
    return work_key(row["op"], shape, row["pass"], "")


def _precision(cases: pd.DataFrame) -> str:
    formats = sorted({shape["weights"] for shape in cases["shape"] if isinstance(shape.get("weights"), str)})
    return str(cases["dtype"].iloc[0]) + (f" with {' and '.join(formats)} weights" if formats else "")


def aligned(sides: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The sides under keys that leave precision out, and each one's precision, if their models differ only in that."""
    cases = sides[sides["in_step"]].drop_duplicates(["side", "layer", "work"])
    own = {str(name): rows for name, rows in cases.groupby("side", sort=False)}
    precisions = {name: _precision(rows) for name, rows in own.items()}
    is_swept = any(rows["dtype"].nunique() > 1 for rows in own.values())
    if is_swept or len(set(precisions.values())) < 2 or not cases["weight_bytes"].any():
        return sides, {}
    steps: dict[str, dict[str, Counter[str]]] = {}
    for row in rows_in(cases):
        steps.setdefault(row["step"], {}).setdefault(row["side"], Counter())[_work_in_any_precision(row)] += row[
            "repeat"
        ]
    shared = [list(each.values()) for each in steps.values() if len(each) > 1]
    if not shared or any(one != first for first, *others in shared for one in others):
        return sides, {}
    return sides.assign(work=list(map(_work_in_any_precision, rows_in(sides)))), precisions
