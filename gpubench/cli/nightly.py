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
from gpubench.cli.llm import ServingFlags, suite_of_model
from gpubench.errors import GpubenchError, InputError, MachineError

if TYPE_CHECKING:
    from gpubench.results import Run
    from gpubench.suite import Suite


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
    from gpubench.tracking.night import Night

    keywords = keywords_of(selection, tiles, timing, labels) | {"device": device, "step": step}

    def measure_here(source: "Suite | str", out: Path) -> "dict[str, Run | GpubenchError]":
        with showing_progress(keywords) as progress:
            return {"": runner.run(source, progress=progress, out=out, **keywords)}

    def measure(out: Path) -> "dict[str, Run | GpubenchError]":
        if names_a_model(suite):
            if remote.cluster:
                raise InputError("--cluster: a language model runs on this machine's device")
            model, _ = suite_of_model(suite, serving, keywords)
            if model.serving and not model.layers:
                raise MachineError(model.serving.misfit)
            return measure_here(model, out)
        if given := serving.keywords():
            raise InputError(f"--{next(iter(given))} is for a language model: a config.json, or a name that llm takes")
        if remote.asks_for_many(device):
            members = run_fleet(suite, keywords | {"out": out}, remote)
            return {one.name: one.run if one.run and not one.error else GpubenchError(one.error) for one in members}
        return measure_here(suite, out)

    night = Night(history, reports, o.share(threshold, None), say, lambda page: emit(page, None))
    code = night.run(suite, measure, None if remote.cluster else selection.plugins or (), force)
    say(f"The reports are in {reports}.")
    raise typer.Exit(code)
