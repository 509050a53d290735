"""Remembers which outputs have passed a check, so that the same bytes from the same inputs need no reference."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpubench.cache import cache_dir, logged_lines
from gpubench.files import write_atomically

# In a case's file. A kernel that adds atomically gives other bytes every night, which are never of use again.
_MOST_ENTRIES = 32


class Errors(NamedTuple):
    """The errors of an output that passed its check."""

    error: float
    rms_error: float


class Ledger:
    """An entry's key is a digest of the inputs, the outputs and the bounds. A failure is never remembered."""

    def __init__(self) -> None:
        self._passes: dict[str, Errors] = {}
        self._stored: dict[str, dict[str, Errors]] = {}

    def find(self, page: str | None, key: str) -> Errors | None:
        """The errors of an output that has passed before, from this run or from the case's cache file, `page`."""
        return self._passes.get(key) or (self._read(page).get(key) if page else None)

    def add(self, key: str, found: Errors) -> None:
        self._passes[key] = found

    def store(self, page: str, key: str, found: Errors) -> None:
        """Keeps a pass for later runs. Of two runs that store at once, one's entry is lost, which costs only time."""
        if key not in (entries := self._read(page)):
            entries[key] = found
            lines = [json.dumps([name, *entry]) for name, entry in entries.items()][-_MOST_ENTRIES:]
            with suppress(OSError):  # the trial cache tells the user about a cache that cannot be written
                write_atomically(_path(page), "\n".join(lines).encode())

    def _read(self, page: str) -> dict[str, Errors]:
        if page not in self._stored:
            entries = self._stored[page] = {}
            for line in logged_lines(_path(page)):
                with suppress(ValueError, TypeError, RecursionError):
                    key, *figures = json.loads(line)
                    entries[key] = Errors(*map(float, figures))
        return self._stored[page]


def _path(page: str) -> Path:
    return cache_dir() / "checks" / f"{page}.jsonl"
