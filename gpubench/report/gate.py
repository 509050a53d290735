"""The page for the regression gate."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpubench.analysis.gate import Finding, night_fails
from gpubench.report.page import Cell, CiCase, Page, Table, Tone, number, unfinished
from gpubench.report.steps import left_out_notes
from gpubench.report.wording import case_names, few, full_name, preamble
from gpubench.results import Run
from gpubench.results.history import Station
from gpubench.units import counted, listing

_COLUMNS = [
    "layer", "op", "pass", "dtype", "batch", "backend", "kernel", "verdict", "reason", "median_ms", "baseline_ms",
    "ratio", "limit", "runs", "coincides",
]  # fmt: skip


def _tone(finding: Finding) -> Tone:
    return (
        "bad"
        if finding.fails
        else "good"
        if finding.verdict == "improvement"
        else "dim"
        if finding.verdict == "same"
        else "warn"
    )


def _change(ratio: float | None, tone: Tone = "") -> Cell:
    return Cell("") if ratio is None else Cell(f"{ratio - 1:+.1%}", tone, ratio)


def _explanation(finding: Finding) -> str:
    return finding.reason + (f"; it coincides with {', '.join(finding.changes)}" if finding.changes else "")


def _conclusion(run: Run, findings: list[Finding], names: list[str]) -> Cell:
    failing = [
        f"{name} ({_change(one.judgement.ratio).text if one.judgement and one.suspect else one.verdict})"
        for name, one in zip(names, findings, strict=True)
        if one.fails
    ]
    if failing or not run.complete:
        return Cell(
            f"{len(failing)} of {counted(len(findings), 'case')} failed: {listing(failing)}."
            if failing
            else "The run did not finish.",
            "bad",
        )
    judged = sum(bool(one.judgement and one.judgement.baseline_ms) for one in findings)
    suspects = [name for name, one in zip(names, findings, strict=True) if one.suspect]
    watching = f" Slower, but not yet confirmed: {listing(suspects)}." * bool(suspects)
    return Cell(
        f"Nothing fails; {judged} of {counted(len(findings), 'case')} had a baseline to be held to.{watching}", "lead"
    )


def gate_page(run: Run, findings: list[Finding], history: Path, warnings: Sequence[str] = ()) -> Page:
    records = [
        {
            "layer": f.layer,
            "verdict": f.verdict,
            "reason": f.reason,
            "median_ms": f.median_ms,
            "runs": f.runs,
            "coincides": list(f.changes),
        }
        | f.key.columns
        | {name: getattr(f.judgement, name, None) for name in ("baseline_ms", "ratio", "limit")}
        for f in findings
    ]
    frame = pd.DataFrame(records, columns=_COLUMNS)
    failed = night_fails(run, findings)
    page = Page(
        f"{run.suite.name} on {Station.of(run)}: the gate {'FAILS' if failed else 'passes'}",
        frame,
        [_conclusion(run, findings, case_names(frame)), *preamble(run)],
    )
    page.blocks += [Cell(f"Warning: {warning}", "warn") for warning in warnings]
    named = sorted(
        zip(case_names(frame), findings, strict=True), key=lambda pair: (not pair[1].fails, not pair[1].suspect)
    )
    rows: list[list[Cell | str]] = [
        [
            name,
            number(f.judgement.baseline_ms if f.judgement else None),
            number(f.median_ms),
            _change(f.judgement.ratio if f.judgement else None, "strong"),
            _change(f.judgement.limit if f.judgement else None, "dim"),
            Cell(str(f.runs), value=f.runs) if f.judgement else "",
            Cell(f.verdict, _tone(f)),
        ]
        for name, f in named
    ]
    weights = [
        4 * f.fails + 2 * f.suspect + min(abs(f.judgement.ratio - 1) if f.judgement and f.judgement.ratio else 0, 1)
        for _, f in named
    ]
    headers = ["case", ">baseline ms", ">ms", ">change", ">limit", ">runs", "verdict"]
    page.blocks.append(Table("", headers, rows, weights=weights))
    page.blocks += left_out_notes([run] if run.steps else [])
    said: dict[tuple[str, Tone], list[str]] = defaultdict(list)
    for name, finding in named:
        if finding.verdict != "same" or "again" in finding.reason:
            said[_explanation(finding), _tone(finding)].append(name)
    page.blocks += few([Cell(f"{listing(names)}: {text}.", tone) for (text, tone), names in said.items()])
    counts = Counter(finding.verdict for finding in findings)
    page.blocks.append(
        Cell(", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + ".", "bad" if failed else "strong")
    )
    if counts["regression"] or counts["vanished"]:
        command = shlex.join(["gpubench", "accept", str(run.path), "--history", str(history), "--reason", "WHY"])
        page.blocks += [Cell("If that was meant, make it the new baseline:"), Cell(f"  {command}")]
    page.outcomes = [
        CiCase(
            run.suite.name,
            full_name(record),
            "failure" if f.fails else "skipped" if f.verdict in ("inconclusive", "skipped") else "passed",
            f"{f.verdict}: {_explanation(f)}",
            f.median_ms,
        )
        for record, f in zip(records, findings, strict=True)
    ] + unfinished(run.suite.name, run.complete)
    return page
