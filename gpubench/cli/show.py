from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups


@with_groups
def show(
    suite: o.Suite,
    layers: o.Layers = None,
    passes: o.Passes = None,
    dtypes: o.DTypes = None,
    batches: o.Batches = None,
    plugins: o.Plugins = None,
    *,
    output: ReportFlags,
) -> None:
    """List a suite's cases with their shapes, FLOPs and memory. Needs no device."""
    from gpubench.plugin import load_plugins
    from gpubench.suite import Selection, expand, load_suite
    from gpubench.suite.selection import doubts

    load_plugins(plugins or ())
    loaded = load_suite(suite)
    selection = Selection(layers or (), passes or (), dtypes or (), batches or ())
    entries = expand(loaded, selection)
    # Only now, so that a refusal does not wait for pandas.
    from gpubench.cli.output import warn
    from gpubench.report.suite import suite_page

    for doubt in doubts(loaded, selection):
        warn(doubt)
    output.emit(suite_page(loaded, entries))
