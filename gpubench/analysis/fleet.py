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

_LEAST_OUTLIER = 0.05
_DEVIATIONS = 3.5  # Iglewicz and Hoaglin's limit for a score that is scaled by the median deviation
_TROUBLE = ("throttled", "shared", "noisy", "other_stream")
_WORDS = {"slower": "slow", "faster": "fast"}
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
        failed=cases["status"].isin(FAILED).groupby(cases["side"]).sum(),
        flags=by_side["flags"].agg(lambda each: [flag for flag in _TROUBLE if any(flag in one for one in each)]),
    )
    kinds = cases.groupby(cases["side"].map(cards["kind"]))
    return cards.join(pd.concat([_among_siblings(rows, max(threshold, _LEAST_OUTLIER)) for _, rows in kinds]))


def _margin(scores: pd.Series) -> float:
    """How far like devices scatter, where there are five or more to tell by."""
    return _DEVIATIONS * 1.4826 * float((scores - scores.median()).abs().median()) if scores.count() >= 5 else 0.0


def _among_siblings(cases: pd.DataFrame, threshold: float) -> pd.DataFrame:
    names, timed = cases["side"].unique(), counted_in(cases)
    timed = timed.assign(key=timed.groupby(["job", "method", "flush"], dropna=False).ngroup())
    timed = timed[2 * timed.groupby("key")["side"].transform("nunique") > len(names)].drop_duplicates(["side", "key"])
    logs = timed["median_ms"].map(math.log).astype(float)
    # Of two devices, the faster is taken as the sound one.
    excess = logs - logs.groupby(timed["key"]).transform("min" if len(names) == 2 else "median")
    by_side = excess.groupby(timed["side"])
    scores, parts, worst = by_side.mean(), by_side.quantile(0.85), timed.loc[by_side.idxmax()].set_index("side")
    scores, is_disturbed = scores - scores.min() * (len(names) == 2), timed.groupby("side")["disturbed"].mean() > 0.5
    margin, part_limit = _margin(scores), parts.median() + 2 * max(math.log1p(threshold), _margin(parts))
    has_parts = timed["key"].nunique() >= 10  # slow memory shows in only some of the cases
    readings = pd.DataFrame(
        {name: [getattr(one, name, None) for one in cases["conditions"]] for name in _READINGS},
        cases["side"],
        dtype=float,
    )
    readings = readings.groupby("side").median()

    def judged(side: str) -> str:
        if len(names) == 1 or side not in scores:
            return "alone" if len(names) == 1 else "unmatched"
        evidence = Evidence(math.exp(scores[side]), margin)
        found = _WORDS.get(
            verdict(evidence, threshold), "slow in part" if has_parts and parts[side] > part_limit else ""
        )
        return ("unclear" if is_disturbed[side] else found) if found else "typical"

    def causes(side: str) -> list[str]:
        own, usual = readings.loc[side], readings.drop(side).median()
        return [
            text.format(own[name], usual[name])
            for name, (is_odd, text) in _READINGS.items()
            if is_odd(own[name], usual[name])
        ]

    words = list(map(judged, names))
    explained = [causes(side) if word.startswith("slow") else [] for side, word in zip(names, words, strict=True)]
    found = pd.DataFrame({"verdict": words, "causes": explained}, names)
    return found.assign(
        relative=np.exp(scores),
        worst_layer=worst["layer"],
        worst_pass=worst["pass"],
        worst_ratio=np.exp(by_side.max()).where(by_side.size() > 1),
    )


def rankings(
    sides: pd.DataFrame, cards: pd.DataFrame, prices: Mapping[str, float], first_is_base: bool
) -> list[tuple[Totals, pd.Series]]:
    """For each dtype: a total for each kind of device at its median sound card, and each card's own sum.

    The base is the first kind with that dtype, or else the slowest.
    """
    cases, found = at_their_best(sides[~sides["is_step"]]), []
    is_sound = cards["complete"] & (cards["failed"] == 0)
    kind_prices = {cards["kind"][side]: price for side, price in reversed(list(prices.items()))}
    for dtype, rows in cases.assign(kind=cases["side"].map(cards["kind"])).groupby("dtype", sort=False):
        sums = summed(str(dtype), rows, {}, "kind")
        own = sums.sides[(is_sound | ~is_sound.groupby(cards["kind"]).transform("any"))[sums.sides.index]]
        by_kind = own.groupby(cards["kind"], sort=False)
        kinds = (
            by_kind[["median_ms", "flops", "joules"]]
            .median()
            .assign(
                header=by_kind["header"].first(),
                least=by_kind["median_ms"].min(),
                most=by_kind["median_ms"].max(),
                count=cards["kind"].value_counts(),
            )
        )
        kinds = kinds if first_is_base else kinds.sort_values("median_ms", ascending=False, kind="stable")
        kinds["speedup"] = kinds["median_ms"].head(1).sum() / kinds["median_ms"]
        if rows["median_ms"].notna().any():
            found.append((replace(sums, sides=with_worth(kinds, kind_prices)), sums.sides["median_ms"]))
    return sorted(found, key=lambda pair: (-len(pair[0].sides), -pair[0].cases))
