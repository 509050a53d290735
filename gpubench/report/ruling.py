"""The one function that turns verdicts into an exit code, tests for a CI system, and a headline."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gpubench.errors import MachineError
from gpubench.report.page import Cell, CiCase, Tone, is_missing
from gpubench.results import FAILED
from gpubench.units import counted, listing

FAILING = ("slower", "regression", "vanished", "failed", "incomplete", *FAILED)
_PASSING: dict[str, Tone] = {"same": "dim", "faster": "good", "improvement": "good"}


class Finding(NamedTuple):
    group: str  # with `name`, what a CI system tracks it by
    name: str
    label: str  # its name in a sentence
    verdict: str
    detail: str = ""
    median_ms: float | None = None
    ratio: float | None = None  # its time over the base's
    judged: bool = False  # it was held to something that could have failed it


class Ruling(NamedTuple):
    word: str  # completes "the gate ..."
    exit_code: int
    headline: Cell
    outcomes: list[CiCase]


def tone_of(verdict: str) -> Tone:
    return "bad" if verdict in FAILING else _PASSING.get(verdict, "warn")


def unfinished(group: str, is_complete: bool) -> list[Finding]:
    return (
        [] if is_complete else [Finding(group, "complete", "the run", "incomplete", "it stopped before its last case")]
    )


def ruling(
    findings: Sequence[Finding], unjudged_code: int = MachineError.exit_code, required: Collection[str] = ()
) -> Ruling:
    """It fails if any finding does. It passes only if some case was judged, and none has a verdict in `required`."""

    def named(some: list[Finding]) -> str:
        changes = (
            one.verdict if not one.judged or is_missing(one.ratio) else f"{(one.ratio or math.nan) - 1:+.1%}"
            for one in some
        )
        return listing([f"{one.label} ({change})" for one, change in zip(some, changes, strict=True)], 5)

    def outcome(one: Finding) -> CiCase:
        is_failure = one.verdict in FAILING or one.verdict in required
        state: Any = "failure" if is_failure else "passed" if one.verdict in _PASSING else "skipped"
        return CiCase(
            one.group,
            one.name,
            state,
            f"{one.verdict}: {one.detail}",
            None if is_missing(one.median_ms) else one.median_ms,
        )

    outcomes, cases = list(map(outcome, findings)), counted(len(findings), "case")
    if failing := [one for one in findings if one.verdict in FAILING]:
        return Ruling("FAILS", 1, Cell(f"{len(failing)} of {cases} FAILED: {named(failing)}.", "bad"), outcomes)
    if lacking := [one for one in findings if one.verdict in required]:
        headline = Cell(f"Not judged: {len(lacking)} of {cases} could not be compared: {named(lacking)}.", "bad")
        return Ruling("has not judged every case", MachineError.exit_code, headline, outcomes)
    if not (judged := sum(one.judged for one in findings)):
        text = "Not judged: no case could be compared."
        outcomes += [CiCase(one.group, "judged", "failure", text) for one in findings[:1] if unjudged_code]
        return Ruling("has judged nothing", unjudged_code, Cell(text, "warn"), outcomes)
    unsettled = [one for one in findings if one.verdict not in (*_PASSING, "skipped")]
    text = f"Nothing fails; {judged} of {cases} could be compared." + f" Not settled: {named(unsettled)}." * bool(
        unsettled
    )
    return Ruling("passes", 0, Cell(text, "lead"), outcomes)
