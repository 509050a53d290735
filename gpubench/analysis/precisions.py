"""Sets two precisions of one model side by side, by matching their cases on their shapes alone."""

from collections import Counter, defaultdict

import pandas as pd

from gpubench.results.format import work_key
from gpubench.results.table import Row, rows_in, step_names

_OF_THE_FORMAT = ("weights", "group")


def _work_in_any_precision(row: Row) -> str:
    if row["is_step"]:
        return f"step {row['step']}"
    shape = {name: value for name, value in row["shape"].items() if name not in _OF_THE_FORMAT}
    return work_key(row["op"], shape, row["pass"], "")


def _precisions(cases: pd.DataFrame) -> dict[str, str]:
    """Each side's dtypes, with the formats of its quantised weights."""

    def of_side(own: pd.DataFrame) -> str:
        dtypes = " and ".join(sorted(set(own["dtype"])))
        formats = sorted({shape["weights"] for shape in own["shape"] if isinstance(shape.get("weights"), str)})
        return f"{dtypes} with {' and '.join(formats)} weights" if formats else dtypes

    return {str(side): of_side(own) for side, own in cases.groupby("side", sort=False)}


def _in_any_dtype(sides: pd.DataFrame) -> pd.DataFrame:
    """With the names that their steps would have if all were in one dtype."""
    cases = sides[~sides["is_step"]]
    step_of = step_names(cases["layer"].tolist(), [""] * len(cases), cases["batch"].tolist(), is_published=False)
    places = zip(sides["step_name"], sides["batch"], strict=True)
    return sides.assign(step=[name or step_of("", batch) for name, batch in places])


def _have_like_steps(cases: pd.DataFrame) -> bool:
    """Whether some step is on several sides, and every such step has the same shapes as often on each."""
    steps: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for row in rows_in(cases):
        steps[row["step"]][row["side"]][_work_in_any_precision(row)] += row["repeat"]
    shared = [list(each.values()) for each in steps.values() if len(each) > 1]
    return bool(shared) and all(one == first for first, *others in shared for one in others)


def aligned(sides: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """The sides under keys that leave precision out, and each one's precision, if their models differ only in that."""
    cases = sides[sides["in_step"]]
    precisions, is_swept = _precisions(cases), (cases.groupby(["side", "layer"])["dtype"].nunique() > 1).any()
    is_a_model = cases["weight_bytes"].any()
    if is_swept or len(set(precisions.values())) < 2 or not is_a_model:
        return sides, {}
    alike = _in_any_dtype(sides)
    if not _have_like_steps(alike[alike["in_step"]].drop_duplicates(["side", "layer", "work"])):
        return sides, {}
    return alike.assign(work=list(map(_work_in_any_precision, rows_in(alike)))), precisions
