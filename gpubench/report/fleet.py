"""A summary of many devices that fits a screen."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from gpubench.analysis.comparison import THRESHOLD, at_their_best
from gpubench.analysis.fleet import OUTLYING
from gpubench.analysis.totals import Totals
from gpubench.analysis.worth import WORTH
from gpubench.report import charts
from gpubench.report.cautions import doubt_legend, flag_words, imported_notes, peak_warnings
from gpubench.report.figures import change, doubted, is_missing, number, ratio
from gpubench.report.page import LEAST_ROWS, Cell, Chart, Page, Table, first_rows_first
from gpubench.report.steps import left_out_notes
from gpubench.report.sweeps import sweeps_of
from gpubench.report.wording import joined, short_pass, time_text
from gpubench.report.worth import WORTH_HEADERS, bars_of, money_conclusion, worth_cells, worth_charts, worth_legend
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, listing

_MOST_KINDS = 12


def _worst_case(card: Row) -> str:
    if is_missing(card["worst_ratio"]) or (card["verdict"] in ("fast", "unclear") and card["relative"] < 1):
        return ""
    return f"{card['worst_layer']} {short_pass(card['worst_pass'])} {card['worst_ratio'] - 1:+.0%}"


def _siblings(cards: pd.DataFrame) -> pd.DataFrame:
    """Those of a kind that has more than one piece of hardware, the slowest first."""
    pieces = (cards["machine"] + cards["card"]).groupby(cards["kind"]).transform("nunique")
    return cards[pieces > 1].sort_values("relative", ascending=False)


def outlier_blocks(cards: pd.DataFrame) -> list[Table | Cell]:
    """A table of the devices that stand out from their kind. Empty if no two devices are of one kind."""
    siblings = _siblings(cards)
    if (outliers := siblings[siblings["verdict"].isin(OUTLYING)]).empty:
        return [Cell("No outlier among like devices.", "good")] * bool((siblings["verdict"] == "typical").any())
    rows: list[list[Cell | str]] = []
    for card in rows_in(outliers.reset_index()):
        naming = card["side"], card["kind"] if cards["kind"].nunique() > 1 else ""
        words = joined(card["verdict"], *flag_words(card["flags"]))
        found = Cell(words, "bad" if "slow" in card["verdict"] else "warn")
        rows.append([*naming, change(card["relative"], "strong"), _worst_case(card), found, joined(*card["causes"])])
    headers = ["outlier", "device", ">time", "worst case", "verdict", "likely cause"]
    caption = "Each is set against a typical device of its name."
    return [Table("outliers among like devices", headers, rows, caption, outliers["relative"].tolist(), LEAST_ROWS)]


def _places(ranking: Totals) -> list[Row]:
    """Its kinds of device, the fastest first."""
    kinds = ranking.sides.sort_values("median_ms", kind="stable")
    names = [f"{kind} (CPU)" if run.device.kind == "cpu" else str(kind) for kind, run in kinds["header"].items()]
    return rows_in(kinds.assign(name=names, is_base=kinds.index.isin(ranking.sides.index[:1])))


def _table(ranking: Totals, is_last: bool) -> Table:
    is_race, is_base_disturbed = len(ranking.sides) > 1, ranking.sides["disturbed"].head(1).any()
    rows: list[list[Cell | str]] = []
    for place in _places(ranking):
        count, ms = str(place["count"]) if place["count"] > 1 else "", number(place["median_ms"], tone="strong")
        ends = (number(place[end] if count else None) for end in ("least", "most"))
        speed = doubted(ratio(place["speedup"] if is_race else None, "strong"), place["disturbed"] or is_base_disturbed)
        rows.append([place["name"], count, ms, *ends, speed, *worth_cells(place)])
    unshared = ranking.of - ranking.cases
    title = f"{ranking.title}: {counted(ranking.cases, 'case')} in common"
    title += f", leaving out {unshared:,} that only some have" * bool(unshared)
    caption = "The sum is of those cases, each at its fastest backend; of several devices, the median."
    headers = ["device", ">count", ">sum ms", ">least", ">most", ">speed-up", *WORTH_HEADERS]
    caption = caption + worth_legend([ranking]) if is_last else ""
    return Table(title, headers, rows, caption, first_rows_first(rows), _MOST_KINDS, spare=("least", "most", "price"))


def _lead(ranking: Totals, leader: str | None = None) -> str:
    """How its fastest kind stands to the base, or to the runner-up. `leader` has been named as the fastest already."""
    best, *rest = _places(ranking)
    rival = next((place for place in rest if place["is_base"]), rest[0])
    if best["disturbed"] or rival["disturbed"]:
        return f"{best['name']} is too noisy to set against {rival['name']} in {ranking.title}"
    if (speedup := rival["median_ms"] / best["median_ms"]) <= 1 + THRESHOLD:
        return f"{best['name']} is about as fast as {rival['name']} in {ranking.title}"
    lead = f"{speedup:.2f}x as fast as {rival['name']}"
    if best["name"] == leader:
        return f"in {ranking.title} too, {lead}"
    return f"{best['name']} is the fastest in {ranking.title}, {lead}"


def _conclusion(cards: pd.DataFrame, rankings: list[Totals]) -> Cell:
    siblings, count = _siblings(cards), len(cards)
    slow = siblings.index[siblings["verdict"].str.startswith("slow")].tolist()
    text = f"Slower than others of their model, {len(slow)} of {count:,}: {listing(slow, 5)}." if slow else ""
    if ranked := [one for one in rankings if len(one.sides) > 1]:
        first = _lead(ranked[0])
        leader = _places(ranked[0])[0]["name"] if "is the fastest" in first else None
        leads = "; ".join([first, *(_lead(one, leader) for one in ranked[1:2])])
        return Cell(f"{leads}.{money_conclusion(ranked[0])} {text}".strip(), "lead")
    typical = int((cards["verdict"] == "typical").sum())
    if cards["kind"].nunique() > 1 or not (typical or slow):
        return Cell(text or "These devices have no usable time in common.", "bad")
    text = text or f"{'All' if typical == count else f'{typical:,} of'} {count:,} devices are alike in speed."
    if rankings and len(rankings[0].sides):
        text += f" The median one's cases sum to {time_text(rankings[0].sides['median_ms'].iloc[0])}."
    return Cell(text, "bad" if slow else "lead")


def _troubles(cards: pd.DataFrame) -> Iterator[Cell]:
    troubled = []
    for name, failed, is_complete in cards[["failed", "complete"]].itertuples():
        if what := joined(f"{failed} failed cases" if failed else "", "" if is_complete else "incomplete"):
            troubled.append(f"{name} ({what})")
    if troubled:
        yield Cell(f"Not whole: {listing(troubled, 5)}.", "bad")
    if unmatched := cards.index[cards["verdict"] == "unmatched"].tolist():
        yield Cell(f"No usable time in common with their kind: {listing(unmatched, 5)}.", "warn")


def _records(cards: pd.DataFrame, rankings: Sequence[tuple[Totals, pd.Series]]) -> Iterator[Row]:
    """A row for each device and dtype."""
    kinds = [(ranking, ranking.sides.to_dict("index"), sums) for ranking, sums in rankings]
    for card in rows_in(cards.reset_index()):
        run, name = card["header"], card["side"]
        row = {"name": name, "device": card["kind"], "machine": card["machine"], "uuid": run.device.uuid}
        row |= {"step_ms": math.nan, "relative": card["relative"], "verdict": card["verdict"]}
        row |= {"worst_case": _worst_case(card), "device_speedup": math.nan}
        row |= {column: card[column] for column in ("failed", "complete", "flags")}
        row |= {"left_out": str(run.suite.left_out or ""), "causes": card["causes"]}
        ranked = [(ranking, places[card["kind"]], sums) for ranking, places, sums in kinds if card["kind"] in places]
        for ranking, place, sums in ranked:
            times = {"step_ms": sums.get(name, math.nan), "device_speedup": place["speedup"]}
            yield row | times | {"dtype": ranking.title, "cases": ranking.cases} | {one: place[one] for one in WORTH}
        if not ranked:
            yield row


def fleet_page(sides: pd.DataFrame, cards: pd.DataFrame, found: Sequence[tuple[Totals, pd.Series]]) -> Page:
    rankings, kinds = [ranking for ranking, _ in found], cards.drop_duplicates("kind")
    devices = f"{len(cards):,} x {kinds['kind'].iloc[0]}" if len(kinds) == 1 else counted(len(cards), "device")
    one_of_each = sides[sides["side"].isin(kinds.index) & ~sides["is_step"]]
    blocks = [_conclusion(cards, rankings), *imported_notes(kinds["header"]), *peak_warnings(one_of_each)]
    page = Page(f"{listing(sorted(set(cards['suite'])))} on {devices}", pd.DataFrame(_records(cards, found)), [*blocks])
    page.blocks += [*(_table(ranking, ranking is rankings[-1]) for ranking in rankings), *outlier_blocks(cards)]
    page.blocks += [*left_out_notes(cards["header"]), *_troubles(cards)]
    page.blocks += next(filter(None, (doubt_legend(one.sides) for one in rankings)), [])
    page.blocks.append(Cell("gpubench compare --full compares them case by case.", "dim"))

    def drawn() -> list[Chart]:
        rates = {one.title: bars_of(one, one.sides["flops"] / one.sides["median_ms"] / 1e9) for one in rankings}
        ranked = charts.ranking("Rate over the cases in common", "TFLOP/s", rates) if len(kinds) > 1 else []
        best = at_their_best(one_of_each)
        sweeps = (sweep.chart() for sweep in sweeps_of(best, best["side"].map(cards["kind"])))
        scatter = {str(kind): own["relative"] - 1 for kind, own in cards.groupby("kind", sort=False) if len(own) > 2}
        return [*ranked, *worth_charts(rankings), *sweeps, *charts.scatter(scatter)]

    page.charts = drawn
    return page
