from gpubench.cli import options as o
from gpubench.cli.groups import (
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
def profile(
    suite: o.Suite,
    *,
    device: o.Device = "auto",
    selection: SelectionFlags,
    tiles: TileFlags,
    timing: TimingFlags,
    labels: LabelFlags,
    saving: ResultFlags,
    format_: o.Format = None,
    full: o.Full = False,
) -> None:
    """Run a suite and say why each case takes the time that it does."""
    from gpubench import runner
    from gpubench.cli.progress import execute
    from gpubench.report.profile import profile_page

    if format_ in ("junit", "github-benchmark"):
        raise InputError(f"--format {format_} is not for profile; use gpubench run")
    plugins = [part for path in selection.plugins or () for part in ("--plugin", str(path))]
    keywords = keywords_of(selection, tiles, timing, labels, saving) | {"device": device, "step": False}
    execute(runner.run, suite, keywords, lambda result: profile_page(result, [suite, *plugins]), format_, full=full)
