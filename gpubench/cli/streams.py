"""Standard streams that cannot end a run by being full or closed."""

import io
import os
import sys
from typing import Any


class _Sink(io.FileIO):
    """Remembers its first error, and from then on throws everything away."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        if self.error is None:
            try:
                return super().write(content)
            except OSError as error:
                self.error = error
        return len(content)


def _replace(name: str) -> _Sink:
    old = getattr(sys, name)  # None if it was closed from the start
    sink = _Sink(old.fileno(), "w", closefd=False) if old else _Sink(os.devnull, "w")
    encoding = old.encoding if old else "utf-8"
    setattr(sys, name, io.TextIOWrapper(io.BufferedWriter(sink), encoding, "replace", line_buffering=True))
    return sink


def outlast_failures() -> _Sink:
    """Replaces stdout and stderr, and gives what lies under stdout."""
    output = _replace("stdout")
    _replace("stderr")
    return output
