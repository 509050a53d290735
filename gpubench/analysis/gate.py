"""Judges a run's cases and whole steps against its station's history."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from gpubench.analysis.differences import coinciding, commit_range
from gpubench.analysis.judgement import THRESHOLD, Judgement, judge
from gpubench.results import FAILED, Run
from gpubench.results.acceptance import Acceptance
from gpubench.results.history import Key, Series
from gpubench.results.table import Row, RunFacts, rows_of

FAILING = ("regression", "vanished", *FAILED)
# A smaller change is within what events and clocks resolve, and what a launch varies by, whatever its share.
FLOOR_MS = 0.001
_DISTURBED = frozenset(("shared", "throttled"))

# When a case was last accepted, and at what time; None for one that was accepted as gone.
_AcceptedTimes = Mapping[Key, tuple[datetime, float | None]]


@dataclass(frozen=True)
class Finding:
    layer: str
    key: Key
    verdict: str  # a judgement's, a failed status, vanished or skipped
    reason: str
    median_ms: float | None = None
    judgement: Judgement | None = None
    runs: int = 0
    changes: tuple[str, ...] = ()  # what coincides with a change of time

    @property
    def fails(self) -> bool:
        return self.verdict in FAILING

    @property
    def suspect(self) -> bool:
        """Slower in the latest measurement, whether or not enough others agree."""
        return self.judgement is not None and (self.judgement.suspect or self.verdict == "regression")


def gate(
    run: Run,
    history: Mapping[Key, Series],
    acceptances: Sequence[Acceptance] = (),
    threshold: float = THRESHOLD,
    remeasured: Sequence[Run] = (),
) -> list[Finding]:
    """A finding for each distinct case of the run, and each that it should have had.

    `history` is of earlier runs. `remeasured` are later measurements of some of its cases.
    """
    again = [row for later in remeasured for row in _distinct(rows_of(later))]
    return gate_rows(rows_of(run), history, acceptances, threshold, again)


def gate_rows(
    rows: list[Row],
    history: Mapping[Key, Series],
    acceptances: Sequence[Acceptance],
    threshold: float = THRESHOLD,
    again: Sequence[Row] = (),
) -> list[Finding]:
    if not rows:
        return []
    accepted = _accepted_by(acceptances, rows[0].run)
    vanished = _vanished(rows, history, accepted)
    gone = {finding.key.job for finding in vanished}
    return [one for one in _judged(rows, history, accepted, threshold, again) if one.key.job not in gone] + vanished


def _accepted_by(acceptances: Sequence[Acceptance], run: RunFacts) -> _AcceptedTimes:
    return {
        case.key: (acceptance.run_started, case.median_ms)
        for acceptance in acceptances
        if acceptance.station == run.station and acceptance.run_started <= run.started
        for case in acceptance.cases
    }


def _judged(
    rows: Sequence[Row],
    history: Mapping[Key, Series],
    accepted: _AcceptedTimes,
    threshold: float,
    again: Sequence[Row] = (),
) -> list[Finding]:
    # A change in the method of timing can be a regression itself, so it starts no new history.
    joined: dict[Key, list[Row]] = defaultdict(list)
    for key, series in history.items():
        joined[_any_method(key)] += series
    for earlier in joined.values():
        earlier.sort(key=lambda row: row.run.started)
    since = {_any_method(key): when for key, when in sorted(accepted.items(), key=lambda pair: pair[1][0]) if when[1]}
    cases = _distinct(rows)

    def findings(spike_share: float) -> list[Finding]:
        rule = _Rule(threshold, len(cases), spike_share)
        return [
            _finding(row, [one for one in again if one.key.job == row.key.job], joined[key], since.get(key), rule)
            for row in cases
            for key in [_any_method(row.key)]
        ]

    # What has disturbed some of a machine's cases may disturb any.
    alone = findings(0.0)
    shares = [one.judgement.spike_share for one in alone if one.judgement and one.judgement.limit]
    return findings(statistics.mean(shares)) if any(shares) and any(one.suspect for one in alone) else alone


@dataclass(frozen=True)
class _Rule:
    threshold: float
    cases: int
    spike_share: float


def _any_method(key: Key) -> Key:
    return key._replace(method=None)


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """One row for each key. Of equal layers, the first is kept."""
    firsts: dict[Key, Row] = {}
    for row in rows:
        firsts.setdefault(row.key, row)
    return list(firsts.values())


def _finding(
    row: Row, again: list[Row], series: list[Row], accepted: tuple[datetime, float | None] | None, rule: _Rule
) -> Finding:
    if failed := next((one for one in again if one.status in FAILED), None):
        return Finding(row.layer, row.key, failed.status, f"when measured again: {failed.reason}")
    if math.isnan(row.median_ms):
        verdict = "inconclusive" if row.status == "ok" else row.status
        return Finding(row.layer, row.key, verdict, row.reason or "it has no time")
    newest, earlier, since = [row, *(one for one in again if not math.isnan(one.median_ms))], list(series), 0
    if accepted and accepted[1]:
        since = bisect_left(series, accepted[0], key=lambda one: one.run.started)
        if since == len(series) or series[since].run.started != accepted[0]:  # the accepted run is not in the history
            earlier.insert(since, row._replace(median_ms=accepted[1], flags=()))
    judgement = judge(
        [one.median_ms for one in earlier],
        [one.median_ms for one in newest],
        threshold=rule.threshold,
        cases=rule.cases,
        since=since,
        disturbed=[not _DISTURBED.isdisjoint(one.flags) for one in (*earlier, *newest)],
        floor_ms=FLOOR_MS,
        spike_share=rule.spike_share,
    )
    reason, changes = judgement.reason, list[str]()
    if judgement.baseline_ms and judgement.ratio and judgement.verdict != "same" and series:
        # The change began after the last run that was nearer to the baseline than to the new time.
        middle, is_slower = judgement.baseline_ms * judgement.ratio**0.5, judgement.ratio > 1
        last = max((at for at, one in enumerate(series) if (one.median_ms < middle) == is_slower), default=0)
        before, after = series[last], [*series, row][last + 1]
        changes = coinciding(before, after)
        if judgement.suspect and before.key.method != row.key.method:  # a known cause needs no second measurement
            judgement, reason = (
                replace(judgement, verdict="regression", suspect=False),
                "slower, and timed in another way",
            )
        reason += f"; since {after.run.started:%Y-%m-%d}" if after is not row else ""
        reason += f", commits {commits}" if (commits := commit_range(before, after)) else ""
    if len(newest) > 1:
        reason += f"; measured again at {newest[-1].median_ms:.4g} ms"
    if judgement.baseline_ms:
        judgement = replace(judgement, ratio=row.median_ms / judgement.baseline_ms)
    return Finding(row.layer, row.key, judgement.verdict, reason, row.median_ms, judgement, len(series), tuple(changes))


def _vanished(rows: list[Row], history: Mapping[Key, Series], accepted: _AcceptedTimes) -> list[Finding]:
    """Cases that this suite used to time. One that a single earlier run added, and the next left out, is not missed."""
    present = {row.key.job for row in rows if row.status != "skipped"}
    skipped = {row.key.job: row.reason for row in rows if row.status == "skipped"}
    suite = rows[0].run.suite
    seen = {key: [row.run.started for row in series if row.run.suite == suite] for key, series in history.items()}
    latest = max((dates[-1] for dates in seen.values() if dates), default=None)
    findings = []
    for key, dates in seen.items():
        was_removed = key in accepted and accepted[key][1] is None and dates and dates[-1] <= accepted[key][0]
        if key.job not in present and not was_removed and (len(dates) > 1 or dates == [latest]):
            now = f"now skipped: {skipped[key.job]}" if key.job in skipped else "not in this run"
            reason = f"last timed on {dates[-1]:%Y-%m-%d}, and {now}"
            findings.append(Finding(history[key][-1].layer, key, "vanished", reason))
    return findings


def night_fails(run: Run, findings: Sequence[Finding]) -> bool:
    return not run.complete or any(finding.fails for finding in findings)
