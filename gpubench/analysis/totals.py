"""One step on several sides, over the cases that they have in common."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gpubench.analysis.comparison import evidence_of, unlike
from gpubench.analysis.verdict import Evidence
from gpubench.analysis.worth import with_worth
from gpubench.results.format import JOINT
from gpubench.results.steps import DISTURBED_SHARE, counted_in
from gpubench.results.table import rows_in
from gpubench.units import listing


@dataclass(frozen=True)
class Totals:
    title: str
    cases: int
    of: int
    # A row a side, the base first: median_ms, with its uncertainty and doubts, flops, joules, geomean and its worth.
    sides: pd.DataFrame
    parts: pd.DataFrame  # the rows that were summed
    is_measured: bool = False  # the times are of the step as one launch, and not sums
    lacking_collectives: int = 0  # how many the step has, if communication is left out of it

    @property
    def has_collectives(self) -> bool:
        return bool(self.parts["is_collective"].any())

    @property
    def breadth(self) -> tuple[int, int, bool]:
        """The step that has the most of this gives the headline."""
        return len(self.sides), self.cases, self.is_measured

    def evidence(self, base: str, other: str) -> Evidence:
        return evidence_of(*rows_in(self.sides.loc[[base, other]]))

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
        "disturbed_ms": ms.where(parts["disturbed"], 0),
        "collectives_ms": ms.where(parts["is_collective"], 0),
        "collectives_variance": (ms * parts["uncertainty"]).where(parts["is_collective"], 0) ** 2,
        "collectives_disturbed_ms": ms.where(parts["is_collective"] & parts["disturbed"], 0),
        "log_ms": np.log(parts["median_ms"]),
    }
    sums = pd.DataFrame(terms, dtype=float).groupby(parts["side"], sort=False).sum(min_count=len(weights))
    base_log_ms = next(iter(sums["log_ms"]), math.nan)
    return sums.assign(
        header=parts.drop_duplicates("side").set_index("side")["header"],
        uncertainty=np.sqrt(sums["variance"]) / sums["median_ms"],
        disturbed=sums["disturbed_ms"] > DISTURBED_SHARE * sums["median_ms"],
        too_low=False,
        geomean=np.exp((base_log_ms - sums["log_ms"]) / max(len(weights), 1)),
    )


def summed(title: str, cases: pd.DataFrame, prices: Mapping[str, float], kind: str = "side") -> Totals:
    """Sums one row a side and case, each as often as the first side's step has it.

    Sides may be grouped by the column `kind`. The step is then that of the first kind's fullest side.
    """
    cases = cases.assign(weight=_weights(cases))
    timed, in_steps = counted_in(cases).drop_duplicates(["side", "work"]), cases[cases["weight"] > 0]
    of_first_kind = timed.loc[timed[kind] == timed[kind].iloc[0], "side"] if len(timed) else cases["side"]
    step = in_steps[in_steps["side"] == of_first_kind.value_counts(sort=False).idxmax()]
    counted = step[step["work"].isin(_in_common(timed, kind))]
    elsewhere = in_steps[~in_steps["work"].isin(step["work"])].drop_duplicates("work")
    # A step has all of its communication or none, as in the report of a single run.
    if counted["is_collective"].sum() < step["is_collective"].sum() < len(step):
        counted = counted[~counted["is_collective"]]
    lacking = 0
    if len(counted) and not counted["is_collective"].any():
        lacking = int(step["is_collective"].sum() + elsewhere["is_collective"].sum())
    weights = counted.groupby("work")["weight"].sum()
    parts = timed[timed["work"].isin(weights.index)]
    sides = with_worth(_sums(parts, weights), prices)
    return Totals(title, len(counted), len(step) + len(elsewhere), sides, parts, lacking_collectives=lacking)


def _like_launches(rows: pd.DataFrame, sums: Totals, kind: str) -> pd.DataFrame | None:
    """By side: its step as one launch, if most sides of every kind measured the same one in the same way."""
    # A side whose cases come from several suites, or partly from a later run, has no launch that holds them all.
    is_of_one_run = rows.groupby("side")["number"].transform("nunique") == 1
    launches = counted_in(rows[rows["is_step"] & is_of_one_run]).drop_duplicates("side")
    if launches.empty or sums.sides.empty:
        return None
    launches = launches[launches["work"] == launches["work"].mode().iloc[0]]
    sides = sums.parts.drop_duplicates("side")
    shares = sides["side"].isin(launches["side"]).groupby(sides[kind]).mean()
    ways = rows_in(launches.drop_duplicates(["device_kind", "flush", "method"]))
    if (shares <= 0.5).any() or any(unlike(*pair) for pair in itertools.combinations(ways, 2)):
        return None
    return launches.set_index("side").reindex(sums.sides.index)


def _measured(sums: Totals, launches: pd.DataFrame, prices: Mapping[str, float]) -> Totals:
    """The step as one launch, with its collectives added. A side that lacks either has no figures."""
    added = sums.sides.filter(like="collectives_")
    added = added if sums.has_collectives else added.fillna(0)
    ms = launches["median_ms"] + added["collectives_ms"]
    variance = (launches["median_ms"] * launches["uncertainty"]) ** 2 + added["collectives_variance"]
    disturbed = launches["disturbed"].eq(True) | (added["collectives_disturbed_ms"] > DISTURBED_SHARE * ms)
    # Energy is measured case by case, so only its sum is known.
    flops = sums.sides["flops"] if sums.cases == sums.of else math.nan
    sides = sums.sides.assign(
        median_ms=ms, uncertainty=np.sqrt(variance) / ms, disturbed=disturbed, flops=flops, geomean=math.nan
    )
    return replace(sums, cases=sums.of - sums.lacking_collectives, sides=with_worth(sides, prices), is_measured=True)


def by_step(best: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each step that has a case: its name, what to call it if that is empty, and its rows."""
    for step, rows in best.groupby("step", sort=False):
        if dtypes := rows.loc[~rows["is_step"], "dtype"].unique().tolist():
            yield str(step), str(step) or listing(dtypes), rows


def step_totals(title: str, rows: pd.DataFrame, prices: Mapping[str, float], kind: str = "side") -> list[Totals]:
    """One step of sides that are at their best: as one launch, if it was measured alike, and then as a sum."""
    sums = summed(title, rows[~rows["is_step"]], prices, kind)
    launches = _like_launches(rows, sums, kind)
    return [sums] if launches is None else [_measured(sums, launches, prices), sums]
