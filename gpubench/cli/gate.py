"""`gate` and `accept`, which judge a result in the same way."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.errors import InputError
from gpubench.units import counted

Result = Annotated[Path, Argument(metavar="FILE", help="The result to judge.")]
HistoryFolder = Annotated[Path, Option("--history", metavar="DIR", help="The folder of earlier results.")]


def gate(
    file: Result,
    history: HistoryFolder,
    threshold: o.Threshold = None,
    confirm: Annotated[bool, Option("--confirm", help="Measure suspects again now, rather than wait a night.")] = False,
    plugins: o.Plugins = None,
    save: o.Save = None,
    format_: o.Format = None,
    full: o.Full = False,
    out: o.ReportOut = None,
) -> None:
    """Judge a result against earlier ones, and exit 1 on a regression."""
    from gpubench.analysis.gate import night_fails
    from gpubench.analysis.judgement import THRESHOLD
    from gpubench.cli.judging import Judge
    from gpubench.cli.output import emit, require_places
    from gpubench.report.gate import gate_page
    from gpubench.results import read_run

    least, run = o.share(threshold, THRESHOLD), read_run(file)
    judge = Judge(run, history, least)
    require_places(out, *save or ())
    findings = judge.confirmed(plugins or []) if confirm else judge.findings()
    page = gate_page(run, findings, history, judge.warnings)
    emit(page, format_, out, full)
    for path in save or ():
        emit(page, None, path)
    raise typer.Exit(int(night_fails(run, findings)))


def accept(
    file: Result,
    history: HistoryFolder,
    reason: Annotated[str, Option(metavar="TEXT", help="Why; it is kept with the record.")] = "",
    layers: o.Layers = None,
    threshold: o.Threshold = None,
) -> None:
    """Make a result's slowdowns and missing cases the new baseline."""
    from gpubench.analysis.judgement import THRESHOLD
    from gpubench.cli.judging import Judge
    from gpubench.cli.output import say
    from gpubench.results import read_run
    from gpubench.results.acceptance import Acceptance, Accepted, write_acceptance
    from gpubench.results.history import Station

    least, run = o.share(threshold, THRESHOLD), read_run(file)
    findings = Judge(run, history, least).findings()
    if not run.complete:
        raise InputError(f"{file}: the run is incomplete, so what it lacks cannot be accepted")
    open_ = [finding for finding in findings if finding.suspect or finding.verdict == "vanished"]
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
        f"Accepted {counted(len(cases), 'case')} of {', '.join(dict.fromkeys(f.layer for f in chosen))}."
        f" Keep {path} with the history."
    )
