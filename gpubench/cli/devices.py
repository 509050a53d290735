from gpubench.cli.groups import ReportFlags, with_groups


@with_groups
def devices(*, output: ReportFlags) -> None:
    """List the devices that a run can use."""
    from gpubench.report.machine import devices_page
    from gpubench.runner.doctor import find_devices

    output.emit(devices_page(find_devices()))
