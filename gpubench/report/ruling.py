"""The one function that turns verdicts into an exit code, tests for a CI system, and a headline."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gpubench.errors import MachineError
from gpubench.report.figures import is_missing
from gpubench.report.page import Cell, CiCase, Tone
from gpubench.results import FAILED
from gpubench.units import counted, listing

FAILING = ("slower", "regression", "vanished", "failed", "incomplete", "fault", *FAILED)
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
    finding = Finding(group, "complete", "the run", "incomplete", "it stopped before its last case")
    return [] if is_complete else [finding]


def _named(findings: list[Finding]) -> str:
    """Each with its slowdown, or else its verdict: a gain that did not pass is no gain."""

    def outcome(one: Finding) -> str:
        return f"{one.ratio - 1:+.1%}" if one.judged and one.ratio and one.ratio > 1 else one.verdict

    return listing([f"{one.label} ({outcome(one)})" for one in findings], 5)


def _as_test(one: Finding, required: Collection[str]) -> CiCase:
    is_failure = one.verdict in FAILING or one.verdict in required
    state: Any = "failure" if is_failure else "passed" if one.verdict in _PASSING else "skipped"
    ms = None if is_missing(one.median_ms) else one.median_ms
    return CiCase(one.group, one.name, state, f"{one.verdict}: {one.detail}", ms)


def ruling(
    findings: Sequence[Finding], unjudged_code: int = MachineError.exit_code, required: Collection[str] = ()
) -> Ruling:
    """It fails if any finding does. It passes only if some case was judged, and none has a verdict in `required`."""
    outcomes, cases = [_as_test(one, required) for one in findings], counted(len(findings), "case")
    if failing := [one for one in findings if one.verdict in FAILING]:
        return Ruling("FAILS", 1, Cell(f"{len(failing)} of {cases} FAILED: {_named(failing)}.", "bad"), outcomes)
    if lacking := [one for one in findings if one.verdict in required]:
        headline = Cell(f"Not judged: {len(lacking)} of {cases} could not be compared: {_named(lacking)}.", "bad")
        return Ruling("has not judged every case", MachineError.exit_code, headline, outcomes)
    if not (judged := sum(one.judged for one in findings)):
        text = "Not judged: no case could be compared."
        outcomes += [CiCase(one.group, "judged", "failure", text) for one in findings[:1] if unjudged_code]
        return Ruling("has judged nothing", unjudged_code, Cell(text, "warn"), outcomes)
    unsettled = [one for one in findings if one.verdict not in (*_PASSING, "skipped")]
    text = f"Nothing fails; {judged} of {cases} could be compared."
    text += f" Not settled: {_named(unsettled)}." if unsettled else ""
    return Ruling("passes", 0, Cell(text, "lead"), outcomes)
