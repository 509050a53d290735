from gpubench.cli import options as o
from gpubench.cli.groups import (
    ClusterFlags,
    LabelFlags,
    ResultFlags,
    SelectionFlags,
    TileFlags,
    TimingFlags,
    keywords_of,
    with_groups,
)
from gpubench.errors import InputError


@with_groups
def run(
    suite: o.Suite,
    *,
    device: o.Devices = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    timing: TimingFlags,
    step: o.Step = None,
    labels: LabelFlags,
    saving: ResultFlags,
    format_: o.Format = None,
    full: o.Full = False,
    remote: ClusterFlags,
) -> None:
    """Tune, check and time a suite; save the result and print it."""
    from gpubench import runner
    from gpubench.cli.modules import suite_of_module
    from gpubench.cli.progress import execute
    from gpubench.importers.source import is_module
    from gpubench.report.run import run_page
    from gpubench.results.roofline import VENDOR

    keywords = keywords_of(selection, tiles, timing, labels, saving) | {"device": device, "step": step}
    if remote.asks_for_many(device):
        from gpubench.cli.fleet import execute_fleet

        if is_module(suite):
            raise InputError(f"a module runs on one device; for many, first make it a suite: gpubench import {suite}")
        execute_fleet(suite, keywords, remote, format_, full)
    if not is_module(suite):
        execute(runner.run, suite, keywords, run_page, format_, full=full)
    keywords["backends"] = [*(selection.backends or ()), VENDOR]
    execute(runner.run, suite_of_module(suite), keywords, run_page, format_, full=full)
