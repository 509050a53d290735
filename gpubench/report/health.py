"""The page for the health of one or more devices."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from gpubench.analysis.card import Vital
from gpubench.analysis.health import is_healthy, is_whole_card, vitals_of
from gpubench.devices.datasheets import HEALTHY_PRODUCTS, datasheet
from gpubench.report import charts
from gpubench.report.page import LEAST_ROWS, Cell, CiCase, Page, Table, Tone, number, percent
from gpubench.report.wording import device_text, preamble
from gpubench.results import Run
from gpubench.results.format import Sample
from gpubench.results.table import read_table
from gpubench.units import counted, listing, rate_text

_TONES: dict[str, Tone] = {"ok": "good", "low": "warn", "fault": "bad", "measured": "dim", "not run": "dim"}
_MOST_IN_FULL = 2  # devices
_MOMENTS = 5
_THRESHOLDS = (
    "The thresholds come from published figures, not from this machine: a rate is low at 5% under the least that "
    "healthy cards are known to reach, and a fault at 25% under. No setting of a card was changed."
)


def _unrated(run: Run) -> str:
    """Why its rates have no datasheet to stand beside, if they have none."""
    if run.device.kind == "cpu":
        return "a CPU has no datasheet here"
    if not is_whole_card(read_table(run)):
        return "it is a MIG slice, to which the card's datasheet does not apply"
    return "" if datasheet(run.device) else "its model is not in the table of datasheets"


def _finding(run: Run, vitals: list[Vital]) -> str:
    """The verdict, as the end of a sentence about the device."""
    faults, low = ([one for one in vitals if one.verdict == verdict] for verdict in ("fault", "low"))
    if faults:
        causes = list(dict.fromkeys(one.cause.partition(";")[0] for one in faults))
        return f"is UNHEALTHY ({listing([one.check for one in faults])}): {'; '.join(causes[:2])}."
    if low:
        return f"has no fault, but is worth a look ({listing([one.check for one in low])}): {low[0].cause}."
    if any("too_large" in case.flags for case in run.cases):
        return "was not fully checked: too little of its memory was free."
    if reason := _unrated(run):
        return f"shows no fault. Its speed is not rated: {reason}."
    if any("shared" in case.flags for case in run.cases) and any(
        one.cause for one in vitals if one.verdict == "measured"
    ):
        return "shows no fault. Its speed is not rated: another process was using it."
    if run.device.name not in HEALTHY_PRODUCTS:
        return "is healthy as far as can be told: no range is published for its model's products."
    return "is healthy."


def _timeline(run: Run) -> tuple[list[Sample], int]:
    """The sustained product's samples, and the FLOPs of one sample."""
    found = ((case.examination.timeline, case.flops) for case in run.cases if case.examination)
    return next((pair for pair in found if pair[0]), ([], 0))


def _details(title: str, run: Run, vitals: list[Vital]) -> list[Table | Cell]:
    rows: list[list[Cell | str]] = [
        [one.check, one.found, one.expected, percent(one.share), Cell(one.verdict, _TONES[one.verdict])]
        for one in vitals
        if one.verdict != "not run"
    ]
    blocks: list[Table | Cell] = [
        Table(title, ["check", "found", "should be", ">of peak", "verdict"], rows, spare=("of peak",))
    ]
    said: dict[tuple[str, str], list[str]] = {}
    for one in vitals:
        if one.cause and not (run.device.kind == "cpu" and one.verdict == "not run"):
            said.setdefault((one.verdict, one.cause), []).append(one.check)
    for (verdict, cause), checks in sorted(said.items(), key=lambda pair: pair[0][0] == "not run"):
        blocks.append(Cell(f"{listing(checks, 5)}{' (not run)' * (verdict == 'not run')}: {cause}.", _TONES[verdict]))
    samples, flops = _timeline(run)
    places = sorted({round(step * (len(samples) - 1) / (_MOMENTS - 1)) for step in range(_MOMENTS)} if samples else ())
    moments: list[list[Cell | str]] = [
        [f"{one.seconds:.1f}", rate_text(flops / one.ms / 1e6) if one.ms else ""]
        + [number(reading) for reading in (one.clock_mhz, one.power_w, one.temperature_c)]
        for one in map(samples.__getitem__, places)
    ]
    headers = [">seconds", ">rate", ">clock MHz", ">power W", ">temperature C"]
    return blocks + ([Table("under load", headers, moments)] if moments else [])


def health_page(runs: Mapping[str, Run], full: bool = False) -> Page:
    """The health page for runs by device name. Of many devices, only the worst are shown in detail."""
    vitals = {name: vitals_of(read_table(run)) for name, run in runs.items()}
    records = [{"name": name, "device": runs[name].device.name} | asdict(one) for name in runs for one in vitals[name]]
    sick = [name for name in runs if not is_healthy(vitals[name])]
    name, first = next(iter(runs.items()))
    tone: Tone = "bad" if sick else "lead"
    if len(runs) == 1:
        opening = Cell(f"{first.device.name} {_finding(first, vitals[name])}", tone)
        blocks = [opening, *preamble(first), *_details("", first, vitals[name])]
        page = Page(f"health of {device_text(first)}", pd.DataFrame(records), blocks)
    else:
        text = f"{len(sick)} of {len(runs)} devices {'is' if len(sick) == 1 else 'are'} UNHEALTHY: {listing(sick, 5)}."
        opening = Cell(text if sick else f"None of the {len(runs)} devices shows a fault.", tone)
        models = {run.device.name for run in runs.values()}
        weights = [sum({"fault": 100.0, "low": 1.0}.get(one.verdict, 0) for one in vitals[name]) for name in runs]
        rows: list[list[Cell | str]] = [
            [
                name,
                run.device.name * (len(models) > 1),
                Cell(_finding(run, vitals[name]), "bad" if name in sick else ""),
            ]
            for name, run in runs.items()
        ]
        summary = Table("", ["device", "model", "finding"], rows, weights=weights, most=2 * LEAST_ROWS)
        page = Page(f"health of {counted(len(runs), 'device')}", pd.DataFrame(records), [opening, summary])
        notable = [
            name for weight, name in sorted(zip(weights, runs, strict=True), key=lambda pair: -pair[0]) if weight
        ]
        for name in runs if full or len(runs) <= _MOST_IN_FULL else notable[:_MOST_IN_FULL]:
            page.blocks += _details(f"{name}: {runs[name].device.name}", runs[name], vitals[name])
        page.blocks += [Cell("--full shows every device's checks.", "dim")] * (not full and len(runs) > _MOST_IN_FULL)
    page.blocks += [Cell(_THRESHOLDS, "dim")] * any(run.device.kind == "cuda" for run in runs.values())
    states: dict[str, Any] = {"fault": "failure", "not run": "skipped"}
    page.outcomes = [
        CiCase(name, one.check, states.get(one.verdict, "passed"), ": ".join(filter(None, [one.found, one.cause])))
        for name in runs
        for one in vitals[name]
    ] + [
        CiCase(name, f"time of {case.layer}" + f" {case.dtype}" * case.is_product, "passed", run.device.name, ms)
        for name, run in runs.items()
        for case in run.cases
        if case.status == "ok" and (ms := case.median_ms)
    ]
    page.exit_code = int(bool(sick))
    page.charts = lambda: charts.timelines({name: _timeline(run) for name, run in runs.items()})
    return page
