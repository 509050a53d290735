from pathlib import Path
from typing import Annotated

from typer import Argument

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups
from gpubench.errors import InputError


@with_groups
def history(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder of results.")],
    layers: o.Layers = None,
    threshold: o.Threshold = None,
    full: o.Full = False,
    *,
    output: ReportFlags,
) -> None:
    """Show each case's trend and change points. Needs no device."""
    from gpubench.analysis.changes import LEAST_CHANGE
    from gpubench.analysis.choice import matching
    from gpubench.analysis.trends import trends
    from gpubench.cli.output import warn
    from gpubench.report.history import history_page
    from gpubench.results.acceptance import read_acceptances
    from gpubench.results.table import read_table

    least = o.share(threshold, LEAST_CHANGE)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    table = read_table(folder, skipped=warn)
    if table.empty or table["honest_ms"].isna().all():
        raise InputError(f"{folder}: the folder has no results with times")
    cases, findings = trends(table, read_acceptances(folder, warn), least)
    cases = cases[matching(cases["layer"], layers or (), f"layer in {folder}")]
    findings = findings[findings["layer"].isin(cases["layer"])] if layers else findings
    output.emit(history_page(cases, findings), full)
