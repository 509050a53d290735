"""Many devices at once: which of a kind stand out, and how the kinds rank."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from gpubench.analysis.comparison import at_their_best
from gpubench.analysis.totals import Totals, summed
from gpubench.analysis.verdict import Evidence, verdict
from gpubench.analysis.worth import with_worth
from gpubench.results import FAILED
from gpubench.results.steps import counted_in

OUTLYING = ("slow", "slow in part", "fast", "unclear")
_LEAST_OUTLIER = 0.05
_DEVIATIONS = 3.5  # Iglewicz and Hoaglin's limit for a score that is scaled by the median deviation
_TROUBLE = ("throttled", "shared", "noisy", "other_stream")
_WORDS = {"slower": "slow", "faster": "fast"}
_PART = 0.15  # slow memory shows in only some of the cases
_LEAST_FOR_PARTS = 10  # cases
_OF_A_SIBLING = ["side", "layer", "pass", "job", "method", "flush", "honest_ms", "disturbed", "conditions"]
# How far from the rest of its kind a card's clock, temperature or power has to be to explain its time.
_READINGS = {
    "clock_mhz": (lambda own, usual: own < 0.97 * usual, "low clock ({:.0f} MHz against {:.0f})"),
    "temperature_c": (lambda own, usual: own >= usual + 10, "hot ({:.0f} C against {:.0f})"),
    "power_w": (lambda own, usual: own < 0.96 * usual, "low power ({:.0f} W against {:.0f})"),
}


def survey(sides: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """A row a side, with its `kind` of device, and its `verdict` and `relative` time among those of that kind."""
    cases = sides[~sides["is_step"]]
    by_side = cases.groupby("side", sort=False)
    cards = cases.loc[by_side["number"].idxmax()].set_index("side")
    cards = cards[["header", "suite", "device", "device_kind", "machine", "card", "complete"]]
    units = [f", {run.device.units} {'SMs' if run.device.kind == 'cuda' else 'threads'}" for run in cards["header"]]
    sized = cards["device"] + units
    cards = cards.assign(
        kind=sized.where(sized.groupby(cards["device"]).transform("nunique") > 1, cards["device"]),
        failed=sides["status"].isin(FAILED).groupby(sides["side"]).sum(),
        flags=by_side["flags"].agg(lambda each: [flag for flag in _TROUBLE if any(flag in one for one in each)]),
    )
    kinds = cases[_OF_A_SIBLING].groupby(cases["side"].map(cards["kind"]))
    return cards.join(pd.concat([_among_siblings(rows, max(threshold, _LEAST_OUTLIER)) for _, rows in kinds]))


def _margin(scores: pd.Series) -> float:
    """How far like devices scatter, where there are five or more to tell by."""
    return _DEVIATIONS * 1.4826 * float((scores - scores.median()).abs().median()) if scores.count() >= 5 else 0.0


def _standings(timed: pd.DataFrame, names: list[str], threshold: float) -> pd.DataFrame:
    """Each named side's `verdict`, `relative` time and worst case, over the cases that most of them have timed."""
    timed = timed.assign(key=timed.groupby(["job", "method", "flush"], dropna=False).ngroup())
    timed = timed[2 * timed.groupby("key")["side"].transform("nunique") > len(names)].drop_duplicates(["side", "key"])
    is_pair = len(names) == 2  # of two devices, the faster is taken as the sound one
    logs = timed["honest_ms"].map(math.log).astype(float)
    excess = (logs - logs.groupby(timed["key"]).transform("min" if is_pair else "median")).groupby(timed["side"])
    scores, parts = excess.mean() - (excess.mean().min() if is_pair else 0), excess.quantile(1 - _PART)
    part_limit = parts.median() + 2 * max(math.log1p(threshold), _margin(parts))
    is_partly_slow, margin = (parts > part_limit) & (timed["key"].nunique() >= _LEAST_FOR_PARTS), _margin(scores)

    def judged(side: str) -> str:
        if len(names) == 1 or side not in scores:
            return "alone" if len(names) == 1 else "unmatched"
        found = verdict(Evidence(math.exp(scores[side]), margin), threshold)
        return _WORDS.get(found, "slow in part" if is_partly_slow[side] else "typical")

    worst = timed.loc[excess.idxmax()].set_index("side")
    return pd.DataFrame({"verdict": list(map(judged, names))}, names).assign(
        relative=np.exp(scores),
        worst_layer=worst["layer"],
        worst_pass=worst["pass"],
        worst_ratio=np.exp(excess.max()).where(excess.size() > 1),
    )


def _causes(readings: pd.DataFrame, side: str) -> list[str]:
    own, usual = readings.loc[side], readings.drop(side).median()
    odd = {name: text for name, (is_odd, text) in _READINGS.items() if is_odd(own[name], usual[name])}
    return [text.format(own[name], usual[name]) for name, text in odd.items()]


def _among_siblings(cases: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """A card stands out by its undisturbed times. If it does only with its own disturbed ones, that is unclear."""
    names, timed = list(cases["side"].unique()), counted_in(cases)
    found = _standings(timed, names, threshold)
    if timed["disturbed"].any():
        calm = _standings(timed[~timed["disturbed"]], names, threshold)
        stands_out, has_doubts = found["verdict"].isin(OUTLYING), found.index.isin(timed["side"][timed["disturbed"]])
        found["verdict"] = found["verdict"].mask(stands_out, "unclear")
        is_settled = calm["verdict"].isin(OUTLYING) | (~has_doubts & (calm["verdict"] != "unmatched"))
        found = calm.where(is_settled, found, axis=0)
    each = {name: [getattr(one, name, None) for one in cases["conditions"]] for name in _READINGS}
    readings = pd.DataFrame(each, cases["side"], dtype=float).groupby("side").median()
    causes = {side: _causes(readings, side) if "slow" in found["verdict"][side] else [] for side in names}
    return found.assign(causes=pd.Series(causes, dtype=object))


def _typical(sums: pd.DataFrame, cards: pd.DataFrame) -> pd.DataFrame:
    """A row for each kind of device, at the median of its soundest cards' sums."""
    own = sums.join(cards[["kind", "complete", "failed"]]).dropna(subset="median_ms")
    doubt = 2 * (~own["complete"] | (own["failed"] > 0)) + own["disturbed"]
    by_kind = own[doubt == doubt.groupby(own["kind"]).transform("min")].groupby("kind", sort=False)
    medians = {name: (name, "median") for name in ("median_ms", "flops", "joules")}
    firsts = {name: (name, "first") for name in ("header", "disturbed")}
    kinds = by_kind.agg(**medians, **firsts, least=("median_ms", "min"), most=("median_ms", "max"))
    return kinds.assign(count=cards["kind"].value_counts().reindex(kinds.index))


def rankings(
    sides: pd.DataFrame, cards: pd.DataFrame, prices: Mapping[str, float], first_is_base: bool
) -> list[tuple[Totals, pd.Series]]:
    """For each dtype: a total for each kind of device, and each card's own sum.

    The base is the first kind with that dtype, or else the slowest.
    """
    cases, found = at_their_best(sides[~sides["is_step"]]), []
    cases = cases.assign(kind=cases["side"].map(cards["kind"]))
    # One card that was timed with a warm cache must not leave the rest with nothing in common.
    is_warm = cases["flush"].eq(False)
    cases = cases[cases["flush"].isna() | (is_warm == (is_warm.groupby(cases["kind"]).transform("mean") > 0.5))]
    kind_prices = {cards["kind"][side]: price for side, price in reversed(list(prices.items()))}
    for dtype, rows in cases.groupby("dtype", sort=False):
        if counted_in(rows).empty:
            continue
        sums = summed(str(dtype), rows, {}, "kind")
        kinds = _typical(sums.sides, cards)
        kinds = kinds if first_is_base else kinds.sort_values("median_ms", ascending=False, kind="stable")
        kinds["speedup"] = kinds["median_ms"].head(1).sum() / kinds["median_ms"]
        found.append((replace(sums, sides=with_worth(kinds, kind_prices)), sums.sides["median_ms"]))
    return sorted(found, key=lambda pair: (-len(pair[0].sides), -pair[0].cases))
