"""One step on several sides, over the cases that they have in common."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpubench.analysis.comparison import unlike
from gpubench.analysis.worth import with_worth
from gpubench.results.format import JOINT
from gpubench.results.steps import DISTURBED_SHARE, counted_in
from gpubench.results.table import rows_in


@dataclass(frozen=True)
class Totals:
    title: str
    cases: int
    of: int
    # A row a side, the base first: median_ms, with its uncertainty and doubts, flops, joules, geomean and its worth.
    sides: pd.DataFrame
    parts: pd.DataFrame  # the rows that were summed
    is_measured: bool = False  # the times are of the step as one launch, and not sums
    lacking_collectives: int = 0  # the step's that are not among its `cases`

    @property
    def has_collectives(self) -> bool:
        return bool(self.parts["is_collective"].any())

    def speedups(self, base: str, other: str) -> pd.Series:
        """Of each case that has a usable time on both sides."""
        usable = self.parts[~self.parts["disturbed"]].set_index("work")
        base_ms, other_ms = (usable["median_ms"][usable["side"] == side] for side in (base, other))
        return (base_ms / other_ms).dropna()


def _weights(cases: pd.DataFrame) -> pd.Series:
    """One swept layer is no step, and nor are asides that were chosen, so there each case counts once."""
    is_one_sweep = cases["variant_of"].fillna(cases["layer"]).nunique() == 1 and cases["sweep"].map(bool).all()
    return cases["weight"] if cases["weight"].any() and not is_one_sweep else pd.Series(1, cases.index)


def _in_common(timed: pd.DataFrame, kind: str) -> list[str]:
    """The work that most sides of every kind have timed, all in the same way."""
    if timed.empty:
        return []
    sides_having, sides = timed.groupby([kind, "work"]).size(), timed.groupby(kind)["side"].nunique()
    kinds_having = (2 * sides_having).gt(sides, level=kind).groupby("work").sum()
    ways = timed[["work", JOINT]].assign(flush=timed["flush"].where(timed["device_kind"] == "cuda"))
    is_common = (kinds_having == len(sides)) & (ways.groupby("work").nunique() <= 1).all(axis=1)
    return list(is_common.index[is_common])


def _sums(parts: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
    """A row a side. One that lacks any of the weighted work has no figures."""
    weight = parts["work"].map(weights)
    ms = weight * parts["median_ms"]
    terms = {
        "median_ms": ms,
        "flops": weight * parts["flops"],
        "joules": weight * parts["energy_j"],
        "variance": (ms * parts["uncertainty"]) ** 2,
        "disturbed_ms": ms * parts["disturbed"],
        "collectives_ms": ms * parts["is_collective"],
        "collectives_variance": (ms * parts["uncertainty"]).where(parts["is_collective"], 0) ** 2,
        "collectives_disturbed_ms": ms * (parts["is_collective"] & parts["disturbed"]),
        "log_ms": np.log(parts["median_ms"]),
    }
    sums = pd.DataFrame(terms, dtype=float).groupby(parts["side"], sort=False).sum(min_count=len(weights))
    return sums.assign(
        header=parts.drop_duplicates("side").set_index("side")["header"],
        uncertainty=np.sqrt(sums["variance"]) / sums["median_ms"],
        disturbed=sums["disturbed_ms"] > DISTURBED_SHARE * sums["median_ms"],
        too_low=False,
        geomean=np.exp((sums["log_ms"].head(1).sum() - sums["log_ms"]) / max(len(weights), 1)),
    )


def summed(title: str, cases: pd.DataFrame, prices: Mapping[str, float], kind: str = "side") -> Totals:
    """Sums one row a side and case, each as often as the first side's step has it.

    Sides may be grouped by the column `kind`. The step is then that of the first kind's fullest side.
    """
    cases = cases.assign(weight=_weights(cases))
    timed, in_steps = counted_in(cases).drop_duplicates(["side", "work"]), cases[cases["weight"] > 0]
    of_first_kind = timed.loc[timed[kind] == timed[kind].iloc[0], "side"] if len(timed) else cases["side"]
    step = in_steps[in_steps["side"] == of_first_kind.value_counts(sort=False).idxmax()]
    counted, elsewhere = step[step["work"].isin(_in_common(timed, kind))], set(in_steps["work"]) - set(step["work"])
    weights = counted.groupby("work")["weight"].sum()
    parts = timed[timed["work"].isin(weights.index)]
    lacking = int(step["is_collective"].sum() - counted["is_collective"].sum())
    sides = with_worth(_sums(parts, weights), prices)
    return Totals(title, len(counted), len(step) + len(elsewhere), sides, parts, lacking_collectives=lacking)


def measured(sums: Totals, steps: pd.DataFrame, prices: Mapping[str, float]) -> Totals | None:
    """The same step as one launch, if every side measured the same one in the same way. Collectives are added."""
    steps = counted_in(steps).drop_duplicates("side").set_index("side")
    rows = rows_in(steps)
    if not rows or set(steps.index) != set(sums.sides.index) or steps["work"].nunique() > 1:
        return None
    if any(unlike(rows[0], row) for row in rows):
        return None
    added = sums.sides.filter(like="collectives_").fillna(0).reindex(steps.index)
    ms = steps["median_ms"] + added["collectives_ms"]
    times = {
        "median_ms": ms,
        "uncertainty": np.sqrt((steps["median_ms"] * steps["uncertainty"]) ** 2 + added["collectives_variance"]) / ms,
        "disturbed": steps["disturbed"] | (added["collectives_disturbed_ms"] > DISTURBED_SHARE * ms),
    }
    # Energy is measured case by case, so only its sum is known.
    flops = sums.sides["flops"] if sums.cases == sums.of else math.nan
    sides = with_worth(sums.sides.assign(**times, flops=flops, geomean=math.nan), prices)
    return replace(sums, cases=sums.of - sums.lacking_collectives, sides=sides, is_measured=True)
