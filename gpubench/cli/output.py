"""Sends a page to stdout or to a file, and remarks to stderr."""

import sys
from pathlib import Path

from gpubench.report import Page
from gpubench.report.render import is_stream, render, save
from gpubench.results.destination import Content, require_room
from gpubench.text import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def require_places(*places: Path | None, force: bool = False) -> None:
    """Fails before the work if a report could not go to one of these."""
    for place in places:
        if place and not is_stream(place):
            require_room(place, Content.REPORT, force)


def emit(page: Page, format_: str | None, out: Path | None = None, full: bool = False, force: bool = False) -> None:
    page.full |= full
    if out is None:
        render(page, format_ or "table")
        return
    save(page, out, format_, force)
    say(f"Wrote {out}")
