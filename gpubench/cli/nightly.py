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
from gpubench.cli.llm import ServingFlags, suite_maker
from gpubench.errors import GpubenchError, InputError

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
    serving: ServingFlags,
    labels: LabelFlags,
    remote: ClusterFlags,
) -> None:
    """Run a suite or a language model into a history, gate every device's result, and write the reports."""
    from gpubench import runner
    from gpubench.cli.fleet import run_fleet
    from gpubench.cli.output import emit, say
    from gpubench.cli.progress import showing_progress
    from gpubench.llm.question import names_a_model
    from gpubench.runner.api import device_for
    from gpubench.tracking.night import Night

    keywords = keywords_of(selection, tiles, timing, labels) | {"device": device, "step": step}

    def measure(out: Path) -> "dict[str, Run | GpubenchError]":
        on_many = remote.asks_for_many(device)
        make = suite_maker(suite, serving, keywords, on_many) if names_a_model(suite) else None
        if not make and (given := serving.keywords()):
            raise InputError(f"--{next(iter(given))} is for a language model: a config.json, or a name that llm takes")
        if on_many:
            members = run_fleet(make or suite, keywords | {"out": out}, remote)
            return {one.name: one.run if one.run and not one.error else GpubenchError(one.error) for one in members}
        source = make(device_for(keywords)) if make else suite
        with showing_progress(keywords) as progress:
            return {"": runner.run(source, progress=progress, out=out, **keywords)}

    night = Night(history, reports, o.share(threshold, None), say, lambda page: emit(page, None))
    code = night.run(suite, measure, None if remote.cluster else selection.plugins or (), force)
    say(f"The reports are in {reports}.")
    raise typer.Exit(code)
