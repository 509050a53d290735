"""Writes a page in the format that was asked for."""

import sys
from io import StringIO
from pathlib import Path
from typing import IO

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.report.ci import as_github_benchmark, as_junit
from gpubench.report.markdown import as_markdown
from gpubench.report.page import Page
from gpubench.report.terminal import print_page
from gpubench.results.destination import REPORT_FORMATS, Content, require_room
from gpubench.results.seal import sealed

_WRITERS = {"markdown": as_markdown, "junit": as_junit, "github-benchmark": as_github_benchmark}


def render(page: Page, format_: str = "table", file: IO[str] | None = None) -> None:
    """plotly and pandas are imported only for the formats that need them."""
    file = file or sys.stdout
    if format_ == "table":
        print_page(page, file)
    elif format_ == "html":
        from gpubench.report.html import as_html

        file.write(as_html(page))
    elif format_ in ("csv", "json"):
        from gpubench.report.records import as_csv, as_json

        file.write(as_csv(page) if format_ == "csv" else as_json(page))
    else:
        file.write(_WRITERS[format_](page))


def is_stream(out: Path) -> bool:
    """A device or a pipe, which cannot be replaced."""
    return out.exists() and not out.is_file() and not out.is_dir()


def save(page: Page, out: Path, format_: str | None = None, force: bool = False) -> None:
    """Writes a sealed file, by default in the format of its ending."""
    text, format_ = StringIO(), format_ or REPORT_FORMATS.get(out.suffix.lower(), "table")
    render(page, format_, text)
    try:
        if is_stream(out):
            out.write_text(text.getvalue(), encoding="utf-8")
        else:
            require_room(out, Content.REPORT, force)
            write_atomically(out, sealed(text.getvalue().encode(errors="replace").decode(), format_).encode())
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from None
