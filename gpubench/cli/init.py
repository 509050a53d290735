import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpubench.cli import options as o
from gpubench.files import PACKAGE


def init(
    file: Annotated[Path, Argument(metavar="[FILE]", help="Where to write it.")] = Path("suite.toml"),
    out: Annotated[Path | None, Option(metavar="FILE", help="In place of FILE.")] = None,
    force: o.Force = False,
) -> None:
    """Write a commented suite to start from."""
    from gpubench.suite.writer import save_suite

    path = out or file
    path = path / "suite.toml" if os.path.isdir(path) else path  # noqa: PTH112 (Path raises on a name too long)
    save_suite((PACKAGE / "suite" / "starter.toml").read_text(encoding="utf-8"), path, force)
    print(f"Wrote {path}. Edit it, and then: gpubench run {shlex.quote(str(path))}")
