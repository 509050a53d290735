"""A summary of many devices that fits a screen."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from gpubench.analysis.fleet import DeviceModel, Standing
from gpubench.analysis.ranking import Ranked, Ranking
from gpubench.analysis.worth import Worth
from gpubench.report import charts
from gpubench.report.page import LEAST_ROWS, Cell, Chart, Page, Table, number, ratio
from gpubench.report.sweeps import Sweep
from gpubench.report.wording import SHORT_PASS, time_text
from gpubench.report.worth import (
    WORTH_HEADERS,
    money_conclusion,
    value_for_money,
    worth_cells,
    worth_charts,
    worth_legend,
)
from gpubench.units import counted, listing

_MOST_KINDS = 12
_OUTLYING = ("slow", "slow in part", "fast")


def _worst_case(standing: Standing) -> str:
    if standing.worst is None or standing.verdict == "fast":
        return ""
    key, factor = standing.worst
    layer, pass_ = next(row.layer for row in standing.card.rows if row.key == key), key.columns["pass"]
    return f"{layer} {SHORT_PASS.get(pass_, pass_)} {factor - 1:+.0%}"


def _alike(kinds: list[DeviceModel]) -> list[Standing]:
    return [one for kind in kinds if len({m.card.latest.card[1:] for m in kind.members}) > 1 for one in kind.members]


def _outliers(kinds: list[DeviceModel]) -> list[Standing]:
    return sorted((one for one in _alike(kinds) if one.verdict in _OUTLYING), key=lambda one: -one.relative)


def outlier_blocks(kinds: list[DeviceModel]) -> list[Table | Cell]:
    """A table of the devices that stand out from their kind. Empty if no two devices are of one kind."""
    if not (outliers := _outliers(kinds)):
        return [Cell("No outlier among like devices.", "good")] if _alike(kinds) else []
    rows: list[list[Cell | str]] = [
        [
            one.name,
            one.device if len(kinds) > 1 else "",
            Cell(f"{one.relative - 1:+.1%}", "strong", one.relative),
            _worst_case(one) if len(one.card.medians) > 1 else "",
            Cell(", ".join([one.verdict, *one.card.conditions]), "warn" if one.verdict == "fast" else "bad"),
            ", ".join(one.causes),
        ]
        for one in outliers
    ]
    headers = ["outlier", "device", ">time", "worst case", "verdict", "likely cause"]
    caption, weights = "Each is set against a typical device of its name.", [one.relative for one in outliers]
    return [Table("outliers among like devices", headers, rows, caption, weights, LEAST_ROWS)]


def _name(place: Ranked) -> str:
    return place.kind.device + " (CPU)" * (place.kind.members[0].card.latest.device.kind == "cpu")


def _worths(ranking: Ranking) -> dict[str, Worth]:
    """Each kind's worth by its name, the base first."""
    return {_name(place): place.worth for place in (ranking.base, *ranking.places)}


def _table(ranking: Ranking, is_last: bool) -> Table:
    values, rows = value_for_money(_worths(ranking)), list[list[Cell | str]]()
    for place in ranking.places:
        count, steps = len(place.kind.members), place.steps_ms
        ends = [number(steps[0]), number(steps[-1])] if len(steps) > 1 else [Cell(""), Cell("")]
        times = [
            number(place.worth.ms, tone="strong"),
            *ends,
            ratio(ranking.speedup(place) if len(ranking.places) > 1 else None, "strong"),
        ]
        rows.append(
            [_name(place), str(count) * (count > 1), *times, *worth_cells(place.worth, values.get(_name(place)))]
        )
    left_out = f", leaving out {ranking.unshared:,} that only some have" * bool(ranking.unshared)
    title = f"{ranking.dtype}: {counted(len(ranking.weights), 'case')} in common{left_out}"
    caption = "A step is the sum of those cases, each at its fastest backend; of several devices, the median."
    caption = f"{caption} {worth_legend([place.worth for place in ranking.places])}".strip() if is_last else ""
    headers = ["device", ">count", ">step ms", ">least", ">most", ">speed-up", *WORTH_HEADERS]
    weights = [-float(index) for index in range(len(rows))]
    return Table(title, headers, rows, caption, weights, _MOST_KINDS, spare=("least", "most", "price"))


def _conclusion(kinds: list[DeviceModel], rankings: list[Ranking]) -> Cell:
    slow = [one.name for one in _outliers(kinds) if one.verdict != "fast"]
    count = sum(len(kind.members) for kind in kinds)
    outlying = f"Slower than others of their model, {len(slow)} of {count:,}: {listing(slow, 5)}."
    ranked = [one for one in rankings if len(one.places) > 1 and one.weights]
    if not ranked:
        steps = [f" The median step takes {time_text(one.places[0].worth.ms)}." for one in rankings[:1] if one.weights]
        typical = sum(one.verdict == "typical" for kind in kinds for one in kind.members)
        alike = f"{'All' if typical == count else f'{typical:,} of'} {count:,} devices are alike in speed."
        text = "These devices have no case in common." if len(kinds) > 1 else alike
        return Cell((outlying if slow else text) + "".join(steps * (len(kinds) == 1)), "bad" if slow else "lead")

    def lead_of(ranking: Ranking) -> str:
        best, rival = ranking.places[0], ranking.places[1] if ranking.places[0] is ranking.base else ranking.base
        factor = rival.worth.ms / best.worth.ms
        if ranking is not ranked[0] and best.kind is ranked[0].places[0].kind:
            return f"in {ranking.dtype} too, {factor:.2f}x as fast as {_name(rival)}"
        return f"{_name(best)} is the fastest in {ranking.dtype}, {factor:.2f}x as fast as {_name(rival)}"

    text = "; ".join(map(lead_of, ranked[:2])) + "." + money_conclusion(_worths(ranked[0]))
    return Cell(f"{text} {outlying}" if slow else text, "lead")


def _records(kinds: list[DeviceModel], rankings: list[Ranking]) -> Iterable[dict[str, Any]]:
    """A row for each device and dtype."""
    for kind in kinds:
        places = [(ranking, place) for ranking in rankings for place in ranking.places if place.kind is kind]
        for one in kind.members:
            run, card = one.card.latest, one.card
            about = {"name": one.name, "device": one.device, "machine": run.card.host, "uuid": run.card.uuid}
            standing = {"relative": one.relative, "verdict": one.verdict, "worst_case": _worst_case(one)}
            state = {"failed": card.failed, "complete": run.complete, "flags": card.conditions}
            row = about | {"step_ms": math.nan} | standing | {"device_speedup": math.nan} | state
            row |= {"left_out": str(run.left_out or ""), "causes": list(one.causes)}
            for ranking, place in places:
                step = {"step_ms": card.step_ms(ranking.weights), "device_speedup": ranking.speedup(place)}
                yield row | step | {"dtype": ranking.dtype, "cases": len(ranking.weights)} | place.worth.columns()
            yield from [] if places else [row]


def fleet_page(
    kinds: list[DeviceModel], rankings: list[Ranking], cautions: Iterable[Cell] = (), sweeps: Sequence[Sweep] = ()
) -> Page:
    members = [member for kind in kinds for member in kind.members]
    suites = listing(sorted({one.card.latest.suite for one in members}))
    devices = f"{len(members):,} x {kinds[0].device}" if len(kinds) == 1 else counted(len(members), "device")
    page = Page(
        f"{suites} on {devices}", pd.DataFrame(_records(kinds, rankings)), [_conclusion(kinds, rankings), *cautions]
    )
    page.blocks += [*(_table(ranking, ranking is rankings[-1]) for ranking in rankings), *outlier_blocks(kinds)]
    page.blocks += [Cell(note, "warn") for note in {str(one.card.latest.left_out or "") for one in members} if note]
    if troubled := [f"{one.name} ({', '.join(one.troubles)})" for one in members if one.troubles]:
        page.blocks.append(Cell(f"Not whole: {listing(troubled, 5)}.", "bad"))
    if unmatched := [one.name for one in members if one.verdict == "unmatched"]:
        page.blocks.append(Cell(f"No case or timing mode in common with their kind: {listing(unmatched, 5)}.", "warn"))
    page.blocks.append(Cell("gpubench compare --full compares them case by case.", "dim"))

    def drawn() -> list[Chart]:
        rates = {one.dtype: {_name(p): p.worth.flops / p.worth.ms / 1e9 for p in one.places} for one in rankings}
        found = charts.ranking("Rate over the cases in common", "TFLOP/s", rates) if len(kinds) > 1 else []
        scatter = {
            kind.device: {one.name: one.relative - 1 for one in kind.members} for kind in kinds if len(kind.members) > 2
        }
        worths = worth_charts({one.dtype: _worths(one) for one in rankings})
        return [*found, *worths, *(sweep.chart() for sweep in sweeps), *charts.scatter(scatter)]

    page.charts = drawn
    return page
