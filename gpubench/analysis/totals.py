"""One step on several sides, over the cases that they have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpubench.analysis.comparison import unlike
from gpubench.analysis.worth import with_worth
from gpubench.results.format import JOINT
from gpubench.results.steps import counted_in
from gpubench.results.table import rows_in

_DISTURBED_SHARE = 0.1  # of a sum, from which the sum is disturbed too


@dataclass(frozen=True)
class Totals:
    title: str
    cases: int
    of: int
    # A row a side, the base first: median_ms, with its uncertainty and doubts, flops, joules, geomean and its worth.
    sides: pd.DataFrame
    is_measured: bool = False  # the times are of the step as one launch, and not sums


def _weights(cases: pd.DataFrame) -> pd.Series:
    """One swept layer is no step, and nor are asides that were chosen, so there each case counts once."""
    is_one_sweep = cases["variant_of"].fillna(cases["layer"]).nunique() == 1 and cases["sweep"].map(bool).all()
    return cases["weight"] if cases["weight"].any() and not is_one_sweep else pd.Series(1, cases.index)


def summed(title: str, cases: pd.DataFrame, prices: Mapping[str, float], kind: str = "side") -> Totals:
    """Sums one row a side and case, each as often as the first side's step has it.

    Sides may be grouped by the column `kind`. A case then counts if most of every kind have it, and a side that lacks
    one has no sum.
    """
    cases = cases.assign(weight=_weights(cases))
    timed = counted_in(cases).drop_duplicates(["side", "work"])
    having, sizes = timed.groupby([kind, "work"]).size(), timed.groupby(kind)["side"].nunique()
    is_usual = having.mul(2).gt(sizes, level=kind) if len(timed) else having
    alike = timed.assign(flush=timed["flush"].where(timed["device_kind"] == "cuda")).groupby("work")[["flush", JOINT]]
    is_common = (is_usual.groupby("work").sum() == len(sizes)) & (alike.nunique() <= 1).all(axis=1)
    of_first = timed.loc[timed[kind].isin(timed[kind].head(1)), "side"] if len(timed) else cases["side"]
    step = cases[(cases["side"] == of_first.value_counts(sort=False).idxmax()) & (cases["weight"] > 0)]
    counted = step[step["work"].isin(is_common.index[is_common])]
    wanted = len(step) + len(set(cases.loc[cases["weight"] > 0, "work"]) - set(step["work"]))
    weights = counted.groupby("work")["weight"].sum()
    rows = timed[timed["work"].isin(weights.index)]
    weight = rows["work"].map(weights)
    ms = weight * rows["median_ms"]
    parts = {"median_ms": ms, "flops": weight * rows["flops"], "joules": weight * rows["energy_j"]}
    parts |= {"variance": (ms * rows["uncertainty"]) ** 2, "disturbed": ms * rows["disturbed"]}
    by_side = pd.DataFrame(parts | {"log": np.log(rows["median_ms"])}, dtype=float).groupby(rows["side"], sort=False)
    sums = by_side.sum(min_count=len(weights)).join(rows.drop_duplicates("side").set_index("side")["header"])
    sums = sums.assign(
        uncertainty=np.sqrt(sums["variance"]) / sums["median_ms"],
        disturbed=sums["disturbed"] > _DISTURBED_SHARE * sums["median_ms"],
        too_low=False,
        geomean=np.exp((sums["log"].head(1).sum() - sums["log"]) / max(len(weights), 1)),
    )
    return Totals(title, len(counted), wanted, with_worth(sums, prices))


def measured(sums: Totals, steps: pd.DataFrame, prices: Mapping[str, float]) -> Totals | None:
    """The same step as one launch, if every side measured the same one in the same way."""
    steps = counted_in(steps).drop_duplicates("side").set_index("side")
    rows = rows_in(steps)
    if not rows or set(steps.index) != set(sums.sides.index) or steps["work"].nunique() > 1:
        return None
    if any(unlike(rows[0], row) for row in rows):
        return None
    times = {name: steps[name] for name in ("median_ms", "uncertainty", "disturbed")}
    # Energy is measured case by case, so only its sum is known.
    flops = sums.sides["flops"] if sums.cases == sums.of else math.nan
    sides = with_worth(sums.sides.assign(**times, flops=flops, geomean=math.nan), prices)
    return Totals(sums.title, sums.of, sums.of, sides, is_measured=True)
