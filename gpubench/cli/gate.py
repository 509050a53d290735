"""`gate` and `accept`, which judge a result in the same way."""

import itertools
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.errors import InputError

if TYPE_CHECKING:
    from gpubench.analysis.gate import Finding
    from gpubench.results import CaseResult, Run

# Disturbances come and go for many seconds, so a case that stays slow is measured for this long, and at least twice.
_CONFIRMATION_S = 60

Result = Annotated[Path, Argument(metavar="FILE", help="The result to judge.")]
HistoryFolder = Annotated[Path, Option("--history", metavar="DIR", help="The folder of earlier results.")]


def _judge(
    file: Path, folder: Path, threshold: str | None, confirming: bool
) -> "tuple[Run, Callable[[list[CaseResult]], list[Finding]]]":
    from gpubench.analysis.gate import gate
    from gpubench.analysis.judgement import THRESHOLD
    from gpubench.cli.output import warn
    from gpubench.results import read_run
    from gpubench.results.acceptance import read_acceptances
    from gpubench.results.history import Station, load_history

    least, run = o.share(threshold, THRESHOLD), read_run(file)
    if run.settings.get("command") == "verify":
        raise InputError(f"{file}: it is from gpubench verify, and has no times to judge")
    if not folder.is_dir():
        raise InputError(f"--history: {folder} is not a folder; for a first run, create it empty")
    history, station = load_history(folder, warn, before=run.started), Station.of(run)
    if history and station not in history:
        warn(f"{folder} has no earlier run on {station}, only on {', '.join(map(str, history))}")
    acceptances = read_acceptances(folder, warn)
    return run, lambda remeasured: gate(run, history.get(station, {}), acceptances, least, remeasured, confirming)


def _confirmed(
    run: "Run", judged: "Callable[[list[CaseResult]], list[Finding]]", plugins: list[Path]
) -> "list[Finding]":
    from gpubench.cli.output import say
    from gpubench.results.history import Key
    from gpubench.runner import Progress
    from gpubench.runner.remeasure import measure_again

    findings, remeasured, deadline, announced = judged([]), [], time.monotonic() + _CONFIRMATION_S, 0
    for attempt in itertools.count():
        suspects = {finding.key for finding in findings if finding.suspect}
        if not suspects or (attempt >= 2 and time.monotonic() > deadline):
            break
        if len(suspects) != announced:
            announced = len(suspects)
            say(f"Measuring again what was slower: {announced} of {len(findings)} cases.")
        remeasured += measure_again(run, [c for c in run.cases if Key.of(c) in suspects], plugins, Progress()).cases
        findings = judged(remeasured)
    return findings


def gate(
    file: Result,
    history: HistoryFolder,
    threshold: o.Threshold = None,
    confirm: Annotated[bool, Option("--confirm", help="Measure suspects again now, rather than wait a night.")] = False,
    plugins: o.Plugins = None,
    save: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Also write here, in the format of its ending. Repeatable.")
    ] = None,
    format_: o.Format = None,
    out: o.ReportOut = None,
) -> None:
    """Judge a result against earlier ones, and exit 1 on a regression."""
    from gpubench.cli.output import emit
    from gpubench.report.gate import gate_page

    run, judged = _judge(file, history, threshold, confirm)
    findings = _confirmed(run, judged, plugins or []) if confirm else judged([])
    page = gate_page(run, findings, history)
    emit(page, format_, out)
    for path in save or ():
        emit(page, None, path)
    raise typer.Exit(int(not run.complete or any(finding.fails for finding in findings)))


def accept(
    file: Result,
    history: HistoryFolder,
    reason: Annotated[str, Option(metavar="TEXT", help="Why; it is kept with the record.")] = "",
    layers: o.Layers = None,
    threshold: o.Threshold = None,
) -> None:
    """Make a result's slowdowns and missing cases the new baseline."""
    from gpubench.cli.output import say
    from gpubench.results.acceptance import Acceptance, Accepted, write_acceptance
    from gpubench.results.history import Station

    run, judged = _judge(file, history, threshold, confirming=True)  # whatever --confirm can fail
    if not run.complete:
        raise InputError(f"{file}: the run is incomplete, so what it lacks cannot be accepted")
    open_ = [finding for finding in judged([]) if finding.suspect or finding.verdict == "vanished"]
    for pattern in layers or ():
        if not any(fnmatchcase(finding.layer, pattern) for finding in open_):
            raise InputError(f"--layer: no slower or vanished case matches '{pattern}'")
    chosen = [f for f in open_ if any(fnmatchcase(f.layer, pattern) for pattern in layers or ["*"])]
    if not chosen:
        say("Nothing to accept: no case is slower or has vanished. A wrong or crashed case cannot be accepted.")
        return
    cases = [Accepted(layer=f.layer, key=f.key, median_ms=f.median_ms) for f in chosen]
    path = write_acceptance(
        history, Acceptance(station=Station.of(run), run_started=run.started, reason=reason, cases=cases)
    )
    say(
        f"Accepted {len(cases)} cases of {', '.join(dict.fromkeys(f.layer for f in chosen))}."
        f" Keep {path} with the history."
    )
