"""Judges a run's cases and measured steps against its history."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from operator import itemgetter
from typing import NamedTuple

import pandas as pd

from gpubench.analysis.choice import matching
from gpubench.analysis.differences import coinciding, commit_range
from gpubench.analysis.health import is_health, vitals_of
from gpubench.analysis.histories import histories, series_rows
from gpubench.analysis.judgement import THRESHOLD, Judgement, judge, machine_spike_share
from gpubench.errors import InputError
from gpubench.results import FAILED, Run
from gpubench.results.acceptance import Acceptance, Accepted
from gpubench.results.table import Row, header_of, rows_in

# A smaller change is within what events and clocks resolve, and what a launch varies by, whatever its share.
FLOOR_MS = 0.001
_OF_THE_ROW = ["layer", "op", "pass", "dtype", "batch", "backend", "kernel", "flags", "job", "method", "flush"]


class _AcceptedTime(NamedTuple):
    when: datetime
    ms: float | None  # None for a case that was accepted as gone


_AcceptedTimes = dict[tuple[str, bool | None], _AcceptedTime]  # each case's last, by job and flush


def gate(
    table: pd.DataFrame, number: int, acceptances: Sequence[Acceptance], threshold: float | None = None
) -> pd.DataFrame:
    """A finding for each distinct case of the table's run of this number, and for each that it should have had.

    Without a threshold, it is the one by which the run was judged on its night.
    """
    tonight = table[table["number"] == number]
    run = header_of(tonight)
    threshold = next(one for one in (threshold, run.gate_threshold, THRESHOLD) if one is not None)
    is_earlier = (table["history"] == tonight["history"].iloc[0]) & (table["started"] < run.started)
    history = histories(table, is_earlier)
    is_own = is_earlier & (history == history[tonight.index[0]])
    earlier = series_rows(table, is_own)
    elsewhere = set(table.loc[is_earlier & ~is_own, "started"].unique()) - set(table.loc[is_own, "started"].unique())
    accepted = _accepted(acceptances, run, elsewhere)
    # A change in the method of timing can be a regression itself, so it starts no new history.
    key = itemgetter("job", "work", "flush")
    series = {key(rows.iloc[0]): rows for _, rows in earlier.groupby("series")}
    rows, no_runs = rows_in(tonight.drop_duplicates(["job", "flush"])), earlier.head(0)
    cases = [(row, series.get(key(row), no_runs), accepted.get((row["job"], row["flush"]))) for row in rows]

    def findings(spike_share: float) -> list[Row]:
        rule = {"threshold": threshold, "cases": len(cases), "spike_share": spike_share, "floor_ms": FLOOR_MS}
        return [_unjudged(row) | _finding(row, past, since, rule) for row, past, since in cases]

    found = findings(0.0)
    shares = [one["spike_share"] for one in found if not math.isnan(one["limit"])]
    share = machine_spike_share(shares, max((one["runs"] for one in found), default=0))
    found = findings(share) if share and any(one["suspect"] for one in found) else found
    vanished = _vanished(tonight, earlier, accepted)
    gone = {one["job"] for one in vanished}
    kept = [one for one in found if one["job"] not in gone]
    return pd.DataFrame([*kept, *vanished, *_faults(tonight)], dtype=object).infer_objects()


def _faults(tonight: pd.DataFrame) -> list[Row]:
    """What `health` finds in its own suite's result. A card that has been faulty all along never becomes slower."""
    faults = [vital for vital in vitals_of(tonight) if vital.verdict == "fault"] if is_health(tonight) else []
    no_case = {"op": "health", "pass": "check", "dtype": "", "backend": "", "flags": []}
    device = _unjudged(rows_in(tonight.head(1))[0]) | no_case | {"verdict": "fault"}
    return [device | {"layer": one.check, "job": one.check, "reason": f"{one.found}: {one.cause}"} for one in faults]


def _accepted(acceptances: Sequence[Acceptance], run: Run, elsewhere: set[datetime]) -> _AcceptedTimes:
    """`elsewhere` are the runs of hosts that are judged apart from this one."""
    return {
        (case.job, case.key[-1]): _AcceptedTime(one.run_started, case.median_ms)
        for one in acceptances
        if one.history == (run.device.name, run.machine.label)
        if one.run_started <= run.started and one.run_started not in elsewhere
        for case in one.cases
    }


def _unjudged(row: Row) -> Row:
    figures = dict.fromkeys(("median_ms", "baseline_ms", "ratio", "limit"), math.nan)
    state = {"runs": 0, "coincides": [], "suspect": False, "judged": False, "is_young": False}
    return {name: row[name] for name in _OF_THE_ROW} | figures | state


def _judgement(row: Row, past: pd.DataFrame, accepted: _AcceptedTime | None, rule: Row) -> Judgement:
    """The rule's, on the case's earlier times, tonight's, and those from measuring it again."""
    again = [one for one, _ in row["again"] if one.median_ms]
    times, newest, since = past["settled_ms"].tolist(), [row["median_ms"], *(one.median_ms for one in again)], 0
    disturbed = (past["disturbed"] | past["throttled"]).tolist()
    if accepted and accepted.ms:
        since = int((past["started"] < accepted.when).sum())
        if since == len(past) or past["started"].iloc[since] != accepted.when:  # that run is not in the history
            times.insert(since, accepted.ms)
            disturbed.insert(since, False)
    disturbed += [row["disturbed"] or row["throttled"]]
    disturbed += [not {"shared", "throttled", "noisy"}.isdisjoint(one.flags) for one in again]
    return judge(times, newest, since=since, disturbed=disturbed, **rule)


def _finding(row: Row, past: pd.DataFrame, accepted: _AcceptedTime | None, rule: Row) -> Row:
    if failed := next((one for one, _ in row["again"] if one.status in FAILED), None):
        return {"verdict": failed.status, "reason": f"when measured again: {failed.reason}"}
    if math.isnan(ms := row["median_ms"]):
        verdict = "inconclusive" if row["status"] == "ok" else row["status"]
        return {"verdict": verdict, "reason": row["reason"] or "it has no time"}
    judgement = _judgement(row, past, accepted, rule)
    is_slow = judgement.suspect or judgement.verdict == "regression"
    found = {"median_ms": ms, "runs": len(past), "suspect": is_slow, "spike_share": judgement.spike_share}
    if not is_slow and (row["too_low"] or any(too_low for _, too_low in row["again"])):
        reason = "some of its work escaped the clock, so its time is too low"
        return found | {"verdict": "inconclusive", "reason": reason}
    if judgement.baseline_ms is None:
        return found | {"verdict": judgement.verdict, "reason": judgement.reason, "is_young": True}
    found |= {"baseline_ms": judgement.baseline_ms, "ratio": ms / judgement.baseline_ms, "limit": judgement.limit}
    if len(past) and (is_slow or judgement.verdict == "improvement"):
        judgement, found["coincides"] = _dated(judgement, row, past)
    again_ms = [one.median_ms for one, _ in row["again"] if one.median_ms]
    reason = judgement.reason + (f"; measured again at {again_ms[-1]:.4g} ms" if again_ms else "")
    return found | {"verdict": judgement.verdict, "reason": reason, "judged": not judgement.is_blind}


def _dated(judgement: Judgement, row: Row, past: pd.DataFrame) -> tuple[Judgement, list[str]]:
    """Adds when the change began, and gives what else changed then."""
    assert judgement.baseline_ms and judgement.ratio
    # It began after the last run that was nearer to the baseline than to the new time.
    middle, is_slower = judgement.baseline_ms * judgement.ratio**0.5, judgement.ratio > 1
    last = max((at for at, ms in enumerate(past["settled_ms"]) if (ms < middle) == is_slower), default=0)
    before, after = [*rows_in(past.iloc[last : last + 2]), row][:2]  # tonight's, if no earlier run has the new time
    if judgement.suspect and before["method"] != row["method"]:  # a known cause needs no second measurement
        judgement = replace(judgement, verdict="regression", reason="slower, and timed in another way")
    reason = judgement.reason + (f"; since {after['started']:%Y-%m-%d}" if after is not row else "")
    reason += f", commits {commits}" if (commits := commit_range(before, after)) else ""
    return replace(judgement, reason=reason), coinciding(before, after)


def _mostly_shared(one: set[str], other: set[str]) -> bool:
    return 2 * len(one & other) > min(len(one), len(other))


def _former_names(tonight: pd.DataFrame, earlier: pd.DataFrame) -> list[str]:
    """The suite's name, and those that it had: a suite that ended before it began, with mostly the same cases."""
    names, spans = [tonight["suite"].iloc[0]], earlier.groupby("suite")["number"].agg(["min", "max"])

    def jobs(number: int) -> set[str]:
        rows = tonight if number == tonight["number"].iloc[0] else earlier[earlier["number"] == number]
        return set(rows.loc[~rows["is_step"], "job"])

    first = spans["min"].get(names[0], tonight["number"].iloc[0])
    for name, began, ended in spans.sort_values("max", ascending=False).itertuples():
        if ended < first and _mostly_shared(jobs(first), jobs(ended)):
            names, first = [*names, name], began
    return names


def _vanished(tonight: pd.DataFrame, earlier: pd.DataFrame, accepted: _AcceptedTimes) -> list[Row]:
    """Cases that this suite used to time. One that a single earlier run added, and the next left out, is not missed."""
    suite, *former = names = _former_names(tonight, earlier)
    seen = earlier[earlier["suite"].isin(names)]
    latest, is_skipped = seen["number"].max(), tonight["status"] == "skipped"
    skipped = dict(zip(tonight.loc[is_skipped, "job"], tonight.loc[is_skipped, "reason"], strict=True))
    missed = seen[~seen["job"].isin(tonight.loc[~is_skipped, "job"]) & ~(seen["is_step"] & seen["suite"].isin(former))]
    missed = missed[missed["job"].duplicated(keep=False) | (missed["number"] == latest)]
    removed = {job: when for (job, _), (when, ms) in accepted.items() if ms is None}
    findings: list[Row] = []
    for row in rows_in(missed.drop_duplicates("job", keep="last")):
        now = f"now skipped: {skipped[row['job']]}" if row["job"] in skipped else "not in this run"
        where = f" in '{row['suite']}', which seems to have been renamed" if row["suite"] != suite else ""
        if row["job"] not in removed or removed[row["job"]] < row["started"]:
            finding = {"verdict": "vanished", "reason": f"last timed on {row['started']:%Y-%m-%d}{where}, and {now}"}
            findings.append(_unjudged(row) | finding | {"flags": []})
    return findings


def acceptance_of(run: Run, findings: pd.DataFrame, layers: Sequence[str], reason: str) -> Acceptance:
    """What makes the run's slower and vanished cases, of these layers if any are named, the new baseline."""
    if not run.complete:
        raise InputError(f"{run.path}: the run is incomplete, so what it lacks cannot be accepted")
    open_ = findings[findings["suspect"] | (findings["verdict"] == "vanished")]
    cases = [
        Accepted(
            layer=row["layer"],
            key=(*json.loads(row["job"]), row["method"], row["flush"]),
            median_ms=None if math.isnan(row["median_ms"]) else row["median_ms"],
        )
        for row in rows_in(open_[matching(open_["layer"], layers, "slower or vanished case")])
    ]
    return Acceptance(history=(run.device.name, run.machine.label), run_started=run.started, reason=reason, cases=cases)
