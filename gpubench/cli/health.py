from typing import Annotated

import typer
from typer import Option

from gpubench.cli import options as o
from gpubench.cli.groups import ClusterFlags, LabelFlags, keywords_of, with_groups


@with_groups
def health(
    *,
    device: Annotated[
        str, Option("--device", metavar="DEVICE", help="all (each GPU, or the CPU if there is none), cpu or cuda:N.")
    ] = "all",
    seconds: Annotated[float, Option(metavar="N", min=0, help="How long to keep up the largest product.")] = 20,
    timeout: o.Timeout = None,
    labels: LabelFlags,
    out: o.ResultOut = None,
    force: o.Force = False,
    format_: o.Format = None,
    full: o.Full = False,
    remote: ClusterFlags,
) -> None:
    """Say whether each GPU is as good as its model should be; exit 1 if one is not."""
    from gpubench import runner
    from gpubench.cli.fleet import run_fleet
    from gpubench.cli.output import emit, say
    from gpubench.cli.progress import showing_progress
    from gpubench.fleet.member import chosen_devices, runs_of
    from gpubench.report.comparing import page_of
    from gpubench.report.health import health_page
    from gpubench.report.page import Cell, CiCase
    from gpubench.runner.options import Options
    from gpubench.suite.reader import bundled_suites

    suite, errors = str(bundled_suites()["health"]), list[str]()
    keywords = keywords_of(labels) | {"device": device, "out": out, "force": force, "seconds": seconds, "tune": False}
    keywords["timeout"] = (Options() if timeout is None else Options(timeout=timeout)).timeout + seconds
    is_folder = out is not None and out.suffix != ".json"
    if remote.cluster or (remote.asks_for_many(device) and (is_folder or len(chosen_devices(keywords)) > 1)):
        members = run_fleet(suite, keywords, remote)
        runs = runs_of(members)
        errors = [f"{member.name} failed: {member.error}" for member in members if member.error]
    else:
        keywords["device"] = "auto" if remote.asks_for_many(device) else device
        with showing_progress(keywords) as progress:
            run = runner.run(suite, progress=progress, **keywords)
        say(f"Saved {run.path}." if run.path else "error: the result could not be saved.")
        runs = {run.device.label: run}
    if runs:
        page = page_of(runs, full) if len(runs) > 1 else health_page(runs)
        page.blocks[1:1] = [Cell(error, "bad") for error in errors]
        page.outcomes = [*(page.outcomes or ()), *(CiCase("health", "finished", "failure", one) for one in errors)]
        emit(page, format_, full=full)
    if errors or not runs or page.exit_code:
        raise typer.Exit(1)
    raise typer.Exit(max(run.exit_code if run.path else 3 for run in runs.values()))
