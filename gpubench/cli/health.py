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
    from gpubench.fleet.member import chosen_devices, failures_of, runs_of
    from gpubench.report.comparing import checkup_page
    from gpubench.runner.options import Options
    from gpubench.suite.reader import bundled_suites

    suite, errors = str(bundled_suites()["health"]), list[str]()
    keywords = keywords_of(labels) | {"device": device, "out": out, "force": force, "seconds": seconds, "tune": False}
    keywords["timeout"] = (Options() if timeout is None else Options(timeout=timeout)).timeout + seconds
    is_folder = out is not None and out.suffix != ".json"
    if remote.cluster or (remote.asks_for_many(device) and (is_folder or len(chosen_devices(keywords)) > 1)):
        members = run_fleet(suite, keywords, remote)
        runs, errors = runs_of(members), failures_of(members)
    else:
        keywords["device"] = "auto" if remote.asks_for_many(device) else device
        with showing_progress(keywords) as progress:
            run = runner.run(suite, progress=progress, **keywords)
        say(f"Saved {run.path}." if run.path else "error: the result could not be saved.")
        runs = {run.device.label: run}
    if not runs:
        raise typer.Exit(1)
    page = checkup_page(runs, errors, full)
    emit(page, format_, full=full)
    raise typer.Exit(page.exit_code)
