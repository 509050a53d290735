"""The page for the health of one or more devices."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import pandas as pd

from gpubench.analysis.card import Vital
from gpubench.analysis.health import SHARED, is_healthy, is_whole_card, vitals_of
from gpubench.devices.datasheets import HEALTHY_PRODUCTS, datasheet
from gpubench.report import charts
from gpubench.report.cautions import preamble
from gpubench.report.figures import number, percent
from gpubench.report.page import LEAST_ROWS, Cell, CiCase, Page, Table, Tone
from gpubench.report.wording import device_text
from gpubench.results import Run
from gpubench.results.format import Sample
from gpubench.results.table import read_table
from gpubench.units import counted, listing, rate_text

_TONES: dict[str, Tone] = {"ok": "good", "low": "warn", "fault": "bad", "measured": "dim", "not run": "dim"}
_GRAVITY = {"fault": 100.0, "low": 1.0}
_MOST_IN_FULL = 2  # devices
_MOMENTS = 5
_THRESHOLDS = (
    "The thresholds come from published figures, not from this machine: a rate is low at 5% under the least that "
    "healthy cards are known to reach, and a fault at 25% under. No setting of a card was changed."
)


def _unrated(run: Run, vitals: list[Vital]) -> str:
    """Why its rates were held to no datasheet, if they were not."""
    if run.device.kind == "cpu":
        return "a CPU has no datasheet here"
    if not is_whole_card(read_table(run)):
        return "it is a MIG slice, to which the card's datasheet does not apply"
    if not datasheet(run.device):
        return "its model is not in the table of datasheets"
    if all(one.share is None for one in vitals):
        return "the checks of its memory's and its products' rates did not run"
    return "another process was using it" if any(one.cause == SHARED for one in vitals) else ""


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
    if not any(case.status == "ok" for case in run.cases):
        return "was not checked: none of its checks could run."
    if reason := _unrated(run, vitals):
        return f"shows no fault. Its speed is not rated: {reason}."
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
    headers = ["check", "found", "should be", ">of peak", "verdict"]
    blocks: list[Table | Cell] = [Table(title, headers, rows, spare=("of peak",))]
    said: dict[tuple[str, str], list[str]] = {}
    for one in vitals:
        if one.cause and not (run.device.kind == "cpu" and one.verdict == "not run"):
            said.setdefault((one.verdict, one.cause), []).append(one.check)
    for (verdict, cause), checks in sorted(said.items(), key=lambda pair: pair[0][0] == "not run"):
        names = listing(checks, 5) + (" (not run)" if verdict == "not run" else "")
        blocks.append(Cell(f"{names}: {cause}.", _TONES[verdict]))
    samples, flops = _timeline(run)
    places = sorted({round(step * (len(samples) - 1) / (_MOMENTS - 1)) for step in range(_MOMENTS)} if samples else ())
    moments: list[list[Cell | str]] = [
        [f"{one.seconds:.1f}", rate_text(flops / one.ms / 1e6) if one.ms else ""]
        + [number(reading) for reading in (one.clock_mhz, one.power_w, one.temperature_c)]
        for one in map(samples.__getitem__, places)
    ]
    headers = [">seconds", ">rate", ">clock MHz", ">power W", ">temperature C"]
    return blocks + ([Table("under load", headers, moments)] if moments else [])


def _of_many(runs: Mapping[str, Run], vitals: Mapping[str, list[Vital]], full: bool) -> list[Table | Cell]:
    """A line for each device, and the details of only the worst."""
    sick = [name for name in runs if not is_healthy(vitals[name])]
    text = f"{len(sick)} of {len(runs)} devices {'is' if len(sick) == 1 else 'are'} UNHEALTHY: {listing(sick, 5)}."
    opening = Cell(text, "bad") if sick else Cell(f"None of the {len(runs)} devices shows a fault.", "lead")
    weights = {name: sum(_GRAVITY.get(one.verdict, 0) for one in vitals[name]) for name in runs}
    summary = Table("", ["device", "model", "finding"], [], weights=list(weights.values()), most=2 * LEAST_ROWS)
    are_alike = len({run.device.name for run in runs.values()}) == 1
    for name, run in runs.items():
        finding = Cell(_finding(run, vitals[name]), "bad" if name in sick else "")
        summary.rows.append([name, "" if are_alike else run.device.name, finding])
    worst = sorted(filter(weights.get, runs), key=lambda name: -weights[name])[:_MOST_IN_FULL]
    blocks: list[Table | Cell] = [opening, summary]
    shows_all = full or len(runs) <= _MOST_IN_FULL
    for name in runs if shows_all else worst:
        blocks += _details(f"{name}: {runs[name].device.name}", runs[name], vitals[name])
    return blocks if shows_all else [*blocks, Cell("--full shows every device's checks.", "dim")]


def _outcomes(name: str, run: Run, vitals: list[Vital]) -> Iterator[CiCase]:
    states: dict[str, Any] = {"fault": "failure", "not run": "skipped"}
    for one in vitals:
        detail = ": ".join(filter(None, [one.found, one.cause]))
        yield CiCase(name, one.check, states.get(one.verdict, "passed"), detail)
    for case in run.cases:
        if case.status == "ok" and case.median_ms:
            probe = f"{case.layer} {case.dtype}" if case.is_product else case.layer
            yield CiCase(name, f"time of {probe}", "passed", run.device.name, case.median_ms)


def health_page(runs: Mapping[str, Run], full: bool = False) -> Page:
    """The health page for runs by device name."""
    vitals = {name: vitals_of(read_table(run)) for name, run in runs.items()}
    records = [{"name": name, "device": runs[name].device.name} | asdict(one) for name in runs for one in vitals[name]]
    is_sick = not all(map(is_healthy, vitals.values()))
    if len(runs) == 1:
        (run,), (own,) = runs.values(), vitals.values()
        opening = Cell(f"{run.device.name} {_finding(run, own)}", "bad" if is_sick else "lead")
        subject, blocks = device_text(run), [opening, *preamble(run), *_details("", run, own)]
    else:
        subject, blocks = counted(len(runs), "device"), _of_many(runs, vitals, full)
    if any(run.device.kind == "cuda" for run in runs.values()):
        blocks.append(Cell(_THRESHOLDS, "dim"))
    outcomes = [one for name, run in runs.items() for one in _outcomes(name, run, vitals[name])]
    page = Page(f"health of {subject}", pd.DataFrame(records), blocks, outcomes=outcomes, exit_code=int(is_sick))
    page.charts = lambda: charts.timelines({name: _timeline(run) for name, run in runs.items()})
    return page
