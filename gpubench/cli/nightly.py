from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
from gpubench.errors import GpubenchError

if TYPE_CHECKING:
    from gpubench.results import Run


@with_groups
def nightly(
    suite: o.Suite,
    *,
    history: Annotated[Path, Option(metavar="DIR", help="The folder of every night's results.")] = Path(
        "results/nightly"
    ),
    reports: Annotated[Path, Option(metavar="DIR", help="Where tonight's reports go.")] = Path("build/nightly"),
    force: o.Force = False,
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
    from gpubench import runner
    from gpubench.cli.fleet import run_fleet
    from gpubench.cli.output import emit, say
    from gpubench.cli.progress import showing_progress
    from gpubench.tracking.night import Night

    keywords = keywords_of(selection, tiles, timing, labels) | {"device": device, "step": step}

    def measure(out: Path) -> "dict[str, Run | GpubenchError]":
        if remote.asks_for_many(device):
            members = run_fleet(suite, keywords | {"out": out}, remote)
            return {one.name: one.run if one.run and not one.error else GpubenchError(one.error) for one in members}
        with showing_progress(keywords) as progress:
            return {"": runner.run(suite, progress=progress, out=out, **keywords)}

    night = Night(history, reports, o.share(threshold, None), say, lambda page: emit(page, None))
    code = night.run(suite, measure, None if remote.cluster else selection.plugins or (), force)
    say(f"The reports are in {reports}.")
    raise typer.Exit(code)
