from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpubench.cli import options as o
from gpubench.cli.groups import (
    ClusterFlags,
    LabelFlags,
    SelectionFlags,
    TileFlags,
    TimingFlags,
    keywords_of,
    with_groups,
)


@with_groups
def nightly(
    suite: o.Suite,
    *,
    history: Annotated[Path, Option(metavar="DIR", help="The folder of every night's results.")] = Path(
        "results/nightly"
    ),
    reports: Annotated[Path, Option(metavar="DIR", help="Where tonight's reports go.")] = Path("build/nightly"),
    threshold: o.Threshold = None,
    device: o.Devices = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    timing: TimingFlags,
    step: o.Step = None,
    labels: LabelFlags,
    remote: ClusterFlags,
) -> None:
    """Run a suite into a history, gate every device's result, and write the reports."""
    from gpubench.analysis.judgement import THRESHOLD
    from gpubench.cli.night import Night

    keywords = keywords_of(selection, tiles, timing, labels) | {"device": device, "step": step}
    raise typer.Exit(Night(history, reports, o.share(threshold, THRESHOLD)).run(suite, keywords, remote))
