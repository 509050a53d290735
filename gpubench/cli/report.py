from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups


@with_groups
def report(
    file: Annotated[Path, Argument(metavar="FILE", help="A result file, or a folder for its newest.")],
    trials: Annotated[bool, Option("--trials", help="List every tile that was tried, with its outcome.")] = False,
    full: o.Full = False,
    *,
    output: ReportFlags,
) -> None:
    """Print a saved result. Needs no device."""
    from gpubench.cli.output import warn
    from gpubench.report.run import run_page
    from gpubench.report.trials import trials_page
    from gpubench.results.skimming import newest_run

    newest = newest_run(file, warn)
    output.emit(trials_page(newest) if trials else run_page(newest, full), full)
