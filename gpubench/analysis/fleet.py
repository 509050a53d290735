"""Many devices at once: which stand out from the others of their kind."""

import math

import numpy as np
import pandas as pd

from gpubench.analysis.verdict import Evidence, verdict
from gpubench.results import FAILED
from gpubench.results.steps import counted_in

OUTLYING = ("slow", "slow in part", "fast", "unclear")
_LEAST_OUTLIER = 0.05
_DEVIATIONS = 3.5  # Iglewicz and Hoaglin's limit for a score that is scaled by the median deviation
_NORMAL_SCALE = 1.4826  # normal noise's standard deviation, over its median deviation
_LEAST_FOR_SCATTER = 5  # devices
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
    """How far like devices scatter, where there are enough to tell by."""
    if scores.count() < _LEAST_FOR_SCATTER:
        return 0.0
    return _DEVIATIONS * _NORMAL_SCALE * float((scores - scores.median()).abs().median())


def _standings(timed: pd.DataFrame, names: list[str], threshold: float) -> pd.DataFrame:
    """Each named side's `verdict`, `relative` time and worst case, over the cases that most of them have timed."""
    timed = timed.assign(key=timed.groupby(["job", "method", "flush"], dropna=False).ngroup())
    timed = timed[2 * timed.groupby("key")["side"].transform("nunique") > len(names)].drop_duplicates(["side", "key"])
    is_pair = len(names) == 2  # of two devices, the faster is taken as the sound one
    logs = timed["honest_ms"].map(math.log).astype(float)
    excess = (logs - logs.groupby(timed["key"]).transform("min" if is_pair else "median")).groupby(timed["side"])
    scores, parts = excess.mean() - (excess.mean().min() if is_pair else 0), excess.quantile(1 - _PART)
    margin, parts_margin, usual_part = _margin(scores), _margin(parts), parts.median()
    has_parts = timed["key"].nunique() >= _LEAST_FOR_PARTS

    def is_partly_slow(side: str) -> bool:
        """Its slowest cases are held to twice the threshold and twice the margin, as logarithms."""
        evidence = Evidence(math.exp(parts[side] - usual_part), 2 * parts_margin)
        return has_parts and verdict(evidence, (1 + threshold) ** 2 - 1) == "slower"

    def judged(side: str) -> str:
        if len(names) == 1 or side not in scores:
            return "alone" if len(names) == 1 else "unmatched"
        evidence = Evidence(math.exp(scores[side]), margin)
        if word := _WORDS.get(verdict(evidence, threshold)):
            return word
        if is_partly_slow(side):
            return "slow in part"
        # Where a kind scatters so widely that nothing could stand out, being within the scatter is not being typical.
        return "unclear" if evidence.is_blind and abs(scores[side]) > math.log1p(threshold) else "typical"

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
