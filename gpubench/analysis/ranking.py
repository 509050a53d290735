"""Ranks kinds of device in each dtype, over one set of cases."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from gpubench.analysis.fleet import DeviceModel
from gpubench.analysis.worth import Worth
from gpubench.results.table import Row


@dataclass(frozen=True)
class Ranked:
    kind: DeviceModel
    worth: Worth  # of its median device
    steps_ms: list[float]  # of each of its sound devices, in rising order


@dataclass(frozen=True)
class Ranking:
    dtype: str
    weights: dict[str, int]  # the work that every kind with this dtype has, and how often each counts
    places: list[Ranked]  # the fastest first
    base: Ranked
    unshared: int  # the work that only some of them have

    def speedup(self, place: Ranked) -> float:
        return self.base.worth.ms / place.worth.ms


def _place(kind: DeviceModel, weights: dict[str, int], prices: Mapping[str, float]) -> Ranked:
    sound = [one.card for one in kind.members if not one.troubles] or [one.card for one in kind.members]
    steps = sorted(ms for card in sound if not math.isnan(ms := card.step_ms(weights)))
    joules = [card.total(weights, lambda row: row.details and row.details.energy_j) for card in sound]
    flops = sum(
        weight * (one.flops if (one := kind.usual_work[work].details) else 0) for work, weight in weights.items()
    )
    price = next((prices[one.name] for one in kind.members if one.name in prices), None)
    measured_j = statistics.median(joules) if not any(map(math.isnan, joules)) else math.nan
    ms = statistics.median(steps) if steps else math.nan
    return Ranked(kind, Worth.of(sound[0].latest.device, ms, flops, measured_j, price), steps)


def _is_alike(kinds: list[DeviceModel], work: str) -> bool:
    """Whether all the GPUs timed this work with the same flushing of the L2 cache."""
    rows = (kind.usual_work[work] for kind in kinds)
    return len({row.key.flush for row in rows if row.run.device.kind == "cuda"}) <= 1


def rankings(kinds: list[DeviceModel], prices: Mapping[str, float], first_is_base: bool) -> list[Ranking]:
    """Ranks the kinds in each dtype. The base is the first kind with that dtype, or else the slowest."""
    by_dtype: dict[str, dict[int, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for number, kind in enumerate(kinds):
        for work, row in kind.usual_work.items():
            by_dtype[row.key.columns["dtype"]][number][work] = row
    found = []
    for dtype, works in by_dtype.items():
        having = [kinds[number] for number in works]
        common = {work for work in set.intersection(*map(set, works.values())) if _is_alike(having, work)}
        card, weights = max((one.card for one in having[0].members), key=lambda one: len(one.fastest)), Counter[str]()
        for row in card.rows:
            if row.weight and row.key.work in common and row.key.work in card.fastest:
                weights[row.key.work] += row.weight * (row.key == card.fastest[row.key.work].key)
        places = [_place(kind, weights, prices) for kind in having]
        in_order = sorted(places, key=lambda place: (math.isnan(place.worth.ms), place.worth.ms))
        slowest = max(places, key=lambda place: 0 if math.isnan(place.worth.ms) else place.worth.ms)
        unshared = len(set().union(*works.values()) - common)
        found.append(Ranking(dtype, weights, in_order, places[0] if first_is_base else slowest, unshared))
    return sorted(found, key=lambda one: (-len(one.places), -len(one.weights)))
