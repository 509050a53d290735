"""Sets two precisions of one model side by side, by matching their cases on their shapes alone."""

from collections import Counter, defaultdict

import pandas as pd

from gpubench.results.format import work_key
from gpubench.results.table import Row, rows_in

_OF_THE_FORMAT = ("weights", "group")


def _work_in_any_precision(row: Row) -> str:
    if row["is_step"]:
        return f"step {row['step']}"
    shape = {name: value for name, value in row["shape"].items() if name not in _OF_THE_FORMAT}
    return work_key(row["op"], shape, row["pass"], "")


def _precisions(cases: pd.DataFrame) -> dict[str, str]:
    """Each side's dtype, with the formats of its quantised weights."""
    formats: dict[str, set[str]] = defaultdict(set)
    for side, shape in zip(cases["side"], cases["shape"], strict=True):
        if isinstance(shape.get("weights"), str):
            formats[side].add(shape["weights"])
    return {
        side: f"{dtype} with {' and '.join(sorted(formats[side]))} weights" if formats[side] else dtype
        for side, dtype in cases.drop_duplicates("side")[["side", "dtype"]].itertuples(index=False)
    }


def _have_like_steps(cases: pd.DataFrame) -> bool:
    """Whether some step is on several sides, and every such step has the same shapes as often on each."""
    steps: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for row in rows_in(cases):
        steps[row["step"]][row["side"]][_work_in_any_precision(row)] += row["repeat"]
    shared = [list(each.values()) for each in steps.values() if len(each) > 1]
    return bool(shared) and all(one == first for first, *others in shared for one in others)


def aligned(sides: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The sides under keys that leave precision out, and each one's precision, if their models differ only in that."""
    cases = sides[sides["in_step"]].drop_duplicates(["side", "layer", "work"])
    precisions, is_swept = _precisions(cases), (cases.groupby("side")["dtype"].nunique() > 1).any()
    is_a_model = cases["weight_bytes"].any()
    if is_swept or len(set(precisions.values())) < 2 or not is_a_model or not _have_like_steps(cases):
        return sides, {}
    return sides.assign(work=list(map(_work_in_any_precision, rows_in(sides)))), precisions
