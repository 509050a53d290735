from typing import Annotated, Any

import typer
from typer import Option

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, SelectionFlags, with_groups


@with_groups
def ab(
    suite: o.Suite,
    *,
    base: Annotated[str, Option(metavar="REV", help="A commit, or another version of the plugin's file.")],
    build: Annotated[str | None, Option(metavar="COMMAND", help="Run this in the base's copy first.")] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="VERDICT", help="Let new, removed, mended, unmatched or unclear cases pass. Repeatable."),
    ] = None,
    device: o.Device = "auto",
    selection: SelectionFlags,
    threshold: o.Threshold = None,
    no_tune: o.NoTune = False,
    trials: o.Trials = None,
    budget: o.Budget = None,
    timeout: o.Timeout = None,
    no_flush: o.NoFlush = False,
    output: ReportFlags,
) -> None:
    """Time a plugin's kernels against a commit's. Exit 1 if one is slower or wrong, and 3 if one is not compared."""
    from gpubench.cli.progress import showing_progress
    from gpubench.runner import Options
    from gpubench.tracking.ab import Terms, against_base

    terms = Terms(base, build, o.share(threshold, Terms.threshold), allow or ())
    effort = {"tune": not no_tune, "trials": trials, "budget": budget, "flush": not no_flush, "device": device}
    keywords: dict[str, Any] = selection.keywords() | effort | ({} if timeout is None else {"timeout": timeout})
    with showing_progress(keywords) as progress:
        page = against_base(suite, Options(**keywords), terms, progress)
    output.emit(page)
    raise typer.Exit(page.exit_code)
