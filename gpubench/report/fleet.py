"""A summary of many devices that fits a screen."""

import math
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from gpubench.analysis.comparison import at_their_best, evidence_of
from gpubench.analysis.fleet import OUTLYING
from gpubench.analysis.ranking import Ranking, prices_by_kind, rankings, typical_cards
from gpubench.analysis.serving import INCLUDED, LEFT_OUT
from gpubench.analysis.totals import Totals
from gpubench.analysis.verdict import Verdict, verdict
from gpubench.analysis.worth import WORTH
from gpubench.report import charts, serving
from gpubench.report.cautions import doubt_legend, flag_words, imported_notes, peak_warnings
from gpubench.report.collectives import bandwidth_by_side, curves, largest_messages
from gpubench.report.compare_totals import basis_notes, measured_legend
from gpubench.report.figures import change, doubted, is_missing, number, ratio
from gpubench.report.page import LEAST_ROWS, Cell, Chart, Page, Table, first_rows_first
from gpubench.report.steps import left_out_notes
from gpubench.report.sweeps import sweeps_of
from gpubench.report.wording import joined, short_pass, time_text
from gpubench.report.worth import WORTH_HEADERS, bars_of, money_conclusion, worth_cells, worth_charts, worth_legend
from gpubench.results.table import Row, rows_in
from gpubench.units import counted, listing

_MOST_KINDS, _MOST_STEPS = 12, 6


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
        return [Cell("No outlier among like devices.", "good")] if (siblings["verdict"] == "typical").any() else []
    rows: list[list[Cell | str]] = []
    for card in rows_in(outliers.reset_index()):
        naming = card["side"], card["kind"] if cards["kind"].nunique() > 1 else ""
        words = joined(card["verdict"], *flag_words(card["flags"]))
        found = Cell(words, "bad" if "slow" in card["verdict"] else "warn")
        rows.append([*naming, change(card["relative"], "strong"), _worst_case(card), found, joined(*card["causes"])])
    headers = ["outlier", "device", ">time", "worst case", "verdict", "likely cause"]
    caption = "Each is set against a typical device of its name."
    return [Table("outliers among like devices", headers, rows, caption, outliers["relative"].tolist(), LEAST_ROWS)]


def _places(total: Totals) -> list[Row]:
    """Its kinds of device, the fastest first."""
    kinds = total.sides.sort_values("median_ms", kind="stable")
    names = [f"{kind} (CPU)" if run.device.kind == "cpu" else str(kind) for kind, run in kinds["header"].items()]
    return rows_in(kinds.assign(name=names, is_base=kinds.index.isin(total.sides.index[:1])))


def _table(total: Totals) -> Table:
    is_race, is_base_disturbed = len(total.sides) > 1, total.sides["disturbed"].head(1).any()
    rows: list[list[Cell | str]] = []
    for place in _places(total):
        count, ms = str(place["count"]) if place["count"] > 1 else "", number(place["median_ms"], tone="strong")
        ends = (number(place[end] if count else None) for end in ("least", "most"))
        speed = doubted(ratio(place["speedup"] if is_race else None, "strong"), place["disturbed"] or is_base_disturbed)
        rows.append([place["name"], count, ms, *ends, speed, *worth_cells(place)])
    if total.is_measured:
        title, time = f"{total.title}: the measured step", ">step ms"
    else:
        title, time = f"{total.title}: {counted(total.cases, 'case')} in common", ">sum ms"
    if total.lacking_collectives:
        title += ", without communication"
    if unshared := total.of - total.cases - total.lacking_collectives:
        title += f", leaving out {unshared:,} that only some have"
    headers = ["device", ">count", time, ">least", ">most", ">speed-up", *WORTH_HEADERS]
    return Table(title, headers, rows, "", first_rows_first(rows), _MOST_KINDS, spare=("least", "most", "price"))


def _tables(totals: list[Totals]) -> list[Table | Cell]:
    if not (shown := totals[:_MOST_STEPS]):
        return []
    tables, legend = list(map(_table, shown)), measured_legend(shown)
    if not all(total.is_measured for total in shown):
        legend.append("A sum is of the cases in common, each at its fastest backend.")
    tables[-1].caption = " ".join([*legend, "Like devices are at their median.", *worth_legend(shown)])
    if hidden := len(totals) - len(shown):
        return [*tables, Cell(f"--format csv has {counted(hidden, 'more step')}.", "dim")]
    return [*tables]


def _standing(total: Totals, threshold: float) -> tuple[Row, Row, Verdict]:
    """Its fastest kind, the base or else the runner-up, and how the first stands to the second."""
    best, *rest = _places(total)
    rival = next((place for place in rest if place["is_base"]), rest[0])
    return best, rival, verdict(evidence_of(rival, best), threshold)


def _lead(total: Totals, threshold: float, leader: str | None = None) -> str:
    """Says how its fastest kind stands. `leader` has been named as the fastest already."""
    best, rival, found = _standing(total, threshold)
    if found != "faster":
        relation = "is about as fast as" if found == "same" else "is too noisy to set against"
        return f"{best['name']} {relation} {rival['name']} in {total.title}"
    lead = f"{rival['median_ms'] / best['median_ms']:.2f}x as fast as {rival['name']}"
    if best["name"] == leader:
        return f"in {total.title} too, {lead}"
    return f"{best['name']} is the fastest in {total.title}, {lead}"


def _basis(total: Totals) -> str:
    text = ", by the measured step" if total.is_measured else ", by the sum of the cases"
    return f"{text} without communication" if total.lacking_collectives else text


def _between_kinds(ranked: list[Totals], threshold: float) -> str:
    """Of the first two steps."""
    first, text = ranked[0], _lead(ranked[0], threshold) + _basis(ranked[0])
    if len(ranked) > 1:
        best, _, found = _standing(first, threshold)
        text += f"; {_lead(ranked[1], threshold, best['name'] if found == 'faster' else None)}"
        text += "" if _basis(ranked[1]) == _basis(first) else _basis(ranked[1])
    return f"{text}.{money_conclusion(first, threshold)}"


def _median_time(total: Totals) -> str:
    subject = "measured step takes" if total.is_measured else "cases sum to"
    text = f"The median one's {subject} {time_text(total.sides['median_ms'].iloc[0])} in {total.title}"
    return f"{text}, without communication." if total.lacking_collectives else f"{text}."


def _conclusion(cards: pd.DataFrame, totals: list[Totals], threshold: float) -> Cell:
    siblings, count = _siblings(cards), len(cards)
    slow = siblings.index[siblings["verdict"].str.startswith("slow")].tolist()
    text = f"Slower than others of their model, {len(slow)} of {count:,}: {listing(slow, 5)}." if slow else ""
    if ranked := [one for one in totals if len(one.sides) > 1]:
        return Cell(f"{_between_kinds(ranked, threshold)} {text}".strip(), "lead")
    typical, unclear = (int((cards["verdict"] == word).sum()) for word in ("typical", "unclear"))
    if cards["kind"].nunique() > 1 or not (typical or slow or unclear):
        return Cell(text or "These devices have no usable time in common.", "bad")
    if not slow and unclear >= typical:
        text = f"{unclear:,} of {count:,} devices differ from the median one, but too many or too noisily to name any."
    elif not slow:
        text = f"{'All' if typical == count else f'{typical:,} of'} {count:,} devices are alike in speed."
    if totals and len(totals[0].sides):
        text += f" {_median_time(totals[0])}"
    return Cell(text, "bad" if slow else "lead")


def _troubles(cards: pd.DataFrame) -> Iterator[Cell]:
    troubled = []
    for name, failed, is_complete in cards[["failed", "complete"]].itertuples():
        if what := joined(counted(failed, "failed case") if failed else "", "" if is_complete else "incomplete"):
            troubled.append(f"{name} ({what})")
    if troubled:
        yield Cell(f"Not whole: {listing(troubled, 5)}.", "bad")
    if unmatched := cards.index[cards["verdict"] == "unmatched"].tolist():
        yield Cell(f"No usable time in common with their kind: {listing(unmatched, 5)}.", "warn")


def _records(cards: pd.DataFrame, rankings: Sequence[Ranking]) -> Iterator[Row]:
    """A row for each device and step."""
    places = [one.total.sides.to_dict("index") for one in rankings]
    for card in rows_in(cards.reset_index()):
        run, name = card["header"], card["side"]
        row = {"name": name, "device": card["kind"], "machine": card["machine"], "uuid": run.device.uuid}
        row |= {"step_ms": math.nan, "relative": card["relative"], "verdict": card["verdict"]}
        row |= {"worst_case": _worst_case(card), "device_speedup": math.nan}
        row |= {column: card[column] for column in ("failed", "complete", "flags")}
        row |= {"left_out": str(run.suite.left_out or ""), "causes": card["causes"]}
        ranked = [(one, at[card["kind"]]) for one, at in zip(rankings, places, strict=True) if card["kind"] in at]
        for (step, total, own_ms, dtypes), place in ranked:
            times = {"step_ms": own_ms.get(name, math.nan), "device_speedup": place["speedup"]}
            which = {"dtype": dtypes.get(name), "step": step, "cases": total.cases, "measured": total.is_measured}
            yield row | times | which | {"communication": _communication(total)} | {one: place[one] for one in WORTH}
        if not ranked:
            yield row


def _communication(total: Totals) -> str | None:
    if total.lacking_collectives:
        return LEFT_OUT
    return INCLUDED if total.has_collectives else None


def fleet_page(
    sides: pd.DataFrame, cards: pd.DataFrame, prices: Mapping[str, float], threshold: float, first_is_base: bool
) -> Page:
    """`cards` is the survey of the sides."""
    found, kinds = rankings(sides, cards, prices, first_is_base), typical_cards(cards)
    totals = [one.total for one in found]
    # Tokens, bandwidths and sweeps are those of each kind's typical card.
    typical = sides[sides["side"].isin(kinds.index)]
    typical = typical.assign(side=typical["side"].map(kinds["kind"]))
    answers = serving.answers_of_sides(typical, prices_by_kind(cards, prices))
    has_only_collectives = typical["is_collective"].all()

    blocks: list[Table | Cell] = [_conclusion(cards, totals, threshold), *imported_notes(kinds["header"])]
    blocks += [*basis_notes(sides, totals), *peak_warnings(typical), *serving.side_by_side(answers), *_tables(totals)]
    blocks += bandwidth_by_side(largest_messages(typical)) if has_only_collectives else []
    blocks += [*outlier_blocks(cards), *left_out_notes(cards["header"]), *_troubles(cards)]
    blocks += next(filter(None, (doubt_legend(one.sides) for one in totals)), [])
    blocks.append(Cell("gpubench compare --full compares them case by case.", "dim"))

    def drawn() -> list[Chart]:
        rates = {one.title: bars_of(one, one.sides["flops"] / one.sides["median_ms"] / 1e9) for one in totals}
        has_rates = len(kinds) > 1 and not has_only_collectives
        ranked = charts.ranking("Rate", "TFLOP/s", rates) if has_rates else []
        best = at_their_best(typical[~typical["is_step"]])
        swept = [sweep.chart() for sweep in sweeps_of(best, best["side"])]
        swept += curves(typical, "side") if has_only_collectives else []
        scatter = {str(kind): own["relative"] - 1 for kind, own in cards.groupby("kind", sort=False) if len(own) > 2}
        return [*ranked, *worth_charts(totals), *serving.speed_curves(answers), *swept, *charts.scatter(scatter)]

    devices = f"{len(cards):,} x {kinds['kind'].iloc[0]}" if len(kinds) == 1 else counted(len(cards), "device")
    title = f"{listing(sorted(set(cards['suite'])))} on {devices}"
    return Page(title, pd.DataFrame(_records(cards, found)), blocks, drawn)
