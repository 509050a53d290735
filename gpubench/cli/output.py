"""Sends a page to stdout or to a file, and remarks to stderr."""

import sys
from io import StringIO
from pathlib import Path

from gpubench.errors import InputError
from gpubench.files import write_atomically
from gpubench.report import Page, render
from gpubench.results.destination import REPORT_FORMATS, Content, require_room
from gpubench.text import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def _is_stream(out: Path) -> bool:
    """A device or a pipe, which cannot be replaced."""
    return out.exists() and not out.is_file() and not out.is_dir()


def require_places(*places: Path | None) -> None:
    """Fails before the work if a report could not go to one of these."""
    for place in places:
        if place and not _is_stream(place):
            require_room(place, Content.REPORT)


def emit(page: Page, format_: str | None, out: Path | None = None, full: bool = False) -> None:
    page.full |= full
    if out is None:
        render(page, format_ or "table")
        return
    text = StringIO()
    render(page, format_ or REPORT_FORMATS.get(out.suffix.lower(), "table"), text)
    try:
        if _is_stream(out):
            out.write_text(text.getvalue(), encoding="utf-8")
        else:
            require_room(out, Content.REPORT)
            write_atomically(out, text.getvalue().encode(errors="replace"))
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from None
    say(f"Wrote {out}")
