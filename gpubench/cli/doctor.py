import typer

from gpubench.cli import options as o
from gpubench.cli.groups import ReportFlags, with_groups


@with_groups
def doctor(device: o.Device = "auto", *, output: ReportFlags) -> None:
    """Compile, launch and check a kernel on each backend, and name the fix for what fails."""
    from gpubench.report.machine import doctor_page
    from gpubench.runner.doctor import examine

    findings = examine(device)
    output.emit(doctor_page(findings))
    raise typer.Exit(3 if any(finding.status == "failed" for finding in findings) else 0)
