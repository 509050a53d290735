"""The command group, and the one place where errors become exit codes."""

import gc
import signal
import sys
from typing import Annotated

import typer

from gpubench.cli import (
    ab,
    compare,
    devices,
    doctor,
    gate,
    health,
    history,
    import_,
    init,
    llm,
    nightly,
    profile,
    report,
    run,
    show,
    suites,
    verify,
)
from gpubench.cli.streams import outlast_failures
from gpubench.errors import GpubenchError, InputError, MachineError
from gpubench.text import printable
from gpubench.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    llm.llm,
    verify.verify,
    show.show,
    suites.suites,
    init.init,
    import_.import_,
    report.report,
    profile.profile,
    compare.compare,
    health.health,
    gate.gate,
    gate.accept,
    history.history,
    nightly.nightly,
    ab.ab,
    devices.devices,
    doctor.doctor,
):
    app.command(command.__name__.removesuffix("_"), short_help=command.__doc__)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gpubench {__version__}")
        raise typer.Exit


@app.callback()
def _group(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tune, check and time neural-network layers on a GPU, or on the CPU without one. Try: gpubench run smoke"""


class _Interrupted(KeyboardInterrupt):
    """If a plain one passes through exec(), as it may during an import, `python -m` ignores the exit code."""


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupted


def main() -> None:
    gc.set_threshold(100_000)  # suites and results are many small objects that all stay alive
    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, _interrupt)
    output = outlast_failures()
    code = exit_code_of(sys.argv[1:])
    sys.stdout.flush()
    if output.error and not isinstance(output.error, BrokenPipeError):  # a reader that has seen enough is no failure
        print(f"error: cannot write to stdout: {output.error.strerror}", file=sys.stderr)
        code = code or MachineError.exit_code
    sys.exit(code)


def exit_code_of(arguments: list[str]) -> int | str | None:
    """Runs one command."""
    try:
        app(arguments, prog_name="gpubench")
    except SystemExit as ending:
        return ending.code
    except GpubenchError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        from gpubench.plugin.loading import explained, place_in_plugin

        if not place_in_plugin(error):
            raise
        print(printable(f"error: --plugin: {explained(error)}"), file=sys.stderr)
        return InputError.exit_code
    return 0
