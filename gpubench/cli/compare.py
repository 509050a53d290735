from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups
from gpubench.errors import InputError


@with_groups
def compare(
    results: Annotated[list[Path], Argument(metavar="BASE OTHER...", help="Result files, or folders of them.")],
    best: Annotated[bool, Option("--best", help="Compare each device's fastest backend for a case.")] = False,
    full: Annotated[bool, Option("--full", help="Every case, even of many devices, rather than a summary.")] = False,
    fail_on_slower: Annotated[
        bool, Option("--fail-on-slower", help="Exit 1 if a case is slower than the base's, or has failed.")
    ] = False,
    prices: Annotated[
        list[str] | None,
        Option("--price", metavar="NAME=AMOUNT", help="What a device costs, to buy or by the hour. Repeatable."),
    ] = None,
    layers: o.Layers = None,
    passes: o.Passes = None,
    dtypes: Annotated[list[str] | None, Option("--dtype", metavar="DTYPE", help="Only this dtype. Repeatable.")] = None,
    threshold: o.Threshold = None,
    *,
    output: ReportFlags,
) -> None:
    """Compare results from any machines with the first. Needs no device."""
    from gpubench.analysis.comparison import THRESHOLD
    from gpubench.analysis.sides import read_timed
    from gpubench.cli.output import warn
    from gpubench.report.comparing import Question, page_of_table
    from gpubench.suite import Selection

    endings = {path.suffix.lower() for path in (output.out, *(output.save or ())) if path}
    is_for_ci = output.format_ in ("junit", "github-benchmark") or ".xml" in endings
    by_case = full or fail_on_slower or is_for_ci
    selection = Selection(layers or (), passes or (), dtypes or ())
    question = Question(best, o.share(threshold, THRESHOLD), by_case, fail_on_slower, selection, prices or ())
    page = page_of_table(read_timed(results, warn), question)
    output.emit(page, full)
    if page.exit_code > 1:
        raise InputError("--fail-on-slower: no case can be compared with the base's, so nothing was judged")
    raise typer.Exit(page.exit_code)
