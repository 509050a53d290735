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
def run(
    suite: o.Suite,
    *,
    device: o.Devices = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    timing: TimingFlags,
    step: o.Step = False,
    labels: LabelFlags,
    out: o.ResultOut = None,
    format_: o.Format = None,
    remote: ClusterFlags,
) -> None:
    """Tune, check and time a suite; save the result and print it."""
    keywords = keywords_of(selection, tiles, timing, labels) | {"device": device, "step": step, "out": out}
    if remote.asks_for_many(device):
        from gpubench.cli.fleet import execute_fleet

        execute_fleet(suite, keywords, remote, format_)
    from gpubench import runner
    from gpubench.cli.progress import execute
    from gpubench.report.run import run_page

    execute(runner.run, suite, keywords, run_page, format_)
