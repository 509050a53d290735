from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from typer import Argument

from gpubench.cli import options as o
from gpubench.errors import InputError


def history(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder of results.")],
    layers: o.Layers = None,
    threshold: o.Threshold = None,
    format_: o.Format = None,
    full: o.Full = False,
    out: o.ReportOut = None,
) -> None:
    """Show each case's trend and change points. Needs no device."""
    from gpubench.analysis.changes import LEAST_CHANGE
    from gpubench.cli.output import emit, warn
    from gpubench.report.history import history_page
    from gpubench.results.acceptance import read_acceptances
    from gpubench.results.table import read_table

    least = o.share(threshold, LEAST_CHANGE)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    table = read_table(folder, warn)
    timed = table[table["median_ms"].notna()]
    if timed.empty:
        raise InputError(f"{folder}: the folder has no results with times")
    names = set(timed.drop_duplicates(["run", "key"]).drop_duplicates("key", keep="last")["layer"]) if layers else set()
    for pattern in layers or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"--layer: no layer in {folder} matches '{pattern}'")

    def is_wanted(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in layers or ["*"])

    emit(history_page(table, read_acceptances(folder, warn), least, is_wanted), format_, out, full)
