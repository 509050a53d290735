"""`gate` and `accept`, which judge a result in the same way."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups
from gpubench.errors import MachineError
from gpubench.units import counted

Result = Annotated[Path, Argument(metavar="FILE", help="The result to judge.")]
HistoryFolder = Annotated[Path, Option("--history", metavar="DIR", help="The folder of earlier results.")]


@with_groups
def gate(
    file: Result,
    history: HistoryFolder,
    threshold: o.Threshold = None,
    confirm: Annotated[bool, Option("--confirm", help="Measure suspects again now, rather than wait a night.")] = False,
    plugins: o.Plugins = None,
    full: o.Full = False,
    *,
    output: ReportFlags,
) -> None:
    """Judge a result against earlier ones, and exit 1 on a regression."""
    from gpubench.cli.output import say, warn
    from gpubench.results.store import read_run, store_judging
    from gpubench.tracking.judging import Judge

    run = read_run(file)
    judge = Judge(run, history, o.share(threshold, None), warn)
    if confirm and judge.confirm(plugins or [], say):
        try:
            store_judging(run)
        except MachineError as error:
            warn(str(error))
    page = judge.page()
    output.emit(page, full)
    raise typer.Exit(page.exit_code)


def accept(
    file: Result,
    history: HistoryFolder,
    reason: Annotated[str, Option(metavar="TEXT", help="Why; it is kept with the record.")] = "",
    layers: o.Layers = None,
    threshold: o.Threshold = None,
) -> None:
    """Make a result's slowdowns and missing cases the new baseline."""
    from gpubench.analysis.gate import acceptance_of
    from gpubench.cli.output import say, warn
    from gpubench.results import read_run
    from gpubench.results.acceptance import write_acceptance
    from gpubench.tracking.judging import Judge

    run = read_run(file)
    findings = Judge(run, history, o.share(threshold, None), warn).findings()
    acceptance = acceptance_of(run, findings, layers or (), reason)
    if not acceptance.cases:
        say("Nothing to accept: no case is slower or has vanished. A wrong or crashed case cannot be accepted.")
        return
    path, names = write_acceptance(history, acceptance), dict.fromkeys(case.layer for case in acceptance.cases)
    say(f"Accepted {counted(len(acceptance.cases), 'case')} of {', '.join(names)}. Keep {path} with the history.")
