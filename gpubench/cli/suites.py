from gpubench.cli.groups import ReportFlags, with_groups


@with_groups
def suites(*, output: ReportFlags) -> None:
    """List the bundled suites and language models."""
    from gpubench.llm.shapes import bundled_models
    from gpubench.report.suite import suites_page
    from gpubench.suite.reader import bundled_suites, load_suite

    output.emit(suites_page([load_suite(path) for path in bundled_suites().values()], list(bundled_models())))
